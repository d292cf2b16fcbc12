/* Nearest and bilinear resizing of [plane, y, x, inner], where `inner` is the channels of a channels-last
 * image and 1 for a planar one. Source positions are computed with torch's arithmetic, rounding included. */
#include "cpu/kernels/vector.h"

typedef struct {
    int64_t low, high;
    real weight; /* of `high` */
} source;

static source source_of(const dg_job *job, int axis, int64_t index) {
    const int64_t from = job->inputs[0].shape[2 + axis];
    const int64_t to = job->attrs.size[axis];
    const double given = job->attrs.step[axis];
    if (job->op == DG_OP_NEAREST) {
        const float step = given > 0 ? (float)given : (float)from / (float)to;
        const int64_t nearest = dg_min((int64_t)((float)index * step), from - 1);
        return (source){nearest, nearest, 0};
    }
    real position = (real)index;
    if (job->attrs.align_corners)
        position *= to > 1 ? (real)(from - 1) / (real)(to - 1) : 0;
    else if (from != to)
        position = (given > 0 ? (real)given : (real)from / (real)to) * (position + (real)0.5) - (real)0.5;
    position = dg_maximum(position, 0);
    const int64_t low = dg_min((int64_t)position, from - 1);
    return (source){low, from == to ? low : dg_min(low + 1, from - 1), dg_minimum(position - (real)low, 1)};
}

static int64_t inner_size(const dg_job *job) {
    return dg_is_row_major(&job->inputs[0]) ? 1 : job->output.shape[1];
}

/* `inner` may be the constant 1. */
DG_INLINE void resize_row(const dg_call *call, int64_t row, int64_t inner) {
    const dg_job *job = call->job;
    const int64_t *from = job->inputs[0].shape;
    const int64_t *size = job->attrs.size;
    const source *columns = (const source *)call->scratch;
    const source y = source_of(job, 0, row % size[0]);
    const real *upper = (const real *)call->inputs[0] + (row / size[0] * from[2] + y.low) * from[3] * inner;
    const real *lower = upper + (y.high - y.low) * from[3] * inner;
    real *restrict out = (real *)call->output + row * size[1] * inner;
    for (int64_t x = 0; x < size[1]; x++, out += inner) {
        const int64_t left = columns[x].low * inner;
        const int64_t right = columns[x].high * inner;
        const real w = columns[x].weight;
        if (job->op == DG_OP_NEAREST) {
            memcpy(out, upper + left, (size_t)inner * sizeof(real));
            continue;
        }
        for (int64_t c = 0; c < inner; c++)
            out[c] = (1 - y.weight) * ((1 - w) * upper[left + c] + w * upper[right + c]) +
                     y.weight * ((1 - w) * lower[left + c] + w * lower[right + c]);
    }
}

static void resize_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const dg_call *call = context;
    const int64_t inner = inner_size(call->job);
    if (inner == 1)
        resize_row(call, row, 1);
    else
        resize_row(call, row, inner);
}

static dg_status run_resize(const dg_call *call) {
    const dg_job *job = call->job;
    for (int64_t x = 0; x < job->attrs.size[1]; x++)
        ((source *)call->scratch)[x] = source_of(job, 1, x);
    dg_parallel(job->threads, dg_numel(&job->output) / (job->attrs.size[1] * inner_size(job)), resize_task,
                call);
    return DG_OK;
}

void DG_KERNEL(prepare_resize)(dg_job *job) {
    if (!dg_is_channels_last(&job->inputs[0]))
        dg_make_dense(&job->inputs[0], NULL);
    if (inner_size(job) == 1)
        dg_make_dense(&job->output, NULL);
    else
        dg_want_channels_last(&job->output);
    job->threads = dg_threads_for((double)dg_numel(&job->output));
    job->scratch_bytes = job->attrs.size[1] * (int64_t)sizeof(source);
    job->run = run_resize;
}
