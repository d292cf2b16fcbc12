#include "program/in_place.h"

#include <stdlib.h>

#include "graph/passes/passes.h"

/* Each write into an input is compared with every store. Past this many, one copy of the input is cheaper. */
enum { MOST_STORES = 1024 };

typedef struct {
    dg_value last_use;  /* of this node or of a view of it, other than as a store's target */
    dg_value last_read; /* for an input: the same, of every node so far that lies in it */
    bool pinned;        /* an output, or a put's indices, which undoing it needs again */
    int num_stores;     /* into this input */
    dg_value store;     /* of this node or of a view of it, or 0 */
} usage;

typedef struct {
    const dg_graph *graph;
    dg_home *homes;
    usage *uses;
    dg_value first_store, last_fallible;
} survey;

static void find_uses(survey *s) {
    s->first_store = (dg_value)s->graph->nodes.count;
    for (dg_value value = 0; value < s->graph->nodes.count; value++) {
        const dg_node *node = dg_node_at(s->graph, value);
        for (int i = node->op == DG_OP_STORE; i < node->num_inputs; i++) {
            usage *used = &s->uses[dg_graph_root(s->graph, node->inputs[i])];
            used->last_use = value;
            used->pinned |= node->op == DG_OP_OUTPUT || (node->op == DG_OP_PUT && i == 1);
        }
        if (node->op == DG_OP_STORE) {
            s->first_store--;
            s->uses[node->inputs[0]].num_stores++;
            s->uses[dg_graph_root(s->graph, node->inputs[1])].store = value;
        }
    }
}

/* ---- Places in the caller's memory ---- */

typedef struct {
    dg_value owner;
    dg_layout layout;
} place;

/* The home of the value's root has to be known. */
static place place_of(const survey *s, dg_value value) {
    const dg_home *home = &s->homes[dg_graph_root(s->graph, value)];
    place found = {home->owner, dg_node_at(s->graph, value)->layout};
    found.layout.offset += home->offset;
    return found;
}

static bool overlap(const survey *s, const place *a, const place *b) {
    return a->owner == b->owner &&
           !dg_disjoint(&dg_node_at(s->graph, a->owner)->layout, &a->layout, &b->layout);
}

static bool coincide(const place *a, const place *b) {
    return a->owner == b->owner && a->layout.offset == b->layout.offset &&
           dg_same_strides(&a->layout, &b->layout);
}

static bool have_same_elements(const place *a, const place *b) {
    return coincide(a, b) ||
           (a->owner == b->owner && a->layout.offset == b->layout.offset && dg_is_dense(&a->layout) &&
            dg_is_dense(&b->layout) && dg_numel(&a->layout) == dg_numel(&b->layout));
}

/* The elements of an input that an update or a store writes, if it works there. */
static place target_of(const survey *s, const dg_node *write) {
    return (place){s->homes[dg_graph_root(s->graph, write->inputs[0])].owner, write->view};
}

/* Whether an update or a store writes the result of `put` to where that lies. */
static bool only_passes_on(const survey *s, const dg_node *write, dg_value put) {
    if (dg_graph_root(s->graph, write->inputs[1]) != put)
        return false;
    const place from = place_of(s, write->inputs[1]), to = target_of(s, write);
    return coincide(&from, &to);
}

/* Whether a node from `write` on reads what `part` held before it. */
static bool old_values_are_needed(const survey *s, dg_value write, const place *part) {
    for (dg_value value = write; value <= s->uses[part->owner].last_read; value++) {
        const dg_node *node = dg_node_at(s->graph, value);
        if (node->op == DG_OP_VIEW)
            continue;
        const bool replaces_part =
            node->op == DG_OP_UPDATE && dg_graph_root(s->graph, node->inputs[0]) < write &&
            dg_node_at(s->graph, node->inputs[0])->op != DG_OP_VIEW && only_passes_on(s, node, write) &&
            dg_numel(&node->view) == dg_numel(&part->layout);
        for (int i = value == write || node->op == DG_OP_STORE || replaces_part; i < node->num_inputs; i++) {
            if (dg_graph_root(s->graph, node->inputs[i]) >= write)
                continue;
            const place read = place_of(s, node->inputs[i]);
            if (overlap(s, &read, part))
                return true;
        }
    }
    return false;
}

typedef struct {
    dg_value exact; /* the last store to these very elements, or DG_NO_VALUE */
    int overlapping;
    int reading; /* stores whose value lies in the write's result */
} stores;

static stores stores_around(const survey *s, dg_value write, const place *part) {
    stores found = {.exact = DG_NO_VALUE};
    for (dg_value value = s->first_store; value < s->graph->nodes.count; value++) {
        const dg_node *store = dg_node_at(s->graph, value);
        const place target = {store->inputs[0], store->view};
        found.reading += dg_graph_root(s->graph, store->inputs[1]) == write;
        if (!overlap(s, &target, part))
            continue;
        found.overlapping++;
        if (have_same_elements(&target, part))
            found.exact = value;
    }
    return found;
}

/* A write may go into an input only where a store would overwrite it in the end. No store may then read its
 * result, except the one that the write does the work of. */
static bool writes_into_input(const survey *s, dg_value write, const place *part) {
    const dg_node *node = dg_node_at(s->graph, write);
    if (s->graph->nodes.count - s->first_store > MOST_STORES)
        return false;
    const stores around = stores_around(s, write, part);
    if (around.exact == DG_NO_VALUE)
        return false;
    const dg_node *store = dg_node_at(s->graph, around.exact);
    const place stored = target_of(s, store);
    const bool is_put = node->op == DG_OP_PUT;
    const bool does_store =
        around.overlapping == 1 && (is_put ? only_passes_on(s, store, write)
                                           : store->inputs[1] == node->inputs[1] && coincide(&stored, part));
    if (around.reading > (is_put && does_store) || old_values_are_needed(s, write, part))
        return false;
    s->homes[around.exact].done = does_store;
    return true;
}

/* Leaves the write a home of its own if it cannot have one in the input where its first operand lies. */
static void settle_in_input(const survey *s, dg_value write) {
    const dg_node *node = dg_node_at(s->graph, write);
    const place base = place_of(s, node->inputs[0]);
    const dg_layout *whole = &dg_node_at(s->graph, base.owner)->layout;
    dg_home *home = &s->homes[write];
    if (node->op == DG_OP_PUT) {
        *home = (dg_home){base.owner, base.layout.offset, false};
        if (!writes_into_input(s, write, &base))
            *home = (dg_home){.owner = write};
    } else if (dg_same_strides(&base.layout, whole)) { /* so its picks are places in the input */
        const place part = target_of(s, node), given = place_of(s, node->inputs[1]);
        const bool done = coincide(&given, &part) && !stores_around(s, write, &part).reading;
        if (done || writes_into_input(s, write, &part))
            *home = (dg_home){base.owner, 0, done};
    }
}

/* Nothing can undo this, so the run must be past its last chance to stop. The op may read each old element
 * only as it makes the new one, and no later op may read any. */
static bool replaces_input(const survey *s, dg_value value) {
    const dg_node *node = dg_node_at(s->graph, value), *store = dg_node_at(s->graph, s->uses[value].store);
    if (!(dg_is_elementwise(node->op) || node->op == DG_OP_FUSED) || value <= s->last_fallible ||
        s->uses[value].pinned || !dg_replaces_input(s->graph, store) || store->inputs[0] > value)
        return false;
    const usage *input = &s->uses[store->inputs[0]];
    const place whole = {store->inputs[0], node->layout}, target = {store->inputs[0], store->view};
    const place stored = {store->inputs[0], dg_node_at(s->graph, store->inputs[1])->layout};
    if (input->num_stores != 1 || input->last_read > value || !coincide(&stored, &target) ||
        !have_same_elements(&whole, &target))
        return false;
    for (int i = 0; i < node->num_inputs; i++) {
        const place read = place_of(s, node->inputs[i]);
        if (read.owner == whole.owner && !coincide(&read, &whole))
            return false;
    }
    return true;
}

/* ---- Temporaries ---- */

/* Nothing may need the first operand afterwards, the write itself included. */
static bool takes_over_temporary(const survey *s, dg_value write) {
    const dg_node *node = dg_node_at(s->graph, write);
    const dg_value base = node->inputs[0];
    for (int i = 1; i < node->num_inputs; i++)
        if (dg_graph_root(s->graph, node->inputs[i]) == base)
            return false;
    const dg_op op = dg_node_at(s->graph, base)->op;
    return op != DG_OP_VIEW && op != DG_OP_CONSTANT && s->uses[base].last_use == write &&
           !s->uses[base].pinned;
}

static void find_home(const survey *s, dg_value value) {
    const dg_node *node = dg_node_at(s->graph, value);
    s->homes[value].owner = value;
    if (node->op == DG_OP_VIEW) {
        s->homes[value] = (dg_home){s->homes[node->inputs[0]].owner, s->homes[node->inputs[0]].offset, false};
    } else if ((node->op == DG_OP_UPDATE || node->op == DG_OP_PUT) &&
               dg_same_strides(&dg_node_at(s->graph, node->inputs[0])->layout, &node->layout)) {
        const dg_value owner = s->homes[node->inputs[0]].owner;
        if (dg_node_at(s->graph, owner)->op != DG_OP_INPUT)
            s->homes[value].owner = takes_over_temporary(s, value) ? owner : value;
        else if (!s->uses[value].pinned)
            settle_in_input(s, value);
    } else if (s->uses[value].store && replaces_input(s, value)) {
        s->homes[value].owner = dg_node_at(s->graph, s->uses[value].store)->inputs[0];
        s->homes[s->uses[value].store].done = true;
    }
    usage *owners = &s->uses[s->homes[value].owner];
    owners->last_read = (dg_value)dg_max(owners->last_read, s->uses[value].last_use);
}

dg_status dg_find_homes(const dg_graph *graph, dg_home *homes, dg_error *error) {
    survey s = {.graph = graph, .homes = homes, .uses = dg_zeroed(graph->nodes.count, sizeof(usage))};
    if (!s.uses)
        return DG_OUT_OF_MEMORY(error);
    s.last_fallible = dg_last_fallible(graph);
    find_uses(&s);
    for (dg_value value = 0; value < graph->nodes.count; value++)
        find_home(&s, value);
    free(s.uses);
    return DG_OK;
}
