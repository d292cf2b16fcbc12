/* Y = alpha conv(X, W) + beta Y, over up to three spatial dimensions. */
#ifndef SIMULATOR_CONVOLUTION_H
#define SIMULATOR_CONVOLUTION_H

#include "context.h"
#include "numeric.h"

enum { MAX_SPATIAL = 3, MAX_RANK = 2 + MAX_SPATIAL };

/* Whatever the strides, X is (N, C, ...), W is (K, C / groups, ...) and Y is (N, K, ...). */
typedef struct {
    number_format format;
    int64_t rank, sizes[MAX_RANK], strides[MAX_RANK];
    int64_t id, alignment;
} tensor_layout;

typedef struct {
    int64_t num_spatial, strides[MAX_SPATIAL], dilations[MAX_SPATIAL], padding_before[MAX_SPATIAL];
    bool flipped; /* a true convolution, not a cross-correlation */
} filter_window;

typedef enum { TENSOR_X, TENSOR_W, TENSOR_Y, NUM_TENSORS } tensor_operand;

typedef struct {
    tensor_layout layouts[NUM_TENSORS];
    filter_window window;
    bool transposed; /* the gradient of a convolution's input: X is its dY, Y its dX, and W is (C, K / groups,
                        ...) */
    double alpha, beta;
} convolution;

typedef struct {
    convolution problem;
    CUdeviceptr tensors[NUM_TENSORS], workspace;
    size_t workspace_bytes;
} convolution_job;

CUresult run_convolution(CUcontext context, const void *payload);

#endif
