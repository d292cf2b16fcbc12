#include "cuda/source.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define TYPE_TEXT(id, name, encoding, bytes, kind, text) text,

const char *dg_type_text(dg_dtype dtype) {
    static const char *const names[] = {DG_DTYPES(TYPE_TEXT)};
    return names[dtype];
}

const char *dg_wide_text(dg_dtype dtype) {
    return dg_type_text(dg_computed_in(dtype));
}

/* ---- Orders and paths ---- */

dg_order dg_memory_order(const dg_layout *layout) {
    int axes[DG_MAX_RANK];
    dg_stride_order(layout, axes);
    dg_order order = {0};
    for (int i = 0; i < layout->rank; i++)
        if (layout->shape[axes[i]] != 1)
            order.axes[order.rank++] = (struct dg_order_axis){axes[i], layout->shape[axes[i]], 1};
    return order;
}

dg_path dg_joined_path(int rank, const int64_t *sizes, const int64_t *strides) {
    const dg_path trivial = {1, {1}, {0}};
    dg_path path = {0};
    for (int i = 0; i < rank; i++) {
        if (sizes[i] == 0)
            return trivial;
        if (sizes[i] == 1)
            continue;
        if (path.rank > 0 && path.strides[path.rank - 1] == strides[i] * sizes[i])
            path.sizes[path.rank - 1] *= sizes[i];
        else
            path.sizes[path.rank++] = sizes[i];
        path.strides[path.rank - 1] = strides[i];
    }
    return path.rank ? path : trivial;
}

dg_path dg_path_of(const dg_layout *layout, const dg_order *order) {
    int64_t sizes[DG_MAX_RANK + 1], strides[DG_MAX_RANK + 1];
    for (int i = 0; i < order->rank; i++) {
        sizes[i] = order->axes[i].size;
        strides[i] = layout->strides[order->axes[i].axis] * order->axes[i].step;
    }
    return dg_joined_path(order->rank, sizes, strides);
}

int dg_full_lanes(dg_dtype dtype) {
    return (int)dg_min(DG_WIDEST_LOAD / dg_itemsize(dtype), 8);
}

int dg_packed_lanes(const dg_path *path, bool aligned, int limit) {
    const int last = path->rank - 1;
    int64_t multiples = limit | path->sizes[last];
    for (int i = 0; i < last; i++)
        multiples |= path->strides[i];
    return aligned && path->strides[last] == 1 ? (int)(multiples & -multiples) : 1;
}

/* ---- Members ---- */

void dg_add_text(dg_source *s, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (s->out)
        vfprintf(s->out, format, values);
    va_end(values);
}

void dg_add_word(dg_source *s, int64_t value) {
    if (s->num_words < DG_MOST_WORDS)
        s->words[s->num_words] = (uint64_t)value;
    s->num_words++;
}

void dg_add_real(dg_source *s, double value) {
    int64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    dg_add_word(s, bits);
}

void dg_add_number(dg_source *s, const char *name, int64_t value) {
    dg_add_text(s, "    Word %s;\n", name);
    dg_add_word(s, value);
}

static void add_address(dg_source *s, dg_place place) {
    if (s->num_pointers < DG_MOST_POINTERS)
        s->pointers[s->num_pointers] = (dg_pointer){s->num_words, place};
    s->num_pointers++;
    dg_add_word(s, 0);
}

void dg_add_pointer(dg_source *s, const char *type, const char *name, dg_place place) {
    dg_add_text(s, "    %s *%s;\n", type, name);
    add_address(s, place);
}

/* n / d is (umulhi(n, m) + n) >> shift, for 2^shift >= d and m = 2^32 (2^shift - d) / d + 1. */
static int64_t divisor_word(int64_t divisor, bool wide) {
    if (wide)
        return divisor;
    int64_t shift = 0;
    while (INT64_C(1) << shift < divisor)
        shift++;
    return shift << 32 | ((((INT64_C(1) << shift) - divisor) << 32) / divisor + 1);
}

static void add_walk(dg_source *s, const dg_path *path) {
    dg_add_word(s, path->strides[path->rank - 1]);
    int64_t inside = 1;
    for (int i = path->rank - 1; i > 0; i--) {
        inside *= path->sizes[i];
        dg_add_word(s, divisor_word(inside, s->planner->wide));
        dg_add_word(s, path->strides[i - 1] - path->sizes[i] * path->strides[i]);
    }
}

void dg_add_coordinate(dg_source *s, const char *name, const dg_layout *shape, int axis,
                       const dg_order *order) {
    dg_layout counter = *shape;
    for (int i = 0; i < shape->rank; i++)
        counter.strides[i] = i == axis;
    const dg_path path = dg_path_of(&counter, order);
    dg_add_text(s, "    Walk<%d> %s;\n", path.rank - 1, name);
    add_walk(s, &path);
}

void dg_add_operand(dg_source *s, const char *name, const char *type, int lanes, dg_place place,
                    const dg_path *path, bool aligned) {
    const int last = path->rank - 1;
    const bool same = lanes == 1 || (path->strides[last] == 0 && path->sizes[last] % lanes == 0);
    const char *access = same                                             ? "SAME"
                         : dg_packed_lanes(path, aligned, lanes) == lanes ? "PACKED"
                                                                          : "SCATTERED";
    dg_add_text(s, "    Operand<%s, %d, %s, %d> %s;\n", type, lanes, access, last, name);
    add_address(s, place);
    add_walk(s, path);
}

void dg_add_array(dg_source *s, const char *name, int lanes, const dg_array *array, const dg_order *order) {
    const dg_path path = dg_path_of(&array->layout, order);
    dg_add_operand(s, name, dg_type_text(array->layout.dtype), lanes, array->place, &path, array->aligned);
}

int64_t dg_add_count(dg_source *s, int64_t count) {
    dg_add_number(s, "count", count);
    return dg_ceil_div(count, (int64_t)s->lanes * DG_BLOCK);
}

/* ---- The launch ---- */

typedef struct {
    dg_launch base;
    unsigned blocks, rows;
    int num_words, num_pointers;
    dg_pointer *pointers; /* behind `words`, in the same allocation */
    uint64_t words[];
} generated_launch;

static dg_status run_generated(const dg_launch *base, const dg_buffers *buffers, dg_error *error) {
    const generated_launch *launch = (const generated_launch *)base;
    uint64_t words[DG_MOST_WORDS];
    memcpy(words, launch->words, (size_t)launch->num_words * sizeof *words);
    for (int i = 0; i < launch->num_pointers; i++)
        words[launch->pointers[i].word] = (uintptr_t)dg_address_of(buffers, launch->pointers[i].place);
    return DG_CU(cuLaunchKernel, base->function->handle, launch->blocks, launch->rows, 1, DG_BLOCK, 1, 1, 0,
                 dg_stream(), (void *[]){words}, NULL);
}

void dg_add_lanes(dg_source *s, int lanes) {
    s->lanes = lanes;
    dg_add_text(s, "    typedef %s Index;\n    static constexpr int V = %d;\n",
                s->planner->wide ? "Word" : "unsigned", lanes);
}

void dg_begin_kernel(dg_source *s, dg_planner *p, int lanes) {
    s->planner = p;
    s->num_words = s->num_pointers = 0;
    s->text = NULL;
    s->out = open_memstream(&s->text, &s->length);
    dg_add_lanes(s, lanes);
}

static dg_status close_text(dg_source *s, int64_t blocks, dg_error *error) {
    const bool failed = !s->out || ferror(s->out);
    if ((s->out && fclose(s->out) != 0) || failed)
        return DG_OUT_OF_MEMORY(error);
    if (s->num_words > DG_MOST_WORDS || s->num_pointers > DG_MOST_POINTERS || blocks > INT32_MAX)
        return DG_FAIL(error, DG_BAD_VALUE, "%s: too large for one CUDA kernel",
                       dg_ops[s->planner->step->op].name);
    return DG_OK;
}

void dg_end_kernel(dg_source *s, const char *header, int64_t blocks, int64_t rows, const char *body, ...) {
    dg_planner *p = s->planner;
    char statement[160];
    va_list values;
    va_start(values, body);
    vsnprintf(statement, sizeof statement, body, values);
    va_end(values);
    dg_note_status(p, close_text(s, blocks, p->error));
    const size_t word_bytes = (size_t)s->num_words * sizeof(uint64_t);
    const size_t pointer_bytes = (size_t)s->num_pointers * sizeof(dg_pointer);
    generated_launch *launch = dg_add_launch(p, sizeof *launch + word_bytes + pointer_bytes);
    if (launch) {
        launch->base.run = run_generated;
        launch->blocks = (unsigned)blocks;
        launch->rows = (unsigned)rows;
        launch->num_words = s->num_words;
        launch->num_pointers = s->num_pointers;
        memcpy(launch->words, s->words, word_bytes);
        launch->pointers = memcpy(launch->words + s->num_words, s->pointers, pointer_bytes);
        if (!(launch->base.function = dg_function_for(p->kernel->device, header, s->text, statement)))
            p->status = DG_OUT_OF_MEMORY(p->error);
    }
    free(s->text);
}
