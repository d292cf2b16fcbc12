/* Matrix products through cuBLASLt. It is column-major, so for a row-major C = A B it is asked for Bᵀ Aᵀ: its
 * first operand is our second. */
#include "cuda/plan.h"

enum { MOST_WORKSPACE = 32 << 20 }; /* what cuBLAS recommends for Hopper */
/* A batch is a layer of the grid, which has at most 65,535, and cuBLASLt splits larger ones itself only from
 * CUDA 12.2 update 2 on. This many keep the next call's matrices as aligned as the first's. */
enum { MOST_BATCHES = 63 * 1024 };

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
    uint32_t library_epilogue;
    bool has_residual; /* which lies as the result does, and is added to the product */
    dg_place bias, residual, workspace;
    dg_lt_choice choice;
} product;

/* Describes an array to cuBLASLt. False if the strides do not suit it. */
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
    if (self->library_epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
        DG_TRY(SET(MatmulDesc, d->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, self->library_epilogue));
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
    const double doubles[] = {self->scale, self->has_residual};
    const float floats[] = {(float)self->scale, self->has_residual};
    const bool in_double = self->scale_type == CUDA_R_64F;
    const void *alpha = in_double ? (const void *)&doubles[0] : &floats[0];
    const void *beta = in_double ? (const void *)&doubles[1] : &floats[1];
    char *result = dg_address_of(buffers, self->result.place);
    const char *addend = self->has_residual ? dg_address_of(buffers, self->residual) : result;
    char *workspace = self->choice.workspace_bytes ? dg_address_of(buffers, self->workspace) : NULL;
    return LT(cublasLtMatmul, buffers->device->cublaslt, d->operation, alpha,
              dg_address_of(buffers, self->first.place), d->first, dg_address_of(buffers, self->second.place),
              d->second, beta, addend, d->result, result, d->result, self->choice.algorithm, workspace,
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
    /* Partial sums are never added in a half type, so torch's switches for that have nothing to forbid. */
    const uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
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

/* ---- What cuBLASLt can do of a chain ---- */

/* Takes `addend` as the bias, if it is one row and `may_be_bias`, or else as the residual. */
static bool take_addend(product *self, const dg_array *addend, const dg_layout *result, bool may_be_bias) {
    dg_layout spread;
    dg_broadcast(&addend->layout, result, &spread);
    if (spread.dtype != result->dtype || !addend->aligned)
        return false;
    if (may_be_bias && self->library_epilogue == CUBLASLT_EPILOGUE_DEFAULT &&
        spread.strides[spread.rank - 1] == 1 && dg_span(&spread) == self->result.rows) {
        self->library_epilogue = CUBLASLT_EPILOGUE_BIAS;
        self->bias = addend->place;
        return true;
    }
    if (self->has_residual || !dg_same_strides(&spread, result))
        return false;
    self->has_residual = true;
    self->residual = addend->place;
    return true;
}

/* Takes the whole of a chain that adds a bias, a residual or both, or ends in a half GELU after a bias. Casts
 * to the result's dtype do nothing. Any other chain takes a launch of its own, and then adds these for free.
 * The library's ReLU is not documented to keep a NaN, and its GELU approximates tanh to about half precision.
 */
static bool take_chain(const dg_planner *p, const dg_epilogue *epilogue, const dg_layout *result,
                       bool may_use_bias, product *self) {
    const dg_chain *chain = epilogue->chain;
    for (int i = 0; i < chain->num_links; i++) {
        const int so_far = i == 0 ? 0 : chain->num_inputs + i - 1;
        const dg_link *link = &chain->links[i];
        if (link->dtype != result->dtype)
            return false;
        if (link->op == DG_OP_CAST && link->args[0] == so_far)
            continue;
        if (link->op == DG_OP_GELU_TANH && link->args[0] == so_far && i == chain->num_links - 1) {
            const bool has_only_bias =
                self->library_epilogue == CUBLASLT_EPILOGUE_BIAS && !self->has_residual;
            self->library_epilogue = CUBLASLT_EPILOGUE_GELU_BIAS;
            return has_only_bias && dg_is_half(result->dtype);
        }
        if (link->op != DG_OP_ADD || (link->args[0] != so_far && link->args[1] != so_far))
            return false;
        const int other = link->args[link->args[0] == so_far];
        if (other == 0 || other >= chain->num_inputs)
            return false;
        const dg_array addend = dg_input(p, epilogue->first_input + other - 1);
        if (!take_addend(self, &addend, result, may_use_bias))
            return false;
    }
    return true;
}

static bool may_use_bias(const product *self) {
    return self->scale_type != CUDA_R_64F && self->batches == 1 &&
           dg_min(self->first.rows, self->first.columns) > 1;
}

/* Leaves `self` as it was unless cuBLASLt has an algorithm that does the whole chain. */
static bool choose_with_chain(const dg_planner *p, const dg_epilogue *epilogue, const dg_layout *result,
                              product *self) {
    for (int with_bias = may_use_bias(self); epilogue->chain && with_bias >= 0; with_bias--) {
        product fused = *self;
        if (take_chain(p, epilogue, result, with_bias, &fused) &&
            choose(p->kernel->device, &fused, p->error) == DG_OK) {
            *self = fused;
            return true;
        }
    }
    return false;
}

/* The position of the only link that reads a value of the chain, or -1. */
static int only_reader(const dg_chain *chain, int value) {
    int found = -1, count = 0;
    for (int i = 0; i < chain->num_links; i++) {
        for (int j = 0; j < dg_ops[chain->links[i].op].arity; j++) {
            count += chain->links[i].args[j] == value;
            found = chain->links[i].args[j] == value ? i : found;
        }
    }
    return count == 1 ? found : -1;
}

/* A widened product often only has something added before it is rounded to the operands' dtype. cuBLASLt adds
 * in float32 and rounds once too, and then writes half the bytes. If it can, this fills `rest` with what is
 * left of the chain, and returns true. */
static bool choose_with_rounding(const dg_planner *p, const dg_epilogue *epilogue, const dg_layout *result,
                                 product *self, dg_chain *rest) {
    const dg_chain *chain = epilogue->chain;
    const int sum = only_reader(chain, 0);
    const int cast = sum < 0 ? -1 : only_reader(chain, chain->num_inputs + sum);
    if (cast < 0 || chain->links[sum].op != DG_OP_ADD || chain->links[sum].dtype != DG_FLOAT32 ||
        chain->links[cast].op != DG_OP_CAST || chain->links[cast].dtype != result->dtype)
        return false;
    dg_chain addition = {chain->num_inputs, 1, {chain->links[sum]}};
    addition.links[0].dtype = (uint8_t)result->dtype;
    dg_epilogue adding = *epilogue;
    adding.chain = &addition;
    *rest = *chain;
    rest->links[sum] = (dg_link){DG_OP_CAST, (uint8_t)result->dtype, {0}};
    return choose_with_chain(p, &adding, result, self);
}

/* ---- Planning ---- */

static void skip_batches(product *self, int64_t operand_size, int64_t result_size) {
    self->first.place.offset += self->batches * self->first.batch_stride * operand_size;
    self->second.place.offset += self->batches * self->second.batch_stride * operand_size;
    self->result.place.offset += self->batches * self->result.batch_stride * result_size;
    self->residual.offset += self->batches * self->result.batch_stride * result_size;
}

/* Adds a call for each run of as many batches as `call` has, and one for any that are left. */
static void add_calls(dg_planner *p, product call, int64_t batches, int64_t operand_size,
                      int64_t result_size) {
    call.workspace = dg_scratch(p, (int64_t)call.choice.workspace_bytes);
    for (int64_t left = batches; left > 0 && p->status == DG_OK; left -= call.batches) {
        if (left < call.batches) {
            call.batches = (int32_t)left;
            p->status = choose(p->kernel->device, &call, p->error);
            call.workspace = dg_scratch(p, (int64_t)call.choice.workspace_bytes);
        }
        product *launch = dg_add_launch(p, sizeof *launch);
        if (launch)
            *launch = call;
        skip_batches(&call, operand_size, result_size);
    }
}

void dg_plan_product(dg_planner *p, dg_array a, dg_array b, double scale, const dg_epilogue *epilogue) {
    const dg_dtype dtype = a.layout.dtype;
    if (dg_numel(&a.layout) == 0) {
        dg_plan_zeros(p, epilogue);
        return;
    }
    const matrices first = operand(p, &b), second = operand(p, &a);
    dg_layout layout = dg_row_major(&epilogue->output.layout);
    const int64_t batches =
        dg_numel(&layout) / (layout.shape[layout.rank - 2] * layout.shape[layout.rank - 1]);
    product call = {.base.run = run_product,
                    .first = first,
                    .second = second,
                    .batches = (int32_t)dg_min(batches, MOST_BATCHES),
                    .compute_type = dtype == DG_FLOAT64 ? CUBLAS_COMPUTE_64F
                                    : dtype == DG_FLOAT32 && p->step->attrs.tf32
                                        ? CUBLAS_COMPUTE_32F_FAST_TF32
                                        : CUBLAS_COMPUTE_32F,
                    .scale_type = dtype == DG_FLOAT64 ? CUDA_R_64F : CUDA_R_32F,
                    .scale = scale,
                    .library_epilogue = CUBLASLT_EPILOGUE_DEFAULT};
    if (p->status != DG_OK)
        return;
    layout.dtype = dtype;
    if (!as_matrices(&(dg_array){.layout = layout, .aligned = true}, &call.result) ||
        first.leading > INT32_MAX || second.leading > INT32_MAX) {
        p->status =
            DG_FAIL(p->error, DG_BAD_VALUE, "matmul: a size of 2^31 or more is too large for cuBLASLt");
        return;
    }
    dg_epilogue rest = *epilogue;
    dg_chain rounded;
    const bool rounds =
        rest.head != dtype && rest.chain && choose_with_rounding(p, epilogue, &layout, &call, &rounded);
    if (rounds) {
        rest.head = dtype;
        rest.chain = &rounded;
    }
    layout.dtype = rest.head;
    const dg_array result = dg_result_for(p, &layout, &rest);
    as_matrices(&result, &call.result);
    if (choose_with_chain(p, &rest, &layout, &call))
        rest.chain = NULL;
    else if (!rounds)
        p->status = choose(p->kernel->device, &call, p->error);
    add_calls(p, call, batches, dg_itemsize(dtype), dg_itemsize(layout.dtype));
    dg_plan_epilogue(p, &result, &rest);
}

static dg_array staged_as(dg_planner *p, dg_array x, dg_dtype dtype) {
    dg_layout dense = dg_row_major(&x.layout);
    dense.dtype = dtype;
    return dg_staged(p, &x, &dense);
}

/* cuBLASLt takes int8 in a few layouts only, and float64 is exact for it. The way back, through int64, wraps.
 */
static void plan_byte_product(dg_planner *p) {
    dg_layout layout = dg_row_major(&p->step->output);
    layout.dtype = DG_FLOAT64;
    const dg_array sums = dg_temporary(p, &layout);
    const dg_array a = staged_as(p, dg_input(p, 0), DG_FLOAT64), b = staged_as(p, dg_input(p, 1), DG_FLOAT64);
    const dg_epilogue plain = dg_plain_epilogue(&sums), epilogue = dg_own_epilogue(p);
    dg_plan_product(p, a, b, 1, &plain);
    const dg_array whole = staged_as(p, sums, DG_INT64);
    dg_plan_map(p, &whole, &epilogue);
}

void dg_plan_matmul(dg_planner *p) {
    if (p->step->inputs[0].dtype == DG_INT8 && dg_numel(&p->step->inputs[0]) > 0) {
        plan_byte_product(p);
        return;
    }
    const dg_epilogue epilogue = dg_own_epilogue(p);
    dg_plan_product(p, dg_input(p, 0), dg_input(p, 1), 1, &epilogue);
}
