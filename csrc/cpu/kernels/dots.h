/* C = A B' as dot products of rows, for when A has so few rows that the time goes into reading B. */
#ifndef DG_CPU_KERNELS_DOTS_H
#define DG_CPU_KERNELS_DOTS_H

#include "cpu/kernels/formats.h"

typedef struct {
    const real *a; /* [rows, b.columns] */
    int64_t rows, a_row_stride;
    stored_rows b;
    real *c; /* [rows, b.rows] */
    int64_t c_row_stride;
} dots;

#define take_dots DG_KERNEL(take_dots)
void take_dots(const dots *d);
/* A is int8, as B is, and C is int32. */
#define take_byte_dots DG_KERNEL(take_byte_dots)
void take_byte_dots(const dots *d);

#endif
