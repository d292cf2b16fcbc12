/* The passes. Each rebuilds the graph node by node, so new nodes land in a valid order by themselves. */
#ifndef DG_GRAPH_PASSES_PASSES_H
#define DG_GRAPH_PASSES_PASSES_H

#include "graph/questions.h"

/* Runs all but the last, and verifies the graph after each. These learn about layouts only by asking. */
dg_status dg_place_graph(dg_graph *graph, dg_error *error);
/* Runs them all, or only the last on a graph that is placed. */
dg_status dg_optimize(dg_graph *graph, dg_error *error);

/* Runs only the passes that leave layouts and kernels open. */
dg_status dg_optimize_values(dg_graph *graph, dg_error *error);

typedef dg_status dg_pass(dg_graph *graph, dg_error *error);
dg_pass dg_fold_constants, dg_find_norms, dg_simplify, dg_read_weights_uncast, dg_merge_common,
    dg_merge_literals, dg_drop_dead, dg_choose_between_halves, dg_sink_checks, dg_choose_layouts, dg_fuse,
    dg_bundle;

/* ---- Reading a graph ---- */

/* Whether elementwise ops can be fused behind this one. */
static inline bool dg_leads_chain(dg_op op) {
    return dg_is_elementwise(op) || (dg_ops[op].flags & DG_EPILOGUE);
}

bool dg_has_op(const dg_graph *graph, dg_op op);
/* How many times each node is an operand, for the caller to free. NULL if memory ran out. */
int *dg_count_uses(const dg_graph *graph);
/* Marks the nodes that an effect depends on, or a node that is marked already. */
void dg_mark_live(const dg_graph *graph, bool *live);
/* True of a view that picks every element of its input, in order. */
bool dg_is_reshape(const dg_graph *graph, const dg_node *node);
/* True of a constant with one element, and of its views. Sets `number` to that element. */
bool dg_is_literal(const dg_graph *graph, dg_value value, double *number);

/* The last node at which a run can stop: a check, a foreign step or an op that can fail. -1 if none. */
dg_value dg_last_fallible(const dg_graph *graph);
/* True of a store to all of its input. An elementwise op that comes after the last fallible node may then
 * compute the value there, as an optimizer's updates do. */
bool dg_replaces_input(const dg_graph *graph, const dg_node *node);

/* ---- Rewriting it ---- */

/* A graph with no nodes, to rebuild `graph` in. */
dg_graph dg_empty_like(const dg_graph *graph);

/* What a rule returns for a node that nothing will use. */
enum { DG_DROPPED = DG_ABSENT };

typedef struct {
    const dg_graph *from;
    dg_graph *to;
    const dg_value *renamed; /* the values in `to` of the nodes so far */
    dg_value position;       /* in `from`, of the node at hand */
    void *context;
} dg_rewriter;

/* Gives the value in `to` that stands for `node`: a copy, free to change, whose inputs are already in `to`.
 */
typedef dg_value dg_rule(const dg_rewriter *rewriter, dg_node *node);

/* Rebuilds the graph by applying the rule to each node. On failure the graph is unchanged. */
dg_status dg_rewrite(dg_graph *graph, dg_rule *rule, void *context, dg_error *error);
/* Fills `result`, for the caller to clear, unless it fails. */
dg_status dg_rewrite_into(const dg_graph *graph, dg_rule *rule, void *context, dg_graph *result,
                          dg_error *error);

#endif
