#include "autograd/node.h"

#include <stdatomic.h>

static _Thread_local bool grad_is_off;

uint64_t dg_next_sequence(void) {
    static atomic_ullong last;
    return atomic_fetch_add_explicit(&last, 1, memory_order_relaxed) + 1;
}

bool dg_grad_mode(void) {
    return !grad_is_off;
}

bool dg_set_grad_mode(bool enabled) {
    const bool before = !grad_is_off;
    grad_is_off = !enabled;
    return before;
}
