/* Every call goes to the real library first, so only attributes that it has accepted are recorded. Its
 * refusals are not violations: callers are meant to try configs until one finalises. */
#include "cudnn_descriptors.h"

#include <stdlib.h>
#include <string.h>

#include "stream.h"

static cudnnStatus_t check_present(const wrapper *self) {
    return self ? CUDNN_STATUS_SUCCESS : REFUSE(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "a descriptor is NULL");
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor) {
    ENTER();
    cudnnBackendDescriptor_t real;
    TRY(real_cudnn()->cudnnBackendCreateDescriptor(descriptorType, &real));
    wrapper *self = allocate(sizeof *self);
    *self = (wrapper){.type = descriptorType, .real = real, .problem.alpha = 1};
    *descriptor = (cudnnBackendDescriptor_t)self;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    ENTER();
    wrapper *self = (wrapper *)descriptor;
    TRY(check_present(self));
    const cudnnStatus_t status = real_cudnn()->cudnnBackendDestroyDescriptor(self->real);
    free(self);
    return status;
}

/* The real descriptors behind an array of ours, in an array that the caller frees. */
static cudnnStatus_t unwrap(wrapper *const *wrappers, int64_t count, cudnnBackendDescriptor_t **reals) {
    for (int64_t i = 0; i < count; i++)
        TRY(check_present(wrappers[i]));
    *reals = allocate(count * sizeof **reals);
    for (int64_t i = 0; i < count; i++)
        (*reals)[i] = wrappers[i]->real;
    return CUDNN_STATUS_SUCCESS;
}

static number_format format_of(cudnnDataType_t type) {
    switch (type) {
    case CUDNN_DATA_HALF:
        return FORMAT_HALF;
    case CUDNN_DATA_BFLOAT16:
        return FORMAT_BFLOAT;
    case CUDNN_DATA_FLOAT:
        return FORMAT_FLOAT;
    case CUDNN_DATA_DOUBLE:
        return FORMAT_DOUBLE;
    default:
        return FORMAT_NONE;
    }
}

static cudnnStatus_t keep(void *field, size_t capacity, const void *words, int64_t count) {
    if (count * sizeof(int64_t) > capacity)
        return REFUSE(CUDNN_STATUS_NOT_SUPPORTED, "%ld elements are more than is simulated", count);
    memcpy(field, words, count * sizeof(int64_t));
    return CUDNN_STATUS_SUCCESS;
}

/* For attributes that are 64-bit integers or pointers. */
#define KEEP(field) keep(&(field), sizeof(field), values, count)

static cudnnStatus_t record_values(wrapper *self, cudnnBackendAttributeName_t name,
                                   cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    const number_format scalar = type == CUDNN_TYPE_DOUBLE ? FORMAT_DOUBLE : FORMAT_FLOAT;
    switch (name) {
    case CUDNN_ATTR_TENSOR_DATA_TYPE:
        self->tensor.format = format_of(*(const cudnnDataType_t *)values);
        return self->tensor.format ? CUDNN_STATUS_SUCCESS
                                   : REFUSE(CUDNN_STATUS_NOT_SUPPORTED, "the data type is not simulated");
    case CUDNN_ATTR_TENSOR_DIMENSIONS:
        self->tensor.rank = count;
        return KEEP(self->tensor.sizes);
    case CUDNN_ATTR_TENSOR_STRIDES:
        return KEEP(self->tensor.strides);
    case CUDNN_ATTR_TENSOR_UNIQUE_ID:
        return KEEP(self->tensor.id);
    case CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT:
        return KEEP(self->tensor.alignment);
    case CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS:
        return KEEP(self->window.num_spatial);
    case CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES:
        return KEEP(self->window.strides);
    case CUDNN_ATTR_CONVOLUTION_DILATIONS:
        return KEEP(self->window.dilations);
    case CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS:
        return KEEP(self->window.padding_before);
    case CUDNN_ATTR_CONVOLUTION_CONV_MODE:
        self->window.flipped = *(const cudnnConvolutionMode_t *)values == CUDNN_CONVOLUTION;
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA:
        self->problem.alpha = load_number(scalar, values, 0);
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA:
        self->problem.beta = load_number(scalar, values, 0);
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS:
        self->pack.num_ids = count;
        return KEEP(self->pack.ids);
    case CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS:
        self->pack.num_pointers = count;
        return KEEP(self->pack.pointers);
    case CUDNN_ATTR_VARIANT_PACK_WORKSPACE:
        return KEEP(self->pack.workspace);
    case CUDNN_ATTR_CONVOLUTION_POST_PADDINGS: /* implied by the size of Y */
    case CUDNN_ATTR_CONVOLUTION_COMP_TYPE:
    case CUDNN_ATTR_ENGINEHEUR_MODE:
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
        return CUDNN_STATUS_SUCCESS;
    default:
        return REFUSE(CUDNN_STATUS_NOT_SUPPORTED, "attribute %d is not simulated", name);
    }
}

static cudnnStatus_t record_part(wrapper *self, cudnnBackendAttributeName_t name, const wrapper *part) {
    switch (name) {
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY:
        self->problem.layouts[TENSOR_X] = part->tensor;
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W:
        self->problem.layouts[TENSOR_W] = part->tensor;
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX:
        self->problem.layouts[TENSOR_Y] = part->tensor;
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC:
        self->problem.window = part->window;
        self->problem.transposed = name == CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC;
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_OPERATIONGRAPH_OPS:
    case CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH:
    case CUDNN_ATTR_ENGINE_OPERATION_GRAPH:
    case CUDNN_ATTR_ENGINECFG_ENGINE:
        self->problem = part->problem;
        return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
        self->problem = part->problem;
        return read_notes(part->real, &self->notes);
    default:
        return REFUSE(CUDNN_STATUS_NOT_SUPPORTED, "attribute %d is not simulated", name);
    }
}

/* The real library has no device to make a handle for. It gets a description of one at finalisation. */
static cudnnStatus_t set_handle(wrapper *self, cudnnBackendAttributeName_t name, cudnnHandle_t handle) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    const bool fits =
        (self->type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR && name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) ||
        (self->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR && name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
#pragma GCC diagnostic pop
    if (!fits || self->finalised)
        return REFUSE(CUDNN_STATUS_BAD_PARAM, "attribute %d of this descriptor cannot take a handle", name);
    TRY(check_cudnn_handle(handle));
    self->context = handle->context;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType, int64_t elementCount,
                                       const void *arrayOfElements) {
    ENTER();
    wrapper *self = (wrapper *)descriptor;
    TRY(check_present(self));
    const bool is_part = attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR;
    if (!arrayOfElements || ((is_part || attributeType == CUDNN_TYPE_HANDLE) && elementCount != 1))
        return REFUSE(CUDNN_STATUS_BAD_PARAM, "it takes values, one handle or one descriptor");
    if (attributeType == CUDNN_TYPE_HANDLE)
        return set_handle(self, attributeName, *(const cudnnHandle_t *)arrayOfElements);
    if (!is_part) {
        TRY(real_cudnn()->cudnnBackendSetAttribute(self->real, attributeName, attributeType, elementCount,
                                                   arrayOfElements));
        return record_values(self, attributeName, attributeType, elementCount, arrayOfElements);
    }
    const wrapper *part = *(wrapper *const *)arrayOfElements;
    TRY(check_present(part));
    TRY(real_cudnn()->cudnnBackendSetAttribute(self->real, attributeName, attributeType, 1, &part->real));
    return record_part(self, attributeName, part);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t *elementCount,
                                       void *arrayOfElements) {
    ENTER();
    const wrapper *self = (const wrapper *)descriptor;
    TRY(check_present(self));
    if (attributeType != CUDNN_TYPE_BACKEND_DESCRIPTOR || !arrayOfElements || requestedElementCount < 1)
        return real_cudnn()->cudnnBackendGetAttribute(self->real, attributeName, attributeType,
                                                      requestedElementCount, elementCount, arrayOfElements);
    /* Descriptors are returned by filling in ones that the caller has created. */
    wrapper *const *parts = arrayOfElements;
    cudnnBackendDescriptor_t *reals;
    TRY(unwrap(parts, requestedElementCount, &reals));
    const cudnnStatus_t status = real_cudnn()->cudnnBackendGetAttribute(
        self->real, attributeName, attributeType, requestedElementCount, elementCount, reals);
    for (int64_t i = 0; i < requestedElementCount; i++) {
        parts[i]->real = reals[i];
        parts[i]->problem = self->problem;
    }
    free(reals);
    return status;
}

static cudnnStatus_t check_handle_was_set(const wrapper *self) {
    if (!self->context)
        return REFUSE(CUDNN_STATUS_BAD_PARAM, "no handle was set");
    return check_owner(self->context, "a handle") ? CUDNN_STATUS_BAD_PARAM : CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t finalise_plan(wrapper *self) {
    TRY(check_handle_was_set(self));
    if (forbid_during_capture()) /* it may load kernels */
        return CUDNN_STATUS_EXECUTION_FAILED;
    /* With no driver to load its kernel, the real library gives this answer after half a second's compiling.
     */
    if (self->notes.compiles_at_run_time)
        return CUDNN_STATUS_EXECUTION_FAILED_CUDA_DRIVER;
    TRY(set_real_device(self->real, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP));
    TRY(real_cudnn()->cudnnBackendFinalize(self->real));
    int64_t count;
    TRY(real_cudnn()->cudnnBackendGetAttribute(self->real, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                               CUDNN_TYPE_INT64, 1, &count, &self->workspace_bytes));
    simulator_counts.convolution_plans++;
    return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t finalise(wrapper *self) {
    switch (self->type) {
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
        return finalise_plan(self);
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
        TRY(check_handle_was_set(self));
        break;
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR:
        TRY(set_real_device(self->real, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP));
        break;
    case CUDNN_BACKEND_ENGINE_DESCRIPTOR:
        TRY(set_real_device(self->real, CUDNN_ATTR_ENGINE_DEVICEPROP));
        break;
    default:
        break;
    }
    return real_cudnn()->cudnnBackendFinalize(self->real);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    ENTER();
    wrapper *self = (wrapper *)descriptor;
    TRY(check_present(self));
    TRY(finalise(self));
    self->finalised = true;
    return CUDNN_STATUS_SUCCESS;
}
