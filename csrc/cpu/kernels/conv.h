/* What the convolution kernels share. Weights are row-major [O, C / groups, KH, KW], and the output is
 * channels-last, so that its rows are pixels and its columns are channels. */
#ifndef DG_CPU_KERNELS_CONV_H
#define DG_CPU_KERNELS_CONV_H

#include "cpu/kernels/vector.h"

typedef struct {
    int64_t images, channels, height, width;
    int64_t filters, out_height, out_width;
    int64_t kernel_height, kernel_width;
} conv_shape;

static inline conv_shape conv_shape_of(const dg_job *job) {
    const int64_t *in = job->inputs[0].shape;
    const int64_t *out = job->output.shape;
    const int64_t *weight = job->inputs[1].shape;
    return (conv_shape){in[0], in[1], in[2], in[3], out[1], out[2], out[3], weight[2], weight[3]};
}

/* This takes any input, but no dilation along its rows. */
#define lines_scratch_bytes DG_KERNEL(lines_scratch_bytes)
int64_t lines_scratch_bytes(const dg_job *job);
#define run_lines DG_KERNEL(run_lines)
dg_status run_lines(const dg_call *call);

/* Sets up the rest of a job that has its weights and output laid out. */
#define prepare_transposed DG_KERNEL(prepare_transposed)
void prepare_transposed(dg_job *job);

/* These need a channels-last input. */
#define depthwise_scratch_bytes DG_KERNEL(depthwise_scratch_bytes)
int64_t depthwise_scratch_bytes(const dg_job *job);
#define run_depthwise DG_KERNEL(run_depthwise)
dg_status run_depthwise(const dg_call *call);

#define winograd_scratch_bytes DG_KERNEL(winograd_scratch_bytes)
int64_t winograd_scratch_bytes(const dg_job *job);
/* False if it gave up, because so many outputs were in doubt that a direct convolution is quicker. */
#define run_winograd DG_KERNEL(run_winograd)
bool run_winograd(const dg_call *call);

#endif
