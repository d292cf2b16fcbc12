/* The real cuDNN, which validates and plans with no GPU if it is given a description of one. */
#ifndef SIMULATOR_CUDNN_REAL_H
#define SIMULATOR_CUDNN_REAL_H

#include <cudnn_graph.h>
#include <stdbool.h>

#define REAL_CUDNN_FUNCTIONS(X)      \
    X(cudnnGetVersion)               \
    X(cudnnGetErrorString)           \
    X(cudnnBackendCreateDescriptor)  \
    X(cudnnBackendDestroyDescriptor) \
    X(cudnnBackendSetAttribute)      \
    X(cudnnBackendGetAttribute)      \
    X(cudnnBackendFinalize)

typedef struct {
#define DECLARE_POINTER(name) __typeof__(name) *name;
    REAL_CUDNN_FUNCTIONS(DECLARE_POINTER)
} cudnn_functions;

/* Opens the library on first use. */
const cudnn_functions *real_cudnn(void);

/* Sets `attribute` of a real descriptor to the description of the simulated device. Call it under the lock.
 */
cudnnStatus_t set_real_device(cudnnBackendDescriptor_t real, cudnnBackendAttributeName_t attribute);

typedef struct {
    bool rounds_inputs; /* may compute float32 as TF32 */
    bool compiles_at_run_time;
} engine_notes;

/* Of the engine of a real config. */
cudnnStatus_t read_notes(cudnnBackendDescriptor_t config, engine_notes *notes);

#endif
