/* The back-end table. Turns a step into chains and at most one structured job, with staging around it. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "cpu/cpu.h"
#include "cpu/isa.h"

enum { HUGE_PAGE = 2 << 20 };

/* A copy of one input, to scratch memory or, for cat, into the output. */
typedef struct {
    dg_chain_plan *copy; /* NULL if there is nothing to copy */
    int64_t offset;      /* in bytes */
} transfer;

typedef struct {
    dg_kernel base;
    dg_job job;           /* `run` is NULL for elementwise steps and cat */
    dg_chain_plan *chain; /* the whole step, the epilogue, or the copy out of the staged output */
    dg_chain_plan *start; /* copies the first input to the output, for a job that writes only part of that */
    enum { IN_OUTPUT, HANDED_OVER, STAGED_BY_TILES, STAGED_WHOLE } results; /* where the job puts its own */
    int64_t output_offset;
    int num_transfers;
    transfer transfers[];
} cpu_kernel;

static dg_status cpu_alloc(const dg_backend *self, int64_t bytes, dg_storage **storage, dg_error *error) {
    const bool large = bytes >= (int64_t)2 * HUGE_PAGE;
    void *memory = NULL;
    if (posix_memalign(&memory, large ? HUGE_PAGE : DG_ALIGNMENT, (size_t)dg_max(bytes, 1)) ||
        !(*storage = dg_storage_wrap(self, memory, bytes, free, memory)))
        return DG_FAIL(error, DG_NO_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
#ifdef MADV_HUGEPAGE
    if (large)
        madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
#endif
    return DG_OK;
}

static void cpu_free_kernel(dg_kernel *base) {
    cpu_kernel *kernel = (cpu_kernel *)base;
    if (!kernel)
        return;
    for (int i = 0; i < kernel->num_transfers; i++)
        free(kernel->transfers[i].copy);
    free(kernel->chain);
    free(kernel->start);
    free(kernel);
}

/* The prepare_ functions return false if memory ran out. */
static bool prepare_elementwise(const dg_step *step, cpu_kernel *kernel) {
    const dg_chain chain = step->chain ? *step->chain : dg_chain_of(step->op, (dg_dtype)step->attrs.dtype);
    kernel->chain = dg_chain_prepare(&chain, step->inputs, &step->output);
    return kernel->chain != NULL;
}

static bool prepare_cat(const dg_step *step, cpu_kernel *kernel) {
    const int64_t axis = step->attrs.axis;
    dg_layout part = step->output;
    int64_t start = 0;
    for (int i = 0; i < step->num_inputs; i++) {
        part.shape[axis] = step->inputs[i].shape[axis];
        if (part.shape[axis] == 0)
            continue;
        kernel->transfers[i] = (transfer){dg_copy_prepare(&step->inputs[i], &part),
                                          start * part.strides[axis] * dg_itemsize(part.dtype)};
        if (!kernel->transfers[i].copy)
            return false;
        start += part.shape[axis];
    }
    return true;
}

static int64_t reserve_scratch(cpu_kernel *kernel, int64_t bytes) {
    const int64_t offset = kernel->base.scratch_bytes;
    kernel->base.scratch_bytes += dg_round_up(bytes, DG_ALIGNMENT);
    return offset;
}

/* The same elements as float32, densely, except that broadcast axes stay broadcast. */
static dg_layout widened(const dg_layout *layout) {
    dg_layout result = *layout;
    for (int axis = 0; axis < layout->rank; axis++)
        if (layout->strides[axis] == 0)
            result.shape[axis] = dg_min(layout->shape[axis], 1);
    result = dg_dense_like(&result);
    result.dtype = DG_FLOAT32;
    dg_broadcast(&result, layout, &result);
    return result;
}

static bool same_form(const dg_layout *a, const dg_layout *b) {
    return a->dtype == b->dtype && dg_same_strides(a, b);
}

static void describe_job(const dg_step *step, dg_job *job) {
    *job = (dg_job){.op = step->op,
                    .attrs = step->attrs,
                    .num_inputs = dg_step_own_inputs(step),
                    .dtype = step->inputs[0].dtype,
                    .given = step->inputs};
    const dg_family family = dg_ops[step->op].family;
    const bool widen = dg_is_half(job->dtype) && family != DG_FAMILY_GATHER && family != DG_FAMILY_PUT;
    for (int i = 0; i < job->num_inputs; i++) {
        const bool is_narrow =
            (widen && dg_is_half(step->inputs[i].dtype)) || (i == 1 && step->attrs.converts);
        job->inputs[i] = is_narrow ? widened(&step->inputs[i]) : step->inputs[i];
    }
    job->output = step->output;
    job->output.dtype = job->inputs[0].dtype;
    if (family == DG_FAMILY_GATHER)
        dg_prepare_gather(job);
    else if (family == DG_FAMILY_PUT)
        dg_prepare_put(job);
    else
        dg_cpu_kernel(family, job->dtype, &job->dots)(job);
    job->given = NULL;
}

static bool stage_inputs(const dg_step *step, cpu_kernel *kernel) {
    for (int i = 0; i < kernel->job.num_inputs; i++) {
        dg_layout from = step->inputs[i];
        dg_layout to = kernel->job.inputs[i];
        const dg_dtype meant = i == 1 && step->attrs.converts ? kernel->job.dtype : from.dtype;
        const bool rounds = from.dtype == DG_FLOAT32 && dg_is_half(meant) && !kernel->job.in_place[i];
        if ((same_form(&from, &to) && !rounds) || dg_numel(&to) == 0)
            continue;
        for (int axis = 0; axis < to.rank; axis++)
            if (to.strides[axis] == 0)
                from.shape[axis] = to.shape[axis] = 1;
        const dg_chain rounding = {1, 2, {{DG_OP_CAST, meant, {0}}, {DG_OP_CAST, DG_FLOAT32, {1}}}};
        kernel->transfers[i] =
            (transfer){rounds ? dg_chain_prepare(&rounding, &from, &to) : dg_copy_prepare(&from, &to),
                       reserve_scratch(kernel, dg_bytes(&to))};
        if (!kernel->transfers[i].copy)
            return false;
    }
    return true;
}

/* An epilogue runs tile by tile if it can, and in place unless it changes the dtype. Otherwise the job writes
 * to scratch memory, and the epilogue, or a plain copy, brings that to the output. */
static bool finish_output(const dg_step *step, cpu_kernel *kernel) {
    const dg_job *job = &kernel->job;
    const bool in_place = same_form(&job->output, &step->output);
    if (in_place && !step->chain)
        return true;
    const dg_chain chain = step->chain ? *step->chain : dg_chain_of(DG_OP_CAST, step->output.dtype);
    dg_layout inputs[DG_MAX_CHAIN_INPUTS];
    inputs[0] = job->output;
    for (int i = 1; i < chain.num_inputs; i++)
        inputs[i] = step->inputs[job->num_inputs + i - 1];
    const dg_dtype head = step->chain ? dg_step_own_dtype(step) : job->output.dtype; /* the copy rounds */
    bool by_tiles = job->width > 0 && dg_same_strides(&job->output, &step->output);
    if (by_tiles)
        kernel->chain = dg_epilogue_prepare(&chain, inputs, &step->output, head, job->width, &by_tiles);
    if (!by_tiles)
        kernel->chain = dg_epilogue_prepare(&chain, inputs, &step->output, head, 0, &(bool){false});
    kernel->results = !by_tiles            ? STAGED_WHOLE
                      : in_place           ? IN_OUTPUT
                      : job->can_hand_over ? HANDED_OVER
                                           : STAGED_BY_TILES;
    if (kernel->results == STAGED_WHOLE || kernel->results == STAGED_BY_TILES)
        kernel->output_offset = reserve_scratch(kernel, dg_bytes(&job->output));
    return kernel->chain != NULL;
}

static bool prepare_job(const dg_step *step, cpu_kernel *kernel) {
    describe_job(step, &kernel->job);
    reserve_scratch(kernel, kernel->job.scratch_bytes);
    if (step->op == DG_OP_PUT && !step->attrs.in_place &&
        !(kernel->start = dg_copy_prepare(&step->inputs[0], &step->output)))
        return false;
    return stage_inputs(step, kernel) && finish_output(step, kernel);
}

static dg_status cpu_prepare(const dg_backend *self, const dg_step *step, dg_kernel **result,
                             dg_error *error) {
    (void)self;
    const bool elementwise = dg_is_elementwise(step->op) || step->op == DG_OP_FUSED;
    const int num_transfers = elementwise ? 0 : dg_step_own_inputs(step);
    cpu_kernel *kernel = calloc(1, sizeof *kernel + (size_t)num_transfers * sizeof(transfer));
    if (!kernel)
        return DG_OUT_OF_MEMORY(error);
    kernel->num_transfers = num_transfers;
    if (!(elementwise             ? prepare_elementwise
          : step->op == DG_OP_CAT ? prepare_cat
                                  : prepare_job)(step, kernel)) {
        cpu_free_kernel(&kernel->base);
        return DG_OUT_OF_MEMORY(error);
    }
    *result = &kernel->base;
    return DG_OK;
}

static dg_status launch_job(const cpu_kernel *kernel, char *const *inputs, char *output, char *scratch,
                            dg_error *error) {
    const dg_job *job = &kernel->job;
    dg_call call = {.job = job, .scratch = scratch, .error = error};
    call.output = kernel->results == IN_OUTPUT     ? output
                  : kernel->results == HANDED_OVER ? NULL
                                                   : scratch + kernel->output_offset;
    for (int i = 0; i < job->num_inputs; i++) {
        const transfer *staging = &kernel->transfers[i];
        call.inputs[i] = staging->copy ? scratch + staging->offset : inputs[i];
        if (staging->copy)
            dg_copy_run(staging->copy, inputs[i], call.inputs[i]);
    }
    if (kernel->start)
        dg_copy_run(kernel->start, inputs[0], output);
    if (!kernel->chain)
        return job->run(&call);
    dg_chain_call chain;
    dg_chain_bind(&chain, kernel->chain, call.output ? call.output : output, inputs + job->num_inputs,
                  output);
    call.epilogue = kernel->results == STAGED_WHOLE ? NULL : &chain;
    DG_TRY(job->run(&call));
    if (kernel->results == STAGED_WHOLE)
        dg_chain_run(&chain);
    return dg_chain_status(&chain, error);
}

static dg_status cpu_launch(const dg_kernel *base, char *const *inputs, char *output, char *scratch,
                            dg_error *error) {
    const cpu_kernel *kernel = (const cpu_kernel *)base;
    if (kernel->job.run)
        return launch_job(kernel, inputs, output, scratch, error);
    if (kernel->chain) {
        dg_chain_call chain;
        dg_chain_bind(&chain, kernel->chain, inputs[0], inputs + 1, output);
        dg_chain_run(&chain);
        return dg_chain_status(&chain, error);
    }
    for (int i = 0; i < kernel->num_transfers; i++)
        if (kernel->transfers[i].copy)
            dg_copy_run(kernel->transfers[i].copy, inputs[i], output + kernel->transfers[i].offset);
    return DG_OK;
}

const dg_backend dg_cpu_backend = {
    .name = "cpu",
    .host = &dg_cpu_backend,
    .alignment = DG_ALIGNMENT,
    .alloc = cpu_alloc,
    .prepare = cpu_prepare,
    .free_kernel = cpu_free_kernel,
    .launch = cpu_launch,
};
