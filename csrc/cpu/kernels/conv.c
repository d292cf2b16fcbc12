/* Chooses how a convolution runs, and holds the general way: weights [O, C KH KW] times a matrix of input
 * patches [C KH KW, pixels], which is built one panel at a time and never as a whole. */
#include "cpu/kernels/conv.h"

#include "cpu/kernels/matmul.h"
#include "cpu/kernels/transpose.h"

/* Channels of the input that are transposed in one go; also the length of the row of zeros for padding. */
enum { CHANNEL_RUN = 64 };

/* A batch entry is a group. */
static gemm_place locate_group(const gemm *g, const dg_call *call, int64_t group) {
    const dg_layout *layouts = g->job->inputs;
    const int64_t filters = layouts[1].shape[0] / g->batches;
    const int64_t channel = group * layouts[1].shape[1];
    const char *input = call->inputs[0] + channel * layouts[0].strides[1] * dg_itemsize(layouts[0].dtype);
    const char *weight = call->inputs[1] + group * filters * g->depth * dg_itemsize(layouts[1].dtype);
    return (gemm_place){g->transposed ? weight : input, g->transposed ? input : weight, 0, group * filters};
}

/* One tap for every channel: to[channel * to_stride + lane] comes from sources[lane], which may be NULL. */
static void pack_tap(const real *const *sources, int64_t channels, int64_t channel_stride, real *to,
                     int64_t to_stride) {
    static const real zeros[CHANNEL_RUN] = {0};
    if (channel_stride != 1 || channels < SQUARE) {
        for (int lane = 0; lane < PANEL; lane++)
            for (int64_t c = 0; c < channels; c++)
                to[c * to_stride + lane] = sources[lane] ? sources[lane][c * channel_stride] : 0;
        return;
    }
    for (int64_t c = 0; c < channels; c += CHANNEL_RUN) {
        for (int lane = 0; lane < PANEL; lane += SQUARE) {
            const real *rows[SQUARE];
            for (int i = 0; i < SQUARE; i++)
                rows[i] = sources[lane + i] ? sources[lane + i] + c : zeros;
            transpose_strip(rows, dg_min(CHANNEL_RUN, channels - c), to + c * to_stride + lane, to_stride);
        }
    }
}

/* As pack_tap, when the lanes are `step` apart in memory and none is padding. `step` may be a constant. */
DG_INLINE void pack_even_tap(const real *source, int64_t step, int64_t channels, int64_t channel_stride,
                             real *restrict to, int64_t to_stride) {
    for (int64_t c = 0; c < channels; c++)
        for (int lane = 0; lane < PANEL; lane++)
            to[c * to_stride + lane] = source[c * channel_stride + lane * step];
}

/* The address of a pixel's first channel, or NULL if it is padding. */
DG_INLINE const real *pixel_at(const conv_shape *s, const int64_t *strides, const real *image, int64_t row,
                               int64_t column) {
    const bool is_inside = row >= 0 && row < s->height && column >= 0 && column < s->width;
    return is_inside ? image + row * strides[2] + column * strides[3] : NULL;
}

static void pack_patches(const gemm *g, const real *group, gemm_panel part, real *panel) {
    const conv_shape s = conv_shape_of(g->job);
    const dg_attrs *attrs = &g->job->attrs;
    const int64_t *strides = g->job->inputs[0].strides;
    const real *input = group + part.first / g->depth_unit * strides[1];
    const int64_t channels = part.depth / g->depth_unit, pixel = part.column, count = part.columns;
    const int64_t tap_stride = s.kernel_height * s.kernel_width * PANEL;
    int64_t x = pixel % s.out_width;
    int64_t y = pixel / s.out_width % s.out_height;
    int64_t image = pixel / s.out_width / s.out_height;
    const bool planar_run =
        count == PANEL && x + PANEL <= s.out_width && (strides[1] != 1 || channels < SQUARE);
    const int64_t step = attrs->stride[1] * strides[3];

    int64_t tops[PANEL], lefts[PANEL], starts[PANEL];
    for (int lane = 0; lane < PANEL; lane++) {
        tops[lane] = y * attrs->stride[0] - attrs->padding[0];
        lefts[lane] = x * attrs->stride[1] - attrs->padding[1];
        starts[lane] = image * strides[0];
        if (++x == s.out_width) {
            x = 0;
            y = y + 1 == s.out_height ? 0 : y + 1;
            image += y == 0;
        }
    }
    for (int64_t i = 0; i < s.kernel_height; i++) {
        for (int64_t j = 0; j < s.kernel_width; j++, panel += PANEL) {
            const real *sources[PANEL];
            const int64_t down = i * attrs->dilation[0], across = j * attrs->dilation[1];
            /* In a run along one row, the two ends tell whether any lane is padding. */
            sources[0] = pixel_at(&s, strides, input + starts[0], tops[0] + down, lefts[0] + across);
            const bool is_even = planar_run && sources[0] && lefts[PANEL - 1] + across < s.width;
            for (int lane = 1; !is_even && lane < PANEL; lane++)
                sources[lane] = lane < count ? pixel_at(&s, strides, input + starts[lane], tops[lane] + down,
                                                        lefts[lane] + across)
                                             : NULL;
            if (!is_even)
                pack_tap(sources, channels, strides[1], panel, tap_stride);
            else if (step == 1)
                pack_even_tap(sources[0], 1, channels, strides[1], panel, tap_stride);
            else if (step == 2)
                pack_even_tap(sources[0], 2, channels, strides[1], panel, tap_stride);
            else
                pack_even_tap(sources[0], step, channels, strides[1], panel, tap_stride);
        }
    }
}

static bool both(const int64_t *pair, int64_t value) {
    return pair[0] == value && pair[1] == value;
}

/* Whether the input as it lies is the matrix of patches. */
static bool is_matrix(const dg_job *job) {
    return both(&job->inputs[1].shape[2], 1) && both(job->attrs.stride, 1) && both(job->attrs.padding, 0) &&
           dg_is_channels_last(&job->inputs[0]);
}

static gemm describe(const dg_job *job) {
    const conv_shape s = conv_shape_of(job);
    const int64_t groups = job->attrs.groups;
    const int64_t pixels = s.images * s.out_height * s.out_width;
    const int64_t filters = s.filters / groups;
    const int64_t taps = s.kernel_height * s.kernel_width, depth = s.channels / groups * taps;
    const gemm_operand input = {format_of(job, 0), s.channels, 1}, weights = {format_of(job, 1), depth, 1};
    if (!is_matrix(job))
        return (gemm){job,   groups, filters,      pixels,       depth, weights,
                      input, true,   locate_group, pack_patches, taps};
    if (quicker_transposed(pixels, filters, depth))
        return (gemm){job, groups, filters, pixels, depth, weights, input, true, locate_group, NULL, 1};
    return (gemm){job, groups, pixels, filters, depth, input, weights, false, locate_group, NULL, 1};
}

static dg_status run_general(const dg_call *call) {
    const gemm g = describe(call->job);
    run_gemm(&g, call);
    return DG_OK;
}

/* A gate that works on pooled features is a matmul with a row or so. */
static dg_status run_few_pixels(const dg_call *call) {
    const conv_shape s = conv_shape_of(call->job);
    dg_job matmul = *call->job;
    const int64_t pixels = s.images * s.height * s.width;
    matmul.inputs[0] = (dg_layout){.dtype = matmul.inputs[0].dtype,
                                   .rank = 2,
                                   .shape = {pixels, s.channels},
                                   .strides = {s.channels, 1}};
    matmul.inputs[1] = (dg_layout){.dtype = matmul.inputs[1].dtype,
                                   .rank = 2,
                                   .shape = {s.channels, s.filters},
                                   .strides = {1, s.channels}};
    dg_call renamed = *call;
    renamed.job = &matmul;
    return run_dots(&renamed);
}

static dg_status run_winograd_if_accurate(const dg_call *call) {
    return run_winograd(call) ? DG_OK : run_general(call);
}

/* The depthwise kernel skips the padding, but zero times an infinite weight is a NaN. */
static dg_status run_depthwise_if_finite(const dg_call *call) {
    const real *weights = (const real *)call->inputs[1];
    const int64_t count = both(call->job->attrs.padding, 0) ? 0 : dg_numel(&call->job->inputs[1]);
    int finite = 1;
    for (int64_t i = 0; i < count; i++)
        finite &= weights[i] * 0 == 0;
    return finite ? run_depthwise(call) : run_general(call);
}

/* Its transforms cost as much as they save with few channels, or with few tiles to spread the filters' over.
 */
static bool suits_winograd(const dg_job *job) {
    const conv_shape s = conv_shape_of(job);
    const int64_t least_pixels = terms_of(job) == REALS ? 48 : 128; /* its own products are always of reals */
    return !job->attrs.direct && both(&job->inputs[1].shape[2], 3) && both(job->attrs.stride, 1) &&
           both(job->attrs.dilation, 1) && job->attrs.groups == 1 && s.channels >= dg_max(16, LANES) &&
           s.images * s.out_height * s.out_width >= least_pixels && dg_min(s.out_height, s.out_width) >= 3;
}

/* Filters are its lanes, so they have to fill most of them. */
static bool suits_lines(const dg_job *job) {
    /* Each thread packs all the weights, so they have to fit its caches and serve many pixels. */
    enum { LEAST_PIXELS = 64 };
    const conv_shape s = conv_shape_of(job);
    const int64_t filters = s.filters / job->attrs.groups;
    const bool gains_from_terms = terms_of(job) != REALS && s.channels / job->attrs.groups >= PANEL;
    return !is_matrix(job) && !gains_from_terms && job->attrs.dilation[1] == 1 && s.channels > 0 &&
           s.out_width >= STRIP && dg_bytes(&job->inputs[1]) <= dg_cpu_caches().second * 5 / 4 &&
           2 * filters >= dg_round_up(filters, LANES) &&
           s.images * s.out_height * s.out_width >= (int64_t)job->threads * LEAST_PIXELS;
}

static void read_weights_in_place(dg_job *job) {
    dg_read_in_place(job, 1);
    dg_make_dense(&job->inputs[1], NULL);
}

void DG_KERNEL(prepare_conv)(dg_job *job) {
    const conv_shape s = conv_shape_of(job);
    dg_make_dense(&job->inputs[1], NULL);
    dg_want_channels_last(&job->output);
    job->width = s.filters;
    if (job->op == DG_OP_CONV_TRANSPOSE2D) {
        prepare_transposed(job);
        return;
    }
    const double pixels = (double)(s.images * s.out_height * s.out_width);
    const double work = (pixels + 8) * (double)dg_numel(&job->inputs[1]);

    job->threads = threads_for_product(work);
    job->run = run_general;
    if (job->attrs.groups == s.channels && s.filters == s.channels && s.channels >= LANES) {
        dg_want_channels_last(&job->inputs[0]);
        job->threads = threads_for_product(3 * work);
        job->scratch_bytes = depthwise_scratch_bytes(job);
        job->run = run_depthwise_if_finite;
    } else if (suits_winograd(job)) {
        read_weights_in_place(job);
        dg_want_channels_last(&job->inputs[0]);
        job->scratch_bytes = winograd_scratch_bytes(job);
        job->run = run_winograd_if_accurate;
    } else if (suits_lines(job)) {
        job->scratch_bytes = lines_scratch_bytes(job);
        job->run = run_lines;
        return;
    } else if (is_matrix(job) && job->attrs.groups == 1 && pixels <= 4) {
        read_weights_in_place(job);
        job->run = run_few_pixels;
        return;
    } else {
        read_weights_in_place(job);
        if (is_matrix(job)) {
            dg_read_in_place(job, 0);
            dg_want_channels_last(&job->inputs[0]);
        }
    }
    const gemm g = describe(job);
    job->can_hand_over = job->run == run_general && !has_layers(&g);
    job->scratch_bytes = dg_max(job->scratch_bytes, gemm_scratch_bytes(&g));
}
