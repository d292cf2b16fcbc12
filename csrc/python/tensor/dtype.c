/* dsgraph.float32 and its kin: one object per dtype. */
#include "python/tensor/tensor.h"

typedef struct {
    PyObject_HEAD
    dg_dtype value;
} DtypeObject;

static dg_dtype value_of(PyObject *self) {
    return ((DtypeObject *)self)->value;
}

static PyObject *dtype_repr(PyObject *self) {
    return PyUnicode_FromFormat("dsgraph.%s", dg_dtype_name(value_of(self)));
}

static PyObject *dtype_reduce(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyUnicode_FromString(dg_dtype_name(value_of(self)));
}

static PyObject *get_itemsize(PyObject *self, void *unused) {
    (void)unused;
    return PyLong_FromLongLong(dg_itemsize(value_of(self)));
}

static PyObject *get_is_floating_point(PyObject *self, void *unused) {
    (void)unused;
    return PyBool_FromLong(dg_kind_of(value_of(self)) == DG_FLOATS);
}

int dg_parse_dtype(PyObject *object, void *dtype) {
    if (object == Py_None)
        return 1;
    if (!Py_IS_TYPE(object, dg_py.dtype_type))
        return dg_parse_numpy_dtype(object, dtype);
    *(dg_dtype *)dtype = value_of(object);
    return 1;
}

static PyMethodDef methods[] = {{"__reduce__", dtype_reduce, METH_NOARGS, NULL}, {0}};

static PyGetSetDef properties[] = {
    {.name = "itemsize", .get = get_itemsize, .doc = "Bytes per element."},
    {.name = "is_floating_point", .get = get_is_floating_point},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "The type of a tensor's elements."},
    {Py_tp_repr, dtype_repr},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

int dg_init_dtypes(PyObject *module) {
    static PyType_Spec spec = {
        "dsgraph.dtype", sizeof(DtypeObject), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    dg_py.dtype_type = dg_add_type(module, &spec);
    for (int i = 0; i < DG_NUM_DTYPES; i++) {
        DtypeObject *dtype = dg_py.dtype_type ? PyObject_New(DtypeObject, dg_py.dtype_type) : NULL;
        if (!dtype)
            return -1;
        dtype->value = (dg_dtype)i;
        dg_py.dtypes[i] = (PyObject *)dtype;
        if (dg_kind_of(dtype->value) == DG_OPAQUE)
            continue;
        if (PyModule_AddObjectRef(module, dg_dtype_name(dtype->value), dg_py.dtypes[i]) < 0 ||
            dg_export(module, dg_dtype_name(dtype->value)) < 0)
            return -1;
    }
    PyObject *all = PyTuple_New(DG_NUM_DTYPES);
    for (int i = 0; all && i < DG_NUM_DTYPES; i++)
        PyTuple_SET_ITEM(all, i, Py_NewRef(dg_py.dtypes[i]));
    const int status = PyModule_AddObjectRef(module, "DTYPES", all);
    Py_XDECREF(all);
    return status;
}
