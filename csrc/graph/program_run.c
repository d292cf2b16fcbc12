#include <stdlib.h>
#include <string.h>

#include "graph/program.h"

enum { FEW_OPERANDS = 32, CHECK_CHUNK = 256 };

static char *address_of(const dg_program *program, const dg_binding *binding, const dg_operand *operand) {
    switch (operand->space) {
    case DG_IN_ARENA:
        return binding->arena + operand->offset;
    case DG_IN_INPUT:
        return binding->inputs[operand->index] + operand->offset;
    case DG_IN_OUTPUT:
        return binding->outputs[operand->index] + operand->offset;
    default:
        return dg_node_at(&program->graph, (dg_value)operand->index)->constant->data + operand->offset;
    }
}

static dg_status run_check(const dg_backend *backend, int64_t bytes, char *const *addresses,
                           dg_error *error) {
    DG_TRY(backend->synchronize(error));
    for (int64_t done = 0; done < bytes; done += CHECK_CHUNK) {
        char copies[2][CHECK_CHUNK];
        const int64_t size = dg_min(CHECK_CHUNK, bytes - done);
        for (int i = 0; i < 2; i++)
            DG_TRY(backend->copy(copies[i], addresses[i] + done, size, error));
        if (memcmp(copies[0], copies[1], (size_t)size) != 0)
            return DG_FAIL(error, DG_MISMATCH, "a value that the target reads on the host has changed");
    }
    return DG_OK;
}

static dg_status run_steps(const dg_program *program, const dg_binding *binding, char **addresses,
                           dg_error *error) {
    const dg_graph *graph = &program->graph;
    for (int64_t i = 0; i < program->steps.count; i++) {
        const dg_program_step *step = &program->steps.items[i];
        for (int j = 0; j < step->num_operands; j++)
            addresses[j] = address_of(program, binding, &program->operands.items[step->first_operand + j]);
        char *const *results = addresses + step->num_inputs;
        if (step->kernel)
            DG_TRY(graph->backend->launch(step->kernel, addresses, results[0], results[1], error));
        else if (dg_node_at(graph, step->node)->op == DG_OP_CHECK)
            DG_TRY(run_check(graph->backend, dg_bytes(&dg_node_at(graph, step->node)->layout), addresses,
                             error));
        else
            DG_TRY(binding->run_foreign(binding->context, graph, step, addresses));
    }
    return DG_OK;
}

dg_status dg_program_run(const dg_program *program, const dg_binding *binding, dg_error *error) {
    char *few[FEW_OPERANDS] = {0};
    char **addresses =
        program->widest_step <= FEW_OPERANDS ? few : dg_zeroed(program->widest_step, sizeof(char *));
    if (!addresses)
        return DG_OUT_OF_MEMORY(error);
    const dg_status status = run_steps(program, binding, addresses, error);
    if (addresses != few)
        free(addresses);
    return status;
}
