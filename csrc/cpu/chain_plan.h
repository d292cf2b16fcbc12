/* The plan that chain_prepare.c writes and chain_run.c follows. */
#ifndef DG_CPU_CHAIN_PLAN_H
#define DG_CPU_CHAIN_PLAN_H

#include "cpu/chain.h"
#include "cpu/isa.h"

enum {
    DG_MAX_OPERANDS = DG_MAX_CHAIN_INPUTS + 1,
    /* Per link: a load and a rounding for each of three operands, the op, and its rounding. Then two
     * for an epilogue's head, and a store. */
    DG_MAX_INSTRUCTIONS = DG_MAX_LINKS * 8 + 3,
    DG_REGISTER_FILE_BYTES = 32768,
};

/* An instruction's sources are numbered values, each a block: first the operands, then the result of each
 * instruction in turn. */
typedef struct {
    dg_loop *loop;
    uint8_t sources[3];
    uint8_t itemsize; /* of the result, or 0 if that goes straight to the output */
    uint8_t reg;      /* where the result is kept */
    bool one_row;     /* every row of the result is the same */
    bool divides;     /* the second source must hold no zero */
} dg_instruction;

struct dg_chain_plan {
    int num_operands;
    int64_t first_itemsize, output_itemsize;
    int rank; /* at least 2; the last axis runs along a row */
    int64_t shape[DG_MAX_RANK + 2];
    int64_t block_elements;
    int64_t block_columns;
    int64_t register_bytes;
    int num_instructions;
    dg_instruction *instructions;       /* behind `strides`, in the same allocation */
    int64_t strides[][DG_MAX_RANK + 2]; /* per operand, in bytes */
};

#endif
