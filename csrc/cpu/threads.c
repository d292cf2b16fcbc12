#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#include "cpu/cpu.h"

/* Waking a thread and waiting for it costs a few thousand cycles, and its cache is cold. */
#define CYCLES_PER_THREAD 12000.0

static atomic_int thread_limit = 1;

/* A forked child inherits the team's state but not its threads, and would wait for them forever. */
static void dismiss_team(void) {
    omp_pause_resource_all(omp_pause_soft);
}

void dg_threads_init(void) {
    dg_cpu_set_threads((int)dg_min(omp_get_max_threads(), DG_MAX_THREADS));
    pthread_atfork(dismiss_team, NULL, NULL);
}

int dg_cpu_threads(void) {
    return thread_limit;
}

void dg_cpu_set_threads(int count) {
    thread_limit = count;
}

int dg_threads_for(double cycles) {
    const double worthwhile = cycles / CYCLES_PER_THREAD;
    const int limit = thread_limit;
    /* The whole team has to meet at the end, however few of it work, and a large one takes longer to. */
    if (worthwhile < 2 || worthwhile * worthwhile < limit)
        return 1;
    return worthwhile < limit ? (int)worthwhile : limit;
}

void dg_parallel(int threads, int64_t tasks, dg_task *run, const void *context) {
    if (threads == 1 || tasks <= 1) {
        for (int64_t task = 0; task < tasks; task++)
            run(context, task, 0);
        return;
    }
    struct {
        _Alignas(DG_ALIGNMENT) atomic_llong next;
        int64_t end;
    } queues[threads];
    for (int i = 0; i < threads; i++) {
        atomic_init(&queues[i].next, dg_ceil_div(tasks * i, threads));
        queues[i].end = dg_ceil_div(tasks * (i + 1), threads);
    }
    /* OpenMP ends and restarts threads when the size of its team changes, so the rest of it comes and idles.
     */
#pragma omp parallel num_threads(dg_max(threads, thread_limit))
    {
        const int thread = omp_get_thread_num();
        for (int i = 0; thread < threads && i < threads; i++) {
            const int owner = (thread + i) % threads;
            int64_t task = 0;
            while (queues[owner].next < queues[owner].end &&
                   (task = atomic_fetch_add(&queues[owner].next, 1)) < queues[owner].end)
                run(context, task, thread);
        }
    }
}
