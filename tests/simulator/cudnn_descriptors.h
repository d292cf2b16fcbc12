/* A cuDNN descriptor wraps a real one, and keeps what it takes to compute the convolution. */
#ifndef SIMULATOR_CUDNN_DESCRIPTORS_H
#define SIMULATOR_CUDNN_DESCRIPTORS_H

#include "convolution.h"
#include "cudnn_real.h"

struct cudnnContext {
    CUcontext context;
    CUstream stream;
};

typedef struct {
    int64_t num_ids, ids[NUM_TENSORS];
    int64_t num_pointers;
    CUdeviceptr pointers[NUM_TENSORS], workspace;
} variant_pack;

/* Each type of descriptor uses its own few fields. */
typedef struct {
    cudnnBackendDescriptorType_t type;
    cudnnBackendDescriptor_t real;
    bool finalised;
    tensor_layout tensor;
    filter_window window;
    convolution
        problem;       /* handed on from the operation to the graph, the heuristics, a config and the plan */
    CUcontext context; /* of the handle that was set */
    engine_notes notes;
    int64_t workspace_bytes;
    variant_pack pack;
} wrapper;

cudnnStatus_t check_cudnn_handle(cudnnHandle_t handle);

#endif
