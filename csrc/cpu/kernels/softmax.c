/* Softmax, or its logarithm, of contiguous rows. */
#include "cpu/kernels/rows.h"

static void softmax_rows(const void *context, int64_t task, int thread) {
    (void)thread;
    const dg_call *call = context;
    const int64_t length = call->job->output.shape[call->job->attrs.axis];
    const int64_t count = rows_per_task(length) * length;
    const int64_t end = dg_min(dg_numel(&call->job->output), (task + 1) * count);
    for (int64_t start = task * count; start < end; start += length) {
        const real *x = (const real *)call->inputs[0] + start;
        real *y = (real *)call->output + start;
        const real highest = largest_in_row(x, length, 1);
        DG_SIMD
        for (int64_t i = 0; i < length; i++)
            y[i] = dg_exp(x[i] - highest);
        const double total = sum_row(y, length, 0, false);
        if (call->job->op == DG_OP_LOG_SOFTMAX) {
            const real logarithm = (real)log(total);
            DG_SIMD
            for (int64_t i = 0; i < length; i++)
                y[i] = x[i] - highest - logarithm;
            continue;
        }
        const real inverse = (real)(1 / total);
        for (int64_t i = 0; i < length; i++)
            y[i] *= inverse;
    }
}

static dg_status run_softmax(const dg_call *call) {
    const dg_job *job = call->job;
    const int64_t length = job->output.shape[job->attrs.axis];
    dg_parallel(job->threads, dg_ceil_div(dg_numel(&job->output) / length, rows_per_task(length)),
                softmax_rows, call);
    return DG_OK;
}

void DG_KERNEL(prepare_softmax)(dg_job *job) {
    dg_want_folded(job, INT64_C(1) << job->attrs.axis, true);
    job->threads = dg_threads_for(3.0 * (double)dg_numel(&job->output));
    job->run = run_softmax;
}
