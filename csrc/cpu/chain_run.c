/* The interpreter of chain plans. */
#include <string.h>

#include "cpu/chain_plan.h"

/* A task's worth: enough to repay handing it out, and few enough to balance the threads. */
enum { TASK_ELEMENTS = 8192 };

void dg_chain_bind(dg_chain_call *call, const dg_chain_plan *plan, char *first, char *const *rest,
                   char *output) {
    call->plan = plan;
    call->operands[0] = first;
    for (int i = 1; i < plan->num_operands - 1; i++)
        call->operands[i] = rest[i - 1];
    call->operands[plan->num_operands - 1] = output;
    atomic_init(&call->divided_by_zero, false);
}

const char *dg_chain_output(const dg_chain_call *call) {
    return call->operands[call->plan->num_operands - 1];
}

int64_t dg_chain_output_itemsize(const dg_chain_call *call) {
    return call->plan->output_itemsize;
}

const char *dg_chain_companion(const dg_chain_call *call) {
    const dg_chain_plan *plan = call->plan;
    const int output = plan->num_operands - 1;
    for (int i = 1; i < output; i++)
        if (memcmp(plan->strides[i], plan->strides[output], (size_t)plan->rank * sizeof(int64_t)) == 0)
            return call->operands[i];
    return NULL;
}

static bool holds_zero(const dg_block *block, int64_t rows, int64_t columns) {
    bool found = false;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            found |= ((const int64_t *)(block->data + row * block->row_stride))[column] == 0;
    return found;
}

/* Not on the stack, all of which may be no larger in a thread that OpenMP or the user has started. */
static _Thread_local _Alignas(DG_ALIGNMENT) char register_file[DG_REGISTER_FILE_BYTES];

/* `values` arrives with the operands' blocks filled in. */
static void run_block(dg_chain_call *call, char *registers, dg_block *values, int64_t rows, int64_t columns) {
    const dg_chain_plan *plan = call->plan;
    for (int i = 0; i < plan->num_instructions; i++) {
        const dg_instruction *next = &plan->instructions[i];
        dg_block *out = &values[next->itemsize ? plan->num_operands + i : plan->num_operands - 1];
        if (next->itemsize)
            *out = (dg_block){registers + next->reg * plan->register_bytes,
                              next->one_row ? 0 : columns * next->itemsize, next->itemsize};
        if (next->divides && holds_zero(&values[next->sources[1]], rows, columns))
            call->divided_by_zero = true;
        next->loop(out, &values[next->sources[0]], &values[next->sources[1]], &values[next->sources[2]],
                   next->one_row ? 1 : rows, columns);
    }
}

/* Finds where each operand's row `row` starts, and returns how many evenly spaced rows begin there. */
static int64_t locate_row(const dg_chain_call *call, int64_t row, char **starts) {
    const dg_chain_plan *plan = call->plan;
    int64_t run = plan->shape[plan->rank - 2];
    for (int i = 0; i < plan->num_operands; i++)
        starts[i] = call->operands[i];
    for (int axis = plan->rank - 2; row > 0; axis--) {
        const int64_t outer = row < plan->shape[axis] ? 0 : row / plan->shape[axis];
        const int64_t index = row - outer * plan->shape[axis];
        for (int i = 0; i < plan->num_operands; i++)
            starts[i] += index * plan->strides[i][axis];
        if (axis == plan->rank - 2)
            run -= index;
        row = outer;
    }
    return run;
}

void dg_chain_run_tile(dg_chain_call *call, dg_tile tile, char *first) {
    const dg_chain_plan *plan = call->plan;
    const int64_t rows = tile.rows, column = tile.column, columns = tile.columns;
    const int64_t block_columns = dg_min(columns, plan->block_columns);
    const int64_t block_rows = rows == 1 ? 1 : plan->block_elements / block_columns;
    dg_block values[DG_MAX_OPERANDS + DG_MAX_INSTRUCTIONS];
    char *starts[DG_MAX_OPERANDS] = {0}, *registers = register_file;
    for (int64_t row = tile.row, end = row + rows; row < end;) {
        const int64_t height = dg_min(dg_min(block_rows, end - row), locate_row(call, row, starts));
        for (int64_t done = 0; done < columns; done += block_columns) {
            for (int i = 0; i < plan->num_operands; i++) {
                const int64_t *strides = &plan->strides[i][plan->rank - 2];
                values[i] = (dg_block){starts[i] + (column + done) * strides[1], strides[0], strides[1]};
            }
            if (first) {
                const int64_t itemsize = plan->first_itemsize;
                values[0] = (dg_block){first + ((row - tile.row) * columns + done) * itemsize,
                                       columns * itemsize, itemsize};
            }
            run_block(call, registers, values, height, dg_min(block_columns, columns - done));
        }
        row += height;
    }
}

typedef struct {
    dg_chain_call *call;
    int64_t rows, columns;
    int64_t task_rows, task_columns, tasks_across;
} tiling;

static void run_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const tiling *t = context;
    const int64_t row = task / t->tasks_across * t->task_rows;
    const int64_t column = task % t->tasks_across * t->task_columns;
    dg_chain_run_tile(t->call,
                      (dg_tile){row, dg_min(t->task_rows, t->rows - row), column,
                                dg_min(t->task_columns, t->columns - column)},
                      NULL);
}

void dg_chain_run(dg_chain_call *call) {
    const dg_chain_plan *plan = call->plan;
    tiling t = {.call = call, .rows = 1, .columns = plan->shape[plan->rank - 1]};
    for (int axis = 0; axis < plan->rank - 1; axis++)
        t.rows *= plan->shape[axis];
    const int threads = dg_threads_for((double)(t.rows * t.columns) * (0.3 + 0.3 * plan->num_instructions));
    if (threads == 1) {
        dg_chain_run_tile(call, (dg_tile){0, t.rows, 0, t.columns}, NULL);
        return;
    }
    t.task_columns = dg_min(t.columns, plan->block_columns * (TASK_ELEMENTS / plan->block_elements));
    t.task_rows = dg_round_up(TASK_ELEMENTS / t.task_columns,
                              plan->block_elements / dg_min(t.columns, plan->block_columns));
    t.tasks_across = dg_ceil_div(t.columns, t.task_columns);
    dg_parallel(threads, dg_ceil_div(t.rows, t.task_rows) * t.tasks_across, run_task, &t);
}

dg_status dg_chain_status(const dg_chain_call *call, dg_error *error) {
    return call->divided_by_zero ? DG_FAIL(error, DG_ZERO_DIVISION, "integer division or remainder by zero")
                                 : DG_OK;
}

void dg_copy_run(const dg_chain_plan *plan, char *from, char *to) {
    dg_chain_call call = {.plan = plan, .operands = {from, to}};
    dg_chain_run(&call);
}
