/* torch.matmul's rules for vectors and batches, on top of the op that takes equal batches of matrices. */
#include "python/autograd/node.h"

/* A view with the leading dimensions stretched to those of `batches`. */
static PyObject *stretched(PyObject *matrices, const dg_layout *batches) {
    dg_layout layout = dg_layout_of(matrices);
    dg_layout wanted = *batches;
    for (int back = 1; back <= 2; back++)
        wanted.shape[wanted.rank - back] = layout.shape[layout.rank - back];
    dg_broadcast(&layout, &wanted, &layout);
    return dg_lent(matrices, dg_view(matrices, &layout));
}

/* Integers other than int8 have no kernel of their own: they are multiplied out and summed. */
static PyObject *multiply_integers(PyObject *a, PyObject *b) {
    PyObject *factors[3] = {dg_unsqueezed("matmul", a, -1), dg_unsqueezed("matmul", b, -3)};
    PyObject *result = dg_elementwise(DG_OP_MUL, factors);
    const int64_t depth = result ? INT64_C(1) << (dg_layout_of(result).rank - 2) : 0;
    Py_XSETREF(result, dg_execute(DG_OP_SUM, &(dg_attrs){.axes = depth}, 1, &result));
    Py_XSETREF(result, dg_squeezed(result, depth));
    Py_XSETREF(result, dg_cast(result, dg_layout_of(a).dtype));
    Py_XDECREF(factors[0]);
    Py_XDECREF(factors[1]);
    return result;
}

/* Both have at least two dimensions. `shape` is the result's. */
static PyObject *multiply_matrices(PyObject *a, PyObject *b, const dg_layout *shape, bool widens) {
    dg_layout left = dg_layout_of(a);
    if (dg_kind_of(left.dtype) == DG_INTEGERS && left.dtype != DG_INT8 && left.dtype == dg_layout_of(b).dtype)
        return multiply_integers(a, b);
    PyObject *operands[2] = {NULL};
    if (dg_layout_of(b).rank == 2) { /* one matrix for every batch: the batches are just more rows */
        const int64_t depth = left.shape[--left.rank];
        operands[0] = dg_reshaped(a, 2, (int64_t[]){dg_numel(&left), depth});
        operands[1] = Py_NewRef(b);
    } else if ((operands[0] = stretched(a, shape))) {
        operands[1] = stretched(b, shape);
    }
    PyObject *result =
        dg_execute(DG_OP_MATMUL, &(dg_attrs){.widens = widens && dg_is_half(left.dtype)}, 2, operands);
    Py_XSETREF(result, dg_reshaped(result, shape->rank, shape->shape));
    if (!widens)
        Py_XSETREF(result, dg_cast(result, left.dtype));
    Py_XDECREF(operands[0]);
    Py_XDECREF(operands[1]);
    return result;
}

static bool result_shape(dg_layout a, dg_layout b, dg_layout *result) {
    const int64_t rows = a.shape[a.rank - 2];
    const int64_t columns = b.shape[b.rank - 1];
    if (a.shape[a.rank - 1] != b.shape[b.rank - 2])
        return false;
    a.rank -= 2;
    b.rank -= 2;
    dg_error ignored;
    if (dg_infer(DG_OP_ADD, &(dg_attrs){0}, 2, (dg_layout[]){a, b}, result, &ignored) != DG_OK)
        return false;
    result->shape[result->rank++] = rows;
    result->shape[result->rank++] = columns;
    return true;
}

static PyObject *multiply(PyObject *left, PyObject *right, bool widens) {
    PyObject *a = dg_as_tensor("matmul", left);
    PyObject *b = a ? dg_as_tensor("matmul", right) : NULL;
    PyObject *result = NULL;
    if (!b)
        goto done;
    const dg_layout given[2] = {dg_layout_of(a), dg_layout_of(b)};
    if (given[0].rank == 1)
        Py_SETREF(a, dg_unsqueezed("matmul", a, 0));
    if (a && given[1].rank == 1)
        Py_SETREF(b, dg_unsqueezed("matmul", b, 1));
    if (!a || !b)
        goto done;
    dg_layout shape;
    if (given[0].rank == 0 || given[1].rank == 0 || !result_shape(dg_layout_of(a), dg_layout_of(b), &shape)) {
        PyErr_Format(PyExc_ValueError, "matmul: shapes %s and %s cannot be multiplied",
                     dg_shape_text(&given[0]).text, dg_shape_text(&given[1]).text);
        goto done;
    }
    result = multiply_matrices(a, b, &shape, widens);
    if (given[0].rank == 1 || given[1].rank == 1)
        Py_XSETREF(result, dg_squeezed(result, (int64_t)((given[0].rank == 1) | (given[1].rank == 1) << 1)
                                                   << (shape.rank - 2)));
done:
    Py_XDECREF(a);
    Py_XDECREF(b);
    return dg_presented(result, NULL);
}

PyObject *dg_matmul(PyObject *left, PyObject *right) {
    return multiply(left, right, false);
}

PyObject *dg_widened_matmul(PyObject *left, PyObject *right) {
    return multiply(left, right, true);
}

const dg_method dg_matmul_methods[] = {
    DG_FUNCTION("matmul", dg_matmul, METH_O, "other, /", "The matrix product, with batches broadcast."),
    {{0}, NULL},
};
