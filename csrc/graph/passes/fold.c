/* Computes, once, whatever depends on literals alone. Views of constants stay views, so a broadcast costs
 * no memory. Weights are inputs, and are never folded. */
#include <stdlib.h>

#include "graph/passes/passes.h"

/* Past this many bytes of results, intermediate ones included, the rest is left to run on each call. */
#define BUDGET (INT64_C(256) << 20)

/* Borrows the data of a constant or of a view of one. */
static bool as_tensor(const dg_graph *graph, dg_value value, dg_tensor *tensor) {
    const dg_node *node = dg_node_at(graph, value);
    const dg_node *base = node->op == DG_OP_VIEW ? dg_node_at(graph, node->inputs[0]) : node;
    *tensor = (dg_tensor){.storage = base->constant, .layout = node == base ? node->layout : node->view};
    return base->op == DG_OP_CONSTANT;
}

static dg_status evaluate(const dg_node *node, const dg_tensor *inputs, const dg_tensor *result,
                          dg_error *error) {
    const dg_attrs copy = {.dtype = node->layout.dtype};
    if (node->op != DG_OP_UPDATE)
        return dg_run_op(node->op, &node->attrs, node->num_inputs, inputs, result, error);
    DG_TRY(dg_run_op(DG_OP_CAST, &copy, 1, &inputs[0], result, error));
    return dg_run_op(DG_OP_CAST, &copy, 1, &inputs[1],
                     &(dg_tensor){.storage = result->storage, .layout = node->view}, error);
}

static dg_value fold(dg_graph *graph, const dg_node *node, int64_t *spent) {
    dg_tensor *inputs = dg_zeroed(node->num_inputs, sizeof *inputs);
    dg_tensor result = {.layout = dg_row_major(&node->layout)};
    bool foldable = inputs && *spent + dg_bytes(&result.layout) <= BUDGET;
    for (int i = 0; foldable && i < node->num_inputs; i++)
        foldable = as_tensor(graph, node->inputs[i], &inputs[i]);
    dg_value value = DG_NO_VALUE;
    if (!foldable) {
        value = dg_graph_add(graph, node);
    } else if (dg_allocate(graph->backend->host, &result, &graph->error) == DG_OK &&
               evaluate(node, inputs, &result, &graph->error) == DG_OK) {
        *spent += result.storage->bytes;
        value = dg_graph_constant(graph, &result);
    }
    dg_storage_release(result.storage);
    free(inputs);
    return value;
}

static dg_value fold_node(const dg_rewriter *rewriter, dg_node *node) {
    dg_graph *graph = rewriter->to;
    if (node->op == DG_OP_CHECK && dg_node_at(graph, node->inputs[0])->from_literals)
        return DG_DROPPED;
    if (node->op == DG_OP_DETACH && node->from_literals)
        return node->inputs[0];
    if (!node->from_literals || node->op == DG_OP_CONSTANT || node->op == DG_OP_ARRANGE ||
        node->op == DG_OP_SNAPSHOT)
        return dg_graph_add(graph, node);
    if (node->op != DG_OP_VIEW)
        return fold(graph, node, rewriter->context);
    const dg_node *base = dg_node_at(graph, node->inputs[0]);
    dg_value value = node->inputs[0];
    if (base->op == DG_OP_VIEW) { /* two views that do not join: the inner one has to exist */
        const dg_node copy = {.op = DG_OP_CAST,
                              .num_inputs = 1,
                              .inputs = node->inputs,
                              .attrs = {.dtype = base->layout.dtype},
                              .layout = base->layout};
        value = fold(graph, &copy, rewriter->context);
    }
    return dg_graph_view(graph, value, &node->view);
}

dg_status dg_fold_constants(dg_graph *graph, dg_error *error) {
    int64_t spent = 0;
    return dg_rewrite(graph, fold_node, &spent, error);
}
