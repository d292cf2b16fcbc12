/* Groups the ops that have derivatives, so that each group could run, and be differentiated, as one op.
 *
 * Ops that feed each other share a group unless that would make a cycle, as when a comparison lies between
 * them. Whatever comes from literals alone is in no group: each that uses it gets its own copy. */
#ifndef DG_GRAPH_SUBGRAPHS_H
#define DG_GRAPH_SUBGRAPHS_H

#include "graph/graph.h"

/* It may take the graph over. An input `carries` if its value does in the whole. */
typedef dg_status dg_subgraph_handler(void *context, dg_graph *subgraph, int64_t num_inputs, dg_error *error);

/* Handles, in the order of their first nodes, the groups with at least `threshold` ops that do work. */
dg_status dg_each_subgraph(const dg_graph *graph, int64_t threshold, dg_subgraph_handler *handler,
                           void *context, dg_error *error);

#endif
