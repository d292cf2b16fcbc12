/* What cuBLASLt's three kinds of descriptor hold. Attributes have the types that cublasLt.h gives them. */
#ifndef SIMULATOR_CUBLASLT_DESCRIPTORS_H
#define SIMULATOR_CUBLASLT_DESCRIPTORS_H

#include <cublasLt.h>

#include "matmul.h"

typedef struct {
    cublasComputeType_t compute_type;
    cudaDataType_t scale_type;
    int32_t transpose_a, transpose_b;
    uint32_t epilogue;
    CUdeviceptr bias;
} matmul_descriptor;

typedef struct {
    uint64_t max_workspace_bytes;
    uint32_t reduction_schemes;
    uint32_t alignments[NUM_MATRICES];
} matmul_preference;

/* A cublasLtMatrixLayout_t points to a matrix_layout. */

extern const matmul_preference default_preference;

#endif
