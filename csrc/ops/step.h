/* The step, which is one kernel launch, and the table through which a back end runs it. */
#ifndef DG_OPS_STEP_H
#define DG_OPS_STEP_H

#include "core/storage.h"
#include "ops/op.h"

enum { DG_MAX_LINKS = 24, DG_MAX_CHAIN_INPUTS = 24 };

typedef struct {
    uint8_t op;      /* an elementwise dg_op */
    uint8_t dtype;   /* its `dtype` attribute */
    uint8_t args[3]; /* the chain's inputs are numbered first, then its links */
} dg_link;

/* Elementwise ops that run as one kernel. The last link is the result. */
typedef struct {
    int num_inputs;
    int num_links;
    dg_link links[DG_MAX_LINKS];
} dg_chain;

dg_chain dg_chain_of(dg_op op, dg_dtype dtype);
dg_dtype dg_link_result(const dg_link *link);

typedef struct dg_backend dg_backend;

/* With a chain, a FUSED step's inputs are the chain's. For any other op the chain is an epilogue: its input 0
 * is the op's result, and its other inputs follow the op's own. */
typedef struct {
    dg_op op;
    dg_attrs attrs;
    const dg_chain *chain; /* may be NULL */
    int num_inputs;
    const dg_layout *inputs; /* any strides; offsets are ignored, since addresses include them */
    dg_layout output;        /* any strides that repeat no element; never empty */
} dg_step;

/* How many of a step's inputs belong to its op rather than to its epilogue. */
int dg_step_own_inputs(const dg_step *step);

/* A prepared step. A back end's own record begins with this, and holds no pointer into the dg_step. */
typedef struct {
    int64_t scratch_bytes;
} dg_kernel;

struct dg_backend {
    const char *name;
    /* Aligned to DG_ALIGNMENT; NULL if there is no room. */
    void *(*alloc)(int64_t bytes);
    void (*release)(void *memory);
    /* Between this device and the host, in either direction, complete on return. */
    dg_status (*copy)(void *to, const void *from, int64_t bytes, dg_error *error);
    /* Picks a kernel from shapes alone. The caller passes the result to `free_kernel`. */
    dg_status (*prepare)(const dg_step *step, dg_kernel **kernel, dg_error *error);
    void (*free_kernel)(dg_kernel *kernel);
    /* Never allocates or waits for the device; one kernel may be launched from several threads at once. The
     * output overlaps no input, unless the step is elementwise and the two are laid out alike. */
    dg_status (*launch)(const dg_kernel *kernel, char *const *inputs, char *output, char *scratch,
                        dg_error *error);
    dg_status (*synchronize)(dg_error *error);
};

/* Gives `tensor` a new storage that fits its layout, and hands over the reference. */
dg_status dg_allocate(const dg_backend *backend, dg_tensor *tensor, dg_error *error);

/* An eager op: one step, prepared and launched with no graph. The operands have passed dg_infer. */
dg_status dg_run_op(dg_op op, const dg_attrs *attrs, int count, const dg_tensor *inputs,
                    const dg_tensor *output, dg_error *error);

#endif
