#include "cpu/job.h"

/* Whether the chosen axes already lie side by side in `order`, in their own order. */
static bool lie_together(const dg_layout *layout, const int *order, int64_t axes, bool innermost) {
    int previous = -1;
    bool ended = false;
    for (int i = 0; i < layout->rank; i++) {
        const int axis = order[i];
        if (layout->shape[axis] == 1)
            continue;
        if (!(axes >> axis & 1)) {
            ended = previous >= 0;
            continue;
        }
        if (ended || axis < previous)
            return false;
        previous = axis;
    }
    return !(innermost && ended);
}

void dg_want_folded(dg_job *job, int64_t axes, bool innermost) {
    dg_layout *input = &job->inputs[0];
    int order[DG_MAX_RANK];
    dg_stride_order(input, order);
    if (!lie_together(input, order, axes, innermost)) {
        int count = 0;
        for (int i = 0; i < input->rank; i++)
            if (!(axes >> order[i] & 1))
                order[count++] = order[i];
        for (int axis = 0; axis < input->rank; axis++)
            if (axes >> axis & 1)
                order[count++] = axis;
    }
    dg_make_dense(input, order);
    dg_make_dense(&job->output, order);
}

dg_folding dg_fold(const dg_job *job, int64_t axes) {
    const dg_layout *input = &job->inputs[0];
    dg_folding folding = {1, 1, 1};
    for (int axis = 0; axis < input->rank; axis++) {
        if (!(axes >> axis & 1)) {
            folding.outer *= input->shape[axis];
        } else if (input->shape[axis] != 1) {
            folding.length *= input->shape[axis];
            folding.inner = input->strides[axis];
        }
    }
    if (folding.length == 0)
        folding.inner = 1;
    folding.outer /= folding.inner;
    return folding;
}
