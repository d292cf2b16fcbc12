/* Brings operands into the form in which a product's instruction takes them. */
#ifndef DG_CPU_KERNELS_PACKING_H
#define DG_CPU_KERNELS_PACKING_H

#include "cpu/kernels/formats.h"
#include "cpu/kernels/product.h"

/* The widest instruction that is exact for the job's operands. */
static inline terms terms_of(const dg_job *job) {
    if (job->dtype == DG_INT8)
        return job->dots & DG_BYTE_DOTS ? BYTE_QUADS : INT16_PAIRS;
    return job->dtype == DG_BFLOAT16 && (job->dots & DG_BFLOAT16_DOTS) ? BFLOAT16_PAIRS : REALS;
}

/* Whether as_words gives these rows where they lie. */
static inline bool are_words(terms t, format f, int64_t columns, int64_t row_stride) {
    const bool is_same = t == REALS            ? f == AS_REALS
                         : t == BFLOAT16_PAIRS ? f == AS_BFLOAT16
                                               : t == BYTE_QUADS;
    return is_same && columns % terms_in_word(t) == 0 && row_stride % terms_in_word(t) == 0;
}

/* Gives the rows as words, and their distance: where they lie if it can, and else densely in `room`. A last
 * word is filled up with zeros. */
#define as_words DG_KERNEL(as_words)
const real *as_words(terms t, const stored_rows *from, real *room, int64_t *row_stride);

/* These three fill panel[words][PANEL] from at most PANEL columns of B, with zeros in the other lanes. */

#define pack_panel DG_KERNEL(pack_panel)
void pack_panel(const real *from, int64_t depth_stride, int64_t column_stride, int64_t depth, int64_t columns,
                real *panel);
/* Each of the stored rows is a column of B. */
#define pack_columns DG_KERNEL(pack_columns)
void pack_columns(terms t, const stored_rows *from, real *panel);
/* Each is a row of B. */
#define pack_rows DG_KERNEL(pack_rows)
void pack_rows(terms t, const stored_rows *from, real *panel);

#endif
