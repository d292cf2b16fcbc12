/* The CPU back end and its two settings. Both apply to kernels prepared from then on. */
#ifndef DG_CPU_CPU_H
#define DG_CPU_CPU_H

#include "ops/step.h"

extern const dg_backend dg_cpu_backend;

/* Picks the widest instruction set and the default thread count. Call once, before anything else. */
void dg_cpu_init(void);

/* The instruction sets that this machine runs, narrowest first; NULL past the last. */
const char *dg_cpu_isa_name(int index);
int dg_cpu_isa(void);
void dg_cpu_set_isa(int index);

enum { DG_MAX_THREADS = 256 };
int dg_cpu_threads(void);
void dg_cpu_set_threads(int count);

#endif
