/* cuDNN's handle, and the execution of a plan. */
#include "cudnn_descriptors.h"
#include "stream.h"

enum { WORKSPACE_ALIGNMENT = 16 };

size_t cudnnGetVersion(void) {
    return real_cudnn()->cudnnGetVersion();
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
    return real_cudnn()->cudnnGetErrorString(status);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    ENTER();
    CUcontext context;
    if (working_context(&context) || forbid_during_capture())
        return CUDNN_STATUS_NOT_INITIALIZED;
    *handle = allocate(sizeof **handle);
    (*handle)->context = context;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t check_cudnn_handle(cudnnHandle_t handle) {
    if (!handle)
        return REFUSE(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "the handle is NULL");
    return check_owner(handle->context, "a handle") ? CUDNN_STATUS_BAD_PARAM : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
    ENTER();
    TRY(check_cudnn_handle(handle));
    if (find_stream(&streamId))
        return CUDNN_STATUS_BAD_PARAM_STREAM_MISMATCH;
    handle->stream = streamId;
    return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t check_finalised(const wrapper *self, cudnnBackendDescriptorType_t type,
                                     const char *name) {
    if (!self || self->type != type || !self->finalised)
        return REFUSE(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "it takes a finalised %s", name);
    return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t bind_tensor(const variant_pack *pack, const tensor_layout *layout,
                                 CUdeviceptr *address) {
    for (int64_t i = 0; i < pack->num_ids && i < pack->num_pointers; i++) {
        if (pack->ids[i] != layout->id)
            continue;
        *address = pack->pointers[i];
        if (*address % layout->alignment || *address % format_size(layout->format))
            return REFUSE(CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER,
                          "tensor %ld is not aligned to the %ld bytes declared", layout->id,
                          layout->alignment);
        return CUDNN_STATUS_SUCCESS;
    }
    return REFUSE(CUDNN_STATUS_BAD_PARAM, "the variant pack lacks tensor %ld", layout->id);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
    ENTER();
    const wrapper *plan = (const wrapper *)executionPlan, *variant = (const wrapper *)variantPack;
    TRY(check_cudnn_handle(handle));
    TRY(check_finalised(plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, "plan"));
    TRY(check_finalised(variant, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, "variant pack"));
    CUstream stream = handle->stream;
    if (check_owner(plan->context, "a plan") || resolve_stream(&stream))
        return CUDNN_STATUS_EXECUTION_FAILED;
    convolution_job job = {plan->problem, .workspace = variant->pack.workspace, plan->workspace_bytes};
    for (int i = 0; i < NUM_TENSORS; i++) {
        tensor_layout *layout = &job.problem.layouts[i];
        TRY(bind_tensor(&variant->pack, layout, &job.tensors[i]));
        if (i != TENSOR_Y && layout->format == FORMAT_FLOAT && plan->notes.rounds_inputs)
            layout->format = FORMAT_TF32;
    }
    if (job.tensors[TENSOR_Y] == job.tensors[TENSOR_X] || job.tensors[TENSOR_Y] == job.tensors[TENSOR_W])
        return REFUSE(CUDNN_STATUS_BAD_PARAM, "the output is also an input");
    if (job.workspace_bytes && (!job.workspace || job.workspace % WORKSPACE_ALIGNMENT))
        return REFUSE(CUDNN_STATUS_BAD_PARAM, "the plan needs a workspace of %zu bytes, aligned to %d",
                      job.workspace_bytes, WORKSPACE_ALIGNMENT);
    submit(stream, run_convolution, &job, sizeof job);
    return CUDNN_STATUS_SUCCESS;
}
