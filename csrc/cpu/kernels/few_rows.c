/* Matmuls with few rows. Their time goes into reading the right operand, usually a weight, so that is read
 * once, in memory order and in its own dtype, and never packed. */
#include "cpu/kernels/dots.h"
#include "cpu/kernels/matmul.h"

/* ---- A weight stored [N, K]: each task takes some of its rows ---- */

enum {
    DOT_ROWS = LANES > 8 ? LANES / 2 : 4,
    BYTE_DOT_ROWS = 2,
    DOT_TASK_COLUMNS = 256, /* long enough a stream for the prefetcher */
};

typedef struct {
    const dg_call *call;
    matmul_shape s;
    int64_t task_columns, across; /* tasks */
    /* For streaming. */
    int64_t parts, part_depth, block_depth, partial_bytes;
} plan;

static void dots_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const plan *p = context;
    const dg_layout *layouts = p->call->job->inputs;
    const int64_t batch = task / p->across, column = task % p->across * p->task_columns;
    const int64_t columns = dg_min(p->task_columns, p->s.n - column);
    const format f = format_of(p->call->job, 1);
    const char *b = p->call->inputs[1] + batch_offset(&layouts[1], batch);
    (p->call->job->dtype == DG_INT8 ? take_byte_dots : take_dots)(&(dots){
        .a = (const real *)(p->call->inputs[0] + batch_offset(&layouts[0], batch)),
        .rows = p->s.m,
        .a_row_stride = p->s.a_row,
        .b = {f, b + column * p->s.b_column * bytes_of(f), columns, p->s.k, p->s.b_column},
        .c = (real *)p->call->output + batch * p->s.m * p->s.n + column,
        .c_row_stride = p->s.n,
    });
    dg_finish_tile(p->call, batch * p->s.m, p->s.m, column, columns);
}

dg_status run_dots(const dg_call *call) {
    plan p = {.call = call, .s = matmul_shape_of(call->job), .across = 1};
    p.task_columns = p.s.n;
    if (call->job->threads > 1) {
        const int64_t shares = dg_ceil_div(call->job->threads, p.s.batches);
        const int64_t tasks = dg_round_up(dg_ceil_div(p.s.n, DOT_TASK_COLUMNS), shares);
        p.task_columns = dg_round_up(dg_ceil_div(p.s.n, tasks), DG_ALIGNMENT / REAL_BYTES);
        p.across = dg_ceil_div(p.s.n, p.task_columns);
    }
    dg_parallel(call->job->threads, p.s.batches * p.across, dots_task, &p);
    return DG_OK;
}

/* ---- A weight stored [K, N]: each task takes some of its rows too, and so gives partial sums ---- */

enum {
    STREAM_ROWS = 16,      /* more rows repay packing the weight, as gemm.c does */
    STREAM_COLUMNS = 4096, /* a task's partial sums stay in L2 */
    LEAST_BLOCK_DEPTH = 8, /* each block loads and stores the partial sums once */
    WIDENING_ROWS = REGISTERS / 4,
    LEAST_PART_DEPTH = 32, /* and each part's have to be added up at the end */
};

/* Scratch is the sums of each part but the first. */
static plan plan_streaming(const dg_job *job) {
    plan p = {.s = matmul_shape_of(job)};
    p.task_columns = dg_round_up(dg_ceil_div(p.s.n, dg_ceil_div(p.s.n, STREAM_COLUMNS)), PANEL);
    p.across = dg_ceil_div(p.s.n, p.task_columns);
    const int64_t shares = dg_ceil_div(job->threads, p.s.batches * p.across);
    p.part_depth = dg_max(LEAST_PART_DEPTH, dg_ceil_div(p.s.k, shares));
    p.parts = dg_ceil_div(p.s.k, p.part_depth);
    const int64_t block_bytes =
        dg_cpu_caches().second * 3 / 16; /* one block is used while the next is fetched */
    p.block_depth =
        dg_max(LEAST_BLOCK_DEPTH, block_bytes / bytes_of(format_of(job, 1)) / p.task_columns / 2 * 2);
    p.partial_bytes = scratch_for(p.s.batches * p.s.m * p.s.n);
    return p;
}

static real *sums_of(const plan *p, int64_t part) {
    return (real *)(part ? p->call->scratch + (part - 1) * p->partial_bytes : p->call->output);
}

/* A tile of a product whose B is narrower than reals, and is widened in registers. `f` and `rows` are
 * constants. */
DG_INLINE void widening_tile(format f, int64_t rows, const product *p, const char *b, const char *ahead) {
    vec sums[WIDENING_ROWS][2];
    DG_UNROLL
    for (int64_t i = 0; i < 2 * rows; i++)
        sums[i / 2][i % 2] = p->accumulate ? load(p->c + i / 2 * p->c_row_stride + i % 2 * LANES) : splat(0);
    for (int64_t k = 0; k < p->depth; k++, b += p->b_depth_stride * bytes_of(f)) {
        __builtin_prefetch(ahead + k * PANEL * bytes_of(f), 0, 2);
        const vec weights[2] = {elements_at(f, b, 0), elements_at(f, b, LANES)};
        DG_UNROLL
        for (int64_t i = 0; i < 2 * rows; i++)
            sums[i / 2][i % 2] +=
                splat(p->a[i / 2 * p->a_row_stride + k * p->a_depth_stride]) * weights[i % 2];
    }
    DG_UNROLL
    for (int64_t i = 0; i < 2 * rows; i++)
        store(p->c + i / 2 * p->c_row_stride + i % 2 * LANES, sums[i / 2][i % 2]);
}

DG_INLINE void multiply_widening(format f, const product *whole) {
    for (int64_t column = 0; column < whole->columns; column += PANEL) {
        const char *b = (const char *)whole->b + column * bytes_of(f);
        const char *ahead = (const char *)whole->next + column * whole->depth * bytes_of(f);
        product p = *whole;
        p.c += column;
        DG_UNROLL
        for (int rows = WIDENING_ROWS; rows > 0; rows /= 2) {
            for (; p.rows >= rows; p.rows -= rows, p.a += rows * p.a_row_stride, p.c += rows * p.c_row_stride)
                widening_tile(f, rows, &p, b, ahead);
        }
    }
}

/* `block` holds what remains to be set. */
static void multiply_block(format f, product block, int64_t columns) {
    const int64_t unit = f == AS_REALS ? LANES : PANEL;
    block.columns = columns / unit * unit;
    if (f != AS_REALS) {
        WITH_FORMAT(f, multiply_widening, &block)
    } else if (block.columns > 0) {
        multiply(&block);
    }
    for (int64_t i = 0; i < block.rows; i++) {
        for (int64_t j = block.columns; j < columns; j++) { /* a vector here would read past the weight */
            real sum = 0, *c = block.c + i * block.c_row_stride + j;
            for (int64_t k = 0; k < block.depth; k++)
                sum += block.a[i * block.a_row_stride + k * block.a_depth_stride] *
                       element_at(f, (const char *)block.b, k * block.b_depth_stride + j);
            *c = block.accumulate ? *c + sum : sum;
        }
    }
}

static void streaming_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const plan *p = context;
    const dg_layout *layouts = p->call->job->inputs;
    const int64_t part = task % p->parts, batch = task / p->parts / p->across;
    const int64_t column = task / p->parts % p->across * p->task_columns;
    const int64_t columns = dg_min(p->task_columns, p->s.n - column);
    const int64_t first = part * p->part_depth, end = dg_min(p->s.k, first + p->part_depth);
    const format f = format_of(p->call->job, 1);
    const int64_t row_bytes = p->s.b_depth * bytes_of(f);
    const real *a = (const real *)(p->call->inputs[0] + batch_offset(&layouts[0], batch));
    const char *b = p->call->inputs[1] + batch_offset(&layouts[1], batch) + column * bytes_of(f);
    for (int64_t k = first; k < end; k += p->block_depth) {
        const int64_t depth = dg_min(p->block_depth, end - k);
        product block = {
            .rows = p->s.m,
            .depth = depth,
            .a = a + k * p->s.a_depth,
            .a_row_stride = p->s.a_row,
            .a_depth_stride = p->s.a_depth,
            .b = (const real *)(b + k * row_bytes),
            .b_depth_stride = p->s.b_depth,
            .b_panel_stride = PANEL,
            .c = sums_of(p, part) + batch * p->s.m * p->s.n + column,
            .c_row_stride = p->s.n,
            .accumulate = k > first,
            .next = b + (k + depth) * row_bytes,
            .next_bytes = p->s.b_depth == columns ? depth * row_bytes : 0,
        };
        multiply_block(f, block, columns);
    }
    if (p->parts == 1)
        dg_finish_tile(p->call, batch * p->s.m, p->s.m, column, columns);
}

static void adding_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const plan *p = context;
    real *out = sums_of(p, 0) + row * p->s.n;
    for (int64_t part = 1; part < p->parts; part++) {
        const real *partial = sums_of(p, part) + row * p->s.n;
        DG_SIMD
        for (int64_t j = 0; j < p->s.n; j++)
            out[j] += partial[j];
    }
    dg_finish_tile(p->call, row, 1, 0, p->s.n);
}

static dg_status run_streaming(const dg_call *call) {
    plan p = plan_streaming(call->job);
    p.call = call;
    dg_parallel(call->job->threads, p.s.batches * p.across * p.parts, streaming_task, &p);
    if (p.parts > 1)
        dg_parallel(call->job->threads, p.s.batches * p.s.m, adding_task, &p);
    return DG_OK;
}

bool prepare_few_rows(dg_job *job) {
    dg_read_in_place(job, 1);
    const matmul_shape s = matmul_shape_of(job);
    const int64_t most_rows = job->dtype == DG_INT8 ? BYTE_DOT_ROWS : DOT_ROWS;
    if ((s.m <= most_rows || (s.n <= 4 && s.m <= 64)) && s.a_depth == 1 && s.b_depth == 1 && s.k >= LANES) {
        job->run = run_dots;
    } else if (s.m <= STREAM_ROWS && s.b_column == 1 && s.n >= PANEL && s.k > 0 && job->dtype != DG_INT8) {
        const plan p = plan_streaming(job);
        job->scratch_bytes = (p.parts - 1) * p.partial_bytes;
        job->run = run_streaming;
    }
    return job->run != NULL;
}
