/* Plays the program's allocations and releases against a best-fit list of holes. */
#include "graph/memory_plan.h"

#include <stdlib.h>
#include <string.h>

/* Far beyond any memory, and far from overflow. */
#define LARGEST_ARENA (INT64_C(1) << 56)

typedef struct {
    int64_t start, end;
} hole;

typedef struct {
    hole *holes; /* sorted, and never touching */
    int64_t count;
    int64_t top;
} arena;

static void remove_hole(arena *a, int64_t i) {
    memmove(&a->holes[i], &a->holes[i + 1], (size_t)(--a->count - i) * sizeof(hole));
}

static int64_t take(arena *a, int64_t bytes) {
    int64_t best = -1;
    for (int64_t i = 0; i < a->count; i++) {
        const int64_t size = a->holes[i].end - a->holes[i].start;
        if (size >= bytes && (best < 0 || size < a->holes[best].end - a->holes[best].start))
            best = i;
    }
    if (best < 0 && a->count > 0 && a->holes[a->count - 1].end == a->top)
        best = a->count - 1; /* too small, but the arena can grow behind it */
    const int64_t start = best < 0 ? a->top : a->holes[best].start;
    a->top = dg_max(a->top, start + bytes);
    if (best >= 0 && (a->holes[best].start += bytes) >= a->holes[best].end)
        remove_hole(a, best);
    return start;
}

static void give_back(arena *a, hole freed) {
    int64_t i = a->count;
    while (i > 0 && a->holes[i - 1].start > freed.start)
        i--;
    if (i < a->count && a->holes[i].start == freed.end) {
        freed.end = a->holes[i].end;
        remove_hole(a, i);
    }
    if (i > 0 && a->holes[i - 1].end == freed.start) {
        a->holes[i - 1].end = freed.end;
        return;
    }
    memmove(&a->holes[i + 1], &a->holes[i], (size_t)(a->count++ - i) * sizeof(hole));
    a->holes[i] = freed;
}

static int64_t padded(const dg_lifetime *lifetime, int64_t alignment) {
    return dg_round_up(dg_max(lifetime->bytes, 1), alignment);
}

typedef struct {
    int64_t last, index;
} ending;

static int by_last_use(const void *left, const void *right) {
    const ending *a = left;
    const ending *b = right;
    return a->last != b->last ? (a->last < b->last ? -1 : 1) : (a->index > b->index) - (a->index < b->index);
}

dg_status dg_plan_memory(dg_lifetime *lifetimes, int64_t count, int64_t alignment, int64_t *arena_bytes,
                         dg_error *error) {
    arena a = {.holes = dg_zeroed(count, sizeof(hole))};
    ending *endings = dg_zeroed(count, sizeof *endings);
    const bool ready = a.holes && endings;
    for (int64_t i = 0; ready && i < count; i++)
        endings[i] = (ending){lifetimes[i].last, i};
    if (ready)
        qsort(endings, (size_t)count, sizeof *endings, by_last_use);
    for (int64_t i = 0, ended = 0; ready && i < count && a.top < LARGEST_ARENA; i++) {
        for (; endings[ended].last < lifetimes[i].first; ended++) {
            const dg_lifetime *dead = &lifetimes[endings[ended].index];
            give_back(&a, (hole){dead->offset, dead->offset + padded(dead, alignment)});
        }
        lifetimes[i].offset = take(&a, padded(&lifetimes[i], alignment));
    }
    free(a.holes);
    free(endings);
    *arena_bytes = a.top;
    return ready && a.top < LARGEST_ARENA ? DG_OK : DG_OUT_OF_MEMORY(error);
}
