#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void dg_error_set(dg_error *error, dg_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}

void dg_error_add(dg_error *error, const char *format, ...) {
    const size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}
