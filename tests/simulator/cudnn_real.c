#include "cudnn_real.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"

static cudnn_functions functions;

static void *require(void *found) {
    if (!found) {
        fprintf(stderr, "the CUDA simulator cannot use the real cuDNN: %s\n", dlerror());
        abort();
    }
    return found;
}

static void open_library(void) {
    /* Recent versions do not load without a libcuda.so.1. The toolkit's stub has that name and fails every
     * call, so nothing else in the process takes it for a driver. */
    if (!dlopen("libcuda.so.1", RTLD_NOW))
        dlopen(driver_stub_path, RTLD_NOW);
    void *library = require(dlopen(real_cudnn_path, RTLD_NOW));
#define LOOK_UP(name) functions.name = (__typeof__(name) *)require(dlsym(library, #name));
    REAL_CUDNN_FUNCTIONS(LOOK_UP)
}

const cudnn_functions *real_cudnn(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return &functions;
}

cudnnStatus_t set_real_device(cudnnBackendDescriptor_t real, cudnnBackendAttributeName_t attribute) {
    static cudnnBackendDescriptor_t device;
    const cudnn_functions *cudnn = real_cudnn();
    if (!device) {
        cudnnBackendDescriptor_t created;
        TRY(cudnn->cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &created));
        TRY(cudnn->cudnnBackendSetAttribute(created, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                            CUDNN_TYPE_CHAR, (int64_t)strlen(device_json) + 1, device_json));
        TRY(cudnn->cudnnBackendFinalize(created));
        device = created;
    }
    return cudnn->cudnnBackendSetAttribute(real, attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &device);
}

static cudnnStatus_t read_engine_notes(cudnnBackendDescriptor_t engine, engine_notes *notes) {
    const cudnn_functions *cudnn = real_cudnn();
    cudnnBackendNumericalNote_t numerical[32];
    cudnnBackendBehaviorNote_t behaviour[32];
    int64_t count = 0;
    *notes = (engine_notes){0};
    TRY(cudnn->cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                        COUNT_OF(numerical), &count, numerical));
    for (int64_t i = 0; i < count; i++)
        notes->rounds_inputs |= numerical[i] == CUDNN_NUMERICAL_NOTE_TENSOR_CORE ||
                                numerical[i] == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
    TRY(cudnn->cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                                        COUNT_OF(behaviour), &count, behaviour));
    for (int64_t i = 0; i < count; i++)
        notes->compiles_at_run_time |= behaviour[i] == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t read_notes(cudnnBackendDescriptor_t config, engine_notes *notes) {
    const cudnn_functions *cudnn = real_cudnn();
    cudnnBackendDescriptor_t engine;
    int64_t count;
    TRY(cudnn->cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
    cudnnStatus_t status = cudnn->cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                                           CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine);
    if (!status)
        status = read_engine_notes(engine, notes);
    cudnn->cudnnBackendDestroyDescriptor(engine);
    return status;
}
