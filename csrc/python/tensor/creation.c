/* Tensors from Python's values. What these functions make is a literal to the recorder. */
#include "python/autograd/node.h"

#include <math.h>

#include "cpu/cpu.h"
#include "graph/recorder.h"

int dg_parse_scalar(PyObject *object, dg_scalar *scalar) {
    if (PyFloat_Check(object)) {
        *scalar = (dg_scalar){.kind = DG_FLOATS, .real = PyFloat_AS_DOUBLE(object)};
        return 1;
    }
    if (PyLong_Check(object)) {
        *scalar = (dg_scalar){PyBool_Check(object) ? DG_BOOLS : DG_INTEGERS, PyLong_AsLongLong(object), 0};
        return scalar->integer == -1 && PyErr_Occurred() ? -1 : 1;
    }
    if (!dg_is_numpy_number(object))
        return 0;
    PyObject *item = PyObject_CallMethod(object, "item", NULL);
    const int found = !item                                       ? -1
                      : PyFloat_Check(item) || PyLong_Check(item) ? dg_parse_scalar(item, scalar)
                                                                  : 0;
    Py_XDECREF(item);
    return found;
}

static int parse_number(PyObject *object, void *scalar) {
    const int found = dg_parse_scalar(object, scalar);
    if (found == 0)
        PyErr_Format(PyExc_TypeError, "expected a number, got %s", Py_TYPE(object)->tp_name);
    return found > 0;
}

dg_dtype dg_default_dtype(dg_kind kind) {
    return kind == DG_FLOATS ? DG_FLOAT32 : kind == DG_INTEGERS ? DG_INT64 : DG_BOOL;
}

int dg_out_of_range(dg_scalar value, dg_dtype dtype) {
    if (value.kind != DG_INTEGERS || dg_kind_of(dtype) != DG_INTEGERS || dtype == DG_INT64)
        return 0;
    const int64_t count = INT64_C(1) << (8 * dg_itemsize(dtype));
    const int64_t lowest = dg_encoding_of(dtype) == DG_SIGNED ? -count / 2 : 0;
    return (value.integer >= lowest + count) - (value.integer < lowest);
}

static PyObject *finish_literal(dg_tensor tensor) {
    dg_record_literal(dg_current_recorder(), &tensor, &tensor);
    return dg_wrap(tensor);
}

PyObject *dg_scalar_tensor(dg_scalar value, dg_dtype dtype) {
    dg_tensor tensor = {.layout = {.dtype = dtype}};
    dg_error error;
    if (dg_allocate(&dg_cpu_backend, &tensor, &error) != DG_OK)
        return dg_raise(&error);
    dg_scalar_store(value, dtype, tensor.storage->data);
    return finish_literal(tensor);
}

PyObject *dg_as_operand(const char *op, PyObject *object, dg_dtype dtype) {
    dg_scalar scalar;
    const int found = dg_parse_scalar(object, &scalar);
    return found < 0 ? NULL : found ? dg_scalar_tensor(scalar, dtype) : dg_as_tensor(op, object);
}

/* Takes over the tensor. */
static PyObject *as_leaf(PyObject *tensor, bool requires_grad) {
    if (tensor && requires_grad && !dg_set_requires_grad(tensor, true))
        Py_CLEAR(tensor);
    return tensor;
}

static PyObject *tensor_function(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    PyObject *data = NULL;
    dg_dtype dtype = DG_NUM_DTYPES;
    const dg_backend *device = &dg_cpu_backend;
    int requires_grad = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|O&O&p:tensor",
                                     (char *[]){"data", "dtype", "device", "requires_grad", NULL}, &data,
                                     dg_parse_dtype, &dtype, dg_parse_device, &device, &requires_grad))
        return NULL;
    PyObject *result = dg_is_tensor(data) ? dg_detached(data) : dg_from_nested(data, &dtype);
    if (!result)
        return NULL;
    dg_layout layout = dg_dense_like(&dg_tensor_of(result)->layout);
    layout.dtype = dtype == DG_NUM_DTYPES ? layout.dtype : dtype;
    Py_SETREF(result, dg_copied_to(result, device, &layout));
    return as_leaf(result, requires_grad);
}

static PyObject *filled(const char *op, const dg_backend *device, const dg_layout *layout, dg_scalar value) {
    dg_error error;
    if (layout->rank < 0)
        return NULL;
    if (dg_check_shape(op, layout, &error) != DG_OK)
        return dg_raise(&error);
    const dg_layout dense = dg_row_major(layout);
    PyObject *result = dg_scalar_tensor(value, layout->dtype);
    Py_XSETREF(result, dg_copied_to(result, device, &dense));
    return result;
}

static PyObject *filled_with_integer(const char *op, PyObject *args, PyObject *kwargs, int64_t value) {
    dg_layout layout = {.dtype = DG_FLOAT32};
    const dg_backend *device = &dg_cpu_backend;
    int requires_grad = 0;
    PyObject *none = PyTuple_New(0);
    const bool parsed =
        none && PyArg_ParseTupleAndKeywords(
                    none, kwargs, "|$O&O&p", (char *[]){"dtype", "device", "requires_grad", NULL},
                    dg_parse_dtype, &layout.dtype, dg_parse_device, &device, &requires_grad);
    Py_XDECREF(none);
    layout.rank = parsed ? dg_parse_spread_ints(op, args, layout.shape) : -1;
    return as_leaf(filled(op, device, &layout, (dg_scalar){DG_INTEGERS, value, 0}), requires_grad);
}

static PyObject *zeros_function(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    return filled_with_integer("zeros", args, kwargs, 0);
}

static PyObject *ones_function(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    return filled_with_integer("ones", args, kwargs, 1);
}

static PyObject *full_function(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    PyObject *size = NULL;
    const dg_backend *device = &dg_cpu_backend;
    dg_scalar value;
    int requires_grad = 0;
    dg_layout layout = {.dtype = DG_NUM_DTYPES};
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OO&|$O&O&p:full",
            (char *[]){"size", "fill_value", "dtype", "device", "requires_grad", NULL}, &size, parse_number,
            &value, dg_parse_dtype, &layout.dtype, dg_parse_device, &device, &requires_grad))
        return NULL;
    layout.dtype = layout.dtype == DG_NUM_DTYPES ? dg_default_dtype(value.kind) : layout.dtype;
    if (dg_out_of_range(value, layout.dtype))
        return PyErr_Format(PyExc_OverflowError, "full: %s cannot hold %lld", dg_dtype_name(layout.dtype),
                            (long long)value.integer);
    layout.rank = dg_parse_ints("full", size, layout.shape);
    return as_leaf(filled("full", device, &layout, value), requires_grad);
}

/* How many steps lie before the end; negative or NaN if they lead away from it. */
static double count_steps(dg_scalar start, dg_scalar end, dg_scalar step, bool floating) {
    if (floating)
        return ceil((dg_scalar_real(end) - dg_scalar_real(start)) / dg_scalar_real(step));
    if (step.integer == 0)
        return NAN;
    const __int128 distance = (__int128)end.integer - start.integer;
    const __int128 steps = (distance + step.integer + (step.integer > 0 ? -1 : 1)) / step.integer;
    return distance * step.integer < 0 ? -1 : (double)steps;
}

static PyObject *arange_function(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    dg_scalar start = {DG_INTEGERS, 0, 0};
    dg_scalar end = start;
    dg_scalar step = {DG_INTEGERS, 1, 0};
    PyObject *given_end = Py_None;
    int requires_grad = 0;
    const dg_backend *device = &dg_cpu_backend;
    dg_dtype dtype = DG_NUM_DTYPES;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "O&|OO&$O&O&p:arange",
            (char *[]){"start", "end", "step", "dtype", "device", "requires_grad", NULL}, parse_number, &end,
            &given_end, parse_number, &step, dg_parse_dtype, &dtype, dg_parse_device, &device,
            &requires_grad))
        return NULL;
    if (given_end != Py_None) {
        start = end;
        if (!parse_number(given_end, &end))
            return NULL;
    }
    const bool floating = (start.kind | end.kind | step.kind) & DG_FLOATS;
    const double count = count_steps(start, end, step, floating);
    dg_error error;
    if (!(count >= 0 && count <= (double)DG_MAX_ELEMENTS)) {
        dg_error_set(&error, DG_BAD_VALUE, "arange: cannot go from %g to %g in steps of %g",
                     dg_scalar_real(start), dg_scalar_real(end), dg_scalar_real(step));
        return dg_raise(&error);
    }
    dg_tensor tensor = {.layout = dg_flat(dtype != DG_NUM_DTYPES ? dtype
                                          : floating             ? DG_FLOAT32
                                                                 : DG_INT64,
                                          (int64_t)count)};
    if (dg_allocate(&dg_cpu_backend, &tensor, &error) != DG_OK)
        return dg_raise(&error);
    for (int64_t i = 0; i < (int64_t)count; i++) {
        const dg_scalar value = {floating ? DG_FLOATS : DG_INTEGERS, start.integer + i * step.integer,
                                 dg_scalar_real(start) + (double)i * dg_scalar_real(step)};
        dg_scalar_store(value, tensor.layout.dtype,
                        tensor.storage->data + i * dg_itemsize(tensor.layout.dtype));
    }
    PyObject *result = finish_literal(tensor);
    if (!dg_is_host(device))
        Py_XSETREF(result, dg_copied_to(result, device, &tensor.layout));
    return as_leaf(result, requires_grad);
}

#define CREATOR(name, parameters, doc) \
    { #name, DG_CFUNCTION(name##_function), DG_KEYWORDS, DG_SIGNATURE(#name, "$module", parameters, doc) }

PyMethodDef dg_creation_functions[] = {
    CREATOR(tensor, "/, data, dtype=None, device='cpu', requires_grad=False",
            "A new tensor with a copy of the data. Python's floats become float32."),
    CREATOR(zeros, "/, *size, dtype=None, device='cpu', requires_grad=False",
            "A tensor of zeros, float32 by default."),
    CREATOR(ones, "/, *size, dtype=None, device='cpu', requires_grad=False",
            "A tensor of ones, float32 by default."),
    CREATOR(full, "/, size, fill_value, *, dtype=None, device='cpu', requires_grad=False",
            "A tensor of one value."),
    CREATOR(arange, "/, start, end=None, step=1, *, dtype=None, device='cpu', requires_grad=False",
            "Evenly spaced values up to, and without, the end. A single argument is the end."),
    {0},
};
