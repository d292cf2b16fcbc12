/* What kernels tell the host, through memory that both can reach. This is both C and CUDA C++. */
#ifndef DG_CUDA_KERNELS_FAULTS_H
#define DG_CUDA_KERNELS_FAULTS_H

typedef struct {
    long long bad_index, index, size; /* a flag, and its details */
    long long zero_divisor;
} dg_faults;

#endif
