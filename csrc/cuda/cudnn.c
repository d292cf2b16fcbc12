#include "cuda/cudnn.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Plans that are kept: many networks' worth, and a bound for ever-new shapes. */
    MOST_CACHED = 1024,
    /* Room on the stack for the heuristic's engines, which come best first, and for one engine's notes. */
    MOST_CONFIGS = 256,
    MOST_NOTES = 32,
    /* A workspace stays in the arena for good, so an engine that wants more is passed over. */
    MOST_WORKSPACE = 1 << 30,
};

/* Each refers to some of those before it, so all of them live as long as the plan. */
enum { IMAGE, FILTERS, RESULT, WINDOW, OPERATION, GRAPH, CONFIG, PLAN, NUM_DESCRIPTORS };

struct dg_convolution {
    dg_conv_problem problem;
    void *descriptors[NUM_DESCRIPTORS];
    int64_t workspace_bytes;
    atomic_long users;
    dg_convolution *next; /* in the device's list, where the latest used comes first */
};

static const int64_t tensor_ids[] = {'x', 'w', 'y'};

/* ---- Descriptors ---- */

#define DNN(function, ...) DG_CALL(DG_CUDNN, function, __VA_ARGS__)

typedef struct {
    int name, type;
    int64_t count;
    const void *values;
} attribute;

/* A list of them, with its length. */
#define ATTRIBUTES(...) DG_COUNT(((attribute[]){__VA_ARGS__})), ((attribute[]){__VA_ARGS__})

static void destroy(void **descriptor) {
    if (*descriptor)
        dg_cu.cudnnBackendDestroyDescriptor(*descriptor);
    *descriptor = NULL;
}

/* The caller destroys the descriptor, even on failure. */
static dg_status make(int kind, void **descriptor, int count, const attribute *attributes, dg_error *error) {
    DG_TRY(DNN(cudnnBackendCreateDescriptor, kind, descriptor));
    for (const attribute *a = attributes; a < attributes + count; a++)
        DG_TRY(DNN(cudnnBackendSetAttribute, *descriptor, a->name, a->type, a->count, a->values));
    return DNN(cudnnBackendFinalize, *descriptor);
}

static dg_status describe_tensors(dg_convolution *c, dg_error *error) {
    static const int types[DG_NUM_DTYPES] = {[DG_FLOAT16] = CUDNN_DATA_HALF,
                                             [DG_BFLOAT16] = CUDNN_DATA_BFLOAT16,
                                             [DG_FLOAT32] = CUDNN_DATA_FLOAT,
                                             [DG_FLOAT64] = CUDNN_DATA_DOUBLE};
    const int64_t alignment = DG_WIDEST_LOAD;
    for (int i = IMAGE; i <= RESULT; i++)
        DG_TRY(
            make(CUDNN_BACKEND_TENSOR_DESCRIPTOR, &c->descriptors[i],
                 ATTRIBUTES({CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &types[c->problem.dtype]},
                            {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 4, c->problem.shapes[i]},
                            {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 4, c->problem.strides[i]},
                            {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &tensor_ids[i]},
                            {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment}),
                 error));
    return DG_OK;
}

/* What cuDNN calls an operation and its parts. To it, a transposed convolution is a gradient. */
static const struct operation_names {
    int kind, image, filters, result, window, alpha, beta;
} operations[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
};

static dg_status describe_graph(void *handle, dg_convolution *c, dg_error *error) {
    const dg_conv_problem *problem = &c->problem;
    const bool doubles = problem->dtype == DG_FLOAT64;
    const int compute = doubles ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT, mode = CUDNN_CROSS_CORRELATION;
    const int scalar = doubles ? CUDNN_TYPE_DOUBLE : CUDNN_TYPE_FLOAT, other = CUDNN_TYPE_BACKEND_DESCRIPTOR;
    const void *one = doubles ? (const void *)&(double){1} : &(float){1};
    const double zero = 0; /* as a float too */
    const int64_t dimensions = 2;
    void **d = c->descriptors;
    DG_TRY(describe_tensors(c, error));
    DG_TRY(make(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, &d[WINDOW],
                ATTRIBUTES({CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &compute},
                           {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode},
                           {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, 1, &dimensions},
                           {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, 2, problem->padding},
                           {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, 2, problem->padding},
                           {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, 2, problem->dilation},
                           {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, 2, problem->stride}),
                error));
    const struct operation_names *names = &operations[problem->transposed];
    DG_TRY(make(names->kind, &d[OPERATION],
                ATTRIBUTES({names->image, other, 1, &d[IMAGE]}, {names->filters, other, 1, &d[FILTERS]},
                           {names->result, other, 1, &d[RESULT]}, {names->window, other, 1, &d[WINDOW]},
                           {names->alpha, scalar, 1, one}, {names->beta, scalar, 1, &zero}),
                error));
    return make(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &d[GRAPH],
                ATTRIBUTES({CUDNN_ATTR_OPERATIONGRAPH_OPS, other, 1, &d[OPERATION]},
                           {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle}),
                error);
}

/* ---- Choosing an engine ---- */

/* Whether the engine has any of the notes in the bit set. One whose notes cannot be read might. */
static bool has_notes(void *engine, int name, int type, unsigned unwanted) {
    int notes[MOST_NOTES];
    int64_t count = 0;
    bool found = dg_cu.cudnnBackendGetAttribute(engine, name, type, MOST_NOTES, &count, notes) != 0;
    for (int64_t i = 0; !found && i < dg_min(count, MOST_NOTES); i++)
        found = notes[i] < MOST_NOTES && (unwanted >> notes[i] & 1);
    return found;
}

/* Leaves out the engines that lose precision, spread a NaN over a tile, vary from run to run, or first have
 * to be compiled, which takes a second. */
static bool is_acceptable(void *config, const dg_conv_problem *problem) {
    unsigned unwanted = 1U << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS |
                        1U << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION |
                        1U << CUDNN_NUMERICAL_NOTE_FFT | 1U << CUDNN_NUMERICAL_NOTE_WINOGRAD |
                        1U << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    if (problem->dtype == DG_FLOAT32 && !problem->tf32)
        unwanted |= 1U << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    void *engine = NULL;
    int64_t count = 0;
    const bool acceptable =
        dg_cu.cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine) == 0 &&
        dg_cu.cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                       &count, &engine) == 0 &&
        !has_notes(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, unwanted) &&
        !has_notes(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                   1U << CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
    destroy(&engine);
    return acceptable;
}

/* The heuristics do not promise that what they suggest can be planned. */
static void try_config(void *handle, dg_convolution *c, void **config) {
    dg_error ignored;
    void **plan = &c->descriptors[PLAN];
    int64_t count = 0;
    if (is_acceptable(*config, &c->problem) &&
        make(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, plan,
             ATTRIBUTES({CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle},
                        {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, config}),
             &ignored) == DG_OK &&
        dg_cu.cudnnBackendGetAttribute(*plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                                       &count, &c->workspace_bytes) == 0 &&
        c->workspace_bytes <= MOST_WORKSPACE) {
        c->descriptors[CONFIG] = *config;
        *config = NULL;
    } else {
        destroy(plan);
    }
}

static dg_status list_configs(void *graph, int mode, void **heuristic, void **configs, int64_t *count,
                              dg_error *error) {
    const int results = CUDNN_ATTR_ENGINEHEUR_RESULTS, other = CUDNN_TYPE_BACKEND_DESCRIPTOR;
    int64_t offered = 0;
    DG_TRY(make(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, heuristic,
                ATTRIBUTES({CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, other, 1, &graph},
                           {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode}),
                error));
    DG_TRY(DNN(cudnnBackendGetAttribute, *heuristic, results, other, 0, &offered, NULL));
    offered = dg_min(offered, MOST_CONFIGS);
    for (int64_t i = 0; i < offered; i++)
        DG_TRY(DNN(cudnnBackendCreateDescriptor, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &configs[i]));
    if (offered > 0)
        DG_TRY(DNN(cudnnBackendGetAttribute, *heuristic, results, other, offered, count, configs));
    *count = dg_min(*count, offered);
    return DG_OK;
}

static dg_status make_plan(void *handle, dg_convolution *c, dg_error *error) {
    static const int modes[] = {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
    DG_TRY(describe_graph(handle, c, error));
    dg_status status = DG_OK;
    for (int m = 0; m < DG_COUNT(modes) && !c->descriptors[PLAN]; m++) {
        void *heuristic = NULL, *configs[MOST_CONFIGS] = {0};
        int64_t count = 0;
        status = list_configs(c->descriptors[GRAPH], modes[m], &heuristic, configs, &count, error);
        for (int64_t i = 0; status == DG_OK && i < count && !c->descriptors[PLAN]; i++)
            try_config(handle, c, &configs[i]);
        for (int i = 0; i < MOST_CONFIGS; i++)
            destroy(&configs[i]);
        destroy(&heuristic);
    }
    if (status != DG_OK || c->descriptors[PLAN])
        return status;
    return DG_FAIL(error, DG_DEVICE, "conv2d: cuDNN has no engine for input %s and weight %s",
                   dg_tuple_text(4, c->problem.shapes[IMAGE]).text,
                   dg_tuple_text(4, c->problem.shapes[FILTERS]).text);
}

/* ---- The cache ---- */

static void free_convolution(dg_convolution *c) {
    for (int i = NUM_DESCRIPTORS - 1; i >= 0; i--)
        destroy(&c->descriptors[i]);
    free(c);
}

/* Unlinks the plan for `problem`, if there is one. Frees the unused ones that it meets far down the list. */
static dg_convolution *take_cached(dg_device *device, const dg_conv_problem *problem) {
    dg_convolution **link = &device->convolutions;
    for (int position = 0; *link; position++) {
        dg_convolution *c = *link;
        const bool found = memcmp(&c->problem, problem, sizeof *problem) == 0;
        if (!found && (position < MOST_CACHED || c->users > 0)) {
            link = &c->next;
            continue;
        }
        *link = c->next;
        if (found)
            return c;
        free_convolution(c);
    }
    return NULL;
}

static dg_status find(dg_device *device, const dg_conv_problem *problem, dg_convolution **plan,
                      dg_error *error) {
    if (!device->cudnn)
        DG_TRY(DNN(cudnnCreate, &device->cudnn));
    dg_convolution *c = take_cached(device, problem);
    if (!c) {
        if (!(c = calloc(1, sizeof *c)))
            return DG_OUT_OF_MEMORY(error);
        c->problem = *problem;
        const dg_status status = make_plan(device->cudnn, c, error);
        if (status != DG_OK) {
            free_convolution(c);
            return status;
        }
    }
    c->users++;
    c->next = device->convolutions;
    *plan = device->convolutions = c;
    return DG_OK;
}

dg_status dg_find_convolution(dg_device *device, const dg_conv_problem *problem, dg_convolution **plan,
                              int64_t *workspace_bytes, dg_error *error) {
    DG_TRY(dg_need(DG_CUDNN, error));
    pthread_mutex_lock(&device->library_lock);
    const dg_status status = find(device, problem, plan, error);
    pthread_mutex_unlock(&device->library_lock);
    *workspace_bytes = status == DG_OK ? (*plan)->workspace_bytes : 0;
    return status;
}

void dg_release_convolution(dg_convolution *plan) {
    plan->users--;
}

static dg_status execute(void *handle, void *plan, void *pointers, dg_error *error) {
    DG_TRY(DNN(cudnnSetStream, handle, dg_stream()));
    return DNN(cudnnBackendExecute, handle, plan, pointers);
}

dg_status dg_convolve(dg_device *device, const dg_convolution *plan, char *const *addresses, char *workspace,
                      dg_error *error) {
    void *pointers = NULL;
    dg_status status =
        make(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pointers,
             ATTRIBUTES({CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, 3, tensor_ids},
                        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 3, addresses},
                        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace}),
             error);
    pthread_mutex_lock(&device->library_lock); /* a handle serves one thread at a time */
    if (status == DG_OK)
        status = execute(device->cudnn, plan->descriptors[PLAN], pointers, error);
    pthread_mutex_unlock(&device->library_lock);
    destroy(&pointers);
    return status;
}
