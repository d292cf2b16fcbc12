/* Rewrites that keep every bit of every result. x + 0 is not one of them: it turns -0.0 into 0.0. */
#include "graph/passes/passes.h"

/* How many updates a read looks back through; keeps the pass linear. */
enum { LOOK_BACK = 64 };

/* A read of what was just written is that value, and a read of other elements need not wait for the write. */
static dg_value simplify_view(dg_graph *graph, dg_value base, const dg_layout *view) {
    for (int i = 0; i < LOOK_BACK && dg_node_at(graph, base)->op == DG_OP_UPDATE; i++) {
        const dg_node *update = dg_node_at(graph, base);
        if (update->view.offset == view->offset && dg_same_strides(&update->view, view))
            return update->inputs[1];
        if (!dg_disjoint(&update->layout, &update->view, view))
            break;
        base = update->inputs[0];
    }
    return dg_graph_view(graph, base, view);
}

static bool is_one(const dg_graph *graph, dg_value value) {
    const dg_node *root = dg_node_at(graph, dg_graph_root(graph, value));
    return root->op == DG_OP_CONSTANT && dg_numel(&root->layout) == 1 &&
           dg_scalar_real(dg_scalar_load(root->layout.dtype, root->constant->data)) == 1;
}

/* The operand that the node only passes on, or DG_NO_VALUE. */
static dg_value passed_operand(const dg_graph *graph, const dg_node *node) {
    const bool scales = node->op == DG_OP_MUL || node->op == DG_OP_DIV;
    if (node->op == DG_OP_CAST || (scales && is_one(graph, node->inputs[1])))
        return node->inputs[0];
    return node->op == DG_OP_MUL && is_one(graph, node->inputs[0]) ? node->inputs[1] : DG_NO_VALUE;
}

/* Whether `value` only reshapes or permutes something that elementwise ops could be fused behind. */
static bool hides_producer(const dg_graph *graph, dg_value value, const dg_layout *shape) {
    const dg_node *node = dg_node_at(graph, value);
    if (node->op != DG_OP_VIEW || !dg_same_shape(&node->layout, shape))
        return false;
    const dg_node *base = dg_node_at(graph, node->inputs[0]);
    return (dg_is_elementwise(base->op) || (dg_ops[base->op].flags & DG_EPILOGUE)) &&
           dg_numel(&base->layout) == dg_numel(shape) && dg_numel(shape) > 0 && dg_is_dense(&node->view);
}

/* op(view(p), x) becomes view(op(p, inverse_view(x))), which puts the op next to p. Gives DG_DROPPED if some
 * operand has no such view. */
static dg_value move_before_view(dg_graph *graph, const dg_node *node, dg_value through) {
    const dg_layout view = dg_node_at(graph, through)->view;
    const dg_layout shape = dg_row_major(&dg_node_at(graph, dg_node_at(graph, through)->inputs[0])->layout);
    int order[DG_MAX_RANK];
    dg_stride_order(&view, order);
    dg_value bases[3];
    dg_layout picks[3];
    for (int i = 0; i < node->num_inputs; i++) {
        const dg_node *operand = dg_node_at(graph, node->inputs[i]);
        bases[i] = operand->op == DG_OP_VIEW ? operand->inputs[0] : node->inputs[i];
        dg_broadcast(operand->op == DG_OP_VIEW ? &operand->view : &operand->layout, &view, &picks[i]);
        picks[i] = dg_permuted(&picks[i], order);
        if (!dg_compose(&picks[i], &shape, &picks[i]))
            return DG_DROPPED;
    }
    for (int i = 0; i < node->num_inputs; i++)
        bases[i] = dg_graph_view(graph, bases[i], &picks[i]);
    return dg_graph_view(graph, dg_graph_op(graph, node->op, &node->attrs, node->num_inputs, bases), &view);
}

static dg_value simplify_node(const dg_rewriter *rewriter, dg_node *node) {
    dg_graph *graph = rewriter->to;
    if (node->op == DG_OP_VIEW)
        return simplify_view(graph, node->inputs[0], &node->view);
    if (node->op == DG_OP_CAT && node->num_inputs == 1)
        return node->inputs[0];
    if (!dg_is_elementwise(node->op))
        return dg_graph_add(graph, node);
    const dg_value passed = passed_operand(graph, node);
    if (passed != DG_NO_VALUE && dg_node_at(graph, passed)->layout.dtype == node->layout.dtype)
        return dg_graph_conform(graph, passed, &node->layout);
    for (int i = 0; i < node->num_inputs; i++) {
        const dg_value moved = hides_producer(graph, node->inputs[i], &node->layout)
                                   ? move_before_view(graph, node, node->inputs[i])
                                   : DG_DROPPED;
        if (moved != DG_DROPPED)
            return moved;
    }
    return dg_graph_add(graph, node);
}

dg_status dg_simplify(dg_graph *graph, dg_error *error) {
    return dg_rewrite(graph, simplify_node, NULL, error);
}
