/* Max, argmax and average pooling of channels-last images, one output row per task. */
#include "cpu/kernels/vector.h"

/* The taps of a window along one axis that lie inside the image. */
typedef struct {
    int64_t start; /* the first one's position */
    int64_t count;
    int64_t padded_count; /* those in the padding too */
} extent;

static extent extent_of(const dg_job *job, int axis, int64_t index) {
    const dg_attrs *attrs = &job->attrs;
    const int64_t side = job->inputs[0].shape[2 + axis];
    const int64_t step = attrs->dilation[axis];
    const int64_t origin = index * attrs->stride[axis] - attrs->padding[axis];
    const int64_t first = origin < 0 ? dg_ceil_div(-origin, step) : 0;
    return (extent){origin + first * step,
                    dg_min(attrs->size[axis], dg_ceil_div(side - origin, step)) - first,
                    dg_min(attrs->size[axis], dg_ceil_div(side + attrs->padding[axis] - origin, step))};
}

static void pool_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const dg_call *call = context;
    const dg_job *job = call->job;
    const bool averages = job->op == DG_OP_AVG_POOL2D;
    const int64_t *shape = job->output.shape;
    const int64_t *strides = job->inputs[0].strides;
    const int64_t channels = shape[1];
    const extent down = extent_of(job, 0, row % shape[2]);
    const real *top = (const real *)call->inputs[0] + row / shape[2] * strides[0] + down.start * strides[2];
    for (int64_t x = 0; x < shape[3]; x++) {
        const extent across = extent_of(job, 1, x);
        real *out = (real *)call->output + (row * shape[3] + x) * channels;
        for (int64_t c = 0; c < channels; c++)
            out[c] = averages ? 0 : -INFINITY;
        for (int64_t i = 0; i < down.count; i++) {
            for (int64_t j = 0; j < across.count; j++) {
                const real *pixel = top + i * job->attrs.dilation[0] * strides[2] +
                                    (across.start + j * job->attrs.dilation[1]) * strides[3];
                DG_SIMD
                for (int64_t c = 0; c < channels; c++)
                    out[c] = averages ? out[c] + pixel[c] : dg_maximum(out[c], pixel[c]);
            }
        }
        const real divisor = (real)(job->attrs.count_padding ? down.padded_count * across.padded_count
                                                             : down.count * across.count);
        for (int64_t c = 0; averages && c < channels; c++)
            out[c] /= divisor;
    }
}

/* As in torch, the first of equal maxima wins, but the last NaN; a window of -inf gives its first tap. */
DG_INLINE int64_t argmax_of_channel(const dg_job *job, const real *image, extent down, extent across) {
    const int64_t *step = job->attrs.dilation;
    const int64_t channels = job->inputs[0].shape[1], width = job->inputs[0].shape[3];
    const int64_t first = down.start * width + across.start;
    real best = -INFINITY;
    int64_t winner = first;
    for (int64_t i = 0; i < down.count; i++) {
        for (int64_t j = 0; j < across.count; j++) {
            const int64_t place = first + i * step[0] * width + j * step[1];
            const real value = image[place * channels];
            const bool wins = (value > best) | (bool)isnan(value);
            best = wins ? value : best;
            winner = wins ? place : winner;
        }
    }
    return winner;
}

/* The same for LANES channels. Places in the image have to fit 32 bits. */
DG_INLINE void argmax_of_lanes(const dg_job *job, const real *image, extent down, extent across,
                               int64_t *out) {
    const int64_t *step = job->attrs.dilation;
    const int64_t channels = job->inputs[0].shape[1], width = job->inputs[0].shape[3];
    const int64_t first = down.start * width + across.start;
    vec best = splat(-INFINITY);
    vec_mask winners = (vec_mask)splat(0) + (int32_t)first;
    for (int64_t i = 0; i < down.count; i++) {
        for (int64_t j = 0; j < across.count; j++) {
            const int64_t place = first + i * step[0] * width + j * step[1];
            const vec value = load(image + place * channels);
            const vec_mask wins = (value > best) | (value != value); // NOLINT(misc-redundant-expression)
            best = choose(wins, value, best);
            winners = (wins & (int32_t)place) | (~wins & winners);
        }
    }
    DG_SIMD
    for (int lane = 0; lane < LANES; lane++)
        out[lane] = winners[lane];
}

static void argmax_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const dg_call *call = context;
    const dg_job *job = call->job;
    const int64_t *shape = job->output.shape;
    const int64_t channels = shape[1];
    const int64_t plane = job->inputs[0].shape[2] * job->inputs[0].shape[3];
    const extent down = extent_of(job, 0, row % shape[2]);
    const real *image = (const real *)call->inputs[0] + row / shape[2] * plane * channels;
    for (int64_t x = 0; x < shape[3]; x++) {
        const extent across = extent_of(job, 1, x);
        int64_t *out = (int64_t *)call->output + (row * shape[3] + x) * channels;
        if (channels < LANES || plane > INT32_MAX) {
            for (int64_t c = 0; c < channels; c++)
                out[c] = argmax_of_channel(job, image + c, down, across);
            continue;
        }
        for (int64_t next = 0; next < channels; next += LANES) {
            const int64_t c = dg_min(next, channels - LANES); /* the last vector may overlap the one before */
            argmax_of_lanes(job, image + c, down, across, out + c);
        }
    }
}

static dg_status run_pool(const dg_call *call) {
    const int64_t *shape = call->job->output.shape;
    dg_parallel(call->job->threads, shape[0] * shape[2],
                call->job->op == DG_OP_ARGMAX_POOL2D ? argmax_row : pool_row, call);
    return DG_OK;
}

void DG_KERNEL(prepare_pool)(dg_job *job) {
    dg_want_channels_last(&job->inputs[0]);
    dg_want_channels_last(&job->output);
    if (job->op == DG_OP_ARGMAX_POOL2D)
        job->output.dtype = DG_INT64;
    const double taps = (double)(job->attrs.size[0] * job->attrs.size[1]);
    job->threads = dg_threads_for(0.3 * taps * (double)dg_numel(&job->output));
    job->run = run_pool;
}
