/* Lets a product read a weight in the dtype that it is stored in, where the recording casts it first: as
 * autocast does with a float32 one, and a quantised layer with an int8 one. The kernel converts the few rows
 * at hand, so the cast's copy of the whole weight is never made. */
#include "graph/passes/passes.h"

/* Layers seldom put more views than this between a cast and its product. */
enum { MOST_VIEWS = 4 };

/* The same picks of the weight before its cast, or DG_DROPPED if `value` is not such a weight. */
static dg_value before_cast(dg_graph *graph, dg_value value, int views) {
    const dg_node node = *dg_node_at(graph, value);
    if (node.op == DG_OP_VIEW && views < MOST_VIEWS) {
        const dg_value base = before_cast(graph, node.inputs[0], views + 1);
        return base == DG_DROPPED ? base : dg_graph_view(graph, base, &node.view);
    }
    /* A cast of a computed value is better off in the epilogue of what computes it. */
    const bool casts_weight =
        node.op == DG_OP_CAST && dg_node_at(graph, dg_graph_root(graph, node.inputs[0]))->op == DG_OP_INPUT &&
        dg_product_converts(node.layout.dtype, dg_node_at(graph, node.inputs[0])->layout.dtype);
    return casts_weight ? node.inputs[0] : DG_DROPPED;
}

static dg_value convert_on_reading(const dg_rewriter *rewriter, dg_node *node) {
    const dg_value weight =
        dg_is_product(node->op) ? before_cast(rewriter->to, node->inputs[1], 0) : DG_DROPPED;
    if (weight != DG_DROPPED) {
        node->inputs[1] = weight;
        node->attrs.converts = true;
    }
    return dg_graph_add(rewriter->to, node);
}

dg_status dg_read_weights_uncast(dg_graph *graph, dg_error *error) {
    if (!dg_is_host(graph->backend) || !dg_has_op(graph, DG_OP_CAST))
        return DG_OK;
    return dg_rewrite(graph, convert_on_reading, NULL, error);
}
