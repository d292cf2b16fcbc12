/* The derivative rules: from the gradient of an op's result to those of its operands. They are made of ops
 * that have rules themselves, so gradients can be differentiated again. */
#ifndef DG_OPS_DERIVATIVES_H
#define DG_OPS_DERIVATIVES_H

#include "ops/builder.h"

/* Only the first few operands of an op are ever read by its rule. */
enum { DG_MOST_READ = 4, DG_READS_RESULT = 1 << DG_MOST_READ };

typedef struct {
    dg_builder *builder;
    dg_op op;
    const dg_attrs *attrs;
    const dg_layout *picks; /* of a VIEW or an UPDATE */
    int count;
    const dg_layout *inputs; /* their strides are only a hint of how gradients should lie */
    const bool *wanted;
    /* Those that dg_reads does not name for a wanted operand may be DG_NO_VALUE. */
    dg_value operands[DG_MOST_READ];
    /* These two may have been reshaped. */
    dg_value result, gradient;
} dg_derivation;

/* Whether a gradient can reach this operand, if it and the result are floats. */
bool dg_has_derivative(dg_op op, int operand);
/* What the rule reads for this operand's gradient: a bit for each operand, and DG_READS_RESULT. */
unsigned dg_reads(dg_op op, int operand);

/* Gives each wanted operand's gradient, in its shape and dtype, and DG_ABSENT for the others. */
void dg_derive(dg_derivation d, dg_value *gradients);

/* Between the rules' own files. A rule fills the wanted gradients, which dg_derive then conforms. */
typedef void dg_derivative_rule(const dg_derivation *d, dg_value *gradients);
dg_derivative_rule dg_derive_elementwise, dg_derive_conv, dg_derive_pool, dg_derive_resize;
/* DG_ABSENT if the operand has no derivative, and otherwise its dg_reads. */
int dg_elementwise_reads(dg_op op, int operand);

#endif
