/* On a device, moves each check down to the last place where it still comes in time: before a store, a
 * foreign step or an op that can fail. The steps that it passes are pure, so running them in vain harms
 * nothing, and the checks of one stretch then cost one wait and split no captured graph. */
#include "graph/passes/passes.h"

typedef struct {
    dg_value next; /* in the old graph, the first node that may be a check still held back */
} progress;

static bool needs_checks_done(const dg_node *node) {
    return node->op == DG_OP_STORE || node->op == DG_OP_FOREIGN || dg_may_fail(node->op, &node->attrs);
}

static bool add_held_checks(const dg_rewriter *rewriter, dg_value end) {
    for (progress *p = rewriter->context; p->next < end; p->next++) {
        dg_node check = *dg_node_at(rewriter->from, p->next);
        if (check.op != DG_OP_CHECK)
            continue;
        dg_value inputs[] = {rewriter->renamed[check.inputs[0]], rewriter->renamed[check.inputs[1]]};
        check.inputs = inputs;
        if (dg_graph_add(rewriter->to, &check) == DG_NO_VALUE)
            return false;
    }
    return true;
}

static dg_value hold_back_checks(const dg_rewriter *rewriter, dg_node *node) {
    if (needs_checks_done(node) && !add_held_checks(rewriter, rewriter->position))
        return DG_NO_VALUE;
    const dg_value value = node->op == DG_OP_CHECK ? DG_DROPPED : dg_graph_add(rewriter->to, node);
    const dg_value count = (dg_value)rewriter->from->nodes.count;
    return rewriter->position < count - 1 || add_held_checks(rewriter, count) ? value : DG_NO_VALUE;
}

dg_status dg_sink_checks(dg_graph *graph, dg_error *error) {
    progress p = {0};
    return dg_is_host(graph->backend) ? DG_OK : dg_rewrite(graph, hold_back_checks, &p, error);
}
