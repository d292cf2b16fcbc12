#include "cpu/kernels/winograd_doubts.h"

#include "cpu/kernels/dots.h"

enum {
    /* How many times larger than a window's largest input the tile's may be. */
    MOST_RATIO = 16,
    /* The same for the tile's energy and a middle pixel's. The tile has 36 pixels. */
    MOST_ENERGY_RATIO = 36 * 32,
};

/* Every window holds one of the middle pixels, which are in rows and columns 2 and 3. Only the fourth row or
 * column of windows needs those in the latter. */
static bool is_even(const energies *sums, int64_t rows, int64_t columns) {
    real middle[4];
    sum_lanes_of_four(sums->middle, middle);
    const real needed = sum_lanes(sums->whole) / MOST_ENERGY_RATIO;
    bool even = needed > (real)1e-30 && needed < INFINITY; /* else the squares have left the dtype's range */
    for (int i = 0; i <= (rows == 4); i++)
        for (int j = 0; j <= (columns == 4); j++)
            even &= middle[2 * i + j] >= needed;
    return even;
}

/* A pixel has at least LANES channels. */
static real largest_in(const real *pixel, int64_t channels) {
    vec sizes = splat(0);
    for (int64_t c = 0; pixel && c < channels; c += LANES)
        sizes = larger_size(sizes, load(pixel + dg_min(c, channels - LANES)));
    real largest = 0;
    for (int lane = 0; lane < LANES; lane++)
        largest = sizes[lane] > largest ? sizes[lane] : largest;
    return largest;
}

windows judge_windows(const dg_call *call, const conv_shape *s, corner at, const energies *sums) {
    const int64_t rows = dg_min(4, s->out_height - at.y), columns = dg_min(4, s->out_width - at.x);
    windows judged = {0};
    if (is_even(sums, rows, columns))
        return judged;
    real sizes[6][6], largest = 0;
    for (int i = 0; i < 6; i++) {
        for (int j = 0; j < 6; j++) {
            sizes[i][j] = largest_in(tile_pixel(call, s, at, i, j), s->channels);
            largest = dg_maximum(largest, sizes[i][j]);
        }
    }
    for (int i = 0; i < rows; i++) {
        for (int j = 0; j < columns; j++) {
            real own = 0;
            for (int tap = 0; tap < 9; tap++)
                own = dg_maximum(own, sizes[i + tap / 3][j + tap % 3]);
            if (own == 0)
                judged.empty |= 1U << (4 * i + j);
            else if (own * MOST_RATIO < largest)
                judged.dwarfed |= 1U << (4 * i + j);
        }
    }
    return judged;
}

bool mark_doubts(const dg_call *call, const conv_shape *s, corner at, windows judged, int64_t filter,
                 const vec *least) {
    const int64_t lanes = dg_min(LANES, s->filters - filter);
    vec poison = splat(0);
    for (int i = 0; i < dg_min(4, s->out_height - at.y); i++) {
        for (int j = 0; j < dg_min(4, s->out_width - at.x); j++) {
            real *out = tile_output(call, s, at, i, j) + filter;
            vec y = load_part(out, lanes);
            if (judged.empty >> (4 * i + j) & 1)
                y = *least * 0; /* zero times an infinite weight is not zero */
            else if (judged.dwarfed >> (4 * i + j) & 1)
                y = splat(NAN);
            else
                y = choose(larger_size(splat(0), y) >= *least, y, splat(NAN));
            store_part(out, y, lanes);
            poison += load_part(out, lanes) * 0;
        }
    }
    return sum_lanes(poison) != 0;
}

/* In the weights' order: [channel][tap]. */
static void gather_patch(const dg_call *call, const conv_shape *s, corner at, int i, int j, real *patch) {
    for (int tap = 0; tap < 9; tap++) {
        const real *pixel = tile_pixel(call, s, at, i + tap / 3, j + tap % 3);
        for (int64_t c = 0; c < s->channels; c++)
            patch[c * 9 + tap] = pixel ? pixel[c] : 0;
    }
}

/* From `first` to just before `end`. */
typedef struct {
    int64_t first, end;
} range;

static void extend(range *r, int64_t position) {
    *r = (range){dg_min(r->first, position), dg_max(r->end, position + 1)};
}

/* Each row of the tile is redone over the least ranges of pixels and of filters that cover its marks. */
int64_t settle_doubts(const dg_call *call, const conv_shape *s, corner at, int64_t filter, int64_t filters,
                      real *patches) {
    const int64_t depth = 9 * s->channels;
    int64_t cost = 0;
    for (int i = 0; i < dg_min(4, s->out_height - at.y); i++) {
        range pixels = {INT64_MAX, 0}, marked = {INT64_MAX, 0};
        for (int j = 0; j < dg_min(4, s->out_width - at.x); j++) {
            const real *out = tile_output(call, s, at, i, j);
            for (int64_t first = filter; first < filter + filters; first += LANES) {
                const int64_t lanes = dg_min(LANES, filter + filters - first);
                const vec y = load_part(out + first, lanes);
                for (int lane = 0; !all_at_least(y, y) && lane < lanes; lane++) {
                    if (__builtin_isnan(y[lane])) {
                        extend(&pixels, j);
                        extend(&marked, first + lane);
                    }
                }
            }
        }
        if (pixels.end == 0)
            continue;
        const int64_t rows = pixels.end - pixels.first, count = marked.end - marked.first;
        for (int64_t row = 0; row < rows; row++)
            gather_patch(call, s, at, i, (int)(pixels.first + row), patches + row * depth);
        const char *weights =
            call->inputs[1] + marked.first * depth * dg_itemsize(call->job->inputs[1].dtype);
        take_dots(&(dots){patches,
                          rows,
                          depth,
                          {format_of(call->job, 1), weights, count, depth, depth},
                          tile_output(call, s, at, i, pixels.first) + marked.first,
                          s->filters});
        cost += rows * 2 * LANES + count * (4 + 2 * rows); /* gathering, reading weights, multiplying */
    }
    return cost;
}
