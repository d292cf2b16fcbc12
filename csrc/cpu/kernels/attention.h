/* What the attention kernels share. Keys and values may be of a half type if their rows are contiguous. */
#ifndef DG_CPU_KERNELS_ATTENTION_H
#define DG_CPU_KERNELS_ATTENTION_H

#include "cpu/kernels/packing.h"

enum { KEY_BLOCK = 128 }; /* a block's scores stay in L1 between the two products */

static inline const char *head_of(const dg_call *call, int input, int64_t batch, int64_t head) {
    const dg_layout *layout = &call->job->inputs[input];
    const int64_t sharing = call->job->output.shape[1] / layout->shape[1];
    const int64_t offset = batch * layout->strides[0] + head / sharing * layout->strides[1];
    return call->inputs[input] + offset * dg_itemsize(layout->dtype);
}

/* `keys` rows from `key` on, of the queries, the keys or the values. */
static inline stored_rows block_of(const dg_call *call, int input, int64_t batch, int64_t head, int64_t key,
                                   int64_t keys) {
    const dg_layout *layout = &call->job->inputs[input];
    const char *first =
        head_of(call, input, batch, head) + key * layout->strides[2] * dg_itemsize(layout->dtype);
    return (stored_rows){format_of(call->job, input), first, keys, layout->shape[3], layout->strides[2]};
}

/* The reals that as_words needs for either block. */
static inline int64_t block_room(const dg_job *job) {
    return KEY_BLOCK * dg_max(job->inputs[1].shape[3], job->inputs[2].shape[3]);
}

/* Sets the job up and returns true, if it suits the kernel in few_queries.c. */
#define prepare_few_queries DG_KERNEL(prepare_few_queries)
bool prepare_few_queries(dg_job *job);

#endif
