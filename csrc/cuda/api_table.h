/* All that we use of NVIDIA's libraries, so that building needs none of their headers. Names are the exported
 * ones, versions included. Handles are `void *`, enums are `int`, and device addresses are plain pointers.
 * A test holds these tables against the real headers and libraries. */
#ifndef DG_CUDA_API_TABLE_H
#define DG_CUDA_API_TABLE_H

#include <stddef.h>
#include <stdint.h>

// clang-format off
/* X(result, name, parameters) */
#define DG_DRIVER_FUNCTIONS(X) \
    X(int, cuInit, (unsigned flags)) \
    X(int, cuDriverGetVersion, (int *version)) \
    X(int, cuGetErrorName, (int code, const char **name)) \
    X(int, cuGetErrorString, (int code, const char **text)) \
    X(int, cuDeviceGetCount, (int *count)) \
    X(int, cuDeviceGet, (int *device, int ordinal)) \
    X(int, cuDeviceGetAttribute, (int *value, int attribute, int device)) \
    X(int, cuDevicePrimaryCtxRetain, (void **context, int device)) \
    X(int, cuCtxGetCurrent, (void **context)) \
    X(int, cuCtxPushCurrent_v2, (void *context)) \
    X(int, cuCtxPopCurrent_v2, (void **context)) \
    X(int, cuCtxSynchronize, (void)) \
    X(int, cuMemAlloc_v2, (char **address, size_t bytes)) \
    X(int, cuMemFree_v2, (char *address)) \
    X(int, cuMemGetInfo_v2, (size_t *available, size_t *total)) \
    X(int, cuMemHostAlloc, (void **memory, size_t bytes, unsigned flags)) \
    X(int, cuMemHostGetDevicePointer_v2, (char **address, void *memory, unsigned flags)) \
    X(int, cuMemcpyHtoDAsync_v2, (char *to, const void *from, size_t bytes, void *stream)) \
    X(int, cuMemcpyDtoHAsync_v2, (void *to, const char *from, size_t bytes, void *stream)) \
    X(int, cuStreamCreate, (void **stream, unsigned flags)) \
    X(int, cuStreamSynchronize, (void *stream)) \
    X(int, cuStreamWaitEvent, (void *stream, void *event, unsigned flags)) \
    X(int, cuEventCreate, (void **event, unsigned flags)) \
    X(int, cuEventRecord, (void *event, void *stream)) \
    X(int, cuEventDestroy_v2, (void *event)) \
    X(int, cuStreamBeginCapture_v2, (void *stream, int mode)) \
    X(int, cuStreamEndCapture, (void *stream, void **graph)) \
    X(int, cuGraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags)) \
    X(int, cuGraphLaunch, (void *executable, void *stream)) \
    X(int, cuGraphDestroy, (void *graph)) \
    X(int, cuGraphExecDestroy, (void *executable)) \
    X(int, cuModuleLoadData, (void **module, const void *image)) \
    X(int, cuModuleGetFunction, (void **function, void *module, const char *name)) \
    X(int, cuLaunchKernel, (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, \
                            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, \
                            void *stream, void **parameters, void **extra))

#define DG_NVRTC_FUNCTIONS(X) \
    X(int, nvrtcVersion, (int *major, int *minor)) \
    X(int, nvrtcGetNumSupportedArchs, (int *count)) \
    X(int, nvrtcGetSupportedArchs, (int *architectures)) \
    X(const char *, nvrtcGetErrorString, (int code)) \
    X(int, nvrtcCreateProgram, (void **program, const char *source, const char *name, int num_headers, \
                                const char *const *headers, const char *const *header_names)) \
    X(int, nvrtcCompileProgram, (void *program, int num_options, const char *const *options)) \
    X(int, nvrtcGetProgramLogSize, (void *program, size_t *bytes)) \
    X(int, nvrtcGetProgramLog, (void *program, char *log)) \
    X(int, nvrtcGetCUBINSize, (void *program, size_t *bytes)) \
    X(int, nvrtcGetCUBIN, (void *program, char *image)) \
    X(int, nvrtcGetPTXSize, (void *program, size_t *bytes)) \
    X(int, nvrtcGetPTX, (void *program, char *text)) \
    X(int, nvrtcDestroyProgram, (void **program))

#define DG_CUBLASLT_FUNCTIONS(X) \
    X(int, cublasLtCreate, (void **handle)) \
    X(const char *, cublasLtGetStatusString, (int code)) \
    X(int, cublasLtMatmulDescCreate, (void **operation, int compute_type, int scale_type)) \
    X(int, cublasLtMatmulDescSetAttribute, (void *operation, int attribute, const void *value, size_t bytes)) \
    X(int, cublasLtMatmulDescDestroy, (void *operation)) \
    X(int, cublasLtMatrixLayoutCreate, (void **layout, int type, uint64_t rows, uint64_t columns, int64_t leading)) \
    X(int, cublasLtMatrixLayoutSetAttribute, (void *layout, int attribute, const void *value, size_t bytes)) \
    X(int, cublasLtMatrixLayoutDestroy, (void *layout)) \
    X(int, cublasLtMatmulPreferenceCreate, (void **preference)) \
    X(int, cublasLtMatmulPreferenceSetAttribute, (void *preference, int attribute, const void *value, size_t bytes)) \
    X(int, cublasLtMatmulPreferenceDestroy, (void *preference)) \
    X(int, cublasLtMatmulAlgoGetHeuristic, (void *handle, void *operation, void *a, void *b, void *c, void *d, \
                                            void *preference, int wanted, dg_lt_choice *choices, int *found)) \
    X(int, cublasLtMatmul, (void *handle, void *operation, const void *alpha, const void *a, void *a_layout, \
                            const void *b, void *b_layout, const void *beta, const void *c, void *c_layout, \
                            void *d, void *d_layout, const void *algorithm, void *workspace, \
                            size_t workspace_bytes, void *stream))

#define DG_CUDNN_FUNCTIONS(X) \
    X(size_t, cudnnGetVersion, (void)) \
    X(const char *, cudnnGetErrorString, (int code)) \
    X(int, cudnnCreate, (void **handle)) \
    X(int, cudnnSetStream, (void *handle, void *stream)) \
    X(int, cudnnBackendCreateDescriptor, (int kind, void **descriptor)) \
    X(int, cudnnBackendSetAttribute, (void *descriptor, int name, int type, int64_t count, const void *values)) \
    X(int, cudnnBackendGetAttribute, (void *descriptor, int name, int type, int64_t room, int64_t *count, \
                                      void *values)) \
    X(int, cudnnBackendFinalize, (void *descriptor)) \
    X(int, cudnnBackendDestroyDescriptor, (void *descriptor)) \
    X(int, cudnnBackendExecute, (void *handle, void *plan, void *pointers))

/* X(name, value) */
#define DG_CUDA_CONSTANTS(X) \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2) \
    X(CUDA_ERROR_NOT_INITIALIZED, 3) \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76) \
    X(CU_STREAM_NON_BLOCKING, 1) \
    X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1) \
    X(CU_EVENT_DISABLE_TIMING, 2) \
    X(CUDA_R_32F, 0) \
    X(CUDA_R_64F, 1) \
    X(CUDA_R_16F, 2) \
    X(CUDA_R_16BF, 14) \
    X(CUBLAS_COMPUTE_32F, 68) \
    X(CUBLAS_COMPUTE_64F, 70) \
    X(CUBLAS_COMPUTE_32F_FAST_TF32, 77) \
    X(CUBLAS_OP_N, 0) \
    X(CUBLAS_OP_T, 1) \
    X(CUBLASLT_MATMUL_DESC_TRANSA, 3) \
    X(CUBLASLT_MATMUL_DESC_TRANSB, 4) \
    X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7) \
    X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8) \
    X(CUBLASLT_EPILOGUE_DEFAULT, 1) \
    X(CUBLASLT_EPILOGUE_BIAS, 4) \
    X(CUBLASLT_EPILOGUE_GELU_BIAS, 36) \
    X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5) \
    X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6) \
    X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1) \
    X(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8) \
    X(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2) \
    X(CUDNN_DATA_FLOAT, 0) \
    X(CUDNN_DATA_DOUBLE, 1) \
    X(CUDNN_DATA_HALF, 2) \
    X(CUDNN_DATA_BFLOAT16, 9) \
    X(CUDNN_CROSS_CORRELATION, 1) \
    X(CUDNN_HEUR_MODE_A, 3) \
    X(CUDNN_HEUR_MODE_FALLBACK, 2) \
    X(CUDNN_TYPE_HANDLE, 0) \
    X(CUDNN_TYPE_DATA_TYPE, 1) \
    X(CUDNN_TYPE_INT64, 3) \
    X(CUDNN_TYPE_FLOAT, 4) \
    X(CUDNN_TYPE_DOUBLE, 5) \
    X(CUDNN_TYPE_VOID_PTR, 6) \
    X(CUDNN_TYPE_CONVOLUTION_MODE, 7) \
    X(CUDNN_TYPE_HEUR_MODE, 8) \
    X(CUDNN_TYPE_NUMERICAL_NOTE, 11) \
    X(CUDNN_TYPE_BACKEND_DESCRIPTOR, 15) \
    X(CUDNN_TYPE_BEHAVIOR_NOTE, 19) \
    X(CUDNN_BACKEND_TENSOR_DESCRIPTOR, 17) \
    X(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, 1) \
    X(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, 10) \
    X(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, 12) \
    X(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, 15) \
    X(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, 4) \
    X(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 3) \
    X(CUDNN_BACKEND_ENGINE_DESCRIPTOR, 2) \
    X(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, 5) \
    X(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, 16) \
    X(CUDNN_ATTR_TENSOR_DATA_TYPE, 901) \
    X(CUDNN_ATTR_TENSOR_DIMENSIONS, 902) \
    X(CUDNN_ATTR_TENSOR_STRIDES, 903) \
    X(CUDNN_ATTR_TENSOR_UNIQUE_ID, 906) \
    X(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 900) \
    X(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, 100) \
    X(CUDNN_ATTR_CONVOLUTION_CONV_MODE, 101) \
    X(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, 106) \
    X(CUDNN_ATTR_CONVOLUTION_DILATIONS, 102) \
    X(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 103) \
    X(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 105) \
    X(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 104) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 700) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 701) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, 702) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, 704) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, 703) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, 705) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, 706) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, 707) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, 708) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, 709) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, 710) \
    X(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, 711) \
    X(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, 800) \
    X(CUDNN_ATTR_OPERATIONGRAPH_OPS, 801) \
    X(CUDNN_ATTR_ENGINEHEUR_MODE, 200) \
    X(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, 201) \
    X(CUDNN_ATTR_ENGINEHEUR_RESULTS, 202) \
    X(CUDNN_ATTR_ENGINECFG_ENGINE, 300) \
    X(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, 1303) \
    X(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, 1305) \
    X(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, 400) \
    X(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, 401) \
    X(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 402) \
    X(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, 1000) \
    X(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, 1001) \
    X(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, 1003) \
    X(CUDNN_NUMERICAL_NOTE_TENSOR_CORE, 0) \
    X(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, 1) \
    X(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, 2) \
    X(CUDNN_NUMERICAL_NOTE_FFT, 3) \
    X(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, 4) \
    X(CUDNN_NUMERICAL_NOTE_WINOGRAD, 5) \
    X(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION, 0)
// clang-format on

/* CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP, which NVIDIA's header makes macros. */
enum { DG_MAPPED_HOST_MEMORY = 3 };

/* cublasLtMatmulHeuristicResult_t */
typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
} dg_lt_choice;

#endif
