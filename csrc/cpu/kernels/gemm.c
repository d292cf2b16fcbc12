#include "cpu/kernels/gemm.h"

#include "cpu/kernels/dots.h"
#include "cpu/kernels/transpose.h"

enum {
    BLOCK_ROWS = 48,   /* half of it is a multiple of both STRIP and SQUARE */
    BLOCK_PANELS = 16, /* with BLOCK_ROWS, a block of results that the epilogue finds in the cache */
    MOST_PANEL_BYTES = 512 << 10, /* a deeper product is made in layers, each added to the last */
    LEAST_BAND = 384,             /* rows that repay a thread for packing all the weights itself */
    LEAST_SHARE = 64,             /* columns that are worth keeping to one thread */
    TASKS_PER_THREAD = 4,         /* so that an uneven last task idles the others only briefly */
};

/* A thread's scratch: the number of the block of B that it holds, that block, its loose columns as rows, and
 * then the block of C, its transpose, and room to convert operands in. */
typedef struct {
    const gemm *g;
    const dg_call *call;
    terms terms;
    int64_t block_rows, block_columns, column_blocks;
    int64_t bands, row_blocks; /* each band of that many blocks meets all of B before the next does */
    int64_t packed_size, results_size, thread_bytes;
    int64_t first, depth, words; /* of the layer at hand */
    int64_t loose;               /* columns at the end that are not taken as vectors */
} blocking;

static int64_t layer_depth(const gemm *g) {
    const terms t = terms_of(g->job);
    const int64_t layers = dg_ceil_div(words_for(t, g->depth), MOST_PANEL_BYTES / (PANEL * REAL_BYTES));
    return layers > 1
               ? dg_round_up(dg_ceil_div(g->depth, layers), dg_max(1, g->depth_unit) * terms_in_word(t))
               : g->depth;
}

bool has_layers(const gemm *g) {
    return layer_depth(g) < g->depth;
}

static bool converts_a(const gemm *g) {
    return !are_words(terms_of(g->job), g->a.format, g->depth, g->a.stride);
}

static blocking plan_blocks(const gemm *g) {
    const terms t = terms_of(g->job);
    const int64_t depth = layer_depth(g), words = words_for(t, depth);
    /* B is read for every strip of A, so it gets just under half of the cache. */
    const int64_t fitting = dg_cpu_caches().second * 7 / 16 / (dg_max(words, 1) * PANEL * REAL_BYTES);
    const int64_t panels = dg_ceil_div(g->columns, PANEL);
    const int64_t shares = dg_ceil_div(g->job->threads, g->batches);
    /* A thread that keeps to its own share of the activations finds them in its own cache, from the step
     * before. In return it reads all the weights, and if they are B it packs them all. */
    blocking b = {.g = g,
                  .terms = t,
                  .depth = depth,
                  .bands = !g->transposed && g->rows >= shares * LEAST_BAND ? shares : 1};
    int64_t blocks = dg_ceil_div(panels, dg_min(BLOCK_PANELS, dg_max(1, fitting)));
    if (g->transposed && g->columns >= shares * LEAST_SHARE)
        blocks = dg_round_up(blocks, shares);
    const bool has_few_tasks = shares > 1 && blocks * g->rows < shares * TASKS_PER_THREAD * BLOCK_ROWS;
    b.block_rows = has_few_tasks ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    b.row_blocks = dg_ceil_div(g->rows, b.bands * b.block_rows);
    blocks = dg_max(blocks, dg_ceil_div(2 * shares, b.bands * b.row_blocks));
    b.block_columns = dg_ceil_div(panels, blocks) * PANEL;
    if (b.block_columns > PANEL && blocks > 1)
        b.block_columns = dg_round_up(b.block_columns, TILE_COLUMNS);
    b.column_blocks = dg_ceil_div(g->columns, b.block_columns);
    b.loose = g->transposed && depth == g->depth && t == REALS ? loose_columns(g->columns) : 0;
    b.packed_size = dg_round_up((b.block_columns + b.loose) * words, DG_ALIGNMENT);
    b.results_size = b.block_rows * b.block_columns;
    const int64_t room = dg_max(converts_a(g) ? STRIP * words : 0, g->pack && t != REALS ? depth * PANEL : 0);
    b.thread_bytes = DG_ALIGNMENT + scratch_for(b.packed_size + 2 * b.results_size + room);
    return b;
}

int64_t gemm_scratch_bytes(const gemm *g) {
    return plan_blocks(g).thread_bytes * g->job->threads;
}

/* A task's part of C. The last `loose` of its columns are not taken as vectors. */
typedef struct {
    gemm_place place;
    int64_t row, rows, column, columns, loose;
    real *packed, *results, *turned, *room;
} block;

static void pack_one(const blocking *b, const block *k, gemm_panel part, real *panel) {
    const gemm *g = b->g;
    const gemm_operand *x = &g->b;
    const char *first =
        k->place.b + (part.first * x->depth_stride + part.column * x->stride) * bytes_of(x->format);
    if (g->pack) {
        g->pack(g, (const real *)k->place.b, part, b->terms == REALS ? panel : k->room);
        if (b->terms != REALS)
            pack_rows(b->terms, &(stored_rows){AS_REALS, (const char *)k->room, part.depth, PANEL, PANEL},
                      panel);
    } else if (x->format == AS_REALS && b->terms == REALS) {
        pack_panel((const real *)first, x->depth_stride, x->stride, part.depth, part.columns, panel);
    } else if (x->depth_stride == 1) {
        pack_columns(b->terms, &(stored_rows){x->format, first, part.columns, part.depth, x->stride}, panel);
    } else {
        pack_rows(b->terms, &(stored_rows){x->format, first, part.depth, part.columns, x->depth_stride},
                  panel);
    }
}

static void pack_block(const blocking *b, const block *k) {
    for (int64_t done = 0; done < k->columns; done += PANEL)
        pack_one(b, k, (gemm_panel){b->first, b->depth, k->column + done, dg_min(PANEL, k->columns - done)},
                 k->packed + done * b->words);
    const int64_t whole = k->columns - k->loose;
    transpose(k->packed + whole / PANEL * PANEL * b->words + whole % PANEL, PANEL, b->words, k->loose,
              k->packed + b->block_columns * b->words, b->words);
}

/* `p` has all but A. One that has to be converted is taken a strip at a time, while the next is fetched. */
static void multiply_rows(const blocking *b, const block *k, stored_rows a, product p) {
    const bool converts = converts_a(b->g);
    for (int64_t left = k->rows; left > 0; left -= p.rows) {
        p.rows = a.rows = converts ? strip_rows(left) : left;
        p.a = as_words(b->terms, &a, k->room, &p.a_row_stride);
        a.data = row_at(&a, a.rows);
        if (converts) {
            p.next = a.data;
            p.next_bytes = STRIP * a.columns * bytes_of(a.format);
        }
        multiply_terms(b->terms, &p);
        p.c += p.rows * p.c_row_stride;
    }
}

static void compute_block(const blocking *b, const block *k) {
    const gemm *g = b->g;
    const dg_call *call = b->call;
    const int64_t width = g->job->width, whole = k->columns - k->loose;
    const dg_tile tile =
        g->transposed ? (dg_tile){k->place.row + k->column, k->columns, k->place.column + k->row, k->rows}
                      : (dg_tile){k->place.row + k->row, k->rows, k->place.column + k->column, k->columns};
    const int64_t position = tile.row * width + tile.column;
    real *out = call->output ? (real *)call->output + position : k->turned;
    const int64_t out_stride = call->output ? width : tile.columns;
    const int64_t start = k->row * g->a.stride + b->first * g->a.depth_stride;
    const stored_rows a = {g->a.format, k->place.a + start * bytes_of(g->a.format), k->rows, b->depth,
                           g->a.stride};

    const char *output = call->epilogue ? dg_chain_output(call->epilogue) : call->output;
    const char *residual = call->epilogue ? dg_chain_companion(call->epilogue) : NULL;
    const int64_t itemsize = call->epilogue ? dg_chain_output_itemsize(call->epilogue) : REAL_BYTES;
    lookahead later = {.output = output + position * itemsize,
                       .input = residual ? residual + position * itemsize : NULL,
                       .rows = tile.rows,
                       .row_bytes = tile.columns * itemsize,
                       .row_stride = width * itemsize,
                       .lines_per_tile = 1 + itemsize * STRIP * TILE_COLUMNS / DG_ALIGNMENT};
    if (g->transposed && b->first > 0)
        transpose(out, out_stride, whole, k->rows, k->results, b->block_columns);
    if (whole > 0)
        multiply_rows(b, k, a,
                      (product){
                          .columns = g->transposed ? dg_round_up(whole, LANES) : whole,
                          .depth = b->words,
                          .a_depth_stride = g->a.depth_stride,
                          .b = k->packed,
                          .b_depth_stride = PANEL,
                          .b_panel_stride = b->words * PANEL,
                          .c = g->transposed ? k->results : out,
                          .c_row_stride = g->transposed ? b->block_columns : out_stride,
                          .accumulate = b->first > 0,
                          .later = g->transposed || residual || !call->output ? &later : NULL,
                      });
    if (g->transposed)
        transpose(k->results, b->block_columns, k->rows, whole, out, out_stride);
    if (k->loose)
        take_dots(&(dots){k->packed + b->block_columns * g->depth, k->loose, g->depth, a,
                          out + whole * out_stride, out_stride});
    if (!call->output)
        dg_hand_over_tile(call, tile, (char *)out);
    else if (b->first + b->depth == g->depth)
        dg_finish_tile(call, tile.row, tile.rows, tile.column, tile.columns);
}

static void gemm_task(const void *context, int64_t task, int thread) {
    const blocking *b = context;
    const gemm *g = b->g;
    const int64_t pass = task / b->row_blocks, band = pass / b->column_blocks, batch = band / b->bands;
    int64_t *held = (int64_t *)(b->call->scratch + thread * b->thread_bytes);
    block k = {.place = g->locate(g, b->call, batch),
               .row = (band % b->bands * b->row_blocks + task % b->row_blocks) * b->block_rows,
               .column = pass % b->column_blocks * b->block_columns,
               .packed = (real *)((char *)held + DG_ALIGNMENT)};
    k.results = k.packed + b->packed_size;
    k.turned = k.results + b->results_size;
    k.room = k.turned + b->results_size;
    k.rows = dg_min(b->block_rows, g->rows - k.row);
    k.columns = dg_min(b->block_columns, g->columns - k.column);
    k.loose = k.column + k.columns == g->columns ? b->loose : 0;
    if (k.rows <= 0)
        return;
    const int64_t wanted = batch * b->column_blocks + pass % b->column_blocks;
    if (*held != wanted) {
        *held = wanted;
        pack_block(b, &k);
    }
    compute_block(b, &k);
}

void run_gemm(const gemm *g, const dg_call *call) {
    blocking b = plan_blocks(g);
    b.call = call;
    do {
        b.depth = dg_min(b.depth, g->depth - b.first);
        b.words = words_for(b.terms, b.depth);
        for (int thread = 0; thread < g->job->threads; thread++)
            *(int64_t *)(call->scratch + thread * b.thread_bytes) = -1;
        dg_parallel(g->job->threads, g->batches * b.bands * b.column_blocks * b.row_blocks, gemm_task, &b);
        b.first += b.depth;
    } while (b.first < g->depth);
}
