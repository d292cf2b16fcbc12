/* Splits a graph into a forward graph, which also returns what the derivative rules read, and backward
 * graphs.
 *
 * It saves what eager autograd would, except that a view is saved as its base and that no constant is: a
 * backward graph has its own node for each, over the same storage. */
#ifndef DG_GRAPH_DIFFERENTIATE_H
#define DG_GRAPH_DIFFERENTIATE_H

#include "graph/graph.h"

/* A tensor that requires grad, as picks from an input. */
typedef struct {
    int64_t input;
    dg_layout picks;
} dg_variable;

/* Start from a zeroed one with `variables` filled, and clear it in any case. */
typedef struct {
    DG_LIST(dg_variable) variables;
    dg_graph source; /* only the variables' inputs carry gradients in it */
    DG_LIST(dg_value) outputs;
    DG_LIST(dg_value) saved;
    DG_LIST(bool) by_reference; /* for each of those: it is an input, and forward does not return it */
} dg_differential;

/* `stable` says of each input whether backward can read it where it lies. It may be NULL. DG_BAD_VALUE, with
 * a clause about the traced function, if gradients cannot follow the graph. */
dg_status dg_differentiate(const dg_graph *graph, const bool *stable, dg_differential *d, dg_error *error);
void dg_differential_clear(dg_differential *d);

static inline bool dg_output_carries(const dg_differential *d, int64_t output) {
    return dg_node_at(&d->source, dg_node_at(&d->source, d->outputs.items[output])->inputs[0])->carries;
}

/* Whether gradients of the `given` outputs pass through this one's value, or -1 if memory ran out. */
int dg_output_is_reached(const dg_differential *d, const bool *given, int64_t output);

/* These two fill a graph for the caller to clear. With `any_order`, saved values lie as their kernels like.
 */
dg_status dg_forward_graph(const dg_differential *d, bool any_order, dg_graph *forward, dg_error *error);

typedef struct {
    const bool *given;        /* for each output: it has a gradient */
    const bool *wanted;       /* for each variable */
    const dg_layout *layouts; /* of each saved value, dense */
} dg_backward_case;

/* Its inputs are each output's gradient, row-major, and then the saved values. It has an output for each
 * wanted variable that a gradient reaches, with the variable's position as its `index`. */
dg_status dg_backward_graph(const dg_differential *d, const dg_backward_case *c, dg_graph *backward,
                            dg_error *error);

#endif
