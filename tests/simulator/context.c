#include "context.h"

#include <stdlib.h>

static struct CUctx_st contexts[NUM_DEVICES] = {{.device = 0}, {.device = 1}};
static bool initialised;

/* The real stack has no limit, but one this deep means that pops are missing. */
static _Thread_local CUcontext stack[64];
static _Thread_local size_t depth;

bool driver_was_initialised(void) {
    return initialised;
}

CUcontext primary_context(int device) {
    return &contexts[device];
}

static CUresult check_initialised(void) {
    if (is_forked_child())
        return CUDA_ERROR_NOT_INITIALIZED;
    return initialised ? CUDA_SUCCESS : REFUSE(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
}

static CUresult check_device(CUdevice device) {
    TRY(check_initialised());
    return device >= 0 && device < NUM_DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult bound_context(CUcontext *context) {
    TRY(check_initialised());
    if (depth == 0)
        return REFUSE(CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
    *context = stack[depth - 1];
    return CUDA_SUCCESS;
}

CUresult working_context(CUcontext *context) {
    TRY(bound_context(context));
    return (*context)->fault;
}

CUresult check_owner(CUcontext owner, const char *kind) {
    CUcontext context;
    TRY(bound_context(&context));
    if (context != owner)
        return REFUSE(CUDA_ERROR_INVALID_CONTEXT, "%s of device %d is used under the context of device %d",
                      kind, owner->device, context->device);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned Flags) {
    ENTER();
    if (Flags != 0)
        return REFUSE(CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    initialised = true;
    return check_initialised();
}

CUresult cuDriverGetVersion(int *driverVersion) {
    ENTER();
    const char *inherited = getenv("DSGRAPH_SIMULATOR_DRIVER_VERSION");
    if (simulator_settings.driver_version)
        *driverVersion = (int)simulator_settings.driver_version;
    else
        *driverVersion = inherited ? (int)strtol(inherited, NULL, 10) : 13000;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    TRY(check_initialised());
    *count = NUM_DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    ENTER();
    TRY(check_device(dev));
    switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *pi = ARCHITECTURE / 10;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        *pi = ARCHITECTURE % 10;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *pi = 132;
        return CUDA_SUCCESS;
    default:
        return REFUSE(CUDA_ERROR_INVALID_VALUE, "attribute %d is not simulated", attrib);
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    ENTER();
    TRY(check_device(dev));
    contexts[dev].retained = true;
    *pctx = &contexts[dev];
    return CUDA_SUCCESS;
}

static CUresult push(CUcontext context) {
    if (depth == COUNT_OF(stack))
        return REFUSE(CUDA_ERROR_INVALID_VALUE, "%zu contexts were pushed and never popped", depth);
    for (int device = 0; device < NUM_DEVICES; device++) {
        if (context == &contexts[device] && context->retained) {
            stack[depth++] = context;
            return CUDA_SUCCESS;
        }
    }
    return REFUSE(CUDA_ERROR_INVALID_CONTEXT, "%p is not a retained context", (void *)context);
}

CUresult cuCtxGetCurrent(CUcontext *pctx) {
    ENTER();
    TRY(check_initialised());
    *pctx = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    ENTER();
    TRY(check_initialised());
    if (depth)
        depth--;
    return ctx ? push(ctx) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext ctx) {
    ENTER();
    TRY(check_initialised());
    return push(ctx);
}

CUresult cuCtxPopCurrent_v2(CUcontext *pctx) {
    ENTER();
    CUcontext popped;
    TRY(bound_context(&popped));
    depth--;
    if (pctx)
        *pctx = popped;
    return CUDA_SUCCESS;
}
