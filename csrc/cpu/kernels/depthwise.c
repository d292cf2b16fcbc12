/* One filter per channel, with channels as the vector lanes. Scratch holds the weights as [tap][channel]. */
#include "cpu/kernels/conv.h"
#include "cpu/kernels/transpose.h"

/* Output pixels that share each load of a weight, and hide the latency of each other's sums. */
enum { PIXELS = 4 };

int64_t depthwise_scratch_bytes(const dg_job *job) {
    return scratch_for(dg_numel(&job->inputs[1]));
}

typedef struct {
    const real *input;   /* the first row of the window that lies inside the image */
    const real *weights; /* that row's taps */
    int64_t rows, row_stride;
    int64_t channels, kernel_width, width, stride, dilation;
} window;

/* `pixels` is a constant. More than one only if all their taps lie inside the image. */
DG_INLINE void filter_pixels(int pixels, const window *w, int64_t left, real *out) {
    int64_t first = 0;
    int64_t end = w->kernel_width;
    while (pixels == 1 && first < end && left + first * w->dilation < 0)
        first++;
    while (pixels == 1 && first < end && left + (end - 1) * w->dilation >= w->width)
        end--;
    const int64_t channels = w->channels;
    const int64_t pixel_stride = w->stride * channels;
    const int64_t tap_stride = w->dilation * channels;
    for (int64_t next = 0; next < channels; next += LANES) {
        const int64_t c = dg_min(next, channels - LANES); /* the last vector overlaps the one before */
        vec sums[PIXELS];
        DG_UNROLL
        for (int p = 0; p < pixels; p++)
            sums[p] = splat(0);
        for (int64_t i = 0; i < w->rows; i++) {
            const real *input = w->input + i * w->row_stride + left * channels + first * tap_stride + c;
            const real *weights = w->weights + (i * w->kernel_width + first) * channels + c;
            for (int64_t j = first; j < end; j++, input += tap_stride, weights += channels) {
                DG_UNROLL
                for (int p = 0; p < pixels; p++)
                    sums[p] += load(weights) * load(input + p * pixel_stride);
            }
        }
        DG_UNROLL
        for (int p = 0; p < pixels; p++)
            store(out + p * channels + c, sums[p]);
    }
}

static void filter_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const dg_call *call = context;
    const dg_attrs *attrs = &call->job->attrs;
    const conv_shape s = conv_shape_of(call->job);
    const int64_t top = row % s.out_height * attrs->stride[0] - attrs->padding[0];
    const int64_t first = top < 0 ? dg_ceil_div(-top, attrs->dilation[0]) : 0;
    const int64_t end = dg_min(s.kernel_height, dg_ceil_div(s.height - top, attrs->dilation[0]));
    const int64_t input_row = row / s.out_height * s.height + top + first * attrs->dilation[0];
    const window w = {
        .input = (const real *)call->inputs[0] + input_row * s.width * s.channels,
        .weights = (const real *)call->scratch + first * s.kernel_width * s.channels,
        .rows = end - first,
        .row_stride = attrs->dilation[0] * s.width * s.channels,
        .channels = s.channels,
        .kernel_width = s.kernel_width,
        .width = s.width,
        .stride = attrs->stride[1],
        .dilation = attrs->dilation[1],
    };
    const int64_t reach = (PIXELS - 1) * w.stride + (w.kernel_width - 1) * w.dilation;
    for (int64_t x = 0; x < s.out_width;) {
        const int64_t left = x * w.stride - attrs->padding[1];
        real *out = (real *)call->output + (row * s.out_width + x) * s.channels;
        if (left >= 0 && left + reach < s.width) {
            filter_pixels(PIXELS, &w, left, out);
            x += PIXELS;
        } else {
            filter_pixels(1, &w, left, out);
            x++;
        }
    }
    dg_finish_tile(call, row * s.out_width, s.out_width, 0, s.channels);
}

dg_status run_depthwise(const dg_call *call) {
    const conv_shape s = conv_shape_of(call->job);
    const int64_t taps = s.kernel_height * s.kernel_width;
    transpose((const real *)call->inputs[1], taps, s.channels, taps, (real *)call->scratch, s.channels);
    dg_parallel(call->job->threads, s.images * s.out_height, filter_row, call);
    return DG_OK;
}
