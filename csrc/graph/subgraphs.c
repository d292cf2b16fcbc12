#include "graph/subgraphs.h"

#include <stdlib.h>

enum { END = -1 };

/* A group is a tree, and also a ring. Any other node is a group of its own. */
typedef struct {
    dg_value parent, next;
    bool joins;        /* it is an op with a derivative */
    int64_t depth;     /* the most ops without one on any path from here */
    int64_t first_use; /* in `uses` */
    int64_t visit;     /* the last search to come by */
    dg_value copy;     /* in the subgraph of that search */
} member;

typedef struct {
    dg_value consumer;
    int64_t next;
} use;

typedef struct {
    const dg_graph *graph;
    member *members;
    DG_LIST(use) uses;
    dg_value *pending; /* room for every node */
    dg_value *operands;
    int64_t visit;
} grouping;

static dg_value root_of(const grouping *g, dg_value value) {
    member *members = g->members;
    while (members[value].parent != value)
        value = members[value].parent = members[members[value].parent].parent;
    return value;
}

/* The root is the group's first node. */
static void unite(const grouping *g, dg_value a, dg_value b) {
    a = root_of(g, a);
    b = root_of(g, b);
    if (a == b)
        return;
    const dg_value after_a = g->members[a].next;
    g->members[a].next = g->members[b].next;
    g->members[b].next = after_a;
    g->members[dg_max(a, b)].parent = (dg_value)dg_min(a, b);
}

static bool joins(const dg_node *node) {
    return !node->from_literals && dg_kind_of(node->layout.dtype) == DG_FLOATS &&
           (!(dg_ops[node->op].flags & DG_GRAPH_ONLY) || node->op == DG_OP_VIEW || node->op == DG_OP_UPDATE);
}

static bool list_uses(grouping *g) {
    if (!DG_RESERVE(g->uses, g->graph->nodes.count + 1))
        return false;
    for (dg_value value = 0; value < g->graph->nodes.count; value++) {
        const dg_node *node = dg_node_at(g->graph, value);
        g->members[value] = (member){.parent = value, .next = value, .joins = joins(node), .first_use = END};
        for (int i = 0; i < node->num_inputs; i++) {
            member *operand = &g->members[node->inputs[i]];
            if (!DG_APPEND(g->uses, (use){value, operand->first_use}))
                return false;
            operand->first_use = g->uses.count - 1;
        }
    }
    return true;
}

/* A path that leaves the ops of one depth never comes back to it, so these need no search. */
static void unite_by_depth(const grouping *g) {
    for (dg_value value = (dg_value)g->graph->nodes.count - 1; value >= 0; value--) {
        member *own = &g->members[value];
        for (int64_t u = own->first_use; u != END; u = g->uses.items[u].next) {
            const member *consumer = &g->members[g->uses.items[u].consumer];
            own->depth = dg_max(own->depth, consumer->depth + !consumer->joins);
        }
        for (int64_t u = own->first_use; own->joins && u != END; u = g->uses.items[u].next) {
            const dg_value consumer = g->uses.items[u].consumer;
            if (g->members[consumer].joins && g->members[consumer].depth == own->depth)
                unite(g, value, consumer);
        }
    }
}

/* Whether a path leads from one group to the other through a third. */
static bool has_detour(grouping *g, dg_value from, dg_value to) {
    g->members[from].visit = ++g->visit;
    g->pending[0] = from;
    for (int64_t done = 0, count = 1; done < count; done++) {
        dg_value value = g->pending[done];
        do {
            for (int64_t u = g->members[value].first_use; u != END; u = g->uses.items[u].next) {
                const dg_value group = root_of(g, g->uses.items[u].consumer);
                if (group == to && done > 0)
                    return true;
                if (group != to && g->members[group].visit != g->visit) {
                    g->members[group].visit = g->visit;
                    g->pending[count++] = group;
                }
            }
        } while ((value = g->members[value].next) != g->pending[done]);
    }
    return false;
}

static void unite_the_rest(grouping *g) {
    for (dg_value value = (dg_value)g->graph->nodes.count - 1; value >= 0; value--) {
        for (int64_t u = g->members[value].first_use; g->members[value].joins && u != END;
             u = g->uses.items[u].next) {
            const dg_value from = root_of(g, value), to = root_of(g, g->uses.items[u].consumer);
            if (from != to && g->members[to].joins && !has_detour(g, from, to))
                unite(g, from, to);
        }
    }
}

/* ---- Copying a group out ---- */

static int ascending(const void *a, const void *b) {
    return *(const dg_value *)a - *(const dg_value *)b;
}

static void add_pending(grouping *g, int64_t *count, dg_value value) {
    if (g->members[value].visit != g->visit)
        g->pending[(*count)++] = value;
    g->members[value].visit = g->visit;
}

/* Fills `pending` with the group, its inputs and its literals, in order, and returns how many they are. */
static int64_t gather(grouping *g, dg_value group) {
    int64_t count = 0;
    g->visit++;
    dg_value value = group;
    do
        add_pending(g, &count, value);
    while ((value = g->members[value].next) != group);
    for (int64_t i = 0, members = count; i < count; i++) {
        const dg_node *node = dg_node_at(g->graph, g->pending[i]);
        for (int j = 0; (i < members || node->from_literals) && j < node->num_inputs; j++)
            add_pending(g, &count, node->inputs[j]);
    }
    qsort(g->pending, (size_t)count, sizeof *g->pending, ascending);
    return count;
}

static bool is_used_outside(const grouping *g, dg_value value) {
    for (int64_t u = g->members[value].first_use; u != END; u = g->uses.items[u].next)
        if (root_of(g, g->uses.items[u].consumer) != root_of(g, value))
            return true;
    return false;
}

static bool copy_group(grouping *g, dg_value group, dg_graph *to, int64_t *num_inputs) {
    const int64_t count = gather(g, group);
    for (int64_t i = 0; i < count; i++) {
        dg_node node = *dg_node_at(g->graph, g->pending[i]);
        if (root_of(g, g->pending[i]) != group && !node.from_literals)
            node = (dg_node){.op = DG_OP_INPUT,
                             .attrs = {.index = (*num_inputs)++},
                             .layout = node.layout,
                             .carries = node.carries};
        for (int j = 0; j < node.num_inputs; j++)
            g->operands[j] = g->members[node.inputs[j]].copy;
        node.inputs = g->operands;
        if ((g->members[g->pending[i]].copy = dg_graph_add(to, &node)) == DG_NO_VALUE)
            return false;
    }
    for (int64_t i = 0, index = 0; i < count; i++) {
        const dg_value value = g->pending[i];
        if (root_of(g, value) == group && is_used_outside(g, value) &&
            dg_graph_structure(to, DG_OP_OUTPUT, index++, g->members[value].copy, DG_NO_VALUE,
                               &dg_node_at(g->graph, value)->layout) == DG_NO_VALUE)
            return false;
    }
    return true;
}

static int64_t count_work(const grouping *g, dg_value group) {
    int64_t count = 0;
    dg_value value = group;
    do
        count += dg_does_work(dg_node_at(g->graph, value));
    while ((value = g->members[value].next) != group);
    return count;
}

dg_status dg_each_subgraph(const dg_graph *graph, int64_t threshold, dg_subgraph_handler *handler,
                           void *context, dg_error *error) {
    grouping g = {.graph = graph,
                  .members = dg_zeroed(graph->nodes.count, sizeof(member)),
                  .pending = dg_zeroed(graph->nodes.count, sizeof(dg_value)),
                  .operands = dg_zeroed(dg_most_operands(graph), sizeof(dg_value))};
    dg_status status =
        g.members && g.pending && g.operands && list_uses(&g) ? DG_OK : DG_OUT_OF_MEMORY(error);
    if (status == DG_OK) {
        unite_by_depth(&g);
        unite_the_rest(&g);
    }
    for (dg_value value = 0; status == DG_OK && value < graph->nodes.count; value++) {
        if (!g.members[value].joins || root_of(&g, value) != value || count_work(&g, value) < threshold)
            continue;
        dg_graph subgraph = {.backend = graph->backend, .has_hidden_writes = graph->has_hidden_writes};
        int64_t num_inputs = 0;
        if (copy_group(&g, value, &subgraph, &num_inputs)) {
            status = handler(context, &subgraph, num_inputs, error);
        } else {
            *error = subgraph.error;
            status = error->status;
        }
        dg_graph_clear(&subgraph);
    }
    free(g.members);
    free(g.uses.items);
    free(g.pending);
    free(g.operands);
    return status;
}
