/* The machine's own limits, for limits.py. Compiled for this machine alone. */
#include <stdint.h>

#ifdef __AVX512F__
enum { VECTOR_BYTES = 64 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32 };
#else
enum { VECTOR_BYTES = 16 };
#endif
enum { CHAINS = 12, STREAMS = 4 };

typedef float vec __attribute__((vector_size(VECTOR_BYTES)));
static volatile float sink;

/* Returns the FLOPs that it did. */
double multiply_add(int threads, int64_t steps, float factor) {
#pragma omp parallel num_threads(threads)
    {
        vec sums[CHAINS];
#pragma GCC unroll 16
        for (int i = 0; i < CHAINS; i++)
            sums[i] = (vec){0} + factor * (float)i;
        for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 16
            for (int i = 0; i < CHAINS; i++)
                sums[i] = sums[i] * factor + factor;
        }
#pragma GCC unroll 16
        for (int i = 1; i < CHAINS; i++)
            sums[0] += sums[i];
        for (unsigned lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++)
            sink = sums[0][lane];
    }
    return 2.0 * threads * (double)steps * CHAINS * VECTOR_BYTES / sizeof(float);
}

/* Touches each cache line, in several streams so that the prefetchers have many in flight. */
void read_memory(int threads, const char *memory, int64_t bytes) {
    int total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
    for (int64_t at = 0; at < bytes / STREAMS; at += 64)
        for (int i = 0; i < STREAMS; i++)
            total += memory[i * (bytes / STREAMS) + at];
    sink = (float)total;
}
