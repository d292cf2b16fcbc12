/* Horizontal fusion: on a device, small elementwise steps that do not depend on each other share one launch.
 * Examples are the rotary embeddings of a query and a key, and the counters of a cache's layers.
 *
 * Each such step is held back, along with its views, until something needs its result. All that are held and
 * have its dtype then become one BUNDLE, and views of that. */
#include <stdlib.h>

#include "graph/passes/passes.h"

/* A larger step takes as long as a launch does, and would only keep its operands alive for longer. */
enum { MOST_ELEMENTS = 1 << 18 };

typedef struct {
    bool needs_own_buffer; /* an output, a temporary that may be updated in place, or an input's new value */
    bool is_held;
    dg_value value;  /* in the new graph, once it is not held */
    int64_t offset;  /* of a step's result in its bundle, in elements */
    dg_value bundle; /* of a step, in the new graph; DG_NO_VALUE if it has none */
} placement;

typedef struct {
    DG_LIST(dg_value) nodes; /* in graph order */
    int num_steps;
    dg_value steps[DG_MAX_BUNDLED];
} held_nodes;

typedef struct {
    const dg_graph *from;
    dg_graph *to;
    placement *nodes;
    held_nodes held[DG_NUM_DTYPES];
} bundler;

static dg_chain chain_of(const dg_node *node) {
    return node->chain ? *node->chain : dg_chain_of(node->op, (dg_dtype)node->attrs.dtype);
}

static bool may_be_bundled(const bundler *b, dg_value value) {
    const dg_node *node = dg_node_at(b->from, value);
    const int64_t count = dg_numel(&node->layout);
    if (!(dg_is_elementwise(node->op) || node->op == DG_OP_FUSED) || count == 0 || count > MOST_ELEMENTS ||
        b->nodes[value].needs_own_buffer)
        return false;
    const dg_chain chain = chain_of(node);
    for (int i = 0; i < chain.num_links; i++)
        if (dg_may_fail(chain.links[i].op, &(dg_attrs){.dtype = chain.links[i].dtype}))
            return false;
    return true;
}

/* A placed view. The picks are of a vector, or only broadcast and permute, so strides can describe them. */
static dg_value add_view(dg_graph *graph, dg_value base, const dg_layout *picks) {
    dg_node view = {.op = DG_OP_VIEW, .num_inputs = 1, .inputs = &base, .view = *picks};
    dg_compose(&dg_node_at(graph, base)->layout, picks, &view.layout);
    return dg_graph_add(graph, &view);
}

/* Adds a node none of whose operands is held. */
static dg_value add_node(const bundler *b, dg_value value) {
    dg_node node = *dg_node_at(b->from, value);
    const placement *root = &b->nodes[dg_graph_root(b->from, value)];
    if (root->bundle != DG_NO_VALUE) {
        node.layout.offset += root->offset;
        return add_view(b->to, root->bundle, &node.layout);
    }
    dg_value *inputs = dg_zeroed(node.num_inputs, sizeof *inputs);
    if (!inputs) {
        (void)DG_OUT_OF_MEMORY(&b->to->error);
        return DG_NO_VALUE;
    }
    for (int i = 0; i < node.num_inputs; i++)
        inputs[i] = b->nodes[node.inputs[i]].value;
    node.inputs = inputs;
    const dg_value added = dg_graph_add(b->to, &node);
    free(inputs);
    return added;
}

/* An operand of `step`, with the step's shape and its axes in the order in which the step's result lies. */
static dg_value add_operand(const bundler *b, const dg_node *step, int position) {
    int order[DG_MAX_RANK];
    dg_stride_order(&step->layout, order);
    const dg_value operand = b->nodes[step->inputs[position]].value;
    dg_layout picks = dg_row_major(&dg_node_at(b->to, operand)->layout);
    dg_broadcast(&picks, &step->layout, &picks);
    picks = dg_permuted(&picks, order);
    return add_view(b->to, operand, &picks);
}

static bool add_bundle(bundler *b, const held_nodes *held, dg_dtype dtype) {
    dg_chain chains[DG_MAX_BUNDLED];
    dg_value inputs[DG_MAX_BUNDLED * DG_MAX_CHAIN_INPUTS];
    dg_node bundle = {.op = DG_OP_BUNDLE, .inputs = inputs, .attrs.groups = held->num_steps, .chain = chains};
    int64_t end = 0;
    for (int i = 0; i < held->num_steps; i++) {
        const dg_node *step = dg_node_at(b->from, held->steps[i]);
        chains[i] = chain_of(step);
        for (int j = 0; j < step->num_inputs; j++)
            inputs[bundle.num_inputs++] = add_operand(b, step, j);
        b->nodes[held->steps[i]].offset = dg_place_in_bundle(dtype, dg_numel(&step->layout), &end);
    }
    bundle.layout = dg_flat(dtype, end);
    const dg_value value = dg_graph_add(b->to, &bundle);
    for (int i = 0; i < held->num_steps; i++)
        b->nodes[held->steps[i]].bundle = value;
    return value != DG_NO_VALUE;
}

/* These return false on failure. */
static bool release(bundler *b, dg_dtype dtype) {
    held_nodes *held = &b->held[dtype];
    bool fine = held->num_steps < 2 || add_bundle(b, held, dtype);
    for (int64_t i = 0; fine && i < held->nodes.count; i++) {
        placement *own = &b->nodes[held->nodes.items[i]];
        own->is_held = false;
        fine = (own->value = add_node(b, held->nodes.items[i])) != DG_NO_VALUE;
    }
    held->nodes.count = held->num_steps = 0;
    return fine;
}

static bool release_operands(bundler *b, const dg_node *node) {
    for (int i = 0; i < node->num_inputs; i++)
        if (b->nodes[node->inputs[i]].is_held &&
            !release(b, dg_node_at(b->from, node->inputs[i])->layout.dtype))
            return false;
    return true;
}

static bool reads(const bundler *b, const held_nodes *held, dg_value root) {
    for (int i = 0; i < held->num_steps; i++) {
        const dg_node *step = dg_node_at(b->from, held->steps[i]);
        for (int j = 0; j < step->num_inputs; j++)
            if (dg_graph_root(b->from, step->inputs[j]) == root)
                return true;
    }
    return false;
}

/* Stores come last. An update or a put works in place only if the old values have been read by then. */
static bool release_before_write(bundler *b, const dg_node *write) {
    const dg_value target = dg_graph_root(b->from, write->inputs[0]);
    for (dg_dtype dtype = 0; dtype < DG_NUM_DTYPES; dtype++)
        if ((write->op == DG_OP_STORE || reads(b, &b->held[dtype], target)) && !release(b, dtype))
            return false;
    return true;
}

static bool hold(bundler *b, dg_value value) {
    const dg_node *node = dg_node_at(b->from, value);
    held_nodes *held = &b->held[node->layout.dtype];
    if (node->op != DG_OP_VIEW) {
        if (held->num_steps == DG_MAX_BUNDLED && !release(b, node->layout.dtype))
            return false;
        held->steps[held->num_steps++] = value;
    }
    b->nodes[value].is_held = true;
    return DG_APPEND(held->nodes, value) || !DG_OUT_OF_MEMORY(&b->to->error);
}

static bool add_or_hold(bundler *b, dg_value value) {
    const dg_node *node = dg_node_at(b->from, value);
    if (node->op == DG_OP_VIEW && b->nodes[node->inputs[0]].is_held)
        return hold(b, value);
    const bool writes = node->op == DG_OP_UPDATE || node->op == DG_OP_PUT || node->op == DG_OP_STORE;
    if (!release_operands(b, node) || (writes && !release_before_write(b, node)))
        return false;
    if (may_be_bundled(b, value))
        return hold(b, value);
    return (b->nodes[value].value = add_node(b, value)) != DG_NO_VALUE;
}

/* Whatever is still held at the end is unused. */
static bool add_all(bundler *b) {
    const dg_value last_fallible = dg_last_fallible(b->from);
    for (dg_value value = 0; value < b->from->nodes.count; value++) {
        const dg_node *node = dg_node_at(b->from, value);
        b->nodes[value].bundle = DG_NO_VALUE;
        if (node->op == DG_OP_OUTPUT || node->op == DG_OP_UPDATE || node->op == DG_OP_PUT)
            b->nodes[dg_graph_root(b->from, node->inputs[0])].needs_own_buffer = true;
        if (dg_replaces_input(b->from, node) && node->inputs[1] > last_fallible && dg_numel(&node->view) > 1)
            b->nodes[node->inputs[1]].needs_own_buffer = true;
    }
    for (dg_value value = 0; value < b->from->nodes.count; value++)
        if (!add_or_hold(b, value))
            return false;
    return true;
}

dg_status dg_bundle(dg_graph *graph, dg_error *error) {
    dg_graph to = dg_empty_like(graph);
    bundler b = {.from = graph, .to = &to, .nodes = dg_zeroed(graph->nodes.count, sizeof(placement))};
    dg_status status = b.nodes ? DG_OK : DG_OUT_OF_MEMORY(error);
    if (status == DG_OK && !add_all(&b)) {
        *error = to.error;
        status = error->status;
    }
    free(b.nodes);
    for (dg_dtype dtype = 0; dtype < DG_NUM_DTYPES; dtype++)
        free(b.held[dtype].nodes.items);
    dg_graph_clear(status == DG_OK ? graph : &to);
    if (status == DG_OK)
        *graph = to;
    return status;
}
