/* Gives meaning to the derivative formulas in the op table. Run with no derivation, a formula builds nothing
 * and only notes what it reads, so that is never written down twice. */
#include <math.h>

#include "ops/derivatives.h"

typedef struct {
    const dg_derivation *d; /* may be NULL */
    dg_dtype dtype;
    int operand;
    unsigned reads;
} formula;

static dg_value read_value(formula *f, int position) {
    f->reads |= 1U << position;
    return !f->d ? 0 : position == DG_MOST_READ ? f->d->result : f->d->operands[position];
}

static dg_value apply(const formula *f, dg_op op, const dg_value *inputs) {
    if (!f->d)
        return 0;
    /* A comparison has to see its operands as the op itself did. */
    const dg_attrs attrs = {.dtype = dg_ops[op].flags & DG_COMPARES ? f->d->attrs->dtype : f->dtype};
    return dg_op_of(f->d->builder, op, &attrs, dg_ops[op].arity, inputs);
}

#define a read_value(f, 0)
#define b read_value(f, 1)
#define c read_value(f, 2)
#define y read_value(f, DG_MOST_READ)
#define g (f->d ? f->d->gradient : 0)
#define N(number) (f->d ? dg_number(f->d->builder, f->dtype, number) : 0)
#define ZERO (f->d ? dg_zeros(f->d->builder, &f->d->inputs[f->operand]) : 0)
#define NONE DG_ABSENT
#define OP(id, ...) apply(f, DG_OP_##id, (dg_value[]){__VA_ARGS__})
#define ADD(p, q) OP(ADD, p, q)
#define SUB(p, q) OP(SUB, p, q)
#define MUL(p, q) OP(MUL, p, q)
#define DIV(p, q) OP(DIV, p, q)
#define NEG(p) OP(NEG, p)
#define SQUARE(p) OP(SQUARE, p)
#define IF(p, test, q, then, otherwise) OP(WHERE, OP(test, p, q), then, otherwise)

/* (a s)' = s + a s (1 - s) u', where s = sigmoid(u). `gain` is a u'. */
static dg_value gated_slope(formula *f, dg_value u, dg_value gain) {
    const dg_value s = OP(SIGMOID, u);
    return MUL(s, ADD(N(1), MUL(gain, SUB(N(1), s))));
}

/* (a cdf(a))' = cdf(a) + a pdf(a) */
static dg_value gelu_slope(formula *f) {
    const dg_value cdf = MUL(N(0.5), ADD(N(1), OP(ERF, MUL(a, N(M_SQRT1_2)))));
    const dg_value pdf = MUL(N(M_2_SQRTPI * M_SQRT1_2 / 2), OP(EXP, MUL(N(-0.5), SQUARE(a))));
    return ADD(cdf, MUL(a, pdf));
}

/* u = k (a + 0.044715 a^3), with k = 2 sqrt(2 / pi) */
static dg_value gelu_tanh_slope(formula *f) {
    const dg_value linear = MUL(a, N(M_2_SQRTPI * M_SQRT2));
    const dg_value cubic = MUL(linear, MUL(N(0.044715), SQUARE(a)));
    return gated_slope(f, ADD(linear, cubic), ADD(linear, MUL(N(3), cubic)));
}

/* Nothing for the operand that loses, and half for each in a tie. */
static dg_value share_of_winner(formula *f, dg_value loses) {
    return OP(WHERE, loses, N(0), IF(a, EQ, b, MUL(g, N(0.5)), g));
}

/* A base of 0 has a flat power, where y log(a) would be NaN. */
static dg_value exponent_slope(formula *f) {
    const dg_value slope = MUL(y, OP(LOG, a));
    return IF(a, EQ, N(0), IF(b, GE, N(0), N(0), slope), slope);
}

#define CHOSEN(first, second, third, ...) (f->operand == 0 ? (first) : f->operand == 1 ? (second) : (third))
#define DEFINE_FORMULA(id, name, arity, kinds, flags, value, ...) \
    static dg_value id##_formula(formula *f) {                    \
        return CHOSEN(__VA_ARGS__, NONE, NONE, NONE);             \
    }
DG_ELEMENTWISE_OPS(DEFINE_FORMULA) // NOLINT(bugprone-branch-clone,misc-redundant-expression): rows repeat

#define FORMULA_ENTRY(id, ...) id##_formula,
static dg_value (*const formulas[])(formula *) = {DG_ELEMENTWISE_OPS(FORMULA_ENTRY)};

int dg_elementwise_reads(dg_op op, int operand) {
    formula f = {.operand = operand};
    return formulas[op](&f) == DG_ABSENT ? DG_ABSENT : (int)f.reads;
}

void dg_derive_elementwise(const dg_derivation *d, dg_value *gradients) {
    const dg_dtype dtype = (dg_dtype)d->attrs->dtype;
    for (int i = 0; i < d->count; i++)
        if (d->wanted[i])
            gradients[i] = formulas[d->op](&(formula){d, dg_is_half(dtype) ? DG_FLOAT32 : dtype, i, 0});
}
