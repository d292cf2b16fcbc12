/* Chooses how a matmul runs, and which way round it goes through the blocked product. */
#include "cpu/kernels/matmul.h"

static gemm_place locate_batch(const gemm *g, const dg_call *call, int64_t batch) {
    const char *left = call->inputs[0] + batch_offset(&g->job->inputs[0], batch);
    const char *right = call->inputs[1] + batch_offset(&g->job->inputs[1], batch);
    return g->transposed ? (gemm_place){right, left, batch * g->columns, 0}
                         : (gemm_place){left, right, batch * g->rows, 0};
}

static gemm describe(const dg_job *job) {
    const matmul_shape s = matmul_shape_of(job);
    const gemm_operand left = {format_of(job, 0), s.a_row, s.a_depth},
                       right = {format_of(job, 1), s.b_column, s.b_depth};
    if (s.b_depth == 1 && quicker_transposed(s.m, s.n, s.k))
        return (gemm){job, s.batches, s.n, s.m, s.k, right, left, true, locate_batch, NULL, 1};
    return (gemm){job, s.batches, s.m, s.n, s.k, left, right, false, locate_batch, NULL, 1};
}

/* Asks for a copy, in its own dtype, of an operand that gemm.h does not take as it lies. */
static void read_operands(dg_job *job) {
    dg_read_in_place(job, 0);
    dg_read_in_place(job, 1);
    const matmul_shape s = matmul_shape_of(job);
    if (format_of(job, 0) != AS_REALS && s.a_depth != 1)
        dg_make_dense(&job->inputs[0], NULL);
    if (format_of(job, 1) != AS_REALS && s.b_depth != 1 && s.b_column != 1)
        dg_make_dense(&job->inputs[1], NULL);
}

static dg_status run_general(const dg_call *call) {
    const gemm g = describe(call->job);
    run_gemm(&g, call);
    return DG_OK;
}

void DG_KERNEL(prepare_matmul)(dg_job *job) {
    const matmul_shape s = matmul_shape_of(job);
    dg_make_dense(&job->output, NULL);
    job->width = s.n;
    /* Fetching a weight takes about as long as using it for eight rows. */
    job->threads = threads_for_product((double)(s.batches * s.n) * (double)s.k * (double)(s.m + 8));
    if (job->dtype == DG_INT8)
        job->output.dtype = DG_INT32;
    if (prepare_few_rows(job))
        return;
    read_operands(job);
    const gemm g = describe(job);
    job->can_hand_over = !has_layers(&g);
    job->scratch_bytes = gemm_scratch_bytes(&g);
    job->run = run_general;
}
