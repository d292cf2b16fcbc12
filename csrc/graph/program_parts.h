/* Between a program's own files. */
#ifndef DG_GRAPH_PROGRAM_PARTS_H
#define DG_GRAPH_PROGRAM_PARTS_H

#include "graph/program.h"

/* program_run.c: launches steps `first` to `end`, one by one. */
dg_status dg_run_steps(const dg_program *program, const dg_binding *binding, int64_t first, int64_t end,
                       dg_error *error);
/* The same, outside a capture. If a step fails, the puts that the run has made into inputs are undone. */
dg_status dg_run_or_undo(const dg_program *program, const dg_binding *binding, int64_t first, int64_t end,
                         dg_error *error);

/* anchors.c */
/* Lists the arguments and write-backs of an optimised graph. Anchors are 0 until they are placed. */
dg_status dg_find_arguments(dg_program *program, const dg_region *regions, dg_error *error);
/* Lays the anchors behind the temporaries and, on a device, points the operands at them. */
dg_status dg_place_anchors(dg_program *program, int64_t num_inputs, dg_error *error);
dg_status dg_copy_in(const dg_program *program, const dg_binding *binding, dg_error *error);
dg_status dg_copy_out(const dg_program *program, const dg_binding *binding, dg_error *error);

/* captures.c */
dg_captures *dg_captures_new(void);
void dg_captures_free(dg_captures *captures);
/* Runs all the steps, as captured graphs where there are any for these addresses. */
dg_status dg_run_captured(const dg_program *program, const dg_binding *binding, dg_error *error);

#endif
