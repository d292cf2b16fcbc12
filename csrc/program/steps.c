/* Launches a program's steps one by one: into a capture, for real, or timed. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "ops/transfer.h"
#include "program/parts.h"

enum { FEW_OPERANDS = 32 };

static char *address_of(const dg_program *program, const dg_binding *binding, const dg_operand *operand) {
    switch (operand->space) {
    case DG_IN_ARENA:
        return binding->arena + operand->offset;
    case DG_IN_INPUT:
        return binding->inputs[operand->index] + operand->offset;
    case DG_IN_OUTPUT:
        return binding->outputs[operand->index] + operand->offset;
    case DG_IN_HELD:
        return binding->held[operand->index] ? binding->held[operand->index]->data + operand->offset : NULL;
    default:
        if (program->constants)
            return program->constants->data + operand->offset;
        return dg_node_at(&program->graph, (dg_value)operand->index)->constant->data + operand->offset;
    }
}

static dg_status run_check(const dg_graph *graph, const dg_node *check, char *address, dg_error *error) {
    const dg_layout bytes = dg_flat(DG_UINT8, dg_bytes(&check->layout));
    dg_storage stand_in;
    const dg_tensor value = dg_borrow(&stand_in, graph->backend, address, &bytes);
    dg_tensor seen = {.layout = bytes};
    DG_TRY(dg_transfer_new(graph->backend->host, &seen, &value, error));
    const char *expected = dg_node_at(graph, check->inputs[1])->constant->data;
    const bool same = memcmp(seen.storage->data, expected, (size_t)bytes.shape[0]) == 0;
    dg_storage_release(seen.storage);
    return same ? DG_OK
                : DG_FAIL(error, DG_MISMATCH, "a value that the target reads on the host has changed");
}

static dg_status run_step(const dg_program *program, const dg_binding *binding, const dg_program_step *step,
                          char **addresses, dg_error *error) {
    const dg_graph *graph = &program->graph;
    for (int j = 0; j < step->num_operands; j++)
        addresses[j] = address_of(program, binding, &program->operands.items[step->first_operand + j]);
    char *const *results = addresses + step->num_inputs;
    if (step->kernel)
        return graph->backend->launch(step->kernel, addresses, results[0], results[1], error);
    const dg_node *node = dg_node_at(graph, step->node);
    return node->op == DG_OP_CHECK ? run_check(graph, node, addresses[0], error)
                                   : binding->foreign->run(binding->context, step, addresses, binding->held);
}

void dg_release_held(dg_storage **held, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        dg_storage_release(held[i]);
        held[i] = NULL;
    }
}

/* The step is only queued, but whoever gets that memory next will queue behind it. */
static void release_after(const dg_program *program, const dg_binding *binding, const dg_program_step *step) {
    for (int j = 0; program->num_held && j < step->num_operands; j++) {
        const dg_operand *operand = &program->operands.items[step->first_operand + j];
        if (operand->releases)
            dg_release_held(&binding->held[operand->index], 1);
    }
}

/* `*last` is when it was last asked, or 0. */
static bool is_told_to_stop(const dg_binding *binding, int64_t *last) {
    enum { MILLISECONDS_BETWEEN_ASKING = 50 };
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
    *last = *last ? *last : now;
    if (now - *last < MILLISECONDS_BETWEEN_ASKING)
        return false;
    *last = now;
    return binding->should_stop(binding->context);
}

/* Leaves `*next` at the step that failed. */
static dg_status run_from(const dg_program *program, const dg_binding *binding, int64_t *next, int64_t end,
                          bool capturing, dg_error *error) {
    char *few[FEW_OPERANDS] = {0};
    char **addresses =
        program->widest_step <= FEW_OPERANDS ? few : dg_zeroed(program->widest_step, sizeof(char *));
    dg_status status = addresses ? DG_OK : DG_OUT_OF_MEMORY(error);
    const bool may_stop = binding->should_stop && dg_is_host(program->graph.backend);
    for (int64_t asked = 0; status == DG_OK && *next < end; *next += status == DG_OK) {
        const dg_program_step *step = &program->steps.items[*next];
        if (may_stop && *next < program->stoppable && is_told_to_stop(binding, &asked))
            status = DG_CALLBACK;
        else if (!(capturing && step->only_uncaptured))
            status = run_step(program, binding, step, addresses, error);
        release_after(program, binding, step);
    }
    if (addresses != few)
        free(addresses);
    return status;
}

dg_status dg_enqueue_steps(const dg_program *program, const dg_binding *binding, int64_t first, int64_t end,
                           dg_error *error) {
    return run_from(program, binding, &first, end, true, error);
}

void dg_undo_writes(const dg_program *program, const dg_binding *binding, int64_t failed) {
    char *addresses[FEW_OPERANDS] = {0};
    dg_error ignored; /* these repeat launches that have just worked */
    for (int64_t i = program->run_length; i < program->steps.count; i++)
        if (program->steps.items[i].node < program->steps.items[failed].node)
            (void)run_step(program, binding, &program->steps.items[i], addresses, &ignored);
}

dg_status dg_run_or_undo(const dg_program *program, const dg_binding *binding, int64_t first, int64_t end,
                         dg_error *error) {
    const dg_status status = run_from(program, binding, &first, end, false, error);
    if (status != DG_OK && first < end)
        dg_undo_writes(program, binding, first);
    return status;
}

static _Thread_local bool times_steps;

bool dg_times_steps(void) {
    return times_steps;
}

bool dg_time_steps(bool wanted) {
    const bool before = times_steps;
    times_steps = wanted;
    return before;
}

static dg_status time_when_idle(const dg_backend *device, const dg_binding *binding, double *seconds,
                                dg_error *error) {
    char byte = 0;
    if (!dg_is_host(device))
        DG_TRY(device->download(device, (dg_run_of_bytes){&byte, binding->arena, 1}, error));
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *seconds = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
    return DG_OK;
}

static dg_status run_timed(const dg_program *program, const dg_binding *binding, dg_error *error) {
    double start = 0, end = 0;
    DG_TRY(time_when_idle(program->graph.backend, binding, &start, error));
    for (int64_t i = 0; i < program->run_length; i++, start = end) {
        DG_TRY(dg_run_or_undo(program, binding, i, i + 1, error));
        DG_TRY(time_when_idle(program->graph.backend, binding, &end, error));
        dg_program_step *step = &program->steps.items[i];
        if (step->seconds == 0 || end - start < step->seconds)
            step->seconds = end - start;
    }
    return DG_OK;
}

dg_status dg_run_one_by_one(const dg_program *program, const dg_binding *binding, dg_error *error) {
    return times_steps ? run_timed(program, binding, error)
                       : dg_run_or_undo(program, binding, 0, program->run_length, error);
}

dg_status dg_run_uncaptured(const dg_program *program, const dg_binding *binding, dg_error *error) {
    dg_binding holding = *binding;
    if (!(holding.held = dg_zeroed(program->num_held, sizeof *holding.held)))
        return DG_OUT_OF_MEMORY(error);
    dg_status status = dg_run_one_by_one(program, &holding, error);
    if (status == DG_OK)
        status = dg_copy_out(program, &holding, error);
    dg_release_held(holding.held, program->num_held);
    free(holding.held);
    return status;
}
