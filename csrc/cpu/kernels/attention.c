/* softmax(Q K' scale + mask) V, one panel of queries at a time, with the queries as the vector lanes.
 *
 * Scores are held transposed, [key][query], so the softmax runs down columns with no work across lanes, and
 * both K and V are the product's scalar operand and are read where they lie. Keys come in blocks, with a
 * running maximum and sum, so the whole score matrix never exists. */
#include "cpu/kernels/attention.h"

#include "cpu/kernels/product.h"
#include "cpu/kernels/transpose.h"

/* A thread's scratch: queries [D][PANEL], results [E][PANEL], scores and mask [KEY_BLOCK][PANEL], and room
 * for a block of keys or values. */
static int64_t thread_bytes(const dg_job *job) {
    return scratch_for((job->inputs[0].shape[3] + job->output.shape[3] + (int64_t)2 * KEY_BLOCK) * PANEL +
                       block_room(job));
}

typedef struct {
    real highest[PANEL];
    real total[PANEL];
} running_softmax;

/* Turns scores into weights relative to the new maximum, and rescales what was gathered under the old. */
static void weigh_block(running_softmax *r, real *scores, int64_t keys, real *results, int64_t result_rows) {
    real shift[PANEL], fade[PANEL];
    vec low = load(r->highest);
    vec high = load(r->highest + LANES);
    /* A NaN need not become the maximum: it reaches the total through its own weight. */
    for (const real *row = scores; row < scores + keys * PANEL; row += PANEL) {
        low = choose(load(row) > low, load(row), low);
        high = choose(load(row + LANES) > high, load(row + LANES), high);
    }
    store(shift, low);
    store(shift + LANES, high);
    DG_SIMD
    for (int j = 0; j < PANEL; j++) {
        const real highest = shift[j];
        shift[j] = highest == -INFINITY ? 0 : highest;
        fade[j] = dg_decay(r->highest[j] - shift[j]);
        r->highest[j] = highest;
    }
    real totals[PANEL] = {0};
    for (real *row = scores; row < scores + keys * PANEL; row += PANEL) {
        DG_SIMD
        for (int j = 0; j < PANEL; j++) {
            row[j] = dg_decay(row[j] - shift[j]);
            totals[j] += row[j];
        }
    }
    for (int lane = 0; lane < PANEL; lane += LANES) {
        store(r->total + lane, load(r->total + lane) * load(fade + lane) + load(totals + lane));
        for (real *row = results + lane; row < results + result_rows * PANEL; row += PANEL)
            store(row, load(row) * load(fade + lane));
    }
}

static void hide_later_keys(real *scores, int64_t key, int64_t keys, int64_t query) {
    for (int64_t i = dg_max(0, query - key); i < keys; i++)
        for (int64_t j = 0; j < dg_min(PANEL, key + i - query); j++)
            scores[i * PANEL + j] = -INFINITY;
}

static void attend(const void *context, int64_t task, int thread) {
    const dg_call *call = context;
    const dg_job *job = call->job;
    const int64_t *shape = job->output.shape;
    const int64_t *q_strides = job->inputs[0].strides, *k_strides = job->inputs[1].strides;
    const int64_t *v_strides = job->inputs[2].strides, *mask_strides = job->inputs[3].strides;
    const int64_t panels = dg_ceil_div(shape[2], PANEL);
    const int64_t batch = task / panels / shape[1];
    const int64_t head = task / panels % shape[1];
    const int64_t query = task % panels * PANEL;
    const int64_t count = dg_min(PANEL, shape[2] - query);
    const int64_t depth = job->inputs[0].shape[3];
    const int64_t all_keys = job->inputs[1].shape[2];
    const int64_t seen_keys = job->attrs.causal ? dg_min(all_keys, query + count) : all_keys;

    real *queries = (real *)(call->scratch + thread * thread_bytes(job));
    real *results = queries + depth * PANEL;
    real *scores = results + shape[3] * PANEL;
    real *mask = scores + (int64_t)KEY_BLOCK * PANEL;
    real *room = mask + (int64_t)KEY_BLOCK * PANEL;
    pack_panel((const real *)head_of(call, 0, batch, head) + query * q_strides[2], q_strides[3], q_strides[2],
               depth, count, queries);
    const real scale = (real)job->attrs.scale;
    for (int64_t i = 0; i < depth * PANEL; i++)
        queries[i] *= scale;
    memset(results, 0, (size_t)(shape[3] * PANEL * REAL_BYTES));
    running_softmax running;
    for (int j = 0; j < PANEL; j++) {
        running.highest[j] = -INFINITY;
        running.total[j] = 0;
    }

    for (int64_t key = 0; key < seen_keys; key += KEY_BLOCK) {
        const int64_t keys = dg_min(KEY_BLOCK, seen_keys - key);
        int64_t stride = 0;
        stored_rows stored = block_of(call, 1, batch, head, key, keys);
        const real *block = as_reals(&stored, room, &stride);
        multiply(&(product){keys, PANEL, depth, block, stride, k_strides[3], queries, PANEL, 0, scores, PANEL,
                            false, NULL, 0, NULL});
        if (job->num_inputs == 4) {
            pack_panel((const real *)head_of(call, 3, batch, head) + query * mask_strides[2] +
                           key * mask_strides[3],
                       mask_strides[3], mask_strides[2], keys, count, mask);
            for (int64_t i = 0; i < keys * PANEL; i += LANES)
                store(scores + i, load(scores + i) + load(mask + i));
        }
        if (job->attrs.causal)
            hide_later_keys(scores, key, keys, query);
        weigh_block(&running, scores, keys, results, key > 0 ? shape[3] : 0);
        stored = block_of(call, 2, batch, head, key, keys);
        block = as_reals(&stored, room, &stride);
        multiply(&(product){shape[3], PANEL, keys, block, v_strides[3], stride, scores, PANEL, 0, results,
                            PANEL, true, NULL, 0, NULL});
    }

    for (int lane = 0; lane < PANEL; lane += LANES) {
        const vec total = load(running.total + lane);
        const vec inverse = choose(total == 0, total, 1 / total);
        for (real *row = results + lane; row < results + shape[3] * PANEL; row += PANEL)
            store(row, load(row) * inverse);
    }
    const int64_t *strides = job->output.strides;
    transpose(results, PANEL, shape[3], count,
              (real *)call->output + batch * strides[0] + head * strides[1] + query * strides[2], strides[2]);
}

static dg_status run_attention(const dg_call *call) {
    const int64_t *shape = call->job->output.shape;
    dg_parallel(call->job->threads, shape[0] * shape[1] * dg_ceil_div(shape[2], PANEL), attend, call);
    return DG_OK;
}

void DG_KERNEL(prepare_attention)(dg_job *job) {
    const int64_t *shape = job->output.shape;
    if (job->output.strides[3] != 1)
        dg_make_dense(&job->output, NULL);
    for (int i = 1; i <= 2; i++) /* a cache of keys and values is not converted as a whole */
        if (job->given[i].strides[3] == 1)
            job->inputs[i] = job->given[i];
    if (prepare_few_queries(job))
        return;
    const double scores =
        (double)(shape[0] * shape[1] * dg_round_up(shape[2], PANEL)) * (double)job->inputs[1].shape[2];
    job->threads = dg_threads_for(scores * (2 + (double)(job->inputs[0].shape[3] + shape[3]) / PANEL));
    job->scratch_bytes = job->threads * thread_bytes(job);
    job->run = run_attention;
}
