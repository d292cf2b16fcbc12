/* One filter per channel, with channels as the vector lanes. Each thread has the weights as [tap][channel].
 */
#include "cpu/kernels/conv.h"
#include "cpu/kernels/transpose.h"

/* Sums that hide each other's latency: of pixels, which also share each load of a weight, or at the image's
 * edges of vectors of channels. */
enum { SUMS = 4 };

int64_t depthwise_scratch_bytes(const dg_job *job) {
    return job->threads * scratch_for(dg_numel(&job->inputs[1]));
}

typedef struct {
    const real *input;   /* the first row of the window that lies inside the image */
    const real *weights; /* that row's taps */
    int64_t rows, row_stride;
    int64_t channels, kernel_width, width, stride, dilation;
} window;

/* `pixels` and `vectors` are constants. More than one pixel only if all their taps lie inside the image. */
DG_INLINE void filter_pixels(int pixels, int vectors, const window *w, int64_t left, real *out) {
    int64_t first = 0;
    int64_t end = w->kernel_width;
    while (pixels == 1 && first < end && left + first * w->dilation < 0)
        first++;
    while (pixels == 1 && first < end && left + (end - 1) * w->dilation >= w->width)
        end--;
    const int64_t channels = w->channels;
    const int64_t run = (int64_t)vectors * LANES;
    const int64_t weight_step = pixels > 1 ? 0 : LANES;
    const int64_t input_step = pixels > 1 ? w->stride * channels : LANES;
    const int64_t tap_stride = w->dilation * channels;
    for (int64_t next = 0; next < channels; next += run) {
        const int64_t c = dg_min(next, channels - run); /* the last run overlaps the one before */
        vec sums[SUMS];
        DG_UNROLL
        for (int p = 0; p < pixels * vectors; p++)
            sums[p] = splat(0);
        for (int64_t i = 0; i < w->rows; i++) {
            const real *input = w->input + i * w->row_stride + left * channels + first * tap_stride + c;
            const real *weights = w->weights + (i * w->kernel_width + first) * channels + c;
            for (int64_t j = first; j < end; j++, input += tap_stride, weights += channels) {
                DG_UNROLL
                for (int p = 0; p < pixels * vectors; p++)
                    sums[p] += load(weights + p * weight_step) * load(input + p * input_step);
            }
        }
        DG_UNROLL
        for (int p = 0; p < pixels * vectors; p++)
            store(out + p * (pixels > 1 ? channels : LANES) + c, sums[p]);
    }
}

typedef struct {
    const dg_call *call;
    bool *has_weights; /* for each thread */
} filtering;

static const real *own_weights(const filtering *f, int thread) {
    const dg_layout *layout = &f->call->job->inputs[1];
    const int64_t channels = layout->shape[0], taps = layout->shape[2] * layout->shape[3];
    real *weights = (real *)(f->call->scratch + thread * scratch_for(channels * taps));
    if (!f->has_weights[thread]) {
        transpose((const real *)f->call->inputs[1], taps, channels, taps, weights, channels);
        f->has_weights[thread] = true;
    }
    return weights;
}

static void filter_row(const void *context, int64_t row, int thread) {
    const dg_call *call = ((const filtering *)context)->call;
    const dg_attrs *attrs = &call->job->attrs;
    const conv_shape s = conv_shape_of(call->job);
    const int64_t top = row % s.out_height * attrs->stride[0] - attrs->padding[0];
    const int64_t first = top < 0 ? dg_ceil_div(-top, attrs->dilation[0]) : 0;
    const int64_t end = dg_min(s.kernel_height, dg_ceil_div(s.height - top, attrs->dilation[0]));
    const int64_t input_row = row / s.out_height * s.height + top + first * attrs->dilation[0];
    const window w = {
        .input = (const real *)call->inputs[0] + input_row * s.width * s.channels,
        .weights = own_weights(context, thread) + first * s.kernel_width * s.channels,
        .rows = end - first,
        .row_stride = attrs->dilation[0] * s.width * s.channels,
        .channels = s.channels,
        .kernel_width = s.kernel_width,
        .width = s.width,
        .stride = attrs->stride[1],
        .dilation = attrs->dilation[1],
    };
    const int64_t reach = (SUMS - 1) * w.stride + (w.kernel_width - 1) * w.dilation;
    for (int64_t x = 0; x < s.out_width;) {
        const int64_t left = x * w.stride - attrs->padding[1];
        real *out = (real *)call->output + (row * s.out_width + x) * s.channels;
        if (left >= 0 && left + reach < s.width) {
            filter_pixels(SUMS, 1, &w, left, out);
            x += SUMS;
            continue;
        }
        if (s.channels >= (int64_t)SUMS * LANES)
            filter_pixels(1, SUMS, &w, left, out);
        else
            filter_pixels(1, 1, &w, left, out);
        x++;
    }
    dg_finish_tile(call, row * s.out_width, s.out_width, 0, s.channels);
}

dg_status run_depthwise(const dg_call *call) {
    const conv_shape s = conv_shape_of(call->job);
    bool has_weights[DG_MAX_THREADS] = {0};
    dg_parallel(call->job->threads, s.images * s.out_height, filter_row, &(filtering){call, has_weights});
    return DG_OK;
}
