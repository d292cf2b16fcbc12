/* Convolution with small weights, such as a network's first, with pixels as the product's rows.
 *
 * The input rows under one output row are interleaved into a line, [x][row][channel]. A pixel's patch is then
 * one contiguous run of that line, and the runs of neighbours overlap. So the input is copied once for each
 * row of the kernel, not once for each tap, and the result needs no transposing. */
#include "cpu/kernels/conv.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/transpose.h"

enum { MOST_PIXELS = 16 * STRIP };

/* A thread's scratch: the weights as [group][panel][column][row][channel][PANEL], and then the line. */
typedef struct {
    const dg_call *call;
    conv_shape s;
    int64_t channels, filters, panels; /* of a group */
    int64_t column_size, depth;        /* in the line, of one x and of one patch */
    int64_t task_pixels, across;
    int64_t weights_size, thread_bytes;
    bool *has_weights; /* for each thread */
} plan;

static plan make_plan(const dg_job *job) {
    plan p = {.s = conv_shape_of(job), .channels = job->inputs[1].shape[1]};
    p.filters = p.s.filters / job->attrs.groups;
    p.panels = dg_ceil_div(p.filters, PANEL);
    p.column_size = p.s.kernel_height * p.channels;
    p.depth = p.s.kernel_width * p.column_size;
    const int64_t stride = job->attrs.stride[1];
    const int64_t line_bytes = dg_cpu_caches().first * 3 / 2; /* it is read once for each panel of filters */
    const int64_t fitting = dg_min(MOST_PIXELS, 1 + line_bytes / REAL_BYTES / (stride * p.column_size));
    p.task_pixels = dg_round_up(dg_ceil_div(p.s.out_width, dg_ceil_div(p.s.out_width, fitting)), STRIP);
    p.task_pixels = dg_min(p.task_pixels, p.s.out_width);
    p.across = dg_ceil_div(p.s.out_width, p.task_pixels);
    p.weights_size = job->attrs.groups * p.panels * p.depth * PANEL;
    const int64_t line = (p.task_pixels - 1) * stride * p.column_size + p.depth;
    p.thread_bytes = scratch_for(p.weights_size + dg_max(line, p.depth * PANEL));
    return p;
}

int64_t lines_scratch_bytes(const dg_job *job) {
    return job->threads * make_plan(job).thread_bytes;
}

/* Each panel passes through `room`, with its taps in the order in which they are stored. */
static void pack_weights(const plan *p, real *to, real *room) {
    for (int64_t panel = 0; panel < p->call->job->attrs.groups * p->panels; panel++, to += p->depth * PANEL) {
        const int64_t filter = panel % p->panels * PANEL;
        pack_panel((const real *)p->call->inputs[1] + (panel / p->panels * p->filters + filter) * p->depth, 1,
                   p->depth, p->depth, dg_min(PANEL, p->filters - filter), room);
        const real *from = room;
        for (int64_t c = 0; c < p->channels; c++)
            for (int64_t i = 0; i < p->s.kernel_height; i++)
                for (int64_t j = 0; j < p->s.kernel_width; j++, from += PANEL)
                    memcpy(to + (j * p->column_size + i * p->channels + c) * PANEL, from,
                           sizeof(real) * PANEL);
    }
}

/* Interleaves `count` columns that lie inside the image, as do all the rows. `top` is their first element. */
static void interleave_planes(const plan *p, const real *top, int64_t count, real *line) {
    const int64_t *strides = p->call->job->inputs[0].strides;
    const int64_t row_stride = p->call->job->attrs.dilation[0] * strides[2];
    for (int64_t next = 0; next < p->column_size; next += SQUARE) {
        const int64_t first = dg_min(next, p->column_size - SQUARE); /* the last strip overlaps */
        const real *rows[SQUARE];
        for (int64_t k = 0, i = first / p->channels, c = first % p->channels; k < SQUARE; k++) {
            rows[k] = top + i * row_stride + c * strides[1];
            c = c + 1 == p->channels ? 0 : c + 1;
            i += c == 0;
        }
        transpose_strip(rows, count, line + first, p->column_size);
    }
}

/* One row's share of `count` columns. */
static void interleave_row(const plan *p, const real *row, int64_t count, real *line) {
    const int64_t *strides = p->call->job->inputs[0].strides;
    if (strides[1] == 1 && p->channels >= LANES) {
        for (int64_t x = 0; x < count; x++, row += strides[3], line += p->column_size) {
            for (int64_t next = 0; next < p->channels; next += LANES) {
                const int64_t c = dg_min(next, p->channels - LANES);
                store(line + c, load(row + c));
            }
        }
        return;
    }
    for (int64_t c = 0; c < p->channels; c++)
        for (int64_t x = 0; x < count; x++)
            line[x * p->column_size + c] = row[c * strides[1] + x * strides[3]];
}

/* `span` columns from `left` on, of the rows from `top` on. Either may start in the padding. */
static void fill_line(const plan *p, const real *image, int64_t top, int64_t left, int64_t span, real *line) {
    const int64_t *strides = p->call->job->inputs[0].strides;
    const int64_t step = p->call->job->attrs.dilation[0];
    const int64_t before = dg_min(span, dg_max(0, -left));
    const int64_t count = dg_max(0, dg_min(span, p->s.width - left) - before);
    const bool has_all_rows = top >= 0 && top + (p->s.kernel_height - 1) * step < p->s.height;
    const int64_t filled = has_all_rows ? before + count : before;
    memset(line, 0, (size_t)(before * p->column_size * REAL_BYTES));
    memset(line + filled * p->column_size, 0, (size_t)((span - filled) * p->column_size * REAL_BYTES));
    line += before * p->column_size;
    image += (left + before) * strides[3];
    if (has_all_rows && strides[3] == 1 && p->column_size >= SQUARE) {
        interleave_planes(p, image + top * strides[2], count, line);
        return;
    }
    for (int64_t i = 0, y = top; i < p->s.kernel_height; i++, y += step)
        if (y >= 0 && y < p->s.height)
            interleave_row(p, image + y * strides[2], count, line + i * p->channels);
}

static void line_task(const void *context, int64_t task, int thread) {
    const plan *p = context;
    const dg_attrs *attrs = &p->call->job->attrs;
    const int64_t *strides = p->call->job->inputs[0].strides;
    real *weights = (real *)(p->call->scratch + thread * p->thread_bytes);
    real *line = weights + p->weights_size;
    if (!p->has_weights[thread]) {
        pack_weights(p, weights, line);
        p->has_weights[thread] = true;
    }
    const int64_t row = task / p->across, x = task % p->across * p->task_pixels;
    const int64_t pixels = dg_min(p->task_pixels, p->s.out_width - x);
    const real *image = (const real *)p->call->inputs[0] + row / p->s.out_height * strides[0];
    for (int64_t group = 0; group < attrs->groups; group++) {
        fill_line(p, image + group * p->channels * strides[1],
                  row % p->s.out_height * attrs->stride[0] - attrs->padding[0],
                  x * attrs->stride[1] - attrs->padding[1],
                  (pixels - 1) * attrs->stride[1] + p->s.kernel_width, line);
        multiply(&(product){
            .rows = pixels,
            .columns = p->filters,
            .depth = p->depth,
            .a = line,
            .a_row_stride = attrs->stride[1] * p->column_size,
            .a_depth_stride = 1,
            .b = weights + group * p->panels * p->depth * PANEL,
            .b_depth_stride = PANEL,
            .b_panel_stride = p->depth * PANEL,
            .c = (real *)p->call->output + (row * p->s.out_width + x) * p->s.filters + group * p->filters,
            .c_row_stride = p->s.filters,
        });
    }
    dg_finish_tile(p->call, row * p->s.out_width + x, pixels, 0, p->s.filters);
}

dg_status run_lines(const dg_call *call) {
    bool has_weights[DG_MAX_THREADS] = {0};
    plan p = make_plan(call->job);
    p.call = call;
    p.has_weights = has_weights;
    dg_parallel(call->job->threads, p.s.images * p.s.out_height * p.across, line_task, &p);
    return DG_OK;
}
