/* Zero-copy exchange through DLPack capsules, versioned and not. */
#include "python/dlpack.h"

static const uint8_t codes[DG_NUM_DTYPES] = {DL_BOOL,  DL_UINT,   DL_INT,   DL_INT,
                                             DL_FLOAT, DL_BFLOAT, DL_FLOAT, DL_FLOAT};

const char *dg_describe_dlpack(const dl_tensor *tensor, dg_memory *memory) {
    int dtype = 0;
    while (dtype < DG_NUM_DTYPES &&
           (codes[dtype] != tensor->code || dg_itemsize((dg_dtype)dtype) * 8 != tensor->bits))
        dtype++;
    if (tensor->device_type != DL_CPU)
        return "it is not on the CPU";
    if (dtype == DG_NUM_DTYPES || tensor->lanes != 1)
        return "its dtype is not one that dsgraph has";
    if (tensor->rank < 0 || tensor->rank > DG_MAX_RANK)
        return "it has more than 8 dimensions";
    dg_layout *layout = &memory->layout;
    *memory = (dg_memory){
        (char *)tensor->data + tensor->byte_offset, {(dg_dtype)dtype, tensor->rank, 0, {0}, {0}}, false};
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
    /* Any address will do: weights mapped from a safetensors file are often not even aligned to an element.
     */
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

static PyObject *consume(PyObject *capsule) {
    const bool is_versioned = PyCapsule_IsValid(capsule, "dltensor_versioned");
    void *managed = PyCapsule_GetPointer(capsule, is_versioned ? "dltensor_versioned" : "dltensor");
    if (!managed)
        return NULL;
    const dl_versioned *versioned = managed;
    dg_memory memory;
    const char *problem = is_versioned && versioned->major != 1
                              ? "its DLPack version is not 1.x"
                              : dg_describe_dlpack(is_versioned ? &versioned->tensor : managed, &memory);
    if (problem)
        return PyErr_Format(PyExc_BufferError, "from_dlpack: cannot use this tensor: %s", problem);
    memory.read_only = is_versioned && (versioned->flags & DL_READ_ONLY);
    PyCapsule_SetName(capsule, is_versioned ? "used_dltensor_versioned" : "used_dltensor");
    return dg_import(&memory, is_versioned ? release_versioned : release_legacy, managed);
}

static PyObject *from_dlpack_function(PyObject *module, PyObject *source) {
    (void)module;
    if (PyCapsule_CheckExact(source))
        return consume(source);
    PyObject *capsule = dg_call_python("dsgraph._exchange", "export_capsule", "(O)", source);
    Py_XSETREF(capsule, capsule ? consume(capsule) : NULL);
    return capsule;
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
    self->tensor = (dg_tensor){dg_storage_retain(tensor->storage), tensor->layout};
    dg_layout *layout = &self->tensor.layout;
    const dl_tensor described = {dg_tensor_data(tensor),
                                 DL_CPU,
                                 0,
                                 layout->rank,
                                 codes[layout->dtype],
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

static PyObject *dlpack_method(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *stream = Py_None, *version = Py_None, *device = Py_None;
    int copy = 0, major = 0, minor = 0, device_type = DL_CPU, device_id = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|$OOOp:__dlpack__",
                                     (char *[]){"stream", "max_version", "dl_device", "copy", NULL}, &stream,
                                     &version, &device, &copy) ||
        (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &minor)) ||
        (device != Py_None && !PyArg_Parse(device, "(ii)", &device_type, &device_id)))
        return NULL;
    if (device_type != DL_CPU || device_id != 0)
        return PyErr_Format(PyExc_BufferError, "__dlpack__: cannot export a CPU tensor to device %R", device);
    if (major < 1 && !copy && dg_tensor_of(self)->storage->read_only)
        return PyErr_Format(PyExc_BufferError, "__dlpack__: a read-only tensor needs DLPack 1.0 or later");
    if (!dg_let_escape(self, "a tensor's memory is handed out through DLPack"))
        return NULL;
    const dg_layout dense = dg_dense_like(&dg_tensor_of(self)->layout);
    PyObject *result = copy ? dg_copied(self, &dense) : Py_NewRef(self);
    Py_XSETREF(result, result ? make_capsule(dg_tensor_of(result), major >= 1, copy) : NULL);
    return result;
}

static PyObject *dlpack_device_method(PyObject *self, PyObject *unused) {
    (void)self, (void)unused;
    return Py_BuildValue("(ii)", DL_CPU, 0);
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
    {0},
};
