/* The parts of the DLPack 1.x ABI that we use, under our own names. */
#ifndef DG_PYTHON_TENSOR_DLPACK_H
#define DG_PYTHON_TENSOR_DLPACK_H

#include "python/tensor/tensor.h"

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5, DL_BOOL = 6 };
enum { DL_FLOAT8_E4M3FN = 10, DL_FLOAT8_E5M2 = 12 };
enum { DL_READ_ONLY = 1, DL_IS_COPIED = 2 };

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* NULL for row-major */
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_legacy {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *self);
} dl_legacy;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

/* The table behind a type's __dlpack_c_exchange_api__. */
typedef struct {
    uint32_t major, minor;
    void *older_table, *allocate, *managed_from_object, *managed_to_object;
    /* Borrows the object's shape and strides. Returns -1 with an exception set. */
    int (*describe)(void *object, dl_tensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dl_exchange;

/* Describes a DLPack tensor's memory. NULL on success; otherwise why one of our tensors cannot share it. */
const char *dg_describe_dlpack(const dl_tensor *tensor, dg_memory *memory);

#endif
