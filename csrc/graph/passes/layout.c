/* Decides how every value lies in memory, turns views into strides, and adds a copy where that cannot be
 * done.
 *
 * Convolutions and pools give channels-last results and most other ops follow their operands, so a network
 * changes layout at its two ends only, whatever eager did in between. */
#include <stdlib.h>

#include "graph/passes/passes.h"

/* For each node of the new graph, whether its memory is already an output's. */
typedef DG_LIST(bool) claims;

typedef struct {
    claims claimed;
    dg_value *stores; /* for each node of the old graph, one that replaces an input with it, or 0 */
} placer;

static dg_value copy_as(dg_graph *graph, dg_value value, const dg_layout *layout) {
    return dg_graph_add(graph, &(dg_node){.op = DG_OP_CAST,
                                          .num_inputs = 1,
                                          .inputs = &value,
                                          .attrs = {.dtype = layout->dtype},
                                          .layout = *layout});
}

static dg_value place_view(dg_graph *graph, dg_node *node) {
    const dg_layout base = dg_node_at(graph, node->inputs[0])->layout;
    if (!dg_ask_compose(&base, &node->view, &node->layout)) {
        const dg_layout row_major = dg_ask_row_major(&base);
        node->inputs[0] = copy_as(graph, node->inputs[0], &row_major);
        dg_ask_compose(&row_major, &node->view, &node->layout);
    }
    return dg_graph_add(graph, node);
}

static dg_value place_update(dg_graph *graph, dg_node *node) {
    dg_layout unused;
    node->layout = dg_ask_dense_like(&dg_node_at(graph, node->inputs[0])->layout);
    if (!dg_ask_compose(&node->layout, &node->view, &unused))
        node->layout = dg_ask_row_major(&node->layout);
    return dg_graph_add(graph, node);
}

static dg_value arrange(dg_graph *graph, dg_value value, const dg_layout *wanted) {
    const dg_layout *actual = &dg_node_at(graph, value)->layout;
    const dg_layout dense = dg_ask_dense_like(wanted);
    return dg_ask_same_strides(actual, wanted) || dg_ask_same_strides(actual, &dense)
               ? value
               : copy_as(graph, value, &dense);
}

static dg_value snapshot(dg_graph *graph, dg_value value) {
    const dg_layout dense = dg_ask_dense_like(&dg_node_at(graph, value)->layout);
    const dg_op source = dg_node_at(graph, dg_graph_root(graph, value))->op;
    return source == DG_OP_INPUT || source == DG_OP_UPDATE /* may come to lie in one */ ? copy_as(graph,
                                                                                                  value,
                                                                                                  &dense)
                                                                                        : value;
}

/* The kernel that computes an output writes straight into it if it can. Otherwise the output is a copy. */
static dg_value place_output(dg_graph *graph, dg_node *node, claims *claimed) {
    while (claimed->count <= graph->nodes.count) { /* the copy's too */
        if (!DG_APPEND(*claimed, false)) {
            (void)DG_OUT_OF_MEMORY(&graph->error);
            return DG_NO_VALUE;
        }
    }
    if (node->attrs.any_order)
        node->view = dg_ask_dense_like(&dg_node_at(graph, node->inputs[0])->layout);
    node->view = dg_ask_at_start(&node->view);
    dg_value root = dg_graph_root(graph, node->inputs[0]);
    const dg_node *source = dg_node_at(graph, root);
    if (source->op == DG_OP_INPUT || source->op == DG_OP_CONSTANT || claimed->items[root] ||
        !dg_ask_as_many(&source->layout, &node->view) ||
        !dg_ask_same_strides(&dg_node_at(graph, node->inputs[0])->layout, &node->view)) {
        const dg_layout wanted = dg_ask_dense_like(&node->view);
        root = node->inputs[0] = copy_as(graph, node->inputs[0], &wanted);
    }
    if (root != DG_NO_VALUE)
        claimed->items[root] = true;
    return dg_graph_add(graph, node);
}

static dg_value place_computation(dg_graph *graph, dg_node *node) {
    const dg_family family = dg_ops[node->op].family;
    if (family == DG_FAMILY_CONV || family == DG_FAMILY_POOL) {
        node->layout = dg_ask_channels_last(&node->layout);
        return dg_graph_add(graph, node);
    }
    dg_layout *inputs = dg_graph_layouts(graph, node->num_inputs, node->inputs);
    if (!inputs) {
        (void)DG_OUT_OF_MEMORY(&graph->error);
        return DG_NO_VALUE;
    }
    /* The newest computed operand leads, since it is the one that this op may be fused behind. */
    for (int i = 0, leader = -1; family == DG_FAMILY_ELEMENTWISE && i < node->num_inputs; i++) {
        const dg_node *operand = dg_node_at(graph, node->inputs[i]);
        if (operand->op != DG_OP_VIEW && operand->op != DG_OP_CONSTANT && node->inputs[i] > leader &&
            dg_ask_same_shape(&operand->layout, &node->layout)) {
            leader = node->inputs[i];
            inputs[0] = operand->layout;
        }
    }
    inputs[node->num_inputs] = node->layout;
    dg_ask_follow_operands(node->op, node->num_inputs + 1, inputs);
    node->layout = inputs[node->num_inputs];
    free(inputs);
    return dg_graph_add(graph, node);
}

static dg_value place_node(const dg_rewriter *rewriter, dg_node *node) {
    dg_graph *graph = rewriter->to;
    placer *p = rewriter->context;
    if (p->stores[rewriter->position]) {
        node->layout = dg_ask_at_start(&dg_node_at(rewriter->from, p->stores[rewriter->position])->view);
        return dg_graph_add(graph, node);
    }
    switch (node->op) {
    case DG_OP_VIEW:
        return place_view(graph, node);
    case DG_OP_UPDATE:
        return place_update(graph, node);
    case DG_OP_DETACH:
        return node->inputs[0];
    case DG_OP_ARRANGE:
        return arrange(graph, node->inputs[0], &node->view);
    case DG_OP_SNAPSHOT:
        return snapshot(graph, node->inputs[0]);
    case DG_OP_OUTPUT:
        return place_output(graph, node, &p->claimed);
    default:
        return dg_ops[node->op].family == DG_FAMILY_STRUCTURE ? dg_graph_add(graph, node)
                                                              : place_computation(graph, node);
    }
}

/* A value that is to be computed where it is stored has to lie as it does there. */
static void find_stores(const dg_graph *graph, dg_value *stores) {
    const dg_value last_fallible = dg_last_fallible(graph);
    for (dg_value value = last_fallible + 1; value < graph->nodes.count; value++) {
        const dg_node *store = dg_node_at(graph, value);
        if (!dg_replaces_input(graph, store))
            continue;
        dg_value stored = store->inputs[1];
        if (dg_node_at(graph, stored)->op == DG_OP_SNAPSHOT)
            stored = dg_node_at(graph, stored)->inputs[0];
        if (stored > last_fallible && dg_is_elementwise(dg_node_at(graph, stored)->op))
            stores[stored] = value;
    }
}

dg_status dg_choose_layouts(dg_graph *graph, dg_error *error) {
    placer p = {.stores = dg_zeroed(graph->nodes.count, sizeof(dg_value))};
    if (!p.stores)
        return DG_OUT_OF_MEMORY(error);
    find_stores(graph, p.stores);
    const dg_status status = dg_rewrite(graph, place_node, &p, error);
    free(p.claimed.items);
    free(p.stores);
    graph->placed = status == DG_OK;
    return status;
}
