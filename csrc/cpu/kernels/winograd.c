/* 3x3 convolution by Winograd's F(4x4, 3x3), with the interpolation points 0, 1, -1, 2, -2 and infinity.
 *
 * A 6x6 tile of the input and a filter are each transformed into 36 numbers. Their products, summed over
 * channels, transform back into 4x4 outputs: 36 multiplications in place of 144. Over many tiles and filters
 * that is 36 matrix products, M[tile, filter] = V[tile, channel] U[channel, filter].
 *
 * Weights may change between calls, so U is made afresh, for one panel of filters and one chunk of channels
 * at a time, and never leaves the cache. V is made once for a block of tiles and shared by the threads. */
#include "cpu/kernels/conv.h"
#include "cpu/kernels/product.h"

enum {
    POINTS = 36,
    CHUNK = 64,      /* channels */
    TASK_TILES = 96, /* tiles that one transform of the filters serves */
    /* Added to the distance between the 36 planes, which would otherwise all fall into one cache set. */
    SKEW = DG_ALIGNMENT / sizeof(real),
    U_PLANE = CHUNK * PANEL + SKEW,
};

typedef struct {
    const dg_call *call;
    conv_shape s;
    int64_t tiles_across, tiles_per_image, tiles;
    int64_t panels, task_tiles, block_tiles;
    int64_t v_plane, m_plane;       /* V is [chunk][point][tile][CHUNK]; M is [point][tile][PANEL] */
    int64_t v_bytes, thread_bytes;  /* scratch is V, then each thread's packed filters, U and M */
    int64_t first_tile, block_size; /* the block at hand */
    atomic_bool *not_finite;
} plan;

static plan make_plan(const dg_job *job) {
    plan p = {.s = conv_shape_of(job)};
    p.tiles_across = dg_ceil_div(p.s.out_width, 4);
    p.tiles_per_image = p.tiles_across * dg_ceil_div(p.s.out_height, 4);
    p.tiles = p.s.images * p.tiles_per_image;
    p.panels = dg_ceil_div(p.s.filters, PANEL);
    p.task_tiles =
        dg_min(p.tiles, dg_round_up(dg_ceil_div(p.tiles, dg_ceil_div(p.tiles, TASK_TILES)), STRIP));
    p.block_tiles = dg_min(p.tiles, p.task_tiles * dg_ceil_div((int64_t)2 * job->threads, p.panels));
    p.v_plane = p.block_tiles * CHUNK + SKEW;
    p.m_plane = p.task_tiles * PANEL + SKEW;
    p.v_bytes = scratch_for(dg_ceil_div(p.s.channels, CHUNK) * POINTS * p.v_plane);
    p.thread_bytes = scratch_for((int64_t)9 * CHUNK * PANEL + POINTS * (U_PLANE + p.m_plane));
    return p;
}

int64_t winograd_scratch_bytes(const dg_job *job) {
    const plan p = make_plan(job);
    return p.v_bytes + job->threads * p.thread_bytes;
}

/* Each transform is applied down the columns of a tile and then along its rows. */
DG_INLINE void transform_input(const vec d[6], vec v[6]) {
    const vec even_1 = d[4] - 4 * d[2];
    const vec odd_1 = d[3] - 4 * d[1];
    const vec even_2 = d[4] - d[2];
    const vec odd_2 = d[3] - d[1];
    v[0] = 4 * d[0] + (d[4] - 5 * d[2]);
    v[1] = even_1 + odd_1;
    v[2] = even_1 - odd_1;
    v[3] = even_2 + 2 * odd_2;
    v[4] = even_2 - 2 * odd_2;
    v[5] = 4 * d[1] + (d[5] - 5 * d[3]);
}

/* The filter's polynomial at the six points. The factors that belong here (1/4, -1/6, -1/6, 1/24, 1/24, 1)
 * are applied in transform_output, which runs less often. */
DG_INLINE void transform_filter(vec g0, vec g1, vec g2, vec u[6]) {
    const vec even_1 = g0 + g2;
    const vec even_2 = g0 + 4 * g2;
    u[0] = g0;
    u[1] = even_1 + g1;
    u[2] = even_1 - g1;
    u[3] = even_2 + 2 * g1;
    u[4] = even_2 - 2 * g1;
    u[5] = g2;
}

DG_INLINE void transform_output(const vec m[6], vec y[4]) {
    const vec even_1 = (m[1] + m[2]) * (real)(-1.0 / 6);
    const vec odd_1 = (m[1] - m[2]) * (real)(-1.0 / 6);
    const vec even_2 = m[3] + m[4];
    const vec odd_2 = m[3] - m[4];
    y[0] = m[0] * (real)0.25 + even_1 + even_2 * (real)(1.0 / 24);
    y[1] = odd_1 + odd_2 * (real)(1.0 / 12);
    y[2] = even_1 + even_2 * (real)(1.0 / 6);
    y[3] = odd_1 + odd_2 * (real)(1.0 / 3) + m[5];
}

typedef struct {
    int64_t image, y, x; /* of the tile's first output pixel */
} corner;

static corner corner_of(const plan *p, int64_t tile) {
    const int64_t within = tile % p->tiles_per_image;
    return (corner){tile / p->tiles_per_image, within / p->tiles_across * 4, within % p->tiles_across * 4};
}

/* One vector of channels. `pixels` are the tile's 36, and `channel` the offset from each. */
DG_INLINE void transform_tile(const real *const *pixels, int64_t channel, real *v, int64_t plane) {
    vec columns[6][6];
    for (int j = 0; j < 6; j++) {
        vec d[6];
        DG_UNROLL
        for (int i = 0; i < 6; i++)
            d[i] = load(pixels[i * 6 + j] + channel);
        transform_input(d, columns[j]);
    }
    for (int i = 0; i < 6; i++) {
        vec row[6];
        transform_input((vec[6]){columns[0][i], columns[1][i], columns[2][i], columns[3][i], columns[4][i],
                                 columns[5][i]},
                        row);
        DG_UNROLL
        for (int j = 0; j < 6; j++, v += plane)
            store(v, row[j]);
    }
}

static void input_task(const void *context, int64_t tile, int thread) {
    (void)thread;
    static const real zeros[LANES + CHUNK] = {0};
    const plan *p = context;
    const int64_t *padding = p->call->job->attrs.padding;
    const corner at = corner_of(p, p->first_tile + tile);
    const real *image =
        (const real *)p->call->inputs[0] + at.image * p->s.height * p->s.width * p->s.channels;
    for (int64_t first = 0; first < p->s.channels; first += CHUNK) {
        const real *pixels[POINTS];
        for (int64_t i = 0, y = at.y - padding[0]; i < 6; i++, y++) {
            for (int64_t j = 0, x = at.x - padding[1]; j < 6; j++, x++) {
                const bool inside = y >= 0 && y < p->s.height && x >= 0 && x < p->s.width;
                pixels[i * 6 + j] =
                    inside ? image + (y * p->s.width + x) * p->s.channels + first : zeros + LANES;
            }
        }
        real *v = (real *)p->call->scratch + first / CHUNK * POINTS * p->v_plane + tile * CHUNK;
        const int64_t count = dg_min(CHUNK, p->s.channels - first);
        /* A last vector that would pass the end is read from further back, then moved into place. */
        for (int64_t c = 0; c < count; c += LANES)
            transform_tile(pixels, dg_min(c, count - LANES), v + c, p->v_plane);
        const int64_t tail = count % LANES;
        for (int point = 0; tail && point < POINTS; point++) {
            real *last = v + point * p->v_plane + count - tail;
            memmove(last, last + LANES - tail, (size_t)tail * sizeof(real));
        }
    }
}

/* From packed[channel][tap][PANEL] to u[point][channel][PANEL]. */
static void transform_filters(const real *packed, int64_t channels, real *u) {
    for (int64_t at = 0; at < channels * PANEL; at += LANES) {
        const real *g = packed + at / PANEL * 9 * PANEL + at % PANEL;
        vec columns[3][6];
        DG_UNROLL
        for (int64_t j = 0; j < 3; j++)
            transform_filter(load(g + j * PANEL), load(g + (3 + j) * PANEL), load(g + (6 + j) * PANEL),
                             columns[j]);
        DG_UNROLL
        for (int64_t i = 0; i < 6; i++) {
            vec row[6];
            transform_filter(columns[0][i], columns[1][i], columns[2][i], row);
            DG_UNROLL
            for (int64_t j = 0; j < 6; j++)
                store(u + (i * 6 + j) * U_PLANE + at, row[j]);
        }
    }
}

/* Writes one vector of filters for a tile. Returns zeros, or NaN where some output is not finite. */
static vec write_tile(const plan *p, const real *m, corner at, int64_t filter) {
    const int64_t rows = dg_min(4, p->s.out_height - at.y);
    const int64_t columns = dg_min(4, p->s.out_width - at.x);
    const int64_t filters = p->s.filters;
    const int64_t lanes = dg_min(LANES, filters - filter);
    real *out = (real *)p->call->output +
                ((at.image * p->s.out_height + at.y) * p->s.out_width + at.x) * filters + filter;
    vec halfway[6][4];
    for (int64_t j = 0; j < 6; j++) {
        vec column[6];
        DG_UNROLL
        for (int64_t i = 0; i < 6; i++)
            column[i] = load(m + (i * 6 + j) * p->m_plane);
        transform_output(column, halfway[j]);
    }
    vec poison = splat(0);
    for (int64_t i = 0; i < rows; i++, out += p->s.out_width * filters) {
        vec y[4];
        transform_output((vec[6]){halfway[0][i], halfway[1][i], halfway[2][i], halfway[3][i], halfway[4][i],
                                  halfway[5][i]},
                         y);
        poison += (y[0] + y[1] + (y[2] + y[3])) * 0;
        if (columns == 4 && lanes == LANES) {
            DG_UNROLL
            for (int j = 0; j < 4; j++)
                store(out + j * filters, y[j]);
            continue;
        }
        const vec edge[4] = {y[0], y[1], y[2], y[3]};
        for (int64_t j = 0; j < columns; j++)
            memcpy(out + j * filters, &edge[j], (size_t)lanes * sizeof(real));
    }
    return poison;
}

/* Tiles side by side are finished together, which gives the epilogue longer runs of pixels. */
static void write_tiles(const plan *p, const real *m, int64_t first, int64_t count, int64_t filter) {
    const int64_t filters = dg_min(PANEL, p->s.filters - filter);
    vec poison = splat(0);
    for (int64_t done = 0; done < count;) {
        const corner start = corner_of(p, first + done);
        const int64_t run = dg_min(count - done, p->tiles_across - start.x / 4);
        for (corner at = start; at.x < start.x + run * 4; at.x += 4, done++)
            for (int64_t lane = 0; lane < filters; lane += LANES)
                poison += write_tile(p, m + done * PANEL + lane, at, filter + lane);
        for (int64_t y = start.y; y < dg_min(start.y + 4, p->s.out_height); y++)
            dg_finish_tile(p->call, (start.image * p->s.out_height + y) * p->s.out_width + start.x,
                           dg_min(run * 4, p->s.out_width - start.x), filter, filters);
    }
    if (sum_lanes(poison) != 0)
        *p->not_finite = true;
}

static void product_task(const void *context, int64_t task, int thread) {
    const plan *p = context;
    const int64_t tile = task / p->panels * p->task_tiles;
    const int64_t tiles = dg_min(p->task_tiles, p->block_size - tile);
    const int64_t filter = task % p->panels * PANEL;
    const int64_t filters = dg_min(PANEL, p->s.filters - filter);
    real *packed = (real *)(p->call->scratch + p->v_bytes + thread * p->thread_bytes);
    real *u = packed + (int64_t)9 * CHUNK * PANEL;
    real *m = u + (int64_t)POINTS * U_PLANE;
    const real *weights = (const real *)p->call->inputs[1] + filter * p->s.channels * 9;
    for (int64_t first = 0; first < p->s.channels; first += CHUNK) {
        const int64_t channels = dg_min(CHUNK, p->s.channels - first);
        const real *v = (const real *)p->call->scratch + first / CHUNK * POINTS * p->v_plane + tile * CHUNK;
        pack_panel(weights + first * 9, 1, p->s.channels * 9, channels * 9, filters, packed);
        transform_filters(packed, channels, u);
        for (int64_t point = 0; point < POINTS; point++)
            multiply(&(product){
                .rows = tiles,
                .columns = dg_round_up(filters, LANES),
                .depth = channels,
                .a = v + point * p->v_plane,
                .a_row_stride = CHUNK,
                .a_depth_stride = 1,
                .b = u + point * U_PLANE,
                .b_depth_stride = PANEL,
                .c = m + point * p->m_plane,
                .c_row_stride = PANEL,
                .accumulate = first > 0,
            });
    }
    write_tiles(p, m, p->first_tile + tile, tiles, filter);
}

bool run_winograd(const dg_call *call) {
    atomic_bool not_finite = false;
    plan p = make_plan(call->job);
    p.call = call;
    p.not_finite = &not_finite;
    for (; p.first_tile < p.tiles && !not_finite; p.first_tile += p.block_tiles) {
        p.block_size = dg_min(p.block_tiles, p.tiles - p.first_tile);
        dg_parallel(call->job->threads, p.block_size, input_task, &p);
        dg_parallel(call->job->threads, dg_ceil_div(p.block_size, p.task_tiles) * p.panels, product_task, &p);
    }
    return !not_finite;
}
