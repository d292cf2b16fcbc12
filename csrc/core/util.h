/* Integer helpers and growable arrays. */
#ifndef DG_CORE_UTIL_H
#define DG_CORE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DG_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Every buffer that we allocate starts on a cache line, which also suits the widest vector. */
enum { DG_ALIGNMENT = 64 };

static inline int64_t dg_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t dg_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t dg_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t dg_round_up(int64_t a, int64_t multiple) {
    return dg_ceil_div(a, multiple) * multiple;
}

/* A zero-initialised list is empty. Its owner frees `items`. */
#define DG_LIST(type)     \
    struct {              \
        type *items;      \
        int64_t count;    \
        int64_t capacity; \
    }

/* `items` is the address of a list's item pointer. False if memory ran out; the list is then unchanged. */
bool dg_list_grow(void *items, int64_t *capacity, int64_t needed, size_t item_size);

#define DG_RESERVE(list, extra)                                            \
    ((list).count + (extra) <= (list).capacity ||                          \
     dg_list_grow(&(list).items, &(list).capacity, (list).count + (extra), \
                  sizeof(__typeof__(*(list).items))))

#define DG_APPEND(list, ...) (DG_RESERVE(list, 1) && ((list).items[(list).count++] = (__VA_ARGS__), true))

/* Zeroed memory for `count` items, which may be none. NULL only if memory ran out. */
void *dg_zeroed(int64_t count, size_t item_size);

#endif
