#include "cudnn_real.h"

#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"

static cudnn_functions functions;
static __typeof__(uselocale) *private_uselocale;

static void *require(void *found) {
    if (!found) {
        fprintf(stderr, "the CUDA simulator cannot use the real cuDNN: %s\n", dlerror());
        abort();
    }
    return found;
}

/* Recent versions do not load without a libcuda.so.1. They get the toolkit's stub, in a link namespace of
 * their own so that torch and the real NVRTC do not take it for a driver. */
static void open_library(void) {
    void *stub = require(dlmopen(LM_ID_NEWLM, driver_stub_path, RTLD_NOW));
    Lmid_t namespace;
    dlinfo(stub, RTLD_DI_LMID, &namespace);
    void *library = require(dlmopen(namespace, real_cudnn_path, RTLD_NOW));
    private_uselocale = (__typeof__(uselocale) *)require(dlsym(library, "uselocale"));
#define LOOK_UP(name) functions.name = (__typeof__(name) *)require(dlsym(library, #name));
    REAL_CUDNN_FUNCTIONS(LOOK_UP)
}

const cudnn_functions *real_cudnn(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    /* The namespace has its own libc, which did not start this thread and so has not set its ctype tables. */
    private_uselocale(LC_GLOBAL_LOCALE);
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

cudnnStatus_t read_notes(cudnnBackendDescriptor_t config, bool *rounds_inputs) {
    const cudnn_functions *cudnn = real_cudnn();
    cudnnBackendDescriptor_t engine;
    cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
    int64_t count = 0;
    TRY(cudnn->cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
    cudnnStatus_t status = cudnn->cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                                           CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine);
    if (!status)
        status = cudnn->cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                 CUDNN_TYPE_NUMERICAL_NOTE, COUNT_OF(notes), &count, notes);
    cudnn->cudnnBackendDestroyDescriptor(engine);
    TRY(status);
    *rounds_inputs = false;
    for (int64_t i = 0; i < count; i++)
        *rounds_inputs |= notes[i] == CUDNN_NUMERICAL_NOTE_TENSOR_CORE ||
                          notes[i] == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
    return CUDNN_STATUS_SUCCESS;
}
