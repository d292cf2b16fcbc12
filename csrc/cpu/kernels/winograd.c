/* 3x3 convolution by Winograd's F(4x4, 3x3).
 *
 * A 6x6 tile of the input and a filter are each transformed into 36 numbers. Their products, summed over
 * channels, transform back into 4x4 outputs: 36 multiplications in place of 144. Over many tiles and filters
 * that is 36 matrix products, M[tile, filter] = V[tile, channel] U[channel, filter].
 *
 * Weights may change between calls, so U is made afresh, for one panel of filters and one chunk of channels
 * at a time. Writing memory that another core has read is slow, so threads share as little as they can:
 * - With many tiles, a task takes a block of them from input to output. If U is small, each thread keeps
 *   all of it, and its blocks are small enough for V to stay in its cache.
 * - With few, making U is much of the work. V is then shared, and a task takes a panel of filters.
 *
 * Outputs that the method cannot be trusted with are computed directly (winograd_doubts.h). */
#include <float.h>

#include "cpu/kernels/packing.h"
#include "cpu/kernels/winograd_doubts.h"
#include "cpu/kernels/winograd_points.h"

enum {
    POINTS = 36,
    CHUNK = 64,      /* channels whose transformed filters, at one point, stay in L1 */
    TASK_TILES = 96, /* tiles that one transform of a task's own filters serves */
    MOST_KEPT_BYTES =
        3 << 20, /* of U; more would be read back from memory, at more than a new transform costs */
    MOST_OWN_V_BYTES = 4 << 20, /* a larger V leaves a thread's caches, and may as well be shared */
    /* Added to the distance between the 36 planes, which would otherwise all fall into one cache set. */
    SKEW = DG_ALIGNMENT / sizeof(real),
    U_PLANE = CHUNK * PANEL + SKEW,
    U_CHUNK = POINTS * U_PLANE,
    PACKED_CHANNELS = 16, /* few enough for L1 */
    PACKED = 9 * PACKED_CHANNELS * PANEL,
};

/* U is [panel][chunk][point][CHUNK][PANEL], V is [chunk][point][tile][CHUNK], and M is [point][tile][PANEL].
 * Scratch is a shared V, if any, and then each thread's workspace. Behind a V are its tiles' windows. */
typedef struct {
    const dg_call *call;
    conv_shape s;
    int64_t tiles_across, tiles_per_image, tiles;
    int64_t panels, chunks;
    bool shares_v, keeps_u;
    int64_t task_tiles, block_tiles; /* those in M, and in V */
    int64_t v_plane, m_plane, u_size, v_bytes;
    int64_t shared_bytes, thread_bytes;
    int64_t first_tile, block_size; /* the shared block at hand */
    atomic_llong *spare; /* the time left for settling doubts, before a direct convolution would be quicker */
    bool *has_u;         /* for each thread */
} plan;

static void choose_blocks(plan *p, int64_t threads) {
    const int64_t tile_bytes = p->chunks * POINTS * CHUNK * REAL_BYTES;
    const int64_t v_bytes = dg_cpu_caches().second * 7 / 16; /* V stays there while a kept U streams past */
    const int64_t fitting =
        dg_min(TASK_TILES, dg_max((int64_t)2 * STRIP, v_bytes / tile_bytes / STRIP * STRIP));
    const int64_t share = p->tiles / threads;
    p->keeps_u = p->panels * p->chunks * U_CHUNK * REAL_BYTES <= MOST_KEPT_BYTES && share > fitting;
    /* Not sharing costs each thread all the filters' transforms, which only its tiles can repay. */
    const bool repaid = share >= dg_max((int64_t)2 * STRIP, p->s.filters / 6);
    p->shares_v = !p->keeps_u && (!repaid || dg_min(share, TASK_TILES) * tile_bytes > MOST_OWN_V_BYTES);
    const int64_t tasks = dg_ceil_div(p->tiles, p->keeps_u ? fitting : TASK_TILES);
    p->block_tiles = p->task_tiles = dg_ceil_div(p->tiles, p->shares_v ? tasks : dg_round_up(tasks, threads));
    if (p->shares_v)
        p->block_tiles = dg_min(p->tiles, p->task_tiles * dg_ceil_div(2 * threads, p->panels));
}

static int64_t patches_size(const plan *p) {
    return dg_round_up(p->s.channels * 9 * 4, SKEW);
}

static plan make_plan(const dg_job *job) {
    plan p = {.s = conv_shape_of(job)};
    p.tiles_across = dg_ceil_div(p.s.out_width, 4);
    p.tiles_per_image = p.tiles_across * dg_ceil_div(p.s.out_height, 4);
    p.tiles = p.s.images * p.tiles_per_image;
    p.panels = dg_ceil_div(p.s.filters, PANEL);
    p.chunks = dg_ceil_div(p.s.channels, CHUNK);
    choose_blocks(&p, job->threads);
    p.v_plane = p.block_tiles * CHUNK + SKEW;
    p.m_plane = p.task_tiles * PANEL + SKEW;
    p.u_size = (p.keeps_u ? p.panels * p.chunks : 1) * U_CHUNK;
    p.v_bytes = scratch_for(p.chunks * POINTS * p.v_plane);
    const int64_t v_bytes = p.v_bytes + dg_round_up(p.block_tiles * (int64_t)sizeof(windows), DG_ALIGNMENT);
    p.shared_bytes = p.shares_v ? v_bytes : 0;
    p.thread_bytes =
        scratch_for(patches_size(&p) + PACKED + POINTS * p.m_plane + p.u_size) + v_bytes - p.shared_bytes;
    return p;
}

int64_t winograd_scratch_bytes(const dg_job *job) {
    const plan p = make_plan(job);
    return p.shared_bytes + job->threads * p.thread_bytes;
}

typedef struct {
    real *patches, *packed, *m, *u, *v;
    windows *judged;
} workspace;

static workspace workspace_of(const plan *p, int thread) {
    char *own = p->call->scratch + p->shared_bytes + thread * p->thread_bytes;
    workspace w = {.patches = (real *)own};
    w.packed = w.patches + patches_size(p);
    w.m = w.packed + PACKED;
    w.u = w.m + POINTS * p->m_plane;
    w.v = p->shares_v ? (real *)p->call->scratch : w.u + p->u_size;
    w.judged = (windows *)((char *)w.v + p->v_bytes);
    return w;
}

/* ---- The transforms ---- */

static corner corner_of(const plan *p, int64_t tile) {
    const int64_t within = tile % p->tiles_per_image;
    return (corner){tile / p->tiles_per_image, within / p->tiles_across * 4, within % p->tiles_across * 4};
}

/* One vector of channels. `pixels` are the tile's 36, and `channel` the offset from each. */
DG_INLINE void transform_tile(const real *const *pixels, int64_t channel, real *v, int64_t plane,
                              energies *sums) {
    vec columns[6][6];
    for (int j = 0; j < 6; j++) {
        vec d[6], energy = splat(0);
        DG_UNROLL
        for (int i = 0; i < 6; i++) {
            d[i] = load(pixels[i * 6 + j] + channel);
            energy += d[i] * d[i];
        }
        sums->whole += energy;
        if (j == 2 || j == 3) {
            sums->middle[j - 2] += d[2] * d[2];
            sums->middle[j] += d[3] * d[3];
        }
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

/* All the channels of one tile, into its row `v` of V. */
static windows make_v(const plan *p, int64_t tile, real *v) {
    static const real zeros[LANES + CHUNK] = {0};
    const corner at = corner_of(p, tile);
    energies sums = {0};
    for (int64_t first = 0; first < p->s.channels; first += CHUNK, v += POINTS * p->v_plane) {
        const real *pixels[POINTS];
        for (int i = 0; i < 6; i++) {
            for (int j = 0; j < 6; j++) {
                const real *pixel = tile_pixel(p->call, &p->s, at, i, j);
                pixels[i * 6 + j] = pixel ? pixel + first : zeros + LANES;
            }
        }
        const int64_t count = dg_min(CHUNK, p->s.channels - first);
        /* A last vector that would pass the end is read from further back, then moved into place. */
        for (int64_t c = 0; c < count; c += LANES) {
            for (int i = 0; c % SKEW == 0 && i < 6; i++) /* the next tile's new columns */
                for (int j = 2; j < 6; j++)
                    __builtin_prefetch(pixels[i * 6 + j] + 4 * p->s.channels + c, 0, 2);
            transform_tile(pixels, dg_min(c, count - LANES), v + c, p->v_plane, &sums);
        }
        const int64_t tail = count % LANES;
        for (int point = 0; tail && point < POINTS; point++) {
            real *last = v + point * p->v_plane + count - tail;
            memmove(last, last + LANES - tail, (size_t)tail * sizeof(real));
        }
    }
    return judge_windows(p->call, &p->s, at, &sums);
}

/* The weights of a panel of filters, for a chunk of channels. */
typedef struct {
    format format;
    const char *first;
    int64_t filters, channels;
} piece;

static piece piece_at(const plan *p, int64_t panel, int64_t chunk) {
    const format f = format_of(p->call->job, 1);
    return (piece){f, p->call->inputs[1] + (panel * PANEL * p->s.channels + chunk * CHUNK) * 9 * bytes_of(f),
                   dg_min(PANEL, p->s.filters - panel * PANEL), dg_min(CHUNK, p->s.channels - chunk * CHUNK)};
}

/* From packed[channel][tap][PANEL] to u[point][channel][PANEL]. */
DG_INLINE void transform_filters(const real *packed, int64_t channels, real *u) {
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

static void make_u(const plan *p, piece weights, real *packed, real *u) {
    for (int64_t c = 0; c < weights.channels; c += PACKED_CHANNELS) {
        const int64_t channels = dg_min(PACKED_CHANNELS, weights.channels - c);
        const char *first = weights.first + c * 9 * bytes_of(weights.format);
        pack_columns(REALS,
                     &(stored_rows){weights.format, first, weights.filters, channels * 9, p->s.channels * 9},
                     packed);
        transform_filters(packed, channels, u + c * PANEL);
    }
}

/* The least size of an output that the rounding errors of terms of this size cannot reach. */
DG_INLINE vec least_trusted(vec term) {
    return term * (real)(32 * (REAL_BYTES == 4 ? FLT_EPSILON : DBL_EPSILON));
}

/* Writes one vector of filters for a tile, and returns whether some output is marked as doubtful. */
static bool write_tile(const plan *p, const real *m, corner at, windows judged, int64_t filter) {
    const int64_t rows = dg_min(4, p->s.out_height - at.y);
    const int64_t columns = dg_min(4, p->s.out_width - at.x);
    const int64_t filters = p->s.filters;
    const int64_t lanes = dg_min(LANES, filters - filter);
    real *out = tile_output(p->call, &p->s, at, 0, 0) + filter;
    vec halfway[6][4], largest = splat(0);
    for (int64_t j = 0; j < 6; j++) {
        vec column[6];
        DG_UNROLL
        for (int64_t i = 0; i < 6; i++)
            column[i] = load(m + (i * 6 + j) * p->m_plane);
        transform_output(column, halfway[j]);
        largest = larger_size(largest, largest_term(column) * (j < 5 ? (real)(1.0 / 3) : 1));
    }
    vec poison = splat(0), smallest = splat(INFINITY);
    for (int64_t i = 0; i < rows; i++, out += p->s.out_width * filters) {
        vec y[4];
        transform_output((vec[6]){halfway[0][i], halfway[1][i], halfway[2][i], halfway[3][i], halfway[4][i],
                                  halfway[5][i]},
                         y);
        poison += (y[0] + y[1] + (y[2] + y[3])) * 0;
        if (columns == 4 && lanes == LANES) {
            DG_UNROLL
            for (int j = 0; j < 4; j++) {
                store(out + j * filters, y[j]);
                smallest = smaller_size(smallest, y[j]);
            }
            continue;
        }
        DG_UNROLL
        for (int j = 0; j < 4; j++) {
            if (j < columns) {
                store_part(out + j * filters, y[j], lanes);
                smallest = smaller_size(smallest, y[j]);
            }
        }
    }
    const vec least = least_trusted(largest) + poison;
    if (!judged.dwarfed && !judged.empty && all_at_least(smallest, least))
        return false;
    return mark_doubts(p->call, &p->s, at, judged, filter, &least);
}

/* Sets `doubted` for the tiles that have doubtful outputs. */
static void write_panel(const plan *p, workspace w, int64_t first, int64_t count, int64_t panel,
                        bool *doubted) {
    const int64_t filters = dg_min(PANEL, p->s.filters - panel * PANEL);
    for (int64_t tile = 0; tile < count; tile++) {
        const corner at = corner_of(p, first + tile);
        for (int64_t lane = 0; lane < filters; lane += LANES)
            doubted[tile] |=
                write_tile(p, w.m + tile * PANEL + lane, at, w.judged[tile], panel * PANEL + lane);
    }
}

static bool has_given_up(const plan *p) {
    return *p->spare < 0;
}

static void settle_tiles(const plan *p, workspace w, int64_t first, int64_t count, int64_t filter,
                         int64_t filters, const bool *doubted) {
    for (int64_t tile = 0; tile < count; tile++)
        if (doubted[tile] && !has_given_up(p))
            *p->spare -=
                settle_doubts(p->call, &p->s, corner_of(p, first + tile), filter, filters, w.patches);
}

/* Tiles side by side are finished together, which gives the epilogue longer runs of pixels. */
static void finish_tiles(const plan *p, int64_t first, int64_t count, int64_t filter, int64_t filters) {
    for (int64_t done = 0; done < count;) {
        const corner start = corner_of(p, first + done);
        const int64_t run = dg_min(count - done, p->tiles_across - start.x / 4);
        for (int64_t y = start.y; y < dg_min(start.y + 4, p->s.out_height); y++)
            dg_finish_tile(p->call, (start.image * p->s.out_height + y) * p->s.out_width + start.x,
                           dg_min(run * 4, p->s.out_width - start.x), filter, filters);
        done += run;
    }
}

/* ---- The products ---- */

/* Asks for the lines that a panel's results will go to, for every POINTS-th tile. */
DG_INLINE void prefetch_results(const plan *p, int64_t first, int64_t end, int64_t panel) {
    for (int64_t tile = first; tile < end; tile += POINTS) {
        const real *out = tile_output(p->call, &p->s, corner_of(p, tile), 0, 0) + panel * PANEL;
        for (int64_t i = 0; i < 4; i++)
            for (int64_t j = 0; j < 4; j++)
                for (int lane = 0; lane < PANEL; lane += SKEW)
                    __builtin_prefetch(out + (i * p->s.out_width + j) * p->s.filters + lane, 1, 2);
    }
}

/* Takes `tiles` tiles, from `first` on, from V to M for one panel of filters. */
static void filter_tiles(const plan *p, workspace w, bool makes_u, int64_t first, int64_t tiles,
                         int64_t panel) {
    for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
        const piece weights = piece_at(p, panel, chunk);
        real *u = w.u + (p->keeps_u ? (panel * p->chunks + chunk) * U_CHUNK : 0);
        if (makes_u)
            make_u(p, weights, w.packed, u);
        for (int64_t point = 0; point < POINTS; point++, u += U_PLANE) {
            const int64_t itemsize = bytes_of(weights.format);
            const char *next_weights = weights.first + (POINTS + point) * (9 * CHUNK / POINTS) * itemsize;
            for (int64_t filter = 0; makes_u && filter < weights.filters; filter++)
                __builtin_prefetch(next_weights + filter * p->s.channels * 9 * itemsize, 0, 2);
            if (chunk == p->chunks - 1)
                prefetch_results(p, first + point, first + tiles, panel);
            multiply(&(product){
                .rows = tiles,
                .columns = dg_round_up(weights.filters, LANES),
                .depth = weights.channels,
                .a = w.v + (chunk * POINTS + point) * p->v_plane,
                .a_row_stride = CHUNK,
                .a_depth_stride = 1,
                .b = u,
                .b_depth_stride = PANEL,
                .c = w.m + point * p->m_plane,
                .c_row_stride = PANEL,
                .accumulate = chunk > 0,
                .next = makes_u ? NULL : u + U_PLANE,
                .next_bytes = (int64_t)U_PLANE * REAL_BYTES,
            });
        }
    }
}

static void own_block_task(const void *context, int64_t task, int thread) {
    const plan *p = context;
    if (has_given_up(p))
        return;
    const int64_t first = task * p->task_tiles, tiles = dg_min(p->task_tiles, p->tiles - first);
    const workspace w = workspace_of(p, thread);
    bool doubted[TASK_TILES] = {0};
    for (int64_t tile = 0; tile < tiles; tile++)
        w.judged[tile] = make_v(p, first + tile, w.v + tile * CHUNK);
    for (int64_t panel = 0; panel < p->panels; panel++) {
        filter_tiles(p, w, !p->has_u[thread], first, tiles, panel);
        write_panel(p, w, first, tiles, panel, doubted);
    }
    p->has_u[thread] = p->keeps_u;
    settle_tiles(p, w, first, tiles, 0, p->s.filters, doubted);
    if (!has_given_up(p))
        finish_tiles(p, first, tiles, 0, p->s.filters);
}

static void shared_tile_task(const void *context, int64_t tile, int thread) {
    const plan *p = context;
    const workspace w = workspace_of(p, thread);
    w.judged[tile] = make_v(p, p->first_tile + tile, w.v + tile * CHUNK);
}

static void panel_task(const void *context, int64_t task, int thread) {
    const plan *p = context;
    if (has_given_up(p))
        return;
    const int64_t tile = task / p->panels * p->task_tiles, panel = task % p->panels;
    const int64_t first = p->first_tile + tile, tiles = dg_min(p->task_tiles, p->block_size - tile);
    const int64_t filters = piece_at(p, panel, 0).filters;
    workspace w = workspace_of(p, thread);
    bool doubted[TASK_TILES] = {0};
    w.v += tile * CHUNK;
    w.judged += tile;
    filter_tiles(p, w, true, first, tiles, panel);
    write_panel(p, w, first, tiles, panel, doubted);
    settle_tiles(p, w, first, tiles, panel * PANEL, filters, doubted);
    if (!has_given_up(p))
        finish_tiles(p, first, tiles, panel * PANEL, filters);
}

bool run_winograd(const dg_call *call) {
    const int threads = call->job->threads;
    atomic_llong spare = dg_numel(&call->job->output) / 2;
    bool has_u[DG_MAX_THREADS] = {0};
    plan p = make_plan(call->job);
    p.call = call;
    p.spare = &spare;
    p.has_u = has_u;
    if (!p.shares_v)
        dg_parallel(threads, dg_ceil_div(p.tiles, p.task_tiles), own_block_task, &p);
    for (; p.shares_v && p.first_tile < p.tiles && !has_given_up(&p); p.first_tile += p.block_tiles) {
        p.block_size = dg_min(p.block_tiles, p.tiles - p.first_tile);
        dg_parallel(threads, p.block_size, shared_tile_task, &p);
        dg_parallel(threads, dg_ceil_div(p.block_size, p.task_tiles) * p.panels, panel_task, &p);
    }
    return !has_given_up(&p);
}
