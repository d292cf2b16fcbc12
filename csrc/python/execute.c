/* Runs ops and copies on Tensor objects. Each call holds its own references to the storages, since another
 * thread may rebind a tensor's data while the GIL is released. */
#include "python/tensor.h"

#include "graph/apply.h"
#include "graph/recorder.h"

enum { FEW_OPERANDS = 4, WORTH_RELEASING = 4096 };

static dg_tensor hold(PyObject *tensor) {
    dg_storage_retain(dg_tensor_of(tensor)->storage);
    return *dg_tensor_of(tensor);
}

/* A recorder reports to Python, so it keeps the GIL. */
static PyThreadState *release_gil(int64_t elements) {
    return elements >= WORTH_RELEASING && !dg_current_recorder() ? PyEval_SaveThread() : NULL;
}

static void restore_gil(PyThreadState *state) {
    if (state)
        PyEval_RestoreThread(state);
}

PyObject *dg_execute(dg_op op, const dg_attrs *attrs, int count, PyObject *const *tensors) {
    for (int i = 0; i < count; i++)
        if (!tensors[i])
            return NULL;
    dg_tensor few[FEW_OPERANDS];
    dg_tensor *inputs = count <= FEW_OPERANDS ? few : PyMem_Calloc((size_t)count, sizeof *inputs);
    if (!inputs)
        return PyErr_NoMemory();
    int64_t largest = 0;
    for (int i = 0; i < count; i++) {
        inputs[i] = hold(tensors[i]);
        largest = dg_max(largest, dg_numel(&inputs[i].layout));
    }
    dg_tensor result;
    dg_error error;
    PyThreadState *state = release_gil(largest);
    const dg_status status = dg_apply(op, attrs, count, count ? inputs : NULL, &result, &error);
    restore_gil(state);
    for (int i = 0; i < count; i++)
        dg_storage_release(inputs[i].storage);
    if (inputs != few)
        PyMem_Free(inputs);
    return status == DG_OK ? dg_wrap(result) : dg_raise(&error);
}

PyObject *dg_copied(PyObject *tensor, const dg_layout *layout) {
    if (!tensor)
        return NULL;
    const dg_tensor from = hold(tensor);
    dg_tensor result;
    dg_error error;
    PyThreadState *state = release_gil(dg_numel(layout));
    const dg_status status = dg_copy_as(&from, layout, &result, &error);
    restore_gil(state);
    dg_storage_release(from.storage);
    return status == DG_OK ? dg_wrap(result) : dg_raise(&error);
}

static PyObject *copied_like(PyObject *tensor, dg_dtype dtype) {
    dg_layout layout = dg_dense_like(&dg_tensor_of(tensor)->layout);
    layout.dtype = dtype;
    return dg_copied(tensor, &layout);
}

PyObject *dg_cast(PyObject *tensor, dg_dtype dtype) {
    return !tensor || dg_layout_of(tensor).dtype == dtype ? Py_XNewRef(tensor) : copied_like(tensor, dtype);
}

PyObject *dg_write(const char *op, PyObject *to, PyObject *from) {
    if (!to || !from)
        return NULL;
    const dg_tensor destination = hold(to);
    const dg_tensor source = hold(from);
    dg_error error;
    PyThreadState *state = release_gil(dg_numel(&destination.layout));
    const dg_status status = dg_copy_into(op, &destination, &source, &error);
    restore_gil(state);
    dg_storage_release(destination.storage);
    dg_storage_release(source.storage);
    return status == DG_OK ? Py_NewRef(to) : dg_raise(&error);
}

/* ---- The methods that only copy ---- */

static PyObject *clone_method(PyObject *self, PyObject *unused) {
    (void)unused;
    return copied_like(self, dg_layout_of(self).dtype);
}

static PyObject *contiguous_method(PyObject *self, PyObject *unused) {
    (void)unused;
    const dg_layout layout = dg_row_major(&dg_tensor_of(self)->layout);
    return dg_is_row_major(&dg_tensor_of(self)->layout) ? Py_NewRef(self) : dg_copied(self, &layout);
}

static PyObject *to_method(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *device = Py_None;
    dg_dtype dtype = dg_layout_of(self).dtype;
    int copy = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|OO&$p:to", (char *[]){"device", "dtype", "copy", NULL},
                                     &device, dg_parse_dtype, &dtype, &copy))
        return NULL;
    if (dg_is_tensor(device))
        dtype = dg_layout_of(device).dtype;
    else if (!(PyUnicode_Check(device) ? dg_parse_device(device, NULL) : dg_parse_dtype(device, &dtype)))
        return NULL;
    return copy ? copied_like(self, dtype) : dg_cast(self, dtype);
}

static PyObject *copy_method(PyObject *self, PyObject *source) {
    PyObject *result = dg_as_operand("copy_", source, dg_layout_of(self).dtype);
    Py_XSETREF(result, dg_write("copy_", self, result));
    return result;
}

static PyObject *zero_method(PyObject *self, PyObject *unused) {
    (void)unused;
    return copy_method(self, Py_False);
}

static PyObject *deep_copy_method(PyObject *self, PyObject *memo) {
    (void)memo;
    PyObject *copy = clone_method(self, NULL);
    Py_XSETREF(copy, copy ? PyObject_CallOneArg((PyObject *)Py_TYPE(self), copy) : NULL);
    return copy;
}

const dg_method dg_copy_methods[] = {
    DG_METHOD("clone", clone_method, METH_NOARGS, "/", "A copy, in the same memory order."),
    DG_METHOD("contiguous", contiguous_method, METH_NOARGS, "/",
              "The tensor if it is row-major, or a copy that is."),
    DG_METHOD(
        "to", to_method, DG_KEYWORDS, "/, device=None, dtype=None, *, copy=False",
        "The tensor with that device or dtype. The first argument may be either, or a tensor to match."),
    DG_METHOD("copy_", copy_method, METH_O, "src, /", "Write src, cast and broadcast, into the tensor."),
    DG_METHOD("fill_", copy_method, METH_O, "value, /", "Set every element."),
    DG_METHOD("zero_", zero_method, METH_NOARGS, "/", "Set every element to zero."),
    DG_METHOD("__deepcopy__", deep_copy_method, METH_O, "memo, /", ""),
    {{0}, NULL},
};
