/* Runs a schedule: carries gradients along edges, and adds up those that meet. It never looks inside one. */
#ifndef DG_AUTOGRAD_ENGINE_H
#define DG_AUTOGRAD_ENGINE_H

#include "autograd/schedule.h"

/* A counted reference, or NULL for a gradient that is absent. */
typedef void *dg_gradient;

/* The functions that return false keep the details of the failure themselves. */
typedef struct {
    /* All of a node's gradients have arrived. It may replace them. */
    bool (*arrive)(void *context, dg_grad_node *node, dg_gradient *arrived);
    /* May replace those too. Fills `sent` for the wanted edges, in the form that each expects. */
    bool (*run)(void *context, dg_grad_node *node, dg_gradient *arrived, const bool *wanted,
                dg_gradient *sent);
    /* NULL on failure. */
    dg_gradient (*add)(dg_gradient a, dg_gradient b);
    void (*retain)(dg_gradient gradient);
    void (*release)(dg_gradient gradient);
} dg_engine;

/* Takes over `seeds`, one for each root. Gives each input's gradient in `found`, which the caller releases
 * even after a failure. DG_CALLBACK if one of the engine's functions failed. */
dg_status dg_run_schedule(const dg_schedule *schedule, const dg_engine *engine, void *context,
                          dg_gradient *seeds, dg_gradient *found, dg_error *error);

/* The innermost one that this thread is running, or NULL. */
const dg_schedule *dg_current_schedule(void);

#endif
