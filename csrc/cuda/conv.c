/* Plans a convolution or its transpose. cuDNN wants its three tensors dense and in one format, so any that
 * differ are staged: the filters too, on every call, since no copy of a weight is kept. */
#include "cuda/cudnn.h"
#include "cuda/plan.h"

typedef struct {
    dg_launch base;
    dg_convolution *plan;
    dg_place places[3], workspace;
} conv_launch;

static dg_status run_conv(const dg_launch *base, const dg_buffers *buffers, dg_error *error) {
    const conv_launch *self = (const conv_launch *)base;
    char *addresses[3];
    for (int i = 0; i < 3; i++)
        addresses[i] = dg_address_of(buffers, self->places[i]);
    return dg_convolve(buffers->device, self->plan, addresses, dg_address_of(buffers, self->workspace),
                       error);
}

static void clear_conv(dg_launch *base) {
    dg_release_convolution(((conv_launch *)base)->plan);
}

/* Fills `layouts` too: the image's, the filters' and the result's. */
static dg_conv_problem problem_in(const dg_step *step, bool channels_last, dg_layout *layouts) {
    const dg_attrs *attrs = &step->attrs;
    /* cuDNN gives the dtype that it takes. TF32 holds either half type exactly, and uses the tensor cores. */
    const dg_dtype dtype = dg_step_own_dtype(step);
    dg_conv_problem problem = {.dtype = dtype,
                               .tf32 = attrs->tf32 || attrs->widens,
                               .transposed = step->op == DG_OP_CONV_TRANSPOSE2D};
    for (int i = 0; i < 2; i++) {
        problem.stride[i] = attrs->stride[i];
        problem.padding[i] = attrs->padding[i];
        problem.dilation[i] = attrs->dilation[i];
    }
    for (int i = 0; i < 3; i++) {
        layouts[i] = i < 2 ? step->inputs[i] : step->output;
        layouts[i].dtype = dtype;
        dg_make_dense(&layouts[i], channels_last ? (const int[]){0, 2, 3, 1} : NULL);
        for (int axis = 0; axis < 4; axis++) {
            problem.shapes[i][axis] = layouts[i].shape[axis];
            problem.strides[i][axis] = layouts[i].strides[axis];
        }
    }
    return problem;
}

static dg_place lying_as(dg_planner *p, int input, const dg_layout *layout) {
    const dg_array x = dg_input(p, input);
    const bool fits = x.aligned && x.layout.dtype == layout->dtype && dg_same_strides(&x.layout, layout);
    return (fits ? x : dg_staged(p, &x, layout)).place;
}

void dg_plan_conv(dg_planner *p) {
    const dg_step *step = p->step;
    /* These are bound by memory, so it is taking the epilogue along that counts. */
    if (step->op == DG_OP_CONV2D && step->attrs.groups == step->inputs[0].shape[1] &&
        step->attrs.groups == step->output.shape[1]) {
        dg_plan_depthwise(p);
        return;
    }
    dg_layout layouts[3];
    dg_convolution *plan = NULL;
    int64_t workspace_bytes = 0;
    const bool channels_last = !dg_is_row_major(&step->output) || !dg_is_row_major(&step->inputs[0]);
    for (int attempt = 0; attempt < 2 && !plan; attempt++) {
        const dg_conv_problem problem = problem_in(step, channels_last != attempt, layouts);
        p->status = dg_find_convolution(p->kernel->device, &problem, &plan, &workspace_bytes, p->error);
    }
    if (!plan)
        return;
    const dg_place image = lying_as(p, 0, &layouts[0]), filters = lying_as(p, 1, &layouts[1]);
    const dg_epilogue epilogue = dg_own_epilogue(p);
    const dg_array result = dg_result_for(p, &layouts[2], &epilogue);
    conv_launch *self = dg_add_launch(p, sizeof *self);
    if (!self) {
        dg_release_convolution(plan);
        return;
    }
    *self = (conv_launch){
        {run_conv, clear_conv, NULL}, plan, {image, filters, result.place}, dg_scratch(p, workspace_bytes)};
    dg_plan_epilogue(p, &result, &epilogue);
}
