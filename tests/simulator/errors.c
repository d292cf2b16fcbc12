/* The names of the driver's errors: those that the simulator returns, and those worth injecting. */
#include <cuda.h>

#include "control.h"

#define DESCRIBE(name, text) \
    { CUDA_ERROR_##name, "CUDA_ERROR_" #name, text }

typedef struct {
    CUresult code;
    const char *name, *text;
} description;

static const description descriptions[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    DESCRIBE(INVALID_VALUE, "invalid argument"),
    DESCRIBE(OUT_OF_MEMORY, "out of memory"),
    DESCRIBE(NOT_INITIALIZED, "initialization error"),
    DESCRIBE(DEINITIALIZED, "driver shutting down"),
    DESCRIBE(STUB_LIBRARY, "CUDA driver is a stub library"),
    DESCRIBE(NO_DEVICE, "no CUDA-capable device is detected"),
    DESCRIBE(INVALID_DEVICE, "invalid device ordinal"),
    DESCRIBE(INVALID_IMAGE, "device kernel image is invalid"),
    DESCRIBE(INVALID_CONTEXT, "invalid device context"),
    DESCRIBE(NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    DESCRIBE(INVALID_HANDLE, "invalid resource handle"),
    DESCRIBE(ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    DESCRIBE(NOT_FOUND, "named symbol not found"),
    DESCRIBE(NOT_READY, "device not ready"),
    DESCRIBE(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    DESCRIBE(LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
    DESCRIBE(ASSERT, "device-side assert triggered"),
    DESCRIBE(ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    DESCRIBE(MISALIGNED_ADDRESS, "misaligned address"),
    DESCRIBE(LAUNCH_FAILED, "unspecified launch failure"),
    DESCRIBE(NOT_SUPPORTED, "operation not supported"),
    DESCRIBE(SYSTEM_DRIVER_MISMATCH, "system has unsupported display driver / cuda driver combination"),
    DESCRIBE(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    DESCRIBE(STREAM_CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"),
    DESCRIBE(STREAM_CAPTURE_ISOLATION, "dependency created on uncaptured work in another stream"),
    DESCRIBE(STREAM_CAPTURE_IMPLICIT, "operation would make the legacy stream depend on a capturing stream"),
    DESCRIBE(STREAM_CAPTURE_WRONG_THREAD, "attempt to terminate a capture sequence from another thread"),
    DESCRIBE(UNKNOWN, "unknown error"),
};

static const description *describe(CUresult code) {
    for (size_t i = 0; i < COUNT_OF(descriptions); i++)
        if (descriptions[i].code == code)
            return &descriptions[i];
    return NULL;
}

CUresult cuGetErrorName(CUresult error, const char **pStr) {
    const description *found = describe(error);
    *pStr = found ? found->name : NULL;
    return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    const description *found = describe(error);
    *pStr = found ? found->text : NULL;
    return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
