#include "ops/step.h"

#include <stdlib.h>

dg_chain dg_chain_of(dg_op op, dg_dtype dtype) {
    return (dg_chain){dg_ops[op].arity, 1, {{(uint8_t)op, (uint8_t)dtype, {0, 1, 2}}}};
}

dg_dtype dg_link_operand(const dg_link *link, dg_dtype given) {
    const bool takes_wide = (dg_ops[link->op].flags & DG_WIDE_SCALAR) && dg_is_half(link->dtype);
    return takes_wide && dg_is_full_float(given) ? DG_FLOAT32 : link->dtype;
}

dg_dtype dg_link_result(const dg_link *link) {
    return dg_ops[link->op].flags & DG_COMPARES ? DG_BOOL : (dg_dtype)link->dtype;
}

int64_t dg_place_in_bundle(dg_dtype dtype, int64_t count, int64_t *end) {
    enum { DEVICE_ALIGNMENT = 256 };
    const int64_t offset = dg_round_up(*end, DEVICE_ALIGNMENT / dg_itemsize(dtype));
    *end = offset + count;
    return offset;
}

dg_dtype dg_step_own_dtype(const dg_step *step) {
    if (!step->chain)
        return step->output.dtype;
    if (step->inputs[0].dtype == DG_INT8)
        return DG_INT32;
    return step->attrs.widens ? DG_FLOAT32 : step->inputs[0].dtype;
}

int dg_step_own_inputs(const dg_step *step) {
    if (!step->chain || step->op == DG_OP_FUSED || step->op == DG_OP_BUNDLE)
        return step->num_inputs;
    return step->num_inputs - (step->chain->num_inputs - 1);
}

dg_status dg_allocate(const dg_backend *backend, dg_tensor *tensor, dg_error *error) {
    tensor->layout.offset = 0;
    tensor->storage = NULL;
    const dg_status status = backend->alloc(backend, dg_bytes(&tensor->layout), &tensor->storage, error);
    if (status == DG_NO_MEMORY)
        dg_error_add(error, ", for a %s tensor of shape %s", dg_dtype_name(tensor->layout.dtype),
                     dg_shape_text(&tensor->layout).text);
    return status;
}

static dg_status launch_once(const dg_backend *backend, const dg_step *step, char *const *inputs,
                             char *output, dg_error *error) {
    dg_kernel *kernel = NULL;
    dg_storage *scratch = NULL;
    DG_TRY(backend->prepare(backend, step, &kernel, error));
    dg_status status = backend->load ? backend->load(backend, 1, &kernel, error) : DG_OK;
    if (status == DG_OK && kernel->scratch_bytes &&
        (status = backend->alloc(backend, kernel->scratch_bytes, &scratch, error)) == DG_NO_MEMORY)
        dg_error_add(error, ", for %s to work in", dg_ops[step->op].name);
    if (status == DG_OK)
        status = backend->launch(kernel, inputs, output, scratch ? scratch->data : NULL, error);
    dg_storage_release(scratch);
    backend->free_kernel(kernel);
    return status;
}

dg_status dg_run_op(dg_op op, const dg_attrs *attrs, int count, const dg_tensor *inputs,
                    const dg_tensor *output, dg_error *error) {
    if (dg_numel(&output->layout) == 0)
        return DG_OK;
    dg_layout *layouts = malloc((size_t)(count + 1) * (sizeof(dg_layout) + sizeof(char *) + sizeof(bool)));
    if (!layouts)
        return DG_OUT_OF_MEMORY(error);
    char **addresses = (char **)(layouts + count + 1);
    bool *aligned = (bool *)(addresses + count + 1);
    for (int i = 0; i <= count; i++) {
        const dg_tensor *operand = i < count ? &inputs[i] : output;
        layouts[i] = operand->layout;
        addresses[i] = dg_tensor_data(operand);
        aligned[i] = dg_is_aligned((uintptr_t)addresses[i]);
    }
    const dg_step step = {op, *attrs, NULL, count, layouts, output->layout, aligned};
    const dg_status status = launch_once(output->storage->backend, &step, addresses, addresses[count], error);
    free(layouts);
    return status;
}
