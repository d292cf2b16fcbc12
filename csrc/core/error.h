/* Core functions return a status and, on failure, fill a caller-owned error record. Nothing aborts. */
#ifndef DG_CORE_ERROR_H
#define DG_CORE_ERROR_H

typedef enum {
    DG_OK = 0,
    DG_BAD_VALUE,
    DG_BAD_TYPE,
    DG_BAD_INDEX,
    DG_ZERO_DIVISION,
    DG_NO_MEMORY,
    DG_MISMATCH, /* a program's check saw another value than the recorded one */
    DG_CALLBACK, /* a foreign step failed; its runner holds the details */
    DG_DEVICE,   /* a device, or a library for it, is missing or has failed */
    DG_INTERNAL,
} dg_status;

typedef struct {
    dg_status status;
    char message[400];
} dg_error;

void dg_error_set(dg_error *error, dg_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Adds to the message of an error that is set. */
void dg_error_add(dg_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Fills `error` and evaluates to `status`. A macro, so that analysers can see the result. */
#define DG_FAIL(error, status, ...) (dg_error_set(error, status, __VA_ARGS__), status)
#define DG_OUT_OF_MEMORY(error) DG_FAIL(error, DG_NO_MEMORY, "out of memory")

/* Returns a failure to the caller. Only for places that hold nothing to release. */
#define DG_TRY(call)                  \
    do {                              \
        const dg_status tried = call; \
        if (tried != DG_OK)           \
            return tried;             \
    } while (0)

#endif
