/* Elementwise functions, methods, in-place forms and operators, with torch's type promotion. */
#include "python/autograd/node.h"

/* ---- Promotion ---- */

typedef struct {
    PyObject *tensor; /* owned; NULL for a number */
    dg_scalar scalar;
} operand;

/* Tensors with dimensions decide first, then 0-d ones, then numbers. A later rank counts only if it is of a
 * higher kind. */
static dg_dtype promoted(int count, const operand *operands) {
    dg_dtype ranks[3] = {DG_BOOL, DG_BOOL, DG_BOOL};
    for (int i = 0; i < count; i++) {
        PyObject *tensor = operands[i].tensor;
        const int rank = !tensor ? 2 : dg_tensor_of(tensor)->layout.rank == 0;
        ranks[rank] = dg_promote(ranks[rank], tensor ? dg_layout_of(tensor).dtype
                                                     : dg_default_dtype(operands[i].scalar.kind));
    }
    dg_dtype dtype = ranks[0];
    for (int rank = 1; rank < 3; rank++)
        if (dg_kind_of(ranks[rank]) > dg_kind_of(dtype))
            dtype = ranks[rank];
    return dtype;
}

static bool parse_operand(const char *op, PyObject *object, operand *result) {
    const int found = dg_is_tensor(object) ? 0 : dg_parse_scalar(object, &result->scalar);
    result->tensor = found == 0 ? dg_as_tensor(op, object) : NULL;
    return found > 0 || result->tensor;
}

/* `dtype` is DG_NUM_DTYPES to promote. */
static PyObject *apply_as(dg_op op, PyObject *const *objects, dg_dtype dtype) {
    const dg_op_info *info = &dg_ops[op];
    operand operands[3] = {{0}};
    PyObject *tensors[3] = {NULL};
    PyObject *result = NULL;
    for (int i = 0; i < info->arity; i++)
        if (!objects[i] || !parse_operand(info->name, objects[i], &operands[i]))
            goto done;
    if (dtype == DG_NUM_DTYPES)
        dtype = op == DG_OP_WHERE ? promoted(2, operands + 1) : promoted(info->arity, operands);
    if ((info->flags & DG_TO_FLOAT) && dg_kind_of(dtype) != DG_FLOATS)
        dtype = DG_FLOAT32;
    const dg_dtype scalar_dtype = (info->flags & DG_WIDE_SCALAR) && dg_is_half(dtype) ? DG_FLOAT32 : dtype;
    for (int i = 0; i < info->arity; i++) {
        if (!operands[i].tensor && !(operands[i].tensor = dg_scalar_tensor(operands[i].scalar, scalar_dtype)))
            goto done;
        tensors[i] = operands[i].tensor;
    }
    result = dg_execute(op, &(dg_attrs){.dtype = dtype}, info->arity, tensors);
done:
    for (int i = 0; i < DG_COUNT(operands); i++)
        Py_XDECREF(operands[i].tensor);
    return result;
}

static PyObject *binary(dg_op op, PyObject *a, PyObject *b) {
    return apply_as(op, (PyObject *[3]){a, b}, DG_NUM_DTYPES);
}

/* Common exponents become cheaper ops, as they do in torch. */
static PyObject *power(PyObject *base, PyObject *exponent) {
    dg_scalar scalar;
    const int found = dg_is_tensor(base) ? dg_parse_scalar(exponent, &scalar) : 0;
    if (found <= 0)
        return found < 0 ? NULL : binary(DG_OP_POW, base, exponent);
    const double value = dg_scalar_real(scalar);
    const dg_dtype dtype = dg_layout_of(base).dtype;
    if (dg_kind_of(dtype) != DG_FLOATS && scalar.kind != DG_FLOATS && value < 0)
        return PyErr_Format(PyExc_ValueError, "pow: integers cannot be raised to the negative power %R",
                            exponent);
    if (dg_kind_of(dtype) != DG_FLOATS)
        return binary(DG_OP_POW, base, exponent);
    static const struct {
        double exponent;
        dg_op op;
    } cheaper[] = {
        {2, DG_OP_SQUARE}, {3, DG_OP_CUBE}, {0.5, DG_OP_SQRT}, {-0.5, DG_OP_RSQRT}, {-1, DG_OP_RECIPROCAL}};
    for (int i = 0; i < DG_COUNT(cheaper); i++)
        if (value == cheaper[i].exponent)
            return dg_presented(apply_as(cheaper[i].op, (PyObject *[3]){base}, dtype), "pow");
    return binary(DG_OP_POW, base, exponent);
}

PyObject *dg_elementwise(dg_op op, PyObject *const *operands) {
    return op == DG_OP_POW ? power(operands[0], operands[1]) : apply_as(op, operands, DG_NUM_DTYPES);
}

/* Writes `result`, whose reference it takes over, into `self`. */
static PyObject *store_in(const char *op, PyObject *self, PyObject *result) {
    const dg_dtype dtype = dg_layout_of(self).dtype;
    if (result && dg_kind_of(dg_layout_of(result).dtype) > dg_kind_of(dtype))
        Py_SETREF(result,
                  PyErr_Format(PyExc_TypeError, "%s: a %s result cannot be written in place to a %s tensor",
                               op, dg_dtype_name(dg_layout_of(result).dtype), dg_dtype_name(dtype)));
    Py_XSETREF(result, dg_assign(op, self, result, true));
    return result;
}

/* ---- The methods that come from the op table ---- */

/* In the dtype of the sum, so that a narrow `other` does not wrap. */
static PyObject *scaled_term(const char *op, PyObject *self, PyObject *other, PyObject *alpha) {
    PyObject *term = dg_as_tensor(op, other);
    if (term && dg_kind_of(dg_layout_of(term).dtype) != DG_FLOATS)
        Py_SETREF(term, dg_cast(term, promoted(2, (operand[]){{.tensor = self}, {.tensor = term}})));
    Py_XSETREF(term, binary(DG_OP_MUL, term, alpha));
    return term;
}

static PyObject *scaled(dg_op op, PyObject *self, PyObject *other, PyObject *alpha) {
    PyObject *result = dg_is_tensor(other) || dg_is_array(other)
                           ? scaled_term(dg_ops[op].name, self, other, alpha)
                           : PyNumber_Multiply(other, alpha);
    Py_XSETREF(result, binary(op, self, result));
    return result;
}

static PyObject *rounded_quotient(PyObject *self, PyObject *other, PyObject *mode) {
    const char *name = PyUnicode_Check(mode) ? PyUnicode_AsUTF8(mode) : "";
    if (name && (strcmp(name, "floor") == 0 || strcmp(name, "trunc") == 0))
        return binary(name[0] == 'f' ? DG_OP_FLOOR_DIVIDE : DG_OP_TRUNC_DIVIDE, self, other);
    return PyErr_Format(PyExc_ValueError, "div: rounding_mode must be None, 'floor' or 'trunc', got %R",
                        mode);
}

static PyObject *table_method(dg_op op, PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *other = NULL;
    PyObject *option = Py_None;
    if (!kwargs && PyTuple_GET_SIZE(args) == dg_ops[op].arity - 1)
        return dg_elementwise(op,
                              (PyObject *[3]){self, dg_ops[op].arity > 1 ? PyTuple_GET_ITEM(args, 0) : NULL});
    if (dg_ops[op].arity == 1)
        return PyErr_Format(PyExc_TypeError, "%s takes only the tensor", dg_ops[op].name);
    char *keyword = op == DG_OP_ADD || op == DG_OP_SUB ? "alpha" : op == DG_OP_DIV ? "rounding_mode" : NULL;
    char format[48];
    snprintf(format, sizeof format, "O%s:%s", keyword ? "|$O" : "", dg_ops[op].name);
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, format,
                                     (char *[]){op == DG_OP_POW ? "exponent" : "other", keyword, NULL},
                                     &other, &option))
        return NULL;
    if (option == Py_None)
        return dg_elementwise(op, (PyObject *[3]){self, other});
    return op == DG_OP_DIV ? rounded_quotient(self, other, option) : scaled(op, self, other, option);
}

#define DEFINE_METHODS(id, name, ...)                                                  \
    static PyObject *id##_method(PyObject *self, PyObject *args, PyObject *kwargs) {   \
        return table_method(DG_OP_##id, self, args, kwargs);                           \
    }                                                                                  \
    static PyObject *id##_in_place(PyObject *self, PyObject *args, PyObject *kwargs) { \
        return store_in(name "_", self, id##_method(self, args, kwargs));              \
    }
DG_ELEMENTWISE_OPS(DEFINE_METHODS)

static const char *parameters_of(dg_op op) {
    if (op == DG_OP_ADD || op == DG_OP_SUB)
        return ", other, *, alpha=1";
    if (op == DG_OP_DIV)
        return ", other, *, rounding_mode=None";
    return dg_ops[op].arity == 1 ? "" : op == DG_OP_POW ? ", exponent" : ", other";
}

const dg_method *dg_table_methods(void) {
#define METHOD_PAIR(id, name, ...) {name "_", id##_method, id##_in_place},
    static const struct {
        const char *in_place_name;
        PyCFunctionWithKeywords plain, in_place;
    } pairs[] = {DG_ELEMENTWISE_OPS(METHOD_PAIR)};
    static char docs[DG_NUM_ELEMENTWISE_OPS][3][128];
    static dg_method rows[2 * DG_NUM_ELEMENTWISE_OPS + 1];
    dg_method *row = rows;
    for (int op = 0; op < DG_NUM_ELEMENTWISE_OPS; op++) {
        if (dg_ops[op].flags & DG_PRIVATE)
            continue;
        const char *name = dg_ops[op].name;
        for (int i = 0; i < 3; i++)
            snprintf(docs[op][i], sizeof docs[op][i], "%s%s(%s, /%s)\n--\n\nElementwise %s%s.", name,
                     i == 2 ? "_" : "", i == 1 ? "$module, input" : "$self", parameters_of((dg_op)op), name,
                     i == 2 ? ", in place" : "");
        *row++ = (dg_method){{name, DG_CFUNCTION(pairs[op].plain), DG_KEYWORDS, docs[op][0]}, docs[op][1]};
        *row++ = (dg_method){
            {pairs[op].in_place_name, DG_CFUNCTION(pairs[op].in_place), DG_KEYWORDS, docs[op][2]}, NULL};
    }
    return rows;
}

/* ---- Those made of other ops ---- */

#define DEFINE_LOGICAL(name, op)                                    \
    static PyObject *name(PyObject *self, PyObject *other) {        \
        return apply_as(op, (PyObject *[3]){self, other}, DG_BOOL); \
    }
DEFINE_LOGICAL(logical_and, DG_OP_BITWISE_AND)
DEFINE_LOGICAL(logical_or, DG_OP_BITWISE_OR)
DEFINE_LOGICAL(logical_xor, DG_OP_BITWISE_XOR)

static PyObject *logical_not(PyObject *self, PyObject *unused) {
    (void)unused;
    return logical_xor(self, Py_True);
}

static PyObject *bitwise_not(PyObject *self, PyObject *unused) {
    (void)unused;
    PyObject *result = dg_scalar_tensor((dg_scalar){DG_INTEGERS, -1, 0}, dg_layout_of(self).dtype);
    Py_XSETREF(result, binary(DG_OP_BITWISE_XOR, self, result));
    return result;
}

/* `op` is DG_OP_MAXIMUM for a lower bound. One beyond the dtype's range must not wrap into it. */
static PyObject *bounded(dg_op op, PyObject *tensor, PyObject *bound) {
    dg_scalar scalar;
    const int found = tensor ? dg_parse_scalar(bound, &scalar) : -1;
    const int side = found > 0 ? dg_out_of_range(scalar, dg_layout_of(tensor).dtype) : 0;
    if (side == 0)
        return found < 0 ? NULL : binary(op, tensor, bound);
    if (side == (op == DG_OP_MAXIMUM ? -1 : 1))
        return binary(op, tensor, tensor);
    return PyErr_Format(PyExc_OverflowError, "clamp: %s cannot hold %R",
                        dg_dtype_name(dg_layout_of(tensor).dtype), bound);
}

static bool is_plain_bound(PyObject *bound) {
    return bound == Py_None || PyFloat_Check(bound) || PyLong_Check(bound) || dg_is_numpy_number(bound);
}

/* One op, whose gradient at a bound is zero. A tensor as a bound gets half of it there, as in maximum. */
static PyObject *clamp_to_numbers(PyObject *self, PyObject *low, PyObject *high) {
    PyObject *open_end = PyFloat_FromDouble(low == Py_None ? -INFINITY : INFINITY);
    PyObject *operands[3] = {self, low == Py_None ? open_end : low, high == Py_None ? open_end : high};
    PyObject *result = open_end ? dg_elementwise(DG_OP_CLAMP, operands) : NULL;
    Py_XDECREF(open_end);
    return result;
}

static PyObject *clamp(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *low = Py_None;
    PyObject *high = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|OO:clamp", (char *[]){"min", "max", NULL}, &low, &high))
        return NULL;
    if (low == Py_None && high == Py_None)
        return PyErr_Format(PyExc_ValueError, "clamp: give min, max or both");
    if (dg_kind_of(dg_layout_of(self).dtype) == DG_FLOATS && is_plain_bound(low) && is_plain_bound(high))
        return clamp_to_numbers(self, low, high);
    PyObject *result = low == Py_None ? Py_NewRef(self) : bounded(DG_OP_MAXIMUM, self, low);
    if (high != Py_None)
        Py_XSETREF(result, bounded(DG_OP_MINIMUM, result, high));
    return result;
}

static PyObject *clamp_in_place(PyObject *self, PyObject *args, PyObject *kwargs) {
    return store_in("clamp_", self, clamp(self, args, kwargs));
}

const dg_method dg_elementwise_methods[] = {
    DG_FUNCTION("logical_and", logical_and, METH_O, "other, /", "Whether both are non-zero."),
    DG_FUNCTION("logical_or", logical_or, METH_O, "other, /", "Whether either is non-zero."),
    DG_FUNCTION("logical_xor", logical_xor, METH_O, "other, /", "Whether exactly one is non-zero."),
    DG_FUNCTION("logical_not", logical_not, METH_NOARGS, "/", "Whether each element is zero."),
    DG_FUNCTION("bitwise_not", bitwise_not, METH_NOARGS, "/", "Every bit flipped."),
    DG_FUNCTION("clamp", clamp, DG_KEYWORDS, "/, min=None, max=None",
                "Each element brought into [min, max]."),
    DG_METHOD("clamp_", clamp_in_place, DG_KEYWORDS, "/, min=None, max=None", "Clamp in place."),
    {{0}, NULL},
};

/* ---- Operators ---- */

static bool is_operand(PyObject *object) {
    return dg_is_tensor(object) || PyFloat_Check(object) || PyLong_Check(object) || dg_is_array(object) ||
           dg_is_numpy_number(object);
}

static PyObject *operate(dg_op op, PyObject *a, PyObject *b) {
    if (!is_operand(a) || !is_operand(b))
        Py_RETURN_NOTIMPLEMENTED;
    return dg_elementwise(op, (PyObject *[3]){a, b});
}

static PyObject *operate_in_place(dg_op op, PyObject *self, PyObject *other) {
    PyObject *result = operate(op, self, other);
    return result == Py_NotImplemented ? result : store_in(dg_ops[op].name, self, result);
}

#define OPERATORS(X)              \
    X(add, ADD)                   \
    X(subtract, SUB)              \
    X(multiply, MUL)              \
    X(true_divide, DIV)           \
    X(floor_divide, FLOOR_DIVIDE) \
    X(remainder, REMAINDER) X(and, BITWISE_AND) X(or, BITWISE_OR) X(xor, BITWISE_XOR)

#define DEFINE_OPERATOR(slot, id)                                  \
    static PyObject *nb_##slot(PyObject *a, PyObject *b) {         \
        return operate(DG_OP_##id, a, b);                          \
    }                                                              \
    static PyObject *nb_inplace_##slot(PyObject *a, PyObject *b) { \
        return operate_in_place(DG_OP_##id, a, b);                 \
    }
OPERATORS(DEFINE_OPERATOR)

static PyObject *nb_power(PyObject *a, PyObject *b, PyObject *modulus) {
    return modulus == Py_None ? operate(DG_OP_POW, a, b) : Py_NewRef(Py_NotImplemented);
}

static PyObject *nb_inplace_power(PyObject *a, PyObject *b, PyObject *modulus) {
    (void)modulus;
    return operate_in_place(DG_OP_POW, a, b);
}

static PyObject *nb_matrix_multiply(PyObject *a, PyObject *b) {
    return is_operand(a) && is_operand(b) ? dg_matmul(a, b) : Py_NewRef(Py_NotImplemented);
}

static PyObject *nb_negative(PyObject *self) {
    return dg_elementwise(DG_OP_NEG, (PyObject *[3]){self});
}

static PyObject *nb_positive(PyObject *self) {
    return Py_NewRef(self);
}

static PyObject *nb_absolute(PyObject *self) {
    return dg_elementwise(DG_OP_ABS, (PyObject *[3]){self});
}

static PyObject *nb_invert(PyObject *self) {
    return bitwise_not(self, NULL);
}

static PyObject *compare(PyObject *self, PyObject *other, int how) {
    static const dg_op ops[] = {[Py_LT] = DG_OP_LT, [Py_LE] = DG_OP_LE, [Py_EQ] = DG_OP_EQ,
                                [Py_NE] = DG_OP_NE, [Py_GT] = DG_OP_GT, [Py_GE] = DG_OP_GE};
    return operate(ops[how], self, other);
}

#define OPERATOR_SLOTS(slot, id) {Py_nb_##slot, nb_##slot}, {Py_nb_inplace_##slot, nb_inplace_##slot},
const PyType_Slot dg_operator_slots[] = {
    {Py_nb_power, nb_power},
    {Py_nb_inplace_power, nb_inplace_power},
    {Py_nb_matrix_multiply, nb_matrix_multiply},
    {Py_nb_negative, nb_negative},
    {Py_nb_positive, nb_positive},
    {Py_nb_absolute, nb_absolute},
    {Py_nb_invert, nb_invert},
    {Py_tp_richcompare, compare},
    OPERATORS(OPERATOR_SLOTS){0},
};
