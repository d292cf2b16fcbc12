/* Convolutions through cuDNN's backend API. Planning takes milliseconds, so plans are cached. */
#ifndef DG_CUDA_CUDNN_H
#define DG_CUDA_CUDNN_H

#include "cuda/device.h"

/* Has no padding, so that it can be compared as bytes. Addresses will pass dg_is_aligned. */
typedef struct {
    int64_t dtype, tf32, transposed;
    int64_t shapes[3][4], strides[3][4]; /* of the image, the filters and the result */
    int64_t stride[2], padding[2], dilation[2];
} dg_conv_problem;

typedef struct dg_convolution dg_convolution;

/* The caller passes the plan to dg_release_convolution. */
dg_status dg_find_convolution(dg_device *device, const dg_conv_problem *problem, dg_convolution **plan,
                              int64_t *workspace_bytes, dg_error *error);
void dg_release_convolution(dg_convolution *plan);

/* `addresses` are those of the image, the filters and the result. */
dg_status dg_convolve(dg_device *device, const dg_convolution *plan, char *const *addresses, char *workspace,
                      dg_error *error);

#endif
