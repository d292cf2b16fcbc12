/* Rewrites that keep every bit of every result. x + 0 is one only for integers: it turns -0.0 into 0.0. */
#include <stdlib.h>

#include "graph/passes/passes.h"

/* How many updates a read looks back through; keeps the pass linear. */
enum { LOOK_BACK = 64 };

/* A value is sliced if some view takes only part of it. It then lies in memory, whatever else reads it. */
typedef struct {
    int *uses;        /* by node of the old graph */
    bool *was_sliced; /* the same */
    bool *is_stored;  /* the same: it is in a chain that gives an input its new value, and keeps its shape */
    DG_LIST(bool) is_sliced; /* by node of the new graph, up to the last that is */
} usage;

/* A read of what was just written is that value, and a read of other elements need not wait for the write. */
static dg_value simplify_view(dg_graph *graph, dg_value base, const dg_layout *view) {
    for (int i = 0; i < LOOK_BACK && dg_node_at(graph, base)->op == DG_OP_UPDATE; i++) {
        const dg_node *update = dg_node_at(graph, base);
        if (dg_ask_same_elements(&update->view, view))
            return update->inputs[1];
        if (!dg_ask_disjoint(&update->layout, &update->view, view))
            break;
        base = update->inputs[0];
    }
    return dg_graph_view(graph, base, view);
}

static bool equals(const dg_graph *graph, dg_value value, double wanted) {
    double number = 0;
    return dg_is_literal(graph, value, &number) && number == wanted;
}

/* What a cast converts, past a cast to float32 that it undoes. */
static dg_value cast_operand(const dg_graph *graph, const dg_node *cast) {
    const dg_node *wide = dg_node_at(graph, cast->inputs[0]);
    const bool undoes = wide->op == DG_OP_CAST && wide->layout.dtype == DG_FLOAT32 &&
                        dg_is_half(cast->layout.dtype) &&
                        dg_node_at(graph, wide->inputs[0])->layout.dtype == cast->layout.dtype;
    return undoes ? wide->inputs[0] : cast->inputs[0];
}

/* The operand that the node only passes on, or DG_NO_VALUE. */
static dg_value passed_operand(const dg_graph *graph, const dg_node *node) {
    const bool scales = node->op == DG_OP_MUL || node->op == DG_OP_DIV;
    const bool shifts =
        (node->op == DG_OP_ADD || node->op == DG_OP_SUB) && dg_kind_of(node->layout.dtype) == DG_INTEGERS;
    if (!scales && !shifts)
        return node->op == DG_OP_CAST ? cast_operand(graph, node) : DG_NO_VALUE;
    const double identity = scales ? 1 : 0;
    if (equals(graph, node->inputs[1], identity))
        return node->inputs[0];
    const bool commutes = node->op == DG_OP_MUL || node->op == DG_OP_ADD;
    return commutes && equals(graph, node->inputs[0], identity) ? node->inputs[1] : DG_NO_VALUE;
}

/* Whether `value` only reshapes or permutes something that elementwise ops could be fused behind. */
static bool hides_producer(const dg_graph *graph, const usage *u, dg_value value, const dg_layout *shape) {
    const dg_node *node = dg_node_at(graph, value);
    if (node->op != DG_OP_VIEW || !dg_ask_same_shape(&node->layout, shape) ||
        (node->inputs[0] < u->is_sliced.count && u->is_sliced.items[node->inputs[0]]))
        return false;
    const dg_node *base = dg_node_at(graph, node->inputs[0]);
    return dg_leads_chain(base->op) && dg_ask_as_many(&base->layout, shape) && !dg_ask_is_empty(shape) &&
           dg_ask_is_dense(&node->view);
}

/* The newest operand that `node` can be fused behind where it stands, or DG_NO_VALUE. */
static dg_value adjacent_producer(const dg_rewriter *rewriter, const dg_node *node) {
    const usage *u = rewriter->context;
    const dg_value *old_inputs = dg_node_at(rewriter->from, rewriter->position)->inputs;
    dg_value newest = DG_NO_VALUE;
    for (int i = 0; i < node->num_inputs; i++) {
        const dg_node *operand = dg_node_at(rewriter->to, node->inputs[i]);
        if (u->uses[old_inputs[i]] == 1 && dg_leads_chain(operand->op) &&
            dg_ask_same_shape(&operand->layout, &node->layout) && node->inputs[i] > newest)
            newest = node->inputs[i];
    }
    return newest;
}

/* op(view(p), x) becomes view(op(p, inverse_view(x))), which puts the op next to p. Gives DG_DROPPED if some
 * operand has no such view. */
static dg_value move_before_view(dg_graph *graph, const dg_node *node, dg_value through) {
    const dg_layout view = dg_node_at(graph, through)->view;
    const dg_layout shape =
        dg_ask_row_major(&dg_node_at(graph, dg_node_at(graph, through)->inputs[0])->layout);
    dg_value bases[3];
    dg_layout picks[3];
    for (int i = 0; i < node->num_inputs; i++) {
        const dg_node *operand = dg_node_at(graph, node->inputs[i]);
        bases[i] = operand->op == DG_OP_VIEW ? operand->inputs[0] : node->inputs[i];
        dg_ask_broadcast(operand->op == DG_OP_VIEW ? &operand->view : &operand->layout, &view, &picks[i]);
        picks[i] = dg_ask_in_order_of(&picks[i], &view);
        if (!dg_ask_compose(&picks[i], &shape, &picks[i]))
            return DG_DROPPED;
    }
    for (int i = 0; i < node->num_inputs; i++)
        bases[i] = dg_graph_view(graph, bases[i], &picks[i]);
    return dg_graph_view(graph, dg_graph_op(graph, node->op, &node->attrs, node->num_inputs, bases), &view);
}

static dg_value simplified(const dg_rewriter *rewriter, dg_node *node) {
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
    const usage *u = rewriter->context;
    const dg_value adjacent = adjacent_producer(rewriter, node);
    for (int i = 0; !u->is_stored[rewriter->position] && i < node->num_inputs; i++) {
        const dg_value operand = node->inputs[i];
        if (!hides_producer(graph, u, operand, &node->layout) || dg_graph_root(graph, operand) < adjacent)
            continue;
        const dg_value moved = move_before_view(graph, node, operand);
        if (moved != DG_DROPPED)
            return moved;
    }
    return dg_graph_add(graph, node);
}

static dg_value simplify_node(const dg_rewriter *rewriter, dg_node *node) {
    usage *u = rewriter->context;
    const dg_value value = simplified(rewriter, node);
    if (value == DG_NO_VALUE || !u->was_sliced[rewriter->position])
        return value;
    const dg_value root = dg_graph_root(rewriter->to, value);
    while (u->is_sliced.count <= root) {
        if (!DG_APPEND(u->is_sliced, false)) {
            (void)DG_OUT_OF_MEMORY(&rewriter->to->error);
            return DG_NO_VALUE;
        }
    }
    u->is_sliced.items[root] = true;
    return value;
}

static void find_usage(const dg_graph *graph, const usage *u) {
    const dg_value last_fallible = dg_last_fallible(graph);
    for (dg_value value = (dg_value)graph->nodes.count - 1; value >= 0; value--) {
        const dg_node *node = dg_node_at(graph, value);
        if (node->op == DG_OP_VIEW)
            u->was_sliced[node->inputs[0]] |=
                dg_ask_has_fewer(&node->view, &dg_node_at(graph, node->inputs[0])->layout);
        if (dg_replaces_input(graph, node))
            u->is_stored[node->inputs[1]] = true;
        const bool is_snapshot = node->op == DG_OP_SNAPSHOT;
        for (int i = 0;
             u->is_stored[value] && (is_snapshot || dg_is_elementwise(node->op)) && i < node->num_inputs; i++)
            u->is_stored[node->inputs[i]] |=
                node->inputs[i] > last_fallible && (is_snapshot || u->uses[node->inputs[i]] == 1);
    }
}

dg_status dg_simplify(dg_graph *graph, dg_error *error) {
    usage u = {.uses = dg_count_uses(graph),
               .was_sliced = dg_zeroed(graph->nodes.count, sizeof(bool)),
               .is_stored = dg_zeroed(graph->nodes.count, sizeof(bool))};
    const bool is_ready = u.uses && u.was_sliced && u.is_stored;
    if (is_ready)
        find_usage(graph, &u);
    const dg_status status = is_ready ? dg_rewrite(graph, simplify_node, &u, error) : DG_OUT_OF_MEMORY(error);
    free(u.is_stored);
    free(u.uses);
    free(u.was_sliced);
    free(u.is_sliced.items);
    return status;
}
