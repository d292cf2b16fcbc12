/* Matrix products through cuBLASLt. It is column-major, so for a row-major C = A B it is asked for Bᵀ Aᵀ: its
 * first operand is our second. */
#include "cuda/plan.h"

enum { MOST_WORKSPACE = 32 << 20 };

/* A batch of matrices as cuBLASLt sees it. */
typedef struct {
    dg_place place;
    int type;
    int transposed; /* CUBLAS_OP_T if it has to be, to give the transpose of ours */
    int64_t rows, columns, leading, batch_stride;
} matrices;

typedef struct {
    dg_launch base;
    matrices first, second, result;
    int32_t batches;
    int compute_type, scale_type;
    double scale;
    uint32_t epilogue;
    dg_place bias, workspace;
    dg_lt_choice choice;
} product;

/* False if the strides do not suit it. */
static bool as_matrices(const dg_array *array, matrices *m) {
    static const int types[DG_NUM_DTYPES] = {[DG_FLOAT16] = CUDA_R_16F,
                                             [DG_BFLOAT16] = CUDA_R_16BF,
                                             [DG_FLOAT32] = CUDA_R_32F,
                                             [DG_FLOAT64] = CUDA_R_64F};
    const dg_layout *layout = &array->layout;
    const int64_t *shape = &layout->shape[layout->rank - 2], *strides = &layout->strides[layout->rank - 2];
    int64_t batch_stride = 0, inside = 1;
    for (int axis = layout->rank - 3; axis >= 0; inside *= layout->shape[axis--]) {
        if (inside == 1)
            batch_stride = layout->shape[axis] > 1 ? layout->strides[axis] : 0;
        else if (layout->shape[axis] > 1 && layout->strides[axis] != batch_stride * inside)
            return false;
    }
    for (int fast = 1; array->aligned && fast >= 0; fast--) {
        const int64_t leading = shape[!fast] > 1 ? strides[!fast] : shape[fast];
        *m = (matrices){array->place, types[layout->dtype], fast ? CUBLAS_OP_N : CUBLAS_OP_T,
                        shape[fast],  shape[!fast],         leading,
                        batch_stride};
        if ((shape[fast] == 1 || strides[fast] == 1) && leading >= shape[fast] && leading <= INT32_MAX)
            return true;
    }
    return false;
}

static matrices operand(dg_planner *p, const dg_array *array) {
    matrices m = {0};
    if (!as_matrices(array, &m)) {
        const dg_layout dense = dg_row_major(&array->layout);
        const dg_array copy = dg_staged(p, array, &dense);
        as_matrices(&copy, &m);
    }
    return m;
}

/* ---- Descriptors. They are made for each call, since the operation's holds the bias's address. ---- */

typedef struct {
    void *operation, *first, *second, *result, *preference;
} descriptors;

#define LT(function, ...) DG_CALL(DG_CUBLASLT, function, __VA_ARGS__)
#define SET(kind, descriptor, attribute, value) \
    LT(cublasLt##kind##SetAttribute, descriptor, attribute, &(value), sizeof(value))

static dg_status describe_matrices(const matrices *m, int32_t batches, void **layout, dg_error *error) {
    DG_TRY(
        LT(cublasLtMatrixLayoutCreate, layout, m->type, (uint64_t)m->rows, (uint64_t)m->columns, m->leading));
    if (batches == 1)
        return DG_OK;
    DG_TRY(SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches));
    return SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, m->batch_stride);
}

static dg_status describe(const product *self, uintptr_t bias, descriptors *d, dg_error *error) {
    DG_TRY(LT(cublasLtMatmulDescCreate, &d->operation, self->compute_type, self->scale_type));
    DG_TRY(SET(MatmulDesc, d->operation, CUBLASLT_MATMUL_DESC_TRANSA, self->first.transposed));
    DG_TRY(SET(MatmulDesc, d->operation, CUBLASLT_MATMUL_DESC_TRANSB, self->second.transposed));
    if (self->epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
        DG_TRY(SET(MatmulDesc, d->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, self->epilogue));
        DG_TRY(SET(MatmulDesc, d->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias));
    }
    DG_TRY(describe_matrices(&self->first, self->batches, &d->first, error));
    DG_TRY(describe_matrices(&self->second, self->batches, &d->second, error));
    return describe_matrices(&self->result, self->batches, &d->result, error);
}

/* Returns `status`. */
static dg_status destroy(const descriptors *d, dg_status status) {
    void *const layouts[] = {d->first, d->second, d->result};
    for (int i = 0; i < DG_COUNT(layouts); i++)
        if (layouts[i])
            dg_cu.cublasLtMatrixLayoutDestroy(layouts[i]);
    if (d->operation)
        dg_cu.cublasLtMatmulDescDestroy(d->operation);
    if (d->preference)
        dg_cu.cublasLtMatmulPreferenceDestroy(d->preference);
    return status;
}

static dg_status multiply(const product *self, const dg_buffers *buffers, descriptors *d, dg_error *error) {
    DG_TRY(describe(self, (uintptr_t)dg_address_of(buffers, self->bias), d, error));
    const float scale = (float)self->scale;
    const void *alpha = self->scale_type == CUDA_R_64F ? (const void *)&self->scale : &scale;
    const double zero = 0; /* as a float too */
    char *result = dg_address_of(buffers, self->result.place);
    char *workspace = self->choice.workspace_bytes ? dg_address_of(buffers, self->workspace) : NULL;
    return LT(cublasLtMatmul, buffers->device->cublaslt, d->operation, alpha,
              dg_address_of(buffers, self->first.place), d->first, dg_address_of(buffers, self->second.place),
              d->second, &zero, result, d->result, result, d->result, self->choice.algorithm, workspace,
              self->choice.workspace_bytes, dg_stream());
}

static dg_status run_product(const dg_launch *base, const dg_buffers *buffers, dg_error *error) {
    descriptors d = {0};
    return destroy(&d, multiply((const product *)base, buffers, &d, error));
}

/* ---- Choosing an algorithm ---- */

static dg_status ask_heuristic(void *handle, product *self, descriptors *d, int *found, dg_error *error) {
    const uint64_t workspace = MOST_WORKSPACE;
    const uint32_t alignment = DG_WIDEST_LOAD;
    const uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* never add partial sums in half */
    DG_TRY(describe(self, DG_WIDEST_LOAD, d, error)); /* it looks only at how the bias's address is aligned */
    DG_TRY(LT(cublasLtMatmulPreferenceCreate, &d->preference));
    DG_TRY(SET(MatmulPreference, d->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace));
    DG_TRY(SET(MatmulPreference, d->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes));
    for (int which = CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
         which <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES; which++)
        DG_TRY(SET(MatmulPreference, d->preference, which, alignment));
    return LT(cublasLtMatmulAlgoGetHeuristic, handle, d->operation, d->first, d->second, d->result, d->result,
              d->preference, 1, &self->choice, found);
}

static dg_status choose(dg_device *device, product *self, dg_error *error) {
    DG_TRY(dg_need(DG_CUBLASLT, error));
    pthread_mutex_lock(&device->library_lock);
    const dg_status status = device->cublaslt ? DG_OK : LT(cublasLtCreate, &device->cublaslt);
    pthread_mutex_unlock(&device->library_lock);
    DG_TRY(status);
    descriptors d = {0};
    int found = 0;
    DG_TRY(destroy(&d, ask_heuristic(device->cublaslt, self, &d, &found, error)));
    return found ? DG_OK : DG_FAIL(error, DG_DEVICE, "matmul: cuBLASLt has no algorithm for these matrices");
}

/* The epilogue that is the ending's whole chain, if there is one. Any other chain takes a launch of its own,
 * and then adds the bias for free. The ReLU epilogue is not documented to keep a NaN, and the GELU one
 * approximates tanh to about half precision. */
static uint32_t epilogue_for(const dg_planner *p, const dg_ending *ending, const product *self) {
    const dg_chain *chain = ending->chain;
    const dg_dtype dtype = ending->head;
    if (!chain || chain->num_inputs != 2 || chain->num_links > 2 || dtype == DG_FLOAT64 ||
        self->batches > 1 || dg_min(self->first.rows, self->first.columns) == 1)
        return CUBLASLT_EPILOGUE_DEFAULT;
    const dg_array bias = dg_input(p, ending->first_input);
    dg_layout spread;
    dg_broadcast(&bias.layout, &ending->output.layout, &spread);
    const dg_link *links = chain->links;
    const bool adds_bias = links[0].op == DG_OP_ADD && links[0].dtype == dtype &&
                           links[0].args[0] + links[0].args[1] == 1 && spread.dtype == dtype &&
                           bias.aligned && spread.strides[spread.rank - 1] == 1 &&
                           dg_span(&spread) == self->result.rows;
    if (adds_bias && chain->num_links == 1)
        return CUBLASLT_EPILOGUE_BIAS;
    const bool then_gelu = links[1].op == DG_OP_GELU_TANH && links[1].dtype == dtype && links[1].args[0] == 2;
    return adds_bias && then_gelu && dg_is_half(dtype) ? CUBLASLT_EPILOGUE_GELU_BIAS
                                                       : CUBLASLT_EPILOGUE_DEFAULT;
}

void dg_plan_product(dg_planner *p, dg_array a, dg_array b, double scale, const dg_ending *ending) {
    const dg_dtype dtype = a.layout.dtype;
    if (dg_numel(&a.layout) == 0) {
        dg_plan_zeros(p, ending);
        return;
    }
    const matrices first = operand(p, &b), second = operand(p, &a);
    dg_layout layout = dg_row_major(&ending->output.layout);
    layout.dtype = ending->head;
    const dg_array result = dg_result_for(p, &layout, ending);
    const int64_t batches =
        dg_numel(&layout) / (layout.shape[layout.rank - 2] * layout.shape[layout.rank - 1]);
    product *self = dg_add_launch(p, sizeof *self);
    if (!self)
        return;
    *self =
        (product){.base.run = run_product,
                  .first = first,
                  .second = second,
                  .batches = (int32_t)batches,
                  .compute_type = dtype == DG_FLOAT64                          ? CUBLAS_COMPUTE_64F
                                  : dtype == DG_FLOAT32 && p->step->attrs.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                               : CUBLAS_COMPUTE_32F,
                  .scale_type = dtype == DG_FLOAT64 ? CUDA_R_64F : CUDA_R_32F,
                  .scale = scale};
    if (!as_matrices(&result, &self->result) || batches > INT32_MAX || first.leading > INT32_MAX ||
        second.leading > INT32_MAX) {
        p->status =
            DG_FAIL(p->error, DG_BAD_VALUE, "matmul: a size of 2^31 or more is too large for cuBLASLt");
        return;
    }
    dg_ending rest = *ending;
    self->epilogue = epilogue_for(p, ending, self);
    if (self->epilogue != CUBLASLT_EPILOGUE_DEFAULT && choose(p->kernel->device, self, p->error) == DG_OK) {
        self->bias = dg_input(p, ending->first_input).place;
        rest.chain = NULL;
    } else {
        self->epilogue = CUBLASLT_EPILOGUE_DEFAULT;
        p->status = choose(p->kernel->device, self, p->error);
    }
    self->workspace = dg_scratch(p, (int64_t)self->choice.workspace_bytes);
    dg_plan_ending(p, &result, &rest);
}

void dg_plan_matmul(dg_planner *p) {
    const dg_ending ending = dg_own_ending(p);
    dg_plan_product(p, dg_input(p, 0), dg_input(p, 1), 1, &ending);
}
