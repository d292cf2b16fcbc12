#include "cublaslt_descriptors.h"

#include <stdlib.h>
#include <string.h>

const matmul_preference default_preference = {0, CUBLASLT_REDUCTION_SCHEME_MASK, {256, 256, 256, 256}};

static void *duplicate(const void *contents, size_t size) {
    return memcpy(allocate(size), contents, size);
}

static cublasStatus_t set(void *field, size_t field_size, const void *value, size_t size) {
    if (!value || size != field_size)
        return REFUSE(CUBLAS_STATUS_INVALID_VALUE, "the attribute takes %zu bytes, not %zu", field_size,
                      size);
    memcpy(field, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

#define SET(field) set(&(field), sizeof(field), buf, sizeInBytes)

static cublasStatus_t check_present(const void *descriptor) {
    return descriptor ? CUBLAS_STATUS_SUCCESS : REFUSE(CUBLAS_STATUS_INVALID_VALUE, "the descriptor is NULL");
}

static cublasStatus_t unknown_attribute(int attribute) {
    return REFUSE(CUBLAS_STATUS_NOT_SUPPORTED, "attribute %d is not simulated", attribute);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
    ENTER();
    const matmul_descriptor created = {computeType, scaleType, CUBLAS_OP_N, CUBLAS_OP_N,
                                       .epilogue = CUBLASLT_EPILOGUE_DEFAULT};
    *matmulDesc = duplicate(&created, sizeof created);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes) {
    ENTER();
    TRY(check_present(matmulDesc));
    matmul_descriptor *descriptor = (matmul_descriptor *)matmulDesc;
    switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
        return SET(descriptor->transpose_a);
    case CUBLASLT_MATMUL_DESC_TRANSB:
        return SET(descriptor->transpose_b);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
        return SET(descriptor->epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
        return SET(descriptor->bias);
    default:
        return unknown_attribute(attr);
    }
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
    ENTER();
    free(matmulDesc);
    return CUBLAS_STATUS_SUCCESS;
}

static number_format format_of(cudaDataType type) {
    switch (type) {
    case CUDA_R_16F:
        return FORMAT_HALF;
    case CUDA_R_16BF:
        return FORMAT_BFLOAT;
    case CUDA_R_32F:
        return FORMAT_FLOAT;
    case CUDA_R_64F:
        return FORMAT_DOUBLE;
    default:
        return FORMAT_NONE;
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
    ENTER();
    const matrix_layout created = {format_of(type), .batch = 1, (int64_t)rows, (int64_t)cols, .leading = ld};
    *matLayout = duplicate(&created, sizeof created);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr, const void *buf,
                                                size_t sizeInBytes) {
    ENTER();
    TRY(check_present(matLayout));
    matrix_layout *layout = (matrix_layout *)matLayout;
    switch (attr) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
        return SET(layout->batch);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
        return SET(layout->batch_stride);
    default:
        return unknown_attribute(attr);
    }
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
    ENTER();
    free(matLayout);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
    ENTER();
    *pref = duplicate(&default_preference, sizeof default_preference);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes) {
    ENTER();
    TRY(check_present(pref));
    matmul_preference *preference = (matmul_preference *)pref;
    switch (attr) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
        return SET(preference->max_workspace_bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
        return SET(preference->reduction_schemes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
        return SET(preference->alignments[OPERAND_A]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
        return SET(preference->alignments[OPERAND_B]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
        return SET(preference->alignments[OPERAND_C]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
        return SET(preference->alignments[OPERAND_D]);
    default:
        return unknown_attribute(attr);
    }
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
    ENTER();
    free(pref);
    return CUBLAS_STATUS_SUCCESS;
}
