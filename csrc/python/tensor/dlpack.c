/* Zero-copy exchange through DLPack capsules, versioned and not. */
#include "python/tensor/dlpack.h"

#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "python/callbacks.h"

static const uint8_t codes[DG_NUM_ENCODINGS] = {
    [DG_TRUTH] = DL_BOOL,       [DG_UNSIGNED] = DL_UINT,  [DG_SIGNED] = DL_INT,
    [DG_IEEE] = DL_FLOAT,       [DG_BRAIN] = DL_BFLOAT,   [DG_E4M3] = DL_FLOAT8_E4M3FN,
    [DG_E5M2] = DL_FLOAT8_E5M2, [DG_COMPLEX] = DL_COMPLEX};

static const char unknown_dtype[] = "its dtype is not one that dsgraph has";

static dg_dtype dtype_of(const dl_tensor *tensor) {
    dg_encoding encoding = 0;
    while (encoding < DG_NUM_ENCODINGS && codes[encoding] != tensor->code)
        encoding++;
    return tensor->bits % 8 || tensor->lanes != 1 ? DG_NUM_DTYPES : dg_find_dtype(encoding, tensor->bits / 8);
}

const char *dg_describe_dlpack(const dl_tensor *tensor, dg_memory *memory) {
    const dg_dtype dtype = dtype_of(tensor);
    const bool on_host = tensor->device_type == DL_CPU || tensor->device_type == DL_CUDA_HOST;
    const dg_backend *device = on_host                          ? &dg_cpu_backend
                               : tensor->device_type == DL_CUDA ? dg_cuda_backend(tensor->device_id)
                                                                : NULL;
    if (!device)
        return "it is neither on the CPU nor on a CUDA device";
    if (dtype == DG_NUM_DTYPES)
        return unknown_dtype;
    if (tensor->rank < 0 || tensor->rank > DG_MAX_RANK)
        return "it has more than 8 dimensions";
    dg_layout *layout = &memory->layout;
    *memory = (dg_memory){
        (char *)tensor->data + tensor->byte_offset, {dtype, tensor->rank, 0, {0}, {0}}, device, false};
    for (int axis = 0; axis < layout->rank; axis++) {
        layout->shape[axis] = tensor->shape[axis];
        layout->strides[axis] = tensor->strides ? dg_max(tensor->strides[axis], 0) : 0;
        if (tensor->strides && tensor->strides[axis] < 0 && tensor->shape[axis] > 1)
            return "it has a negative stride";
    }
    dg_error ignored;
    if (dg_check_shape("", layout, &ignored) != DG_OK)
        return "it has more than 2^48 elements";
    if (!tensor->strides)
        dg_make_dense(layout, NULL);
    /* On the CPU any address will do: weights mapped from a safetensors file are often not even aligned so.
     */
    if (!on_host && (uintptr_t)memory->address % (uintptr_t)dg_itemsize(layout->dtype))
        return "it is on a GPU, and not aligned to the size of its elements";
    return dg_numel(layout) > 0 && !tensor->data ? "it has no memory" : NULL;
}

/* ---- Import ---- */

static void release_versioned(void *owner) {
    dl_versioned *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

static void release_legacy(void *owner) {
    dl_legacy *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

static PyObject *consume(PyObject *capsule, bool takes_opaque) {
    const bool is_versioned = PyCapsule_IsValid(capsule, "dltensor_versioned");
    void *managed = PyCapsule_GetPointer(capsule, is_versioned ? "dltensor_versioned" : "dltensor");
    if (!managed)
        return NULL;
    const dl_versioned *versioned = managed;
    dg_memory memory;
    const char *problem = is_versioned && versioned->major != 1
                              ? "its DLPack version is not 1.x"
                              : dg_describe_dlpack(is_versioned ? &versioned->tensor : managed, &memory);
    if (!problem && !takes_opaque && dg_kind_of(memory.layout.dtype) == DG_OPAQUE)
        problem = unknown_dtype;
    if (problem)
        return PyErr_Format(PyExc_BufferError, "from_dlpack: cannot use this tensor: %s", problem);
    if (!dg_require_device(memory.backend))
        return NULL;
    memory.read_only = is_versioned && (versioned->flags & DL_READ_ONLY);
    PyCapsule_SetName(capsule, is_versioned ? "used_dltensor_versioned" : "used_dltensor");
    return dg_import(&memory, is_versioned ? release_versioned : release_legacy, managed);
}

static PyObject *from_dlpack_function(PyObject *module, PyObject *source) {
    (void)module;
    if (PyCapsule_CheckExact(source))
        return consume(source, false);
    PyObject *capsule = PyObject_CallFunction(dg_callbacks.export_capsule, "(O)", source);
    Py_XSETREF(capsule, capsule ? consume(capsule, false) : NULL);
    return capsule;
}

static PyObject *from_any_capsule_function(PyObject *module, PyObject *capsule) {
    (void)module;
    return consume(capsule, true);
}

/* ---- Export ---- */

typedef struct {
    union {
        dl_versioned versioned;
        dl_legacy legacy;
    };
    dg_tensor tensor;
} exported;

static void delete_exported(exported *self) {
    dg_storage_release(self->tensor.storage);
    free(self);
}

static void delete_versioned(dl_versioned *self) {
    delete_exported(self->context);
}

static void delete_legacy(dl_legacy *self) {
    delete_exported(self->context);
}

/* A consumer renames the capsule, and from then on calls the deleter itself. */
static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (name && strncmp(name, "dltensor", 8) == 0)
        delete_exported(PyCapsule_GetPointer(capsule, name));
}

static PyObject *make_capsule(const dg_tensor *tensor, bool is_versioned, bool is_copy) {
    exported *self = malloc(sizeof *self);
    if (!self)
        return PyErr_NoMemory();
    self->tensor = (dg_tensor){.storage = dg_storage_retain(tensor->storage), .layout = tensor->layout};
    dg_layout *layout = &self->tensor.layout;
    const int ordinal = dg_cuda_ordinal(tensor->storage->backend);
    const dl_tensor described = {ordinal < 0 || dg_numel(layout) ? dg_tensor_data(tensor) : NULL,
                                 ordinal < 0 ? DL_CPU : DL_CUDA,
                                 (int32_t)dg_max(ordinal, 0),
                                 layout->rank,
                                 codes[dg_encoding_of(layout->dtype)],
                                 (uint8_t)(dg_itemsize(layout->dtype) * 8),
                                 1,
                                 layout->shape,
                                 layout->strides,
                                 0};
    const uint64_t flags = (tensor->storage->read_only ? DL_READ_ONLY : 0) | (is_copy ? DL_IS_COPIED : 0);
    if (is_versioned)
        self->versioned = (dl_versioned){1, 0, self, delete_versioned, flags, described};
    else
        self->legacy = (dl_legacy){described, self, delete_legacy};
    PyObject *capsule =
        PyCapsule_New(self, is_versioned ? "dltensor_versioned" : "dltensor", destroy_capsule);
    if (!capsule)
        delete_exported(self);
    return capsule;
}

static PyObject *dlpack_device_method(PyObject *self, PyObject *unused) {
    (void)unused;
    const int ordinal = dg_cuda_ordinal(dg_device_of_tensor(self));
    return Py_BuildValue("(ii)", ordinal < 0 ? DL_CPU : DL_CUDA, (int)dg_max(ordinal, 0));
}

/* The protocol's streams: None and 1 are the legacy default stream, which is ours, and -1 asks for no wait.
 */
static bool hand_to_stream(PyObject *tensor, PyObject *stream) {
    const long long handle = stream == Py_None ? 1 : PyLong_AsLongLong(stream);
    if (handle == -1 && PyErr_Occurred())
        return false;
    if (handle < -1 || handle == 0)
        return PyErr_Format(PyExc_ValueError, "__dlpack__: %lld is no CUDA stream; the default one is 1",
                            handle);
    if (handle != 1)
        dg_cuda_lend(dg_tensor_of(tensor)->storage);
    void *waiter = handle > 1 ? PyLong_AsVoidPtr(stream) : NULL;
    dg_error error;
    return handle == -1 || dg_cuda_precede(dg_device_of_tensor(tensor), waiter, &error) == DG_OK ||
           dg_raise(&error);
}

/* The device that the consumer asks for: the tensor's own, or the CPU for a copy. */
static const dg_backend *export_device(PyObject *self, PyObject *wanted, PyObject *copy) {
    const dg_backend *own = dg_device_of_tensor(self);
    int type = 0, id = 0;
    if (wanted != Py_None && !PyArg_Parse(wanted, "(ii)", &type, &id))
        return NULL;
    const dg_backend *device = wanted == Py_None           ? own
                               : type == DL_CUDA           ? dg_cuda_backend(id)
                               : type == DL_CPU && id == 0 ? own->host
                                                           : NULL;
    if (device == own || (device == own->host && copy != Py_False))
        return device;
    PyErr_Format(PyExc_BufferError, "__dlpack__: cannot export a tensor on %s to device %R", own->name,
                 wanted);
    return NULL;
}

static PyObject *dlpack_method(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *stream = Py_None, *version = Py_None, *wanted = Py_None, *copy = Py_None;
    const dg_backend *device = NULL;
    int major = 0, minor = 0, copies = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|$OOOO:__dlpack__",
                                     (char *[]){"stream", "max_version", "dl_device", "copy", NULL}, &stream,
                                     &version, &wanted, &copy) ||
        (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &minor)) ||
        (copies = PyObject_IsTrue(copy)) < 0 || !(device = export_device(self, wanted, copy)))
        return NULL;
    copies |= device != dg_device_of_tensor(self);
    if (major < 1 && !copies && dg_tensor_of(self)->storage->read_only)
        return PyErr_Format(PyExc_BufferError, "__dlpack__: a read-only tensor needs DLPack 1.0 or later");
    if (!dg_let_escape(self, "a tensor's memory is handed out through DLPack"))
        return NULL;
    const dg_layout dense = dg_dense_like(&dg_tensor_of(self)->layout);
    PyObject *result = copies ? dg_copied_to(self, device, &dense) : Py_NewRef(self);
    const bool ready = result && (dg_is_host(device) || hand_to_stream(result, stream));
    Py_XSETREF(result, ready ? make_capsule(dg_tensor_of(result), major >= 1, copies) : NULL);
    return result;
}

const dg_method dg_dlpack_methods[] = {
    DG_METHOD("__dlpack__", dlpack_method, DG_KEYWORDS,
              "/, *, stream=None, max_version=None, dl_device=None, copy=None", ""),
    DG_METHOD("__dlpack_device__", dlpack_device_method, METH_NOARGS, "/", ""),
    {{0}, NULL},
};

PyMethodDef dg_dlpack_functions[] = {
    {"from_dlpack", from_dlpack_function, METH_O,
     "from_dlpack($module, source, /)\n--\n\nA tensor that shares the memory of another library's."},
    {"from_any_capsule", from_any_capsule_function, METH_O,
     "from_any_capsule($module, capsule, /)\n--\n\nAs from_dlpack, but it takes opaque dtypes too."},
    {0},
};
