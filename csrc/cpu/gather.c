/* Gather, out[i, j, k] = input[i, index[i, j, k], k], for any axis, and put, which is that assignment turned
 * round. Operands keep their own strides. */
#include <inttypes.h>
#include <string.h>

#include "cpu/job.h"

/* A task's worth: enough to repay handing it out, and few enough to balance the threads. */
enum { TASK_ELEMENTS = 8192 };

typedef struct {
    const dg_call *call;
    int64_t rows, width, task_rows;
    atomic_bool *failed;
    int64_t *bad_index; /* written by whoever sets `failed` */
} gathering;

static inline bool read_index(const gathering *g, int64_t position, int64_t *index) {
    const dg_job *job = g->call->job;
    const void *indices = g->call->inputs[1];
    const int64_t size = job->inputs[0].shape[job->attrs.axis];
    const int64_t given = job->inputs[1].dtype == DG_INT64 ? ((const int64_t *)indices)[position]
                                                           : ((const int32_t *)indices)[position];
    *index = given < 0 && job->attrs.wrap ? given + size : given;
    if (*index >= 0 && *index < size)
        return true;
    if (!atomic_exchange(g->failed, true))
        *g->bad_index = given;
    return false;
}

/* The last axis that is longer than 1, or the first. */
static int row_axis(const dg_layout *layout) {
    int axis = layout->rank - 1;
    while (axis > 0 && layout->shape[axis] == 1)
        axis--;
    return axis;
}

static inline void gather_row(const gathering *g, int64_t row, size_t itemsize) {
    const dg_job *job = g->call->job;
    const dg_layout *input = &job->inputs[0];
    const dg_layout *indices = &job->inputs[1];
    const int last = row_axis(&job->output);
    const int64_t axis = job->attrs.axis;
    char *out = g->call->output + (size_t)(row * g->width) * itemsize;
    int64_t source = 0;
    int64_t position = 0;
    for (int outer = last - 1; outer >= 0; outer--) {
        const int64_t i = row % indices->shape[outer];
        row /= indices->shape[outer];
        source += outer == axis ? 0 : i * input->strides[outer];
        position += i * indices->strides[outer];
    }
    const int64_t step = axis == last ? 0 : input->strides[last];
    const bool whole_row = indices->strides[last] == 0 && step == 1; /* an embedding */
    for (int64_t i = 0, index = 0; i < g->width; i++) {
        if (!read_index(g, position + i * indices->strides[last], &index))
            return;
        const char *from =
            g->call->inputs[0] + (size_t)(source + index * input->strides[axis] + i * step) * itemsize;
        if (whole_row) {
            memcpy(out, from, (size_t)g->width * itemsize);
            return;
        }
        memcpy(out + (size_t)i * itemsize, from, itemsize);
    }
}

static void gather_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const gathering *g = context;
    const size_t itemsize = (size_t)dg_itemsize(g->call->job->output.dtype);
    for (int64_t row = task * g->task_rows; row < dg_min(g->rows, (task + 1) * g->task_rows); row++) {
        /* A constant size turns the common case's memcpy into a move. */
        if (itemsize == 4)
            gather_row(g, row, 4);
        else
            gather_row(g, row, itemsize);
    }
}

static dg_status status_of(const gathering *g) {
    const dg_job *job = g->call->job;
    if (!*g->failed)
        return DG_OK;
    return DG_FAIL(g->call->error, DG_BAD_INDEX,
                   "%s: index %" PRId64 " is out of range for a dimension of size %" PRId64,
                   dg_ops[job->op].name, *g->bad_index, job->inputs[0].shape[job->attrs.axis]);
}

static dg_status run_gather(const dg_call *call) {
    const dg_job *job = call->job;
    const int64_t width = job->output.shape[row_axis(&job->output)];
    atomic_bool failed = false;
    int64_t bad_index = 0;
    const gathering g = {
        call, dg_numel(&job->output) / width, width, dg_ceil_div(TASK_ELEMENTS, width), &failed, &bad_index};
    dg_parallel(job->threads, dg_ceil_div(g.rows, g.task_rows), gather_task, &g);
    return status_of(&g);
}

void dg_prepare_gather(dg_job *job) {
    dg_make_dense(&job->output, NULL);
    job->threads = dg_threads_for((double)dg_numel(&job->output));
    job->run = run_gather;
}

static void add_run(dg_dtype dtype, char *to, const char *from, int64_t count) {
#define ADD_AS(T)                       \
    for (int64_t i = 0; i < count; i++) \
        ((T *)to)[i] += ((const T *)from)[i];
    if (dtype == DG_FLOAT32)
        ADD_AS(float)
    else if (dtype == DG_FLOAT64)
        ADD_AS(double)
    else if (dtype == DG_INT64)
        ADD_AS(int64_t)
    else if (dtype == DG_INT32)
        ADD_AS(int32_t)
    else
        ADD_AS(uint8_t)
#undef ADD_AS
}

static void put_row(const gathering *g, int64_t row) {
    const dg_job *job = g->call->job;
    const dg_layout *indices = &job->inputs[1], *values = &job->inputs[2], *output = &job->output;
    const int last = output->rank - 1;
    const int64_t axis = job->attrs.axis, itemsize = dg_itemsize(output->dtype);
    int64_t place = 0, position = 0, value = 0;
    for (int outer = last - 1; outer >= 0; outer--) {
        const int64_t i = row % values->shape[outer];
        row /= values->shape[outer];
        place += outer == axis ? 0 : i * output->strides[outer];
        position += i * indices->strides[outer];
        value += i * values->strides[outer];
    }
    const int64_t step = axis == last ? 0 : output->strides[last];
    const int64_t run = indices->strides[last] == 0 && step == 1 && values->strides[last] == 1 ? g->width : 1;
    for (int64_t i = 0, index = 0;
         i < g->width && read_index(g, position + i * indices->strides[last], &index); i += run) {
        char *to = g->call->output + (place + index * output->strides[axis] + i * step) * itemsize;
        const char *from = g->call->inputs[2] + (value + i * values->strides[last]) * itemsize;
        if (job->attrs.accumulates)
            add_run(output->dtype, to, from, run);
        else
            memcpy(to, from, (size_t)(run * itemsize));
    }
}

/* On one thread, so that the last of several values for an element is the one that stays. */
static dg_status run_put(const dg_call *call) {
    const dg_layout *values = &call->job->inputs[2];
    atomic_bool failed = false;
    int64_t bad_index = 0;
    const gathering g = {
        .call = call, .width = values->shape[values->rank - 1], .failed = &failed, .bad_index = &bad_index};
    const int64_t count = dg_numel(values);
    for (int64_t row = 0; row * g.width < count && !failed; row++)
        put_row(&g, row);
    return status_of(&g);
}

void dg_prepare_put(dg_job *job) {
    job->threads = 1;
    job->run = run_put;
}
