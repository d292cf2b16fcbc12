/* The loaded functions, and their failures as errors. */
#ifndef DG_CUDA_API_H
#define DG_CUDA_API_H

#include "cuda/api_table.h"
#include "cuda/cuda.h"

#define DG_CONSTANT(name, value) name = value,
enum { DG_CUDA_CONSTANTS(DG_CONSTANT) };

#define DG_POINTER(result, name, parameters) result(*name) parameters;
typedef struct {
    DG_DRIVER_FUNCTIONS(DG_POINTER)
    DG_NVRTC_FUNCTIONS(DG_POINTER)
    DG_CUBLASLT_FUNCTIONS(DG_POINTER)
    DG_CUDNN_FUNCTIONS(DG_POINTER)
} dg_api;
extern dg_api dg_cu;

/* A library's functions may be called only once this has passed. */
dg_status dg_need(dg_library library, dg_error *error);

/* Every one of the libraries returns 0 for success. */
dg_status dg_failure(dg_library library, const char *function, int code, dg_error *error);
static inline dg_status dg_outcome_of(dg_library library, const char *function, int code, dg_error *error) {
    if (code == 0)
        return DG_OK;
    return dg_failure(library, function, code, error) == DG_NO_MEMORY ? DG_NO_MEMORY : DG_DEVICE;
}

/* Calls a function, and gives a status. `error` has to be in scope. */
#define DG_CALL(library, function, ...) dg_outcome_of(library, #function, dg_cu.function(__VA_ARGS__), error)
#define DG_CU(function, ...) DG_CALL(DG_DRIVER, function, __VA_ARGS__)

#endif
