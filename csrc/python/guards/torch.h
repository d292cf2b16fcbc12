/* Torch's tensors and global switches, seen through DLPack and Python calls alone.
 * dsgraph/_torch/connected.py hands these over, on the first dg_torch_support after torch has been imported.
 * Until then nothing is torch's. */
#ifndef DG_PYTHON_GUARDS_TORCH_H
#define DG_PYTHON_GUARDS_TORCH_H

#include "python/tensor/tensor.h"

bool dg_is_torch_tensor(PyObject *object);
bool dg_is_torch_value(PyObject *object);
bool dg_is_torch_generator(PyObject *object);
/* The class RemovableHandle. Borrowed; NULL without torch. */
PyTypeObject *dg_torch_hook_handle(void);

/* Describes the memory of a tensor of ours or torch's, or of an array. NULL on success; otherwise why we
 * cannot read it. Sets no exception. */
const char *dg_describe(PyObject *object, dg_memory *memory);

/* Where torch keeps a tensor's description, counted in words. All zero if that is not known. */
typedef struct {
    int pointer; /* to the TensorImpl, in the Python object */
    int first,
        count; /* in that: from the pointer to its StorageImpl, through sizes and strides, to the dtype */
    int data;  /* in the StorageImpl */
} dg_torch_words;

/* A copy of those words. */
typedef struct {
    const PyObject *object;  /* borrowed */
    const uintptr_t *tensor; /* the TensorImpl; NULL if there is no copy */
    uintptr_t data[3];       /* the address, and its deleter and context, which show a copy-on-write clone */
    uintptr_t words[21];
} dg_fingerprint;
void dg_take_fingerprint(PyObject *object, const dg_layout *layout, dg_fingerprint *fingerprint);
/* How many, from the first, are of tensors that are certainly as they were. */
int64_t dg_matching_fingerprints(const dg_fingerprint *fingerprints, int64_t count);

/* An object that keeps a readable tensor's present memory alive, even if another thread rebinds its data. */
PyObject *dg_memory_owner(PyObject *object);

/* What DLPack does not tell, as bits. A lazy conjugate counts as negated. -1 with an exception set. */
enum { DG_REQUIRES_GRAD = 1, DG_NEGATED = 2 };
int dg_tensor_flags(PyObject *tensor);

/* A tuple of functions of no arguments, whose results are part of every key. A tuple among them is a
 * gate and more of the same, which count only if the gate gives true. Borrowed; NULL without torch. */
PyObject *dg_torch_switches(void);

/* Torch's current stream on a CUDA device. Returns -1 with an exception set. */
int dg_torch_stream(const dg_backend *device, void **stream);

/* Tells autograd that these tensors (a sequence) were written. Returns -1 with an exception set. */
int dg_torch_mark_written(PyObject *tensors);

#endif
