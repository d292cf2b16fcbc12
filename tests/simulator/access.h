/* Checks, to the byte, each load and store of a running kernel. The compiler puts in the calls. */
#ifndef SIMULATOR_ACCESS_H
#define SIMULATOR_ACCESS_H

#include "loader.h"

/* The thread that is running. The scheduler keeps it up to date. */
extern struct accessor {
    region stack;
    unsigned warp;
    uint64_t interval; /* a new number for each block and after each barrier */
} accessor;

void begin_checking(CUcontext context, const loaded_object *object, region parameters);

/* These do not return if the access is illegal. */
void check_load(uintptr_t address, size_t size);
void check_store(uintptr_t address, size_t size);

#define ACCESS_SIZES(X) X(1) X(2) X(4) X(8) X(16)
#define DECLARE_CHECKS(size)                   \
    void check_load_##size(uintptr_t address); \
    void check_store_##size(uintptr_t address);
ACCESS_SIZES(DECLARE_CHECKS)

#endif
