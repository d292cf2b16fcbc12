#include "cpu/isa.h"

#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/cpu.h"

extern const dg_loop_set dg_loops_baseline, dg_loops_avx2, dg_loops_avx512;
extern const dg_kernel_set dg_kernels_baseline, dg_kernels_avx2, dg_kernels_avx512, dg_kernels_float64;

enum { AVX2 = 1 << 0, AVX_VNNI = 1 << 1, AVX512 = 1 << 2, AVX512_VNNI = 1 << 3, AVX512_BF16 = 1 << 4 };

typedef struct {
    const char *name;
    uint64_t needs;
    const dg_loop_set *loops;
    const dg_kernel_set *kernels;
    unsigned dots;
} instruction_set;

/* The last one that a machine has is its default. The first is never that: the baseline has the dot-product
 * instructions only as plain C, which is there so that any machine can test the kernels that use them. */
static const instruction_set instruction_sets[] = {
    {"portable_dots", 0, &dg_loops_baseline, &dg_kernels_baseline, DG_BYTE_DOTS | DG_BFLOAT16_DOTS},
    {"baseline", 0, &dg_loops_baseline, &dg_kernels_baseline, 0},
#ifdef __x86_64__
    {"avx2", AVX2, &dg_loops_avx2, &dg_kernels_avx2, 0},
    {"avx2_byte_dots", AVX2 | AVX_VNNI, &dg_loops_avx2, &dg_kernels_avx2, DG_BYTE_DOTS},
    {"avx512", AVX2 | AVX512, &dg_loops_avx512, &dg_kernels_avx512, 0},
    {"avx512_byte_dots", AVX2 | AVX512 | AVX512_VNNI, &dg_loops_avx512, &dg_kernels_avx512, DG_BYTE_DOTS},
    {"avx512_dots", AVX2 | AVX512 | AVX512_VNNI | AVX512_BF16, &dg_loops_avx512, &dg_kernels_avx512,
     DG_BYTE_DOTS | DG_BFLOAT16_DOTS},
#endif
};

static const instruction_set *available[DG_COUNT(instruction_sets)];
static int num_available;
static atomic_int selected;
static dg_caches caches;

static unsigned machine_features(void) {
    unsigned features = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        features |= AVX2;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        features |= AVX512;
    if (__builtin_cpu_supports("avx512vnni"))
        features |= AVX512_VNNI;
    if (__builtin_cpu_supports("avx512bf16"))
        features |= AVX512_BF16;
    unsigned flags = 0, unused = 0; /* clang has no name for this one before version 19 */
    if (__get_cpuid_count(7, 1, &flags, &unused, &unused, &unused) && (flags & bit_AVXVNNI))
        features |= AVX_VNNI;
#endif
    return features;
}

/* Arm's systems and some virtual machines answer 0, and then get the least that is common. */
static int64_t cache_bytes(int name, int64_t least, int64_t most) {
    return dg_min(most, dg_max(least, sysconf(name)));
}

void dg_cpu_init(void) {
    const unsigned features = machine_features();
    num_available = 0;
    for (int i = 0; i < DG_COUNT(instruction_sets); i++)
        if (!(instruction_sets[i].needs & ~features))
            available[num_available++] = &instruction_sets[i];
    selected = num_available - 1;
    caches = (dg_caches){cache_bytes(_SC_LEVEL1_DCACHE_SIZE, 32 << 10, 128 << 10),
                         cache_bytes(_SC_LEVEL2_CACHE_SIZE, 256 << 10, 4 << 20)};
    dg_threads_init();
}

const char *dg_cpu_isa_name(int index) {
    return index >= 0 && index < num_available ? available[index]->name : NULL;
}

int dg_cpu_isa(void) {
    return selected;
}

void dg_cpu_set_isa(int index) {
    selected = index;
}

const dg_loop_set *dg_cpu_loops(void) {
    return available[selected]->loops;
}

dg_prepare *dg_cpu_kernel(dg_family family, dg_dtype dtype, unsigned *dots) {
    const instruction_set *set = available[selected];
    *dots = set->dots;
    return (dtype == DG_FLOAT64 ? &dg_kernels_float64 : set->kernels)->prepare[family];
}

dg_caches dg_cpu_caches(void) {
    return caches;
}
