#include "ops/step.h"

#include <inttypes.h>
#include <stdlib.h>

dg_chain dg_chain_of(dg_op op, dg_dtype dtype) {
    return (dg_chain){dg_ops[op].arity, 1, {{(uint8_t)op, (uint8_t)dtype, {0, 1, 2}}}};
}

dg_dtype dg_link_result(const dg_link *link) {
    return dg_ops[link->op].flags & DG_COMPARES ? DG_BOOL : (dg_dtype)link->dtype;
}

int dg_step_own_inputs(const dg_step *step) {
    if (!step->chain || step->op == DG_OP_FUSED)
        return step->num_inputs;
    return step->num_inputs - (step->chain->num_inputs - 1);
}

dg_status dg_allocate(const dg_backend *backend, dg_tensor *tensor, dg_error *error) {
    const int64_t bytes = dg_bytes(&tensor->layout);
    void *memory = backend->alloc(bytes);
    tensor->layout.offset = 0;
    tensor->storage = memory ? dg_storage_wrap(backend, memory, bytes, backend->release, memory) : NULL;
    if (!tensor->storage)
        return DG_FAIL(error, DG_NO_MEMORY, "cannot allocate %" PRId64 " bytes for a %s tensor of shape %s",
                       bytes, dg_dtype_name(tensor->layout.dtype), dg_shape_text(&tensor->layout).text);
    return DG_OK;
}

static dg_status launch_once(const dg_backend *backend, const dg_step *step, char *const *inputs,
                             char *output, dg_error *error) {
    dg_kernel *kernel = NULL;
    DG_TRY(backend->prepare(step, &kernel, error));
    char *scratch = kernel->scratch_bytes ? backend->alloc(kernel->scratch_bytes) : NULL;
    const dg_status status =
        kernel->scratch_bytes && !scratch
            ? DG_FAIL(error, DG_NO_MEMORY, "%s: cannot allocate %" PRId64 " bytes of working memory",
                      dg_ops[step->op].name, kernel->scratch_bytes)
            : backend->launch(kernel, inputs, output, scratch, error);
    backend->release(scratch);
    backend->free_kernel(kernel);
    return status;
}

dg_status dg_run_op(dg_op op, const dg_attrs *attrs, int count, const dg_tensor *inputs,
                    const dg_tensor *output, dg_error *error) {
    if (dg_numel(&output->layout) == 0)
        return DG_OK;
    dg_layout *layouts = malloc((size_t)count * (sizeof(dg_layout) + sizeof(char *)));
    if (!layouts)
        return DG_OUT_OF_MEMORY(error);
    char **addresses = (char **)(layouts + count);
    for (int i = 0; i < count; i++) {
        layouts[i] = inputs[i].layout;
        addresses[i] = dg_tensor_data(&inputs[i]);
    }
    const dg_step step = {op, *attrs, NULL, count, layouts, output->layout};
    const dg_status status =
        launch_once(output->storage->backend, &step, addresses, dg_tensor_data(output), error);
    free(layouts);
    return status;
}
