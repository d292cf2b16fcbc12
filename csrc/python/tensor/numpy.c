/* Zero-copy exchange with NumPy. The only file that uses its C API. */
#include "python/tensor/tensor.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include "cpu/cpu.h"
#include "graph/recorder.h"

/* DG_NUM_DTYPES if we have no such dtype. */
static dg_dtype dtype_for(int numpy_type) {
    if (!PyTypeNum_ISNUMBER(numpy_type) || PyTypeNum_ISCOMPLEX(numpy_type) || numpy_type == NPY_LONGDOUBLE)
        return DG_NUM_DTYPES;
    PyArray_Descr *descriptor = PyArray_DescrFromType(numpy_type); /* a built-in one, so this cannot fail */
    const int64_t bytes = PyDataType_ELSIZE(descriptor);
    Py_DECREF(descriptor);
    if (!PyTypeNum_ISINTEGER(numpy_type))
        return dg_find_dtype(numpy_type == NPY_BOOL ? DG_TRUTH : DG_IEEE, bytes);
    const dg_dtype dtype = dg_find_dtype(PyTypeNum_ISSIGNED(numpy_type) ? DG_SIGNED : DG_UNSIGNED, bytes);
    return dg_kind_of(dtype) == DG_OPAQUE ? DG_NUM_DTYPES : dtype;
}

/* NPY_NOTYPE if NumPy has no such dtype. */
static int numpy_type_for(dg_dtype dtype) {
    for (int numpy_type = 0; numpy_type <= NPY_HALF; numpy_type++) /* the last of its numbers */
        if (dtype_for(numpy_type) == dtype)
            return numpy_type;
    return NPY_NOTYPE;
}

bool dg_is_array(PyObject *object) {
    return PyArray_Check(object);
}

bool dg_is_numpy_number(PyObject *object) {
    return PyArray_IsScalar(object, Number) || PyArray_IsScalar(object, Bool);
}

int dg_parse_numpy_dtype(PyObject *object, dg_dtype *dtype) {
    PyArray_Descr *descriptor = NULL;
    if (!PyArray_DescrConverter(object, &descriptor))
        return 0;
    *dtype = dtype_for(descriptor->type_num);
    Py_DECREF(descriptor);
    if (*dtype == DG_NUM_DTYPES)
        PyErr_Format(PyExc_TypeError, "dsgraph has no dtype %R", object);
    return *dtype != DG_NUM_DTYPES;
}

const char *dg_describe_array(PyObject *object, dg_memory *memory) {
    PyArrayObject *array = (PyArrayObject *)object;
    dg_layout *layout = &memory->layout;
    *memory = (dg_memory){PyArray_DATA(array),
                          {dtype_for(PyArray_TYPE(array)), PyArray_NDIM(array), 0, {0}, {0}},
                          &dg_cpu_backend,
                          !PyArray_ISWRITEABLE(array)};
    if (layout->dtype == DG_NUM_DTYPES)
        return "its dtype is not one that dsgraph has";
    if (layout->rank > DG_MAX_RANK)
        return "it has more than 8 dimensions";
    if (!PyArray_ISNOTSWAPPED(array))
        return "it is byte-swapped";
    const int64_t itemsize = dg_itemsize(layout->dtype);
    for (int axis = 0; axis < layout->rank; axis++) {
        const int64_t stride = PyArray_STRIDE(array, axis);
        layout->shape[axis] = PyArray_DIM(array, axis);
        layout->strides[axis] = dg_max(stride, 0) / itemsize;
        if (layout->shape[axis] > 1 && (stride < 0 || stride % itemsize))
            return "it has a negative or fractional stride";
    }
    dg_error ignored;
    return dg_check_shape("", layout, &ignored) == DG_OK ? NULL : "it has more than 2^48 elements";
}

PyObject *dg_array_bytes(PyObject *array) {
    PyArrayObject *self = (PyArrayObject *)array;
    PyObject *bytes = PyBytes_FromFormat("%d %d ", PyArray_TYPE(self), PyArray_NDIM(self));
    PyBytes_ConcatAndDel(&bytes,
                         PyBytes_FromStringAndSize((const char *)PyArray_DIMS(self),
                                                   PyArray_NDIM(self) * (Py_ssize_t)sizeof(npy_intp)));
    PyBytes_ConcatAndDel(&bytes, PyArray_ToString(self, NPY_CORDER));
    return bytes;
}

PyObject *dg_import(const dg_memory *memory, void (*release)(void *), void *owner) {
    /* Owners may give an empty tensor no address, which to us would mean a symbolic one. */
    static _Alignas(DG_ALIGNMENT) char nothing;
    const int64_t bytes = dg_bytes(&memory->layout);
    const dg_tensor tensor = {.storage = dg_storage_wrap(memory->backend, bytes ? memory->address : &nothing,
                                                         bytes, release, owner),
                              .layout = memory->layout};
    if (!tensor.storage)
        return PyErr_NoMemory();
    tensor.storage->read_only = memory->read_only;
    tensor.storage->imported = true;
    dg_record_import(dg_current_recorder(), &tensor);
    return dg_wrap(tensor);
}

static PyObject *share_array(const char *op, PyObject *array) {
    dg_memory memory;
    const char *problem = dg_describe_array(array, &memory);
    if (problem)
        return PyErr_Format(memory.layout.dtype == DG_NUM_DTYPES ? PyExc_TypeError : PyExc_ValueError,
                            "%s: cannot use this array of %S: %s", op, PyArray_DESCR((PyArrayObject *)array),
                            problem);
    return dg_import(&memory, dg_release_object, Py_NewRef(array));
}

static PyObject *share_copy(const char *op, PyObject *array, int numpy_type) {
    PyObject *result =
        PyArray_FROM_OTF(array, numpy_type, NPY_ARRAY_CARRAY | NPY_ARRAY_ENSURECOPY | NPY_ARRAY_FORCECAST);
    Py_XSETREF(result, result ? share_array(op, result) : NULL);
    return result;
}

PyObject *dg_from_array(const char *op, PyObject *array) {
    dg_memory memory;
    if (dg_describe_array(array, &memory) && memory.layout.dtype != DG_NUM_DTYPES)
        return share_copy(op, array, numpy_type_for(memory.layout.dtype));
    return share_array(op, array);
}

PyObject *dg_from_nested(PyObject *data, dg_dtype *dtype) {
    PyObject *array = PyArray_FROM_O(data);
    if (!array)
        return NULL;
    const int numpy_type = PyArray_TYPE((PyArrayObject *)array);
    const bool from_python = PyFloat_CheckExact(data) || PyList_Check(data) || PyTuple_Check(data);
    if (*dtype == DG_NUM_DTYPES && from_python && numpy_type == NPY_FLOAT64)
        *dtype = DG_FLOAT32;
    /* Given a dtype to go to, we can take the integers that we lack. */
    const bool widen =
        *dtype != DG_NUM_DTYPES && PyTypeNum_ISINTEGER(numpy_type) && dtype_for(numpy_type) == DG_NUM_DTYPES;
    Py_SETREF(array,
              widen ? share_copy("tensor", array, dg_kind_of(*dtype) == DG_FLOATS ? NPY_FLOAT64 : NPY_INT64)
                    : dg_from_array("tensor", array));
    return array;
}

bool dg_let_escape(PyObject *tensor, const char *how) {
    dg_give_up(dg_current_recorder(), "escape", how);
    if (!dg_tensor_of(tensor)->storage->data)
        PyErr_SetString(PyExc_ValueError, "the tensor has no data");
    return !PyErr_Occurred();
}

static PyObject *numpy_method(PyObject *self, PyObject *unused) {
    (void)unused;
    if (dg_layout_of(self).dtype == DG_BFLOAT16)
        return PyErr_Format(PyExc_TypeError, "numpy: NumPy has no bfloat16; call .to(dsgraph.float32) first");
    if (!dg_is_host(dg_device_of_tensor(self)))
        return PyErr_Format(PyExc_TypeError, "numpy: the tensor is on %s; call .cpu() first",
                            dg_device_of_tensor(self)->name);
    /* A view of its own keeps the memory alive even if `self` is rebound. */
    PyObject *owner = dg_let_escape(self, "a tensor's memory is handed to NumPy")
                          ? dg_view(self, &dg_tensor_of(self)->layout)
                          : NULL;
    if (!owner)
        return NULL;
    const dg_tensor *tensor = dg_tensor_of(owner);
    npy_intp shape[DG_MAX_RANK], strides[DG_MAX_RANK];
    for (int axis = 0; axis < tensor->layout.rank; axis++) {
        shape[axis] = tensor->layout.shape[axis];
        strides[axis] = tensor->layout.strides[axis] * dg_itemsize(tensor->layout.dtype);
    }
    PyObject *array =
        PyArray_New(&PyArray_Type, tensor->layout.rank, shape, numpy_type_for(tensor->layout.dtype), strides,
                    dg_tensor_data(tensor), 0, tensor->storage->read_only ? 0 : NPY_ARRAY_WRITEABLE, NULL);
    if (!array)
        Py_DECREF(owner);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) /* steals `owner` either way */
        Py_CLEAR(array);
    return array;
}

static PyObject *array_method(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *dtype = Py_None;
    PyObject *copy = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|OO:__array__", (char *[]){"dtype", "copy", NULL}, &dtype,
                                     &copy))
        return NULL;
    PyArray_Descr *descriptor = NULL;
    PyObject *array = numpy_method(self, NULL);
    if (!array || !PyArray_DescrConverter2(dtype, &descriptor)) {
        Py_XDECREF(array);
        return NULL;
    }
    const int flags = NPY_ARRAY_FORCECAST | (copy == Py_True ? NPY_ARRAY_ENSURECOPY : 0);
    PyObject *result =
        PyArray_FromArray((PyArrayObject *)array, descriptor, flags); /* steals the descriptor */
    if (result && result != array && copy == Py_False)
        Py_SETREF(result, PyErr_Format(PyExc_ValueError, "__array__: converting to %S needs a copy", dtype));
    Py_DECREF(array);
    return result;
}

static PyObject *from_numpy_function(PyObject *module, PyObject *array) {
    (void)module;
    if (!dg_is_array(array))
        return PyErr_Format(PyExc_TypeError, "from_numpy: expected a NumPy array, got %s",
                            Py_TYPE(array)->tp_name);
    return share_array("from_numpy", array);
}

const dg_method dg_numpy_methods[] = {
    DG_METHOD("numpy", numpy_method, METH_NOARGS, "/", "A NumPy array that shares the tensor's memory."),
    DG_METHOD("__array__", array_method, DG_KEYWORDS, "/, dtype=None, copy=None", ""),
    {{0}, NULL},
};

int dg_init_numpy(PyObject *module) {
    static PyMethodDef functions[] = {
        {"from_numpy", from_numpy_function, METH_O,
         "from_numpy($module, array, /)\n--\n\nA tensor that shares the array's memory."},
        {0},
    };
    import_array1(-1);
    return PyModule_AddFunctions(module, functions);
}
