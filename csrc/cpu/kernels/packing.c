#include "cpu/kernels/packing.h"

#include "cpu/kernels/transpose.h"

enum { RUN = 128 }; /* the elements of each row that pass through the stack at a time */

typedef uint16_t __attribute__((may_alias)) half_word;

DG_INLINE void widen_row(format f, const char *row, int64_t count, real *to) {
    int64_t j = 0;
    for (; j + LANES <= count; j += LANES)
        store(to + j, elements_at(f, row, j));
    for (; j < count; j++)
        to[j] = element_at(f, row, j);
}

/* The elements are exact in bfloat16, so it is the upper half of each float. */
DG_INLINE void narrow_row(format f, const char *row, int64_t count, half_word *to) {
    DG_SIMD
    for (int64_t j = 0; j < count; j++)
        to[j] = (uint16_t)(dg_float_bits((float)element_at(f, row, j)) >> 16);
}

static void extend_bytes(const int8_t *row, int64_t count, half_word *to) {
    DG_SIMD
    for (int64_t j = 0; j < count; j++)
        to[j] = (uint16_t)(int64_t)row[j];
}

DG_INLINE void convert_rows(format f, terms t, const stored_rows *from, real *to, int64_t to_stride) {
    const int64_t count = from->columns;
    for (int64_t i = 0; i < from->rows; i++, to += to_stride) {
        const char *row = row_at(from, i);
        if (count % terms_in_word(t))
            memset(to + count / terms_in_word(t), 0, sizeof *to);
        if (t == REALS)
            widen_row(f, row, count, to);
        else if (t == BFLOAT16_PAIRS)
            narrow_row(f, row, count, (half_word *)to);
        else if (t == INT16_PAIRS && f == AS_INT8)
            extend_bytes((const int8_t *)row, count, (half_word *)to);
        else
            memcpy(to, row, (size_t)count);
    }
}

static void convert(terms t, const stored_rows *from, real *to, int64_t to_stride) {
    WITH_FORMAT(from->format, convert_rows, t, from, to, to_stride)
}

const real *as_words(terms t, const stored_rows *from, real *room, int64_t *row_stride) {
    if (are_words(t, from->format, from->columns, from->row_stride)) {
        *row_stride = from->row_stride / terms_in_word(t);
        return (const real *)from->data;
    }
    *row_stride = words_for(t, from->columns);
    convert(t, from, room, *row_stride);
    return room;
}

void pack_panel(const real *from, int64_t depth_stride, int64_t column_stride, int64_t depth, int64_t columns,
                real *panel) {
    if (columns < PANEL)
        memset(panel, 0, (size_t)(depth * PANEL * REAL_BYTES));
    if (column_stride == 1 && columns == PANEL) {
        for (int64_t k = 0; k < depth; k++)
            memcpy(panel + k * PANEL, from + k * depth_stride, sizeof(real) * PANEL);
    } else if (depth_stride == 1) {
        transpose(from, column_stride, columns, depth, panel, PANEL);
    } else {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < columns; j++)
                panel[k * PANEL + j] = from[k * depth_stride + j * column_stride];
    }
}

/* See BYTE_QUADS. */
static void make_unsigned(real *panel, int64_t depth) {
    for (real *at = panel; at < panel + depth * PANEL; at += LANES)
        store(at, (vec)((words)load(at) ^ 0x80808080U));
}

void pack_columns(terms t, const stored_rows *from, real *panel) {
    real room[PANEL * RUN];
    const int64_t run =
        are_words(t, from->format, from->columns, from->row_stride) ? from->columns : RUN * terms_in_word(t);
    for (int64_t first = 0; first < from->columns; first += run) {
        stored_rows part = *from;
        part.data += first * bytes_of(from->format);
        part.columns = dg_min(run, from->columns - first);
        int64_t stride = 0;
        const real *source = as_words(t, &part, room, &stride);
        pack_panel(source, 1, stride, words_for(t, part.columns), from->rows,
                   panel + words_for(t, first) * PANEL);
    }
    if (t == BYTE_QUADS)
        make_unsigned(panel, words_for(t, from->columns));
}

/* Makes one row of words from as many rows of reals, [terms][PANEL], as a word has terms. */
DG_INLINE void join_rows(terms t, const real *rows, real *to) {
    const int count = (int)terms_in_word(t), bits = 32 / count;
    for (int64_t lane = 0; lane < PANEL; lane += LANES) {
        words word = {0};
        for (int64_t i = 0; i < count; i++) {
            const vec value = load(rows + i * PANEL + lane);
            const words term =
                t == BFLOAT16_PAIRS ? (words)value >> 16 : (words) __builtin_convertvector(value, vec_mask);
            word |= (term & ((1U << bits) - 1)) << (int)(i * bits);
        }
        store(to + lane, (vec)word);
    }
}

static void join_bfloat16_rows(const half_word *first, const half_word *second, real *to) {
    DG_SIMD
    for (int64_t j = 0; j < PANEL; j++)
        ((word *)to)[j] = first[j] | (word)second[j] << 16;
}

void pack_rows(terms t, const stored_rows *from, real *panel) {
    if (t == REALS) {
        if (from->columns < PANEL)
            memset(panel, 0, (size_t)(from->rows * PANEL * REAL_BYTES));
        convert(REALS, from, panel, PANEL);
        return;
    }
    if (t == BFLOAT16_PAIRS && from->format == AS_BFLOAT16 && from->rows % 2 == 0 && from->columns == PANEL) {
        for (int64_t k = 0; k < from->rows; k += 2)
            join_bfloat16_rows((const half_word *)row_at(from, k), (const half_word *)row_at(from, k + 1),
                               panel + k / 2 * PANEL);
        return;
    }
    real room[RUN * PANEL];
    for (int64_t first = 0; first < from->rows; first += RUN) {
        const stored_rows part = {from->format, row_at(from, first), dg_min(RUN, from->rows - first),
                                  from->columns, from->row_stride};
        pack_rows(REALS, &part, room);
        memset(room + part.rows * PANEL, 0, (size_t)(-part.rows & 3) * PANEL * sizeof(real));
        for (int64_t k = 0; k < part.rows; k += terms_in_word(t))
            join_rows(t, room + k * PANEL, panel + words_for(t, first + k) * PANEL);
    }
    if (t == BYTE_QUADS)
        make_unsigned(panel, words_for(t, from->rows));
}
