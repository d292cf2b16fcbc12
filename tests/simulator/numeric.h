/* Number formats, and the product that matmul and convolution share. Both compute in double. */
#ifndef SIMULATOR_NUMERIC_H
#define SIMULATOR_NUMERIC_H

#include <stddef.h>
#include <stdint.h>

/* TF32 is stored as a float, and loses its low 13 bits when it is loaded. */
typedef enum {
    FORMAT_NONE,
    FORMAT_HALF,
    FORMAT_BFLOAT,
    FORMAT_FLOAT,
    FORMAT_TF32,
    FORMAT_DOUBLE
} number_format;

uint32_t float_to_bits(float value);
float float_from_bits(uint32_t bits);
uint16_t float_to_half(float value);
float float_from_half(uint16_t bits);

size_t format_size(number_format format);
double load_number(number_format format, const void *array, int64_t index);
void store_number(number_format format, void *array, int64_t index, double value);

/* out[i * n + j] is the dot product of row i of `a` and row j of `b`. Rows are packed, and `k` long. */
void multiply_rows(int64_t m, int64_t n, int64_t k, const double *a, const double *b, double *out);

#endif
