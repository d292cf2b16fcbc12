/* Attention for a step of text generation. There are too few queries to fill a vector, so here the keys are
 * the lanes: scores are [query][key]. As in attention.c, keys come in blocks, with a running maximum and sum.
 */
#include "cpu/kernels/attention.h"
#include "cpu/kernels/dots.h"
#include "cpu/kernels/rows.h"

enum { MOST_QUERIES = 4 }; /* more fill enough of a vector for attention.c's way */

/* A thread's scratch: scores [L][KEY_BLOCK], results [L][E], queries [L][D], and room for a block of values.
 */
static int64_t thread_bytes(const dg_job *job) {
    const int64_t *shape = job->output.shape;
    return scratch_for(shape[2] * (KEY_BLOCK + shape[3] + job->inputs[0].shape[3]) + block_room(job));
}

typedef struct {
    real highest, total;
} running_softmax;

/* Turns a query's scores into weights relative to the new maximum, and rescales what it has gathered. */
static void weigh(running_softmax *r, real *scores, int64_t keys, real *result, int64_t width) {
    const real highest = dg_maximum(r->highest, largest_in_row(scores, keys, 1));
    const real shift = highest == -INFINITY ? 0 : highest;
    const real fade = dg_decay(r->highest - shift);
    DG_SIMD
    for (int64_t j = 0; j < keys; j++)
        scores[j] = dg_decay(scores[j] - shift);
    for (int64_t j = 0; j < width; j++)
        result[j] *= fade;
    *r = (running_softmax){highest, r->total * fade + (real)sum_row(scores, keys, 0, false)};
}

static void attend(const void *context, int64_t task, int thread) {
    const dg_call *call = context;
    const dg_job *job = call->job;
    const int64_t batch = task / job->output.shape[1], head = task % job->output.shape[1];
    const int64_t count = job->output.shape[2], width = job->output.shape[3], depth = job->inputs[0].shape[3];
    const int64_t *q_strides = job->inputs[0].strides, *mask_strides = job->inputs[3].strides;
    real *scores = (real *)(call->scratch + thread * thread_bytes(job));
    real *results = scores + count * KEY_BLOCK, *queries = results + count * width;

    running_softmax running[MOST_QUERIES];
    const real *given = (const real *)head_of(call, 0, batch, head);
    for (int64_t i = 0; i < count; i++) {
        running[i] = (running_softmax){-INFINITY, 0};
        for (int64_t j = 0; j < depth; j++)
            queries[i * depth + j] = given[i * q_strides[2] + j * q_strides[3]] * (real)job->attrs.scale;
    }
    memset(results, 0, (size_t)(count * width * REAL_BYTES));

    const real *mask = job->num_inputs == 4 ? (const real *)head_of(call, 3, batch, head) : NULL;
    for (int64_t key = 0; key < job->inputs[1].shape[2]; key += KEY_BLOCK) {
        const int64_t keys = dg_min(KEY_BLOCK, job->inputs[1].shape[2] - key);
        take_dots(
            &(dots){queries, count, depth, block_of(call, 1, batch, head, key, keys), scores, KEY_BLOCK});
        for (int64_t i = 0; i < count; i++) {
            for (int64_t j = 0; mask && j < keys; j++)
                scores[i * KEY_BLOCK + j] += mask[i * mask_strides[2] + (key + j) * mask_strides[3]];
            weigh(&running[i], scores + i * KEY_BLOCK, keys, results + i * width, width);
        }
        const stored_rows stored = block_of(call, 2, batch, head, key, keys);
        int64_t stride = 0;
        const real *values = as_words(REALS, &stored, queries + count * depth, &stride);
        multiply(&(product){count, width, keys, scores, KEY_BLOCK, 1, values, stride, PANEL, results, width,
                            true, NULL, 0, NULL});
    }

    const int64_t *strides = job->output.strides;
    for (int64_t i = 0; i < count; i++) {
        real *out = (real *)call->output + batch * strides[0] + head * strides[1] + i * strides[2];
        const real inverse = running[i].total == 0 ? 0 : 1 / running[i].total;
        for (int64_t j = 0; j < width; j++)
            out[j] = results[i * width + j] * inverse;
    }
}

static dg_status run_few_queries(const dg_call *call) {
    const int64_t *shape = call->job->output.shape;
    dg_parallel(call->job->threads, shape[0] * shape[1], attend, call);
    return DG_OK;
}

bool prepare_few_queries(dg_job *job) {
    const int64_t *shape = job->output.shape;
    const dg_layout *keys = &job->inputs[1];
    if (shape[2] > MOST_QUERIES || job->attrs.causal || shape[3] % LANES || keys->strides[3] != 1 ||
        job->inputs[2].strides[3] != 1)
        return false;
    const double scores = (double)(shape[0] * shape[1] * shape[2]) * (double)keys->shape[2];
    job->threads = dg_threads_for(scores * (4 + 2 * (double)(keys->shape[3] + shape[3]) / LANES));
    job->scratch_bytes = job->threads * thread_bytes(job);
    job->run = run_few_queries;
    return true;
}
