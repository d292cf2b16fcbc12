/* Parallel loops on OpenMP's team, which torch shares: a second pool of spinning threads would fight it. */
#ifndef DG_CPU_THREADS_H
#define DG_CPU_THREADS_H

#include <stdint.h>

void dg_threads_init(void);

/* How many threads a job of about this many cycles is worth. */
int dg_threads_for(double cycles);

/* `thread` is below the `threads` that were asked for, and indexes per-thread scratch. */
typedef void dg_task(const void *context, int64_t task, int thread);

/* Each thread starts on its own run of consecutive tasks, then helps with the others'. */
void dg_parallel(int threads, int64_t tasks, dg_task *run, const void *context);

#endif
