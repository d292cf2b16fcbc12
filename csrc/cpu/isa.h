/* What the sources under kernels/ provide. They are compiled once per instruction set (see setup.py). */
#ifndef DG_CPU_ISA_H
#define DG_CPU_ISA_H

#include "cpu/job.h"

/* Chains hold every value in one of three types: halves as float, and bool and the integers as int64. */
typedef enum { DG_CLASS_INT64, DG_CLASS_FLOAT, DG_CLASS_DOUBLE, DG_NUM_CLASSES } dg_class;

/* A two-dimensional piece of an operand. Strides are in bytes. */
typedef struct {
    char *data;
    int64_t row_stride;
    int64_t column_stride;
} dg_block;

typedef void dg_loop(const dg_block *out, const dg_block *a, const dg_block *b, const dg_block *c,
                     int64_t rows, int64_t columns);

typedef struct {
    /* These take blocks whose rows are contiguous. Comparisons write int64. */
    dg_loop *ops[DG_NUM_ELEMENTWISE_OPS][DG_NUM_CLASSES];
    /* A DG_CHEAP op on the floats a * b + c, which round twice, as the two ops would. NULL for the others. */
    dg_loop *scaled[DG_NUM_ELEMENTWISE_OPS];
    dg_loop *round_to[DG_NUM_DTYPES]; /* float to a half type's precision */
    /* load[from][to] reads any strides and writes rows in `to`'s class. Halves are loaded as float32, but
     * from float64 as DG_FLOAT16, which readies them for `round_to`. */
    dg_loop *load[DG_NUM_DTYPES][DG_NUM_DTYPES];
    /* From rows in the dtype's class to any strides. */
    dg_loop *store[DG_NUM_DTYPES];
    dg_loop *store_float_as_byte; /* quantising is common, and int64 is a slow way round */
    /* Bit for bit, between any strides. */
    dg_loop *copy[DG_NUM_DTYPES];
} dg_loop_set;

/* The floating-point kernels, by family. */
typedef struct {
    dg_prepare *prepare[DG_NUM_FAMILIES];
} dg_kernel_set;

const dg_loop_set *dg_cpu_loops(void);
/* Those for float64 are built for the baseline only. Any other dtype has float32's. Sets `dots` to the
 * instructions that this kernel may use. */
dg_prepare *dg_cpu_kernel(dg_family family, dg_dtype dtype, unsigned *dots);

/* The bytes in one core's data caches. */
typedef struct {
    int64_t first, second;
} dg_caches;
dg_caches dg_cpu_caches(void);

#endif
