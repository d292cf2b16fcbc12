/* [..., M, K] x [..., K, N]. With few rows the time goes into reading the right operand, usually a weight, so
 * it is read once, in memory order, and never packed. */
#include "cpu/kernels/gemm.h"

enum {
    DOT_ROWS = 4,    /* up to here, a weight stored [N, K] is used in dot products */
    DOT_COLUMNS = 4, /* its rows that are read side by side */
    DOT_TASK_COLUMNS = 256,
    STREAM_ROWS = 16,  /* up to here, a weight stored [K, N] is streamed */
    STREAM_DEPTH = 16, /* its rows that are read side by side */
    STREAM_COLUMNS = 2048,
};

typedef struct {
    int64_t batches, m, n, k;
    int64_t a_row, a_depth, b_depth, b_column; /* strides */
} matmul_shape;

static matmul_shape shape_of(const dg_job *job) {
    const dg_layout *a = &job->inputs[0];
    const dg_layout *b = &job->inputs[1];
    const int first = a->rank - 2;
    matmul_shape s = {1,
                      a->shape[first],
                      b->shape[first + 1],
                      b->shape[first],
                      a->strides[first],
                      a->strides[first + 1],
                      b->strides[first],
                      b->strides[first + 1]};
    for (int axis = 0; axis < first; axis++)
        s.batches *= a->shape[axis];
    return s;
}

static gemm_place locate_operands(const dg_call *call, int64_t batch) {
    const dg_layout *layouts = call->job->inputs;
    gemm_place place = {(const real *)call->inputs[0], (const real *)call->inputs[1],
                        batch * layouts[0].shape[layouts[0].rank - 2], 0};
    for (int axis = layouts[0].rank - 3; batch > 0; axis--) {
        const int64_t index = batch % layouts[0].shape[axis];
        batch /= layouts[0].shape[axis];
        place.a += index * layouts[0].strides[axis];
        place.b += index * layouts[1].strides[axis];
    }
    return place;
}

/* ---- Few rows ---- */

typedef struct few_rows few_rows;
struct few_rows {
    const dg_call *call;
    matmul_shape s;
    int64_t task_columns;
    void (*compute)(const matmul_shape *s, const real *a, const real *b, int64_t columns, real *c);
};

/* `rows` is a constant. Columns past `columns` repeat the last one, and are not stored. */
DG_INLINE void dot_tile(int rows, const matmul_shape *s, const real *a, const real *b, int64_t columns,
                        real *c) {
    const real *lines[DOT_COLUMNS];
    vec sums[2][DOT_COLUMNS];
    DG_UNROLL
    for (int j = 0; j < DOT_COLUMNS; j++) {
        lines[j] = b + dg_min(j, columns - 1) * s->b_column;
        sums[0][j] = sums[1][j] = splat(0);
    }
    const int64_t whole = s->k / LANES * LANES;
    for (int64_t k = 0; k < whole; k += LANES) {
        __builtin_prefetch(b + DOT_COLUMNS * (s->b_column + k), 0, 2);
        __builtin_prefetch(b + DOT_COLUMNS * (s->b_column + k + LANES / 2), 0, 2);
        DG_UNROLL
        for (int j = 0; j < DOT_COLUMNS; j++) {
            DG_UNROLL
            for (int i = 0; i < rows; i++)
                sums[i][j] += load(a + i * s->a_row + k) * load(lines[j] + k);
        }
    }
    DG_UNROLL
    for (int i = 0; i < rows; i++) {
        DG_UNROLL
        for (int j = 0; j < DOT_COLUMNS; j++) {
            real sum = sum_lanes(sums[i][j]);
            for (int64_t k = whole; k < s->k; k++)
                sum += a[i * s->a_row + k] * lines[j][k];
            if (j < columns)
                c[i * s->n + j] = sum;
        }
    }
}

static void compute_dots(const matmul_shape *s, const real *a, const real *b, int64_t columns, real *c) {
    for (int64_t j = 0; j < columns; j += DOT_COLUMNS) {
        int64_t i = 0;
        for (; i + 2 <= s->m; i += 2)
            dot_tile(2, s, a + i * s->a_row, b + j * s->b_column, columns - j, c + i * s->n + j);
        if (i < s->m)
            dot_tile(1, s, a + i * s->a_row, b + j * s->b_column, columns - j, c + i * s->n + j);
    }
}

static void compute_streaming(const matmul_shape *s, const real *a, const real *b, int64_t columns, real *c) {
    const int64_t whole = columns / LANES * LANES;
    for (int64_t k = 0; k < s->k && whole > 0; k += STREAM_DEPTH)
        multiply(&(product){
            .rows = s->m,
            .columns = whole,
            .depth = dg_min(STREAM_DEPTH, s->k - k),
            .a = a + k * s->a_depth,
            .a_row_stride = s->a_row,
            .a_depth_stride = s->a_depth,
            .b = b + k * s->b_depth,
            .b_depth_stride = s->b_depth,
            .b_panel_stride = PANEL,
            .c = c,
            .c_row_stride = s->n,
            .accumulate = k > 0,
            .streams_b = true,
        });
    for (int64_t i = 0; i < s->m; i++) {
        for (int64_t j = whole; j < columns; j++) {
            real sum = 0;
            for (int64_t k = 0; k < s->k; k++)
                sum += a[i * s->a_row + k * s->a_depth] * b[k * s->b_depth + j];
            c[i * s->n + j] = sum;
        }
    }
}

static void few_rows_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const few_rows *f = context;
    const int64_t across = dg_ceil_div(f->s.n, f->task_columns);
    const int64_t column = task % across * f->task_columns;
    const int64_t columns = dg_min(f->task_columns, f->s.n - column);
    const gemm_place place = locate_operands(f->call, task / across);
    f->compute(&f->s, place.a, place.b + column * f->s.b_column, columns,
               (real *)f->call->output + place.row * f->s.n + column);
    dg_finish_tile(f->call, place.row, f->s.m, column, columns);
}

static bool suits_dots(const matmul_shape *s) {
    return (s->m <= DOT_ROWS || s->n <= DOT_COLUMNS) && s->a_depth == 1 && s->b_depth == 1 && s->k >= LANES &&
           s->m <= 64;
}

static bool suits_streaming(const matmul_shape *s) {
    return s->m <= STREAM_ROWS && s->b_column == 1 && s->n >= PANEL && s->k > 0;
}

static dg_status run_few_rows(const dg_call *call) {
    few_rows f = {.call = call, .s = shape_of(call->job)};
    const bool dots = suits_dots(&f.s);
    const int64_t shares = dg_ceil_div(call->job->threads, f.s.batches);
    const int64_t tasks = dg_round_up(dg_ceil_div(f.s.n, dots ? DOT_TASK_COLUMNS : STREAM_COLUMNS), shares);
    f.task_columns = dg_round_up(dg_ceil_div(f.s.n, tasks), PANEL);
    f.compute = dots ? compute_dots : compute_streaming;
    dg_parallel(call->job->threads, f.s.batches * dg_ceil_div(f.s.n, f.task_columns), few_rows_task, &f);
    return DG_OK;
}

/* ---- The general case ---- */

static gemm_place locate_batch(const gemm *g, const dg_call *call, int64_t batch) {
    const gemm_place place = locate_operands(call, batch);
    return g->transposed ? (gemm_place){place.b, place.a, place.row, 0} : place;
}

static void pack_operand(const gemm *g, const real *b, int64_t column, int64_t count, real *panel) {
    const matmul_shape s = shape_of(g->job);
    const int64_t column_stride = g->transposed ? s.a_row : s.b_column;
    pack_panel(b + column * column_stride, g->transposed ? s.a_depth : s.b_depth, column_stride, s.k, count,
               panel);
}

static gemm describe(const dg_job *job) {
    const matmul_shape s = shape_of(job);
    if (s.b_depth == 1 && quicker_transposed(s.m, s.n, s.k))
        return (gemm){job, s.batches, s.n, s.m, s.k, s.b_column, s.b_depth, true, locate_batch, pack_operand};
    return (gemm){job, s.batches, s.m, s.n, s.k, s.a_row, s.a_depth, false, locate_batch, pack_operand};
}

static dg_status run_general(const dg_call *call) {
    const gemm g = describe(call->job);
    run_gemm(&g, call);
    return DG_OK;
}

void DG_KERNEL(prepare_matmul)(dg_job *job) {
    const matmul_shape s = shape_of(job);
    dg_make_dense(&job->output, NULL);
    job->width = s.n;
    /* Fetching a weight takes about as long as using it for eight rows. */
    job->threads = threads_for_product((double)(s.batches * s.n) * (double)s.k * (double)(s.m + 8));
    if (suits_dots(&s) || suits_streaming(&s)) {
        job->run = run_few_rows;
        return;
    }
    const gemm g = describe(job);
    job->scratch_bytes = gemm_scratch_bytes(&g);
    job->run = run_general;
}
