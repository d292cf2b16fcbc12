#include "cpu/isa.h"

#include "cpu/cpu.h"

extern const dg_loop_set dg_loops_baseline, dg_loops_avx2, dg_loops_avx512;
extern const dg_kernel_set dg_kernels_baseline, dg_kernels_avx2, dg_kernels_avx512, dg_kernels_float64;

static const struct {
    const char *name;
    const dg_loop_set *loops;
    const dg_kernel_set *kernels;
} instruction_sets[] = {
    {"baseline", &dg_loops_baseline, &dg_kernels_baseline},
#ifdef __x86_64__
    {"avx2", &dg_loops_avx2, &dg_kernels_avx2},
    {"avx512", &dg_loops_avx512, &dg_kernels_avx512},
#endif
};

static int available = 1;
static atomic_int selected;

void dg_cpu_init(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        available = 2;
    if (available == 2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        available = 3;
#endif
    selected = available - 1;
    dg_threads_init();
}

const char *dg_cpu_isa_name(int index) {
    return index >= 0 && index < available ? instruction_sets[index].name : NULL;
}

int dg_cpu_isa(void) {
    return selected;
}

void dg_cpu_set_isa(int index) {
    selected = index;
}

const dg_loop_set *dg_cpu_loops(void) {
    return instruction_sets[selected].loops;
}

const dg_kernel_set *dg_cpu_kernels(dg_dtype dtype) {
    return dtype == DG_FLOAT64 ? &dg_kernels_float64 : instruction_sets[selected].kernels;
}
