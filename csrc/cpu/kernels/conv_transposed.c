/* Transposed convolution. Under one tap of the filters, a row of the input lands on evenly spaced pixels of
 * one row of the output. That is a product, [pixels, channels] x [channels, filters], whose operand and
 * result both lie as it needs them. So only the weights are packed, and no zeros are multiplied.
 *
 * If there are more images than a row has pixels, a product takes the same pixel of several images instead.
 */
#include "cpu/kernels/conv.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/transpose.h"

enum { TASK_STRIPS = 16 }; /* of input pixels */

/* A block is some filters of one group. If each group has one channel and one filter, it is all of them. A
 * thread's scratch is the number of the block that it holds, and that block: [tap][panel][channel][PANEL], or
 * else [tap][group]. */
typedef struct {
    const dg_call *call;
    conv_shape s;
    bool is_depthwise;
    int64_t channels, filters, taps; /* of a group */
    int64_t block_filters, group_blocks, blocks;
    int64_t task_pixels, across;
    int64_t task_images, bands; /* a band is a row of that many images */
    int64_t in_step, out_step;  /* between the pixels of one product */
    int64_t tap_size, thread_bytes;
} plan;

static plan make_plan(const dg_job *job) {
    plan p = {.s = conv_shape_of(job), .filters = job->inputs[1].shape[1]};
    p.channels = p.s.channels / job->attrs.groups;
    p.taps = p.s.kernel_height * p.s.kernel_width;
    p.is_depthwise = p.channels == 1 && p.filters == 1;
    const int64_t fitting =
        dg_max(1, dg_cpu_caches().second / 2 / (p.taps * p.channels * PANEL * REAL_BYTES));
    const int64_t panels = dg_ceil_div(p.filters, PANEL);
    p.block_filters =
        p.is_depthwise ? p.s.filters : dg_ceil_div(panels, dg_ceil_div(panels, fitting)) * PANEL;
    p.group_blocks = dg_ceil_div(p.filters, p.block_filters);
    p.blocks = p.is_depthwise ? 1 : job->attrs.groups * p.group_blocks;
    p.task_pixels = job->attrs.stride[1] * TASK_STRIPS * STRIP;
    p.across = dg_ceil_div(p.s.out_width, p.task_pixels);
    p.task_images = p.s.images > p.s.width ? TASK_STRIPS * STRIP : 1;
    p.bands = dg_ceil_div(p.s.images, p.task_images) * p.s.out_height;
    p.in_step = p.s.channels * (p.task_images > 1 ? p.s.height * p.s.width : 1);
    p.out_step = p.s.filters * (p.task_images > 1 ? p.s.out_height * p.s.out_width : job->attrs.stride[1]);
    p.tap_size = p.block_filters * p.channels + LANES; /* or the taps would share their sets in the cache */
    p.thread_bytes = DG_ALIGNMENT + scratch_for(p.taps * p.tap_size);
    return p;
}

typedef struct {
    int64_t channel;         /* its first, in the input */
    int64_t filter, filters; /* in the output */
    real *weights;
} block;

static void pack_block(const plan *p, const block *b) {
    const real *weights = (const real *)p->call->inputs[1];
    if (p->is_depthwise) {
        transpose(weights, p->taps, b->filters, p->taps, b->weights, p->tap_size);
        return;
    }
    if (b->filters % PANEL)
        memset(b->weights, 0, (size_t)(p->taps * p->tap_size * REAL_BYTES));
    for (int64_t c = 0; c < p->channels; c++) {
        /* The rows are far apart, so the hardware does not fetch ahead. */
        const real *next = weights + ((b->channel + c + 2) * p->filters + b->filter % p->filters) * p->taps;
        for (int64_t at = 0; at < b->filters * p->taps; at += DG_ALIGNMENT / REAL_BYTES)
            __builtin_prefetch(next + at, 0, 2);
        for (int64_t f = 0; f < b->filters; f += PANEL)
            transpose(weights + ((b->channel + c) * p->filters + b->filter % p->filters + f) * p->taps,
                      p->taps, dg_min(PANEL, b->filters - f), p->taps,
                      b->weights + f * p->channels + c * PANEL, p->tap_size);
    }
}

static block block_at(const plan *p, int64_t number, int thread) {
    int64_t *held = (int64_t *)(p->call->scratch + thread * p->thread_bytes);
    const int64_t group = number / p->group_blocks, first = number % p->group_blocks * p->block_filters;
    const block b = {group * p->channels, group * p->filters + first,
                     p->is_depthwise ? p->s.filters : dg_min(p->block_filters, p->filters - first),
                     (real *)((char *)held + DG_ALIGNMENT)};
    if (*held != number)
        pack_block(p, &b);
    *held = number;
    return b;
}

static void add_tap(const plan *p, const block *b, int64_t tap, const real *pixels, int64_t count,
                    real *out) {
    const real *weights = b->weights + tap * p->tap_size;
    if (!p->is_depthwise) {
        multiply(&(product){.rows = count,
                            .columns = b->filters,
                            .depth = p->channels,
                            .a = pixels,
                            .a_row_stride = p->in_step,
                            .a_depth_stride = 1,
                            .b = weights,
                            .b_depth_stride = PANEL,
                            .b_panel_stride = p->channels * PANEL,
                            .c = out,
                            .c_row_stride = p->out_step,
                            .accumulate = true});
        return;
    }
    for (int64_t x = 0; x < count; x++, pixels += p->in_step, out += p->out_step) {
        DG_SIMD
        for (int64_t c = 0; c < b->filters; c++)
            out[c] += pixels[c] * weights[c];
    }
}

/* Part of one row of the output, in some images. */
typedef struct {
    int64_t image, images, row, left, right;
} stretch;

static void add_row_of_taps(const plan *p, const block *b, const stretch *t, int64_t i, const real *line,
                            real *out) {
    const conv_shape *s = &p->s;
    const dg_attrs *attrs = &p->call->job->attrs;
    for (int64_t j = 0; j < s->kernel_width; j++) {
        /* Input pixel x lands on x * stride + shift. */
        const int64_t shift = j * attrs->dilation[1] - attrs->padding[1];
        const int64_t first = dg_ceil_div(dg_max(0, t->left - shift), attrs->stride[1]);
        const int64_t end = dg_min(s->width, dg_ceil_div(dg_max(0, t->right - shift), attrs->stride[1]));
        for (int64_t x = first; x<end; x = p->task_images> 1 ? x + 1 : end)
            add_tap(p, b, i * s->kernel_width + j, line + x * s->channels,
                    p->task_images > 1 ? t->images : end - first,
                    out + (x * attrs->stride[1] + shift) * s->filters);
    }
}

static void spread_task(const void *context, int64_t task, int thread) {
    const plan *p = context;
    const conv_shape *s = &p->s;
    const dg_attrs *attrs = &p->call->job->attrs;
    const int64_t band = task / p->across % p->bands, plane = s->out_height * s->out_width;
    stretch t = {.image = band / s->out_height * p->task_images,
                 .row = band % s->out_height,
                 .left = task % p->across * p->task_pixels};
    t.images = dg_min(p->task_images, s->images - t.image);
    t.right = dg_min(s->out_width, t.left + p->task_pixels);
    const block b = block_at(p, task / p->across / p->bands, thread);
    const int64_t start = t.image * plane + t.row * s->out_width;
    real *out = (real *)p->call->output + start * s->filters + b.filter;
    for (int64_t image = 0; image < t.images; image++)
        for (int64_t x = t.left; x < t.right; x++)
            memset(out + (image * plane + x) * s->filters, 0, (size_t)(b.filters * REAL_BYTES));
    for (int64_t i = 0; i < s->kernel_height; i++) {
        const int64_t above = t.row + attrs->padding[0] - i * attrs->dilation[0];
        if (above < 0 || above % attrs->stride[0] || above / attrs->stride[0] >= s->height)
            continue;
        const int64_t input_row = t.image * s->height + above / attrs->stride[0];
        add_row_of_taps(p, &b, &t, i,
                        (const real *)p->call->inputs[0] + input_row * s->width * s->channels + b.channel,
                        out);
    }
    for (int64_t image = 0; image < t.images; image++)
        dg_finish_tile(p->call, start + image * plane + t.left, t.right - t.left, b.filter, b.filters);
}

static dg_status run_transposed(const dg_call *call) {
    plan p = make_plan(call->job);
    p.call = call;
    for (int thread = 0; thread < call->job->threads; thread++)
        *(int64_t *)(call->scratch + thread * p.thread_bytes) = -1;
    dg_parallel(call->job->threads, p.blocks * p.bands * p.across, spread_task, &p);
    return DG_OK;
}

void prepare_transposed(dg_job *job) {
    const plan p = make_plan(job);
    dg_want_channels_last(&job->inputs[0]);
    job->threads = threads_for_product((double)(p.s.images * p.s.height * p.s.width + 8) *
                                       (double)dg_numel(&job->inputs[1]));
    job->scratch_bytes = job->threads * p.thread_bytes;
    job->run = run_transposed;
}
