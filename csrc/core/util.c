#include "core/util.h"

#include <stdlib.h>
#include <string.h>

bool dg_list_grow(void *items, int64_t *capacity, int64_t needed, size_t item_size) {
    const int64_t grown = dg_max(needed, dg_max(16, *capacity * 2));
    size_t bytes = 0;
    if (__builtin_mul_overflow(grown, item_size, &bytes))
        return false;
    void *memory = NULL;
    memcpy(&memory, items, sizeof memory);
    memory = realloc(memory, bytes);
    if (!memory)
        return false;
    memcpy(items, &memory, sizeof memory);
    *capacity = grown;
    return true;
}

void *dg_zeroed(int64_t count, size_t item_size) {
    return calloc((size_t)dg_max(count, 1), item_size);
}
