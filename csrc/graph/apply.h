/* The entry points of eager execution. Each validates, runs, and tells this thread's recorder.
 *
 * If an operand is symbolic nothing runs, and the result is symbolic too. A `result` is a new reference. */
#ifndef DG_GRAPH_APPLY_H
#define DG_GRAPH_APPLY_H

#include "ops/step.h"

dg_status dg_apply(dg_op op, const dg_attrs *attrs, int count, const dg_tensor *inputs, dg_tensor *result,
                   dg_error *error);

/* A new tensor on `device` with the dense `layout`, filled from `from`, which is cast and broadcast. */
dg_status dg_copy_as(const dg_tensor *from, const dg_backend *device, const dg_layout *layout,
                     dg_tensor *result, dg_error *error);

/* Writes `from`, cast and broadcast, into `to`. The two may overlap. `op` names the caller in messages. */
dg_status dg_copy_into(const char *op, const dg_tensor *to, const dg_tensor *from, dg_error *error);

/* A row-major copy for the host to read, and not to write. A recording will check these values. */
dg_status dg_read_on_host(const dg_tensor *tensor, dg_tensor *result, dg_error *error);

/* Gives `tensor` a storage with no memory, and hands over the reference. */
dg_status dg_make_symbolic(const dg_backend *backend, dg_tensor *tensor, dg_error *error);

#endif
