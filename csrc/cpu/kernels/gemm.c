#include "cpu/kernels/gemm.h"

#include "cpu/kernels/transpose.h"

enum {
    BLOCK_ROWS = 48, /* a multiple of both STRIP and SQUARE */
    BLOCK_PANELS = 16,
    PACKED_BYTES = 224 << 10,
    LEAST_BAND = 384, /* rows */
    LEAST_SHARE = 64, /* columns */
};

/* A thread's scratch: the number of the block that it holds, that block of B, and a block of C. */
typedef struct {
    const gemm *g;
    const dg_call *call;
    int64_t block_columns, column_blocks;
    int64_t bands, row_blocks; /* each band of that many blocks meets all of B before the next does */
    int64_t packed_bytes, thread_bytes;
} blocking;

static blocking plan_blocks(const gemm *g) {
    const int64_t panel_bytes = dg_max(g->depth, 1) * PANEL * REAL_BYTES;
    const int64_t panels = dg_ceil_div(g->columns, PANEL);
    const int64_t shares = dg_ceil_div(g->job->threads, g->batches);
    /* A thread that keeps to its own share of the activations finds them in its own cache, from the step
     * before. In return it reads all the weights, and if they are B it packs them all. */
    const int64_t bands = !g->transposed && g->rows >= shares * LEAST_BAND ? shares : 1;
    const int64_t row_blocks = dg_ceil_div(g->rows, bands * BLOCK_ROWS);
    int64_t blocks = dg_ceil_div(panels, dg_min(BLOCK_PANELS, dg_max(1, PACKED_BYTES / panel_bytes)));
    blocks = dg_max(blocks, dg_ceil_div((int64_t)2 * g->job->threads, g->batches * bands * row_blocks));
    if (g->transposed && g->columns >= shares * LEAST_SHARE)
        blocks = dg_round_up(blocks, shares);
    const int64_t block_panels = dg_ceil_div(panels, blocks);
    blocking b = {.g = g, .block_columns = block_panels * PANEL, .bands = bands, .row_blocks = row_blocks};
    b.column_blocks = dg_ceil_div(panels, block_panels);
    b.packed_bytes = dg_round_up(block_panels * panel_bytes, DG_ALIGNMENT);
    b.thread_bytes = DG_ALIGNMENT + b.packed_bytes + scratch_for(BLOCK_ROWS * b.block_columns);
    return b;
}

int64_t gemm_scratch_bytes(const gemm *g) {
    return plan_blocks(g).thread_bytes * g->job->threads;
}

static void gemm_task(const void *context, int64_t task, int thread) {
    const blocking *b = context;
    const gemm *g = b->g;
    const int64_t pass = task / b->row_blocks;
    const int64_t band = pass / b->column_blocks;
    const int64_t batch = band / b->bands;
    const int64_t block = batch * b->column_blocks + pass % b->column_blocks;
    const int64_t row = (band % b->bands * b->row_blocks + task % b->row_blocks) * BLOCK_ROWS;
    const int64_t column = pass % b->column_blocks * b->block_columns;
    const int64_t rows = dg_min(BLOCK_ROWS, g->rows - row);
    const int64_t columns = dg_min(b->block_columns, g->columns - column);
    if (rows <= 0)
        return;
    const gemm_place place = g->locate(g, b->call, batch);

    char *scratch = b->call->scratch + thread * b->thread_bytes;
    real *packed = (real *)(scratch + DG_ALIGNMENT);
    real *staged = (real *)(scratch + DG_ALIGNMENT + b->packed_bytes);
    if (*(int64_t *)scratch != block) {
        *(int64_t *)scratch = block;
        for (int64_t done = 0; done < columns; done += PANEL)
            g->pack(g, place.b, column + done, dg_min(PANEL, columns - done), packed + done * g->depth);
    }

    const int64_t width = g->job->width;
    const int64_t out_row = place.row + (g->transposed ? column : row);
    const int64_t out_column = place.column + (g->transposed ? row : column);
    real *out = (real *)b->call->output + out_row * width + out_column;
    multiply(&(product){
        .rows = rows,
        .columns = g->transposed ? dg_round_up(columns, LANES) : columns,
        .depth = g->depth,
        .a = place.a + row * g->a_row_stride,
        .a_row_stride = g->a_row_stride,
        .a_depth_stride = g->a_depth_stride,
        .b = packed,
        .b_depth_stride = PANEL,
        .b_panel_stride = g->depth * PANEL,
        .c = g->transposed ? staged : out,
        .c_row_stride = g->transposed ? b->block_columns : width,
    });
    if (g->transposed) {
        transpose(staged, b->block_columns, rows, columns, out, width);
        dg_finish_tile(b->call, out_row, columns, out_column, rows);
        return;
    }
    dg_finish_tile(b->call, out_row, rows, out_column, columns);
}

void run_gemm(const gemm *g, const dg_call *call) {
    blocking b = plan_blocks(g);
    b.call = call;
    for (int thread = 0; thread < g->job->threads; thread++)
        *(int64_t *)(call->scratch + thread * b.thread_bytes) = -1;
    dg_parallel(g->job->threads, g->batches * b.bands * b.column_blocks * b.row_blocks, gemm_task, &b);
}
