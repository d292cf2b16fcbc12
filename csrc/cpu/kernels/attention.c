/* softmax(Q K' scale + mask) V, with the queries as the vector lanes.
 *
 * Scores are held transposed, [key][query], so the softmax runs down columns with no work across lanes, and
 * both K and V are the product's scalar operand and are read where they lie. Keys come in blocks, with a
 * running maximum and sum, so the whole score matrix never exists. A task has several *bands* of queries,
 * each as wide as a tile, so that a block of keys and values serves them all while it is in the cache.
 *
 * Only the first product can take pairs of bfloat16: for the second, the weights would have to be rounded. */
#include "cpu/kernels/attention.h"

#include "cpu/kernels/transpose.h"

enum { BAND = TILE_COLUMNS, MOST_BANDS = 128 / BAND, LEAST_SHARING = 48 };

/* A thread's scratch: for each band, its queries as panels and its results [E][BAND]; then the scores and the
 * mask, [KEY_BLOCK][BAND], and room for a block of keys and two of values. */
typedef struct {
    const dg_call *call;
    terms terms;
    int64_t queries, words, width; /* L, D in words, and E */
    int64_t task_queries, across;
    int64_t band_size, thread_bytes;
} plan;

static plan make_plan(const dg_job *job) {
    const int64_t *shape = job->output.shape;
    plan p = {.queries = shape[2], .width = shape[3]};
    p.terms = job->in_place[0] && job->in_place[1] ? terms_of(job) : REALS;
    p.words = words_for(p.terms, job->inputs[0].shape[3]);
    const int64_t bands = dg_ceil_div(p.queries, BAND);
    const int64_t tasks = job->threads > 1 ? dg_ceil_div(8 * (int64_t)job->threads, shape[0] * shape[1]) : 1;
    const int64_t task_bands = dg_ceil_div(bands, dg_max(tasks, dg_ceil_div(bands, MOST_BANDS)));
    p.task_queries = task_bands * BAND;
    p.across = dg_ceil_div(bands, task_bands);
    p.band_size = (p.words + p.width) * BAND;
    p.thread_bytes =
        scratch_for(task_bands * p.band_size + (int64_t)2 * KEY_BLOCK * BAND + 3 * block_room(job));
    return p;
}

typedef struct {
    int64_t first, count, lanes; /* of its queries; the last is the count in whole vectors */
    real *queries, *results;
    real highest[BAND], total[BAND];
} band;

/* Keys and values as the products take them, with the head that they belong to. */
typedef struct {
    int64_t batch, head, first, count;
    const real *keys, *values;
    int64_t key_stride, value_stride, channel_stride; /* the last two are the values' */
    real *scores, *mask;
} key_block;

static void start_band(const plan *p, const key_block *k, band *b) {
    const dg_job *job = p->call->job;
    const int64_t *strides = job->inputs[0].strides;
    for (int64_t done = 0; done < b->count; done += PANEL) {
        const stored_rows rows =
            block_of(p->call, 0, k->batch, k->head, b->first + done, dg_min(PANEL, b->count - done));
        real *panel = b->queries + done * p->words;
        if (strides[3] == 1)
            pack_columns(p->terms, &rows, panel);
        else
            pack_panel((const real *)rows.data, strides[3], strides[2], rows.columns, rows.rows, panel);
        for (real *at = panel; p->terms == REALS && at < panel + p->words * PANEL; at += LANES)
            store(at, load(at) * (real)job->attrs.scale);
    }
    for (int j = 0; j < BAND; j++) {
        b->highest[j] = -INFINITY;
        b->total[j] = 0;
    }
}

/* Fills to[key][BAND], with zeros in the lanes past the last query. */
static void load_mask(const plan *p, const key_block *k, const band *b, int64_t keys, real *to) {
    const int64_t *strides = p->call->job->inputs[3].strides;
    const real *from =
        (const real *)head_of(p->call, 3, k->batch, k->head) + b->first * strides[2] + k->first * strides[3];
    if (strides[2] == 0) {
        for (int64_t i = 0; i < keys; i++)
            for (int64_t lane = 0; lane < BAND; lane += LANES)
                store(to + i * BAND + lane, splat(from[i * strides[3]]));
        return;
    }
    for (int64_t i = 0; b->count < b->lanes && i < keys; i++)
        store(to + i * BAND + b->lanes - LANES, splat(0));
    if (strides[3] == 1) {
        transpose(from, strides[2], b->count, keys, to, BAND);
        return;
    }
    for (int64_t i = 0; i < keys; i++)
        for (int64_t j = 0; j < b->count; j++)
            to[i * BAND + j] = from[j * strides[2] + i * strides[3]];
}

/* Real queries have been scaled, so their product can be added to the mask. Pairs cannot be. */
static void find_scores(const plan *p, const key_block *k, const band *b, int64_t keys) {
    const dg_job *job = p->call->job;
    const bool has_mask = job->num_inputs == 4;
    if (has_mask)
        load_mask(p, k, b, keys, p->terms == REALS ? k->scores : k->mask);
    multiply_terms(p->terms, &(product){.rows = keys,
                                        .columns = b->lanes,
                                        .depth = p->words,
                                        .a = k->keys,
                                        .a_row_stride = k->key_stride,
                                        .a_depth_stride = job->inputs[1].strides[3],
                                        .b = b->queries,
                                        .b_depth_stride = PANEL,
                                        .b_panel_stride = p->words * PANEL,
                                        .c = k->scores,
                                        .c_row_stride = BAND,
                                        .accumulate = has_mask && p->terms == REALS});
    for (int64_t i = 0; p->terms != REALS && i < keys * BAND; i += BAND)
        for (int64_t at = i; at < i + b->lanes; at += LANES)
            store(k->scores + at,
                  load(k->scores + at) * (real)job->attrs.scale + (has_mask ? load(k->mask + at) : splat(0)));
    for (int64_t i = dg_max(0, b->first - k->first); job->attrs.causal && i < keys; i++)
        for (int64_t j = 0; j < dg_min(b->lanes, k->first + i - b->first); j++)
            k->scores[i * BAND + j] = -INFINITY;
}

/* A NaN need not become the maximum: it reaches the total through its own weight. */
DG_INLINE vec highest_of(vec so_far, const real *column, int64_t keys) {
    enum { APART = 4 }; /* which hide the latency of each other's comparisons */
    vec highest[APART] = {so_far, so_far, so_far, so_far};
    for (int64_t i = 0; i < keys; i += APART) {
        DG_UNROLL
        for (int64_t j = 0; j < APART; j++)
            highest[j] = larger_number(load(column + dg_min(i + j, keys - 1) * BAND), highest[j]);
    }
    return larger_number(larger_number(highest[0], highest[1]), larger_number(highest[2], highest[3]));
}

/* Turns one vector of queries' scores into weights relative to the new maximum, and rescales what has been
 * gathered under the old. */
static void weigh(band *b, int64_t lane, real *scores, int64_t keys, int64_t result_rows) {
    const vec before = load(b->highest + lane), highest = highest_of(before, scores + lane, keys);
    const vec shift = choose(highest == -INFINITY, splat(0), highest), fade = decay(before - shift);
    vec total = splat(0);
    for (real *at = scores + lane; at < scores + keys * BAND; at += BAND) {
        const vec weight = decay(load(at) - shift);
        store(at, weight);
        total += weight;
    }
    store(b->highest + lane, highest);
    store(b->total + lane, load(b->total + lane) * fade + total);
    for (real *at = b->results + lane; at < b->results + result_rows * BAND; at += BAND)
        store(at, load(at) * fade);
}

static void attend_to_block(const plan *p, const key_block *k, band *b) {
    const dg_job *job = p->call->job;
    const int64_t keys = job->attrs.causal ? dg_min(k->count, b->first + b->count - k->first) : k->count;
    if (keys <= 0)
        return;
    find_scores(p, k, b, keys);
    for (int64_t lane = 0; lane < b->lanes; lane += LANES)
        weigh(b, lane, k->scores, keys, k->first > 0 ? p->width : 0);
    multiply(&(product){.rows = p->width,
                        .columns = b->lanes,
                        .depth = keys,
                        .a = k->values,
                        .a_row_stride = k->channel_stride,
                        .a_depth_stride = k->value_stride,
                        .b = k->scores,
                        .b_depth_stride = BAND,
                        .b_panel_stride = PANEL,
                        .c = b->results,
                        .c_row_stride = BAND,
                        .accumulate = k->first > 0});
}

static void finish_band(const plan *p, const key_block *k, const band *b) {
    if (p->call->job->inputs[1].shape[2] == 0)
        memset(b->results, 0, (size_t)(p->width * BAND * REAL_BYTES));
    for (int64_t lane = 0; lane < b->lanes; lane += LANES) {
        const vec total = load(b->total + lane);
        const vec inverse = choose(total == 0, total, 1 / total);
        for (real *at = b->results + lane; at < b->results + p->width * BAND; at += BAND)
            store(at, load(at) * inverse);
    }
    const int64_t *strides = p->call->job->output.strides;
    real *out =
        (real *)p->call->output + k->batch * strides[0] + k->head * strides[1] + b->first * strides[2];
    transpose(b->results, BAND, p->width, b->count, out, strides[2]);
}

/* With `is_shared`, the block serves enough queries to repay a copy in which each product's rows are dense.
 * Heads usually lie side by side, which puts a head's rows into few of the cache's sets. */
static void fetch_block(const plan *p, key_block *k, bool is_shared, real *room) {
    const dg_job *job = p->call->job;
    const stored_rows keys = block_of(p->call, 1, k->batch, k->head, k->first, k->count);
    const stored_rows values = block_of(p->call, 2, k->batch, k->head, k->first, k->count);
    k->keys = as_words(p->terms, &keys, room, &k->key_stride);
    k->values = as_words(REALS, &values, room + block_room(job), &k->value_stride);
    k->channel_stride = job->inputs[2].strides[3];
    if (is_shared && k->channel_stride == 1) {
        real *turned = room + 2 * block_room(job);
        transpose(k->values, k->value_stride, k->count, p->width, turned, KEY_BLOCK);
        k->values = turned;
        k->channel_stride = KEY_BLOCK;
        k->value_stride = 1;
    }
}

static void attend(const void *context, int64_t task, int thread) {
    const plan *p = context;
    const dg_job *job = p->call->job;
    const int64_t heads = job->output.shape[1], first = task % p->across * p->task_queries;
    const int64_t end = dg_min(p->queries, first + p->task_queries),
                  num_bands = dg_ceil_div(end - first, BAND);
    real *own = (real *)(p->call->scratch + thread * p->thread_bytes);
    key_block k = {.batch = task / p->across / heads,
                   .head = task / p->across % heads,
                   .scores = own + num_bands * p->band_size};
    k.mask = k.scores + (int64_t)KEY_BLOCK * BAND;
    real *room = k.mask + (int64_t)KEY_BLOCK * BAND;

    band bands[MOST_BANDS];
    for (int64_t i = 0; i < num_bands; i++) {
        band *b = &bands[i];
        b->first = first + i * BAND;
        b->count = dg_min(BAND, end - b->first);
        b->lanes = dg_round_up(b->count, LANES);
        b->queries = own + i * p->band_size;
        b->results = b->queries + p->words * BAND;
        start_band(p, &k, b);
    }
    const int64_t seen = job->attrs.causal ? dg_min(job->inputs[1].shape[2], end) : job->inputs[1].shape[2];
    for (; k.first < seen; k.first += KEY_BLOCK) {
        k.count = dg_min(KEY_BLOCK, seen - k.first);
        fetch_block(p, &k, end - first >= LEAST_SHARING, room);
        for (int64_t i = 0; i < num_bands; i++)
            attend_to_block(p, &k, &bands[i]);
    }
    for (int64_t i = 0; i < num_bands; i++)
        finish_band(p, &k, &bands[i]);
}

static dg_status run_attention(const dg_call *call) {
    const int64_t *shape = call->job->output.shape;
    plan p = make_plan(call->job);
    p.call = call;
    dg_parallel(call->job->threads, shape[0] * shape[1] * p.across, attend, &p);
    return DG_OK;
}

static void read_rows_in_place(dg_job *job, int input) {
    if (job->given[input].strides[3] == 1)
        dg_read_in_place(job, input);
}

void DG_KERNEL(prepare_attention)(dg_job *job) {
    const int64_t *shape = job->output.shape;
    if (job->output.strides[3] != 1)
        dg_make_dense(&job->output, NULL);
    read_rows_in_place(job, 1);
    read_rows_in_place(job, 2);
    if (prepare_few_queries(job))
        return;
    read_rows_in_place(job, 0);
    const double scores =
        (double)(shape[0] * shape[1] * dg_round_up(shape[2], LANES)) * (double)job->inputs[1].shape[2];
    job->threads = dg_threads_for(scores * (2 + (double)(job->inputs[0].shape[3] + shape[3]) / PANEL));
    job->scratch_bytes = job->threads * make_plan(job).thread_bytes;
    job->run = run_attention;
}
