/* The few textual changes that make CUDA source into host C++. Line numbers are kept. */
#ifndef SIMULATOR_TRANSLATE_H
#define SIMULATOR_TRANSLATE_H

/* Beside each kernel, a translation defines one of these under the kernel's name with this suffix. */
#define LIMITS_SUFFIX "__limits"
typedef struct {
    unsigned long parameter_bytes, max_threads;
} kernel_limits;

/* Returns text that the caller frees. Call it under the lock. */
char *translate(const char *source);

#endif
