#include "control.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stream.h"

struct counts simulator_counts;
struct settings simulator_settings = {.memory_limit = -1};

typedef struct injection {
    struct injection *next;
    char *function;
    int status; /* 0 ignores every call; anything else fails one */
    int calls_to_spare;
} injection;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *entry_point;
static injection *injections;
static bool forked;

/* A loop that goes wrong on every turn should not bury its first message. */
static char violations[64][512];
static size_t num_violations;

static void before_fork(void) {
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void) {
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void) {
    forked = driver_was_initialised();
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

bool is_forked_child(void) {
    return forked;
}

static void remove_injection(injection **link) {
    injection *removed = *link;
    *link = removed->next;
    free(removed->function);
    free(removed);
}

api_call enter(const char *function) {
    pthread_mutex_lock(&lock);
    entry_point = function;
    for (injection **link = &injections; *link; link = &(*link)->next) {
        const int status = (*link)->status;
        if (strcmp((*link)->function, function) != 0)
            continue;
        if (status == 0)
            return (api_call){.intercepted = true};
        if ((*link)->calls_to_spare-- == 0) {
            remove_injection(link);
            invalidate_own_captures();
            return (api_call){.intercepted = true, .status = status};
        }
    }
    return (api_call){0};
}

void leave(const api_call *call) {
    (void)call;
    pthread_mutex_unlock(&lock);
}

void violation(const char *format, ...) {
    if (num_violations == COUNT_OF(violations))
        return;
    char *message = violations[num_violations++];
    const int prefix = snprintf(message, sizeof violations[0], "%s: ", entry_point);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + prefix, sizeof violations[0] - prefix, format, arguments);
    va_end(arguments);
}

void *allocate(size_t size) {
    void *memory = calloc(1, size ? size : 1);
    if (!memory)
        abort();
    return memory;
}

void *reallocate(void *memory, size_t size) {
    void *moved = realloc(memory, size);
    if (!moved)
        abort();
    return moved;
}

char *formatted(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0)
        abort();
    va_end(arguments);
    return text;
}

void simulator_inject(const char *function, int status, int calls_to_spare) {
    LOCK();
    injection *added = allocate(sizeof *added);
    *added = (injection){injections, formatted("%s", function), status, calls_to_spare};
    injections = added;
}

/* Of `function`, or of every function if that is NULL. */
void simulator_remove_injections(const char *function) {
    LOCK();
    for (injection **link = &injections; *link;) {
        if (!function || strcmp((*link)->function, function) == 0)
            remove_injection(link);
        else
            link = &(*link)->next;
    }
}

/* Runs the work that nobody waited for, so that its faults are not blamed on a later test. */
void simulator_settle(void) {
    LOCK();
    entry_point = "work left in a stream";
    for (int device = 0; device < NUM_DEVICES && !forked; device++) {
        drain_context(primary_context(device));
        primary_context(device)->fault = CUDA_SUCCESS;
    }
}

/* Takes the oldest message, if there is one. */
bool simulator_take_violation(char *message, size_t capacity) {
    LOCK();
    if (num_violations == 0)
        return false;
    snprintf(message, capacity, "%s", violations[0]);
    memmove(violations, violations + 1, --num_violations * sizeof violations[0]);
    return true;
}
