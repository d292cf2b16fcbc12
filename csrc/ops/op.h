/* Ops, their attributes and their shape rules. Operands and attributes by family:
 *
 *   ELEMENTWISE  Operands broadcast and are converted to `dtype`, which is also the result's unless the op
 *                compares. Half types compute in float32 and round the result. With `asserts`, a GPU
 *                does not report an integer divisor of zero, as torch does not.
 *   FUSED        A chain of elementwise ops (ops/step.h).
 *   BUNDLE       Several such chains, `groups` in all, whose operands follow each other and each have their
 *                chain's shape. The results lie row-major in one vector, where dg_place_in_bundle puts them.
 *                The host never gets one.
 *   REDUCE       Over the bit set `axes`, which stay in the result with size 1. Argmax counts row-major.
 *                A sum of integers or bools is int64, here and in SCAN.
 *   SCAN, SOFTMAX  Along `axis`.
 *   NORM         Zero mean and unit variance, with `eps` and no affine part: over the axes from `axis` on,
 *                or over each of the `groups` of a [N, C, ...] tensor. An RMS norm has an `axis`, and
 *                subtracts no mean. With `widens`, here and in the next two, half operands give float32.
 *   MATMUL       [..., M, K] x [..., K, N], with equal leading axes. With `tf32`, here and in CONV, a GPU
 *                may round float32 operands to TF32. With `converts`, in both, the second operand stands for
 *                its cast to the first's dtype; only the host gets that. The only integers that it takes
 *                are int8, which give int32.
 *   CONV         [N, C, H, W] with [O, C / groups, KH, KW]; `stride`, `padding`, `dilation`, `groups`.
 *                With `direct`, every product is taken as written: Winograd's method is not used.
 *                Its transpose takes [C, O / groups, KH, KW], and adds `size` rows and columns at the end.
 *   ATTENTION    Query [B, H, L, D], key [B, G, S, D], value [B, G, S, E] with G dividing H, and perhaps an
 *                additive mask [B, H, L, S]; `scale`, `causal`. A query that sees no key gives zeros.
 *   POOL         [N, C, H, W]; a window of `size`; `stride`, `padding`, `dilation`, `ceil_mode`,
 *                `count_padding`. Argmax gives each maximum's place in its H x W plane, as torch does.
 *   RESIZE       [N, C, H, W] to `size`. `step` is source pixels per result pixel, or 0 to derive it from
 *                the sizes; `align_corners`.
 *   GATHER       torch.gather along `axis`. With `wrap`, negative indices count from the end. With
 *                `asserts`, a bad index on a GPU is a device-side assertion, as it is in torch. Unless
 *                `frozen` is 0, slice `frozen` - 1 gets no gradient.
 *   SCATTER      Gather's transpose: zeros of length `size[0]` along `axis`, with each value added at its
 *                index, in order. Values and indices have one shape; `wrap`. An index out of range adds
 *                nothing.
 *   PUT          A tensor, with the elements that the indices name along `axis` replaced by values, in
 *                order. Indices and values have one shape, which off that axis is the tensor's; `wrap` and
 *                `asserts` as in GATHER. With `in_place`, the result is the tensor's own memory. With
 *                `accumulates`, the values, which are not bools or halves, are added to the elements.
 *   CAT          Along `axis`.
 *   STRUCTURE    Described in graph/graph.h. No back end sees these. */
#ifndef DG_OPS_OP_H
#define DG_OPS_OP_H

#include "core/layout.h"
#include "ops/table.h"

#define DG_OP_ID(id, ...) DG_OP_##id,
typedef enum { DG_ELEMENTWISE_OPS(DG_OP_ID) DG_STRUCTURED_OPS(DG_OP_ID) DG_NUM_OPS } dg_op;
#undef DG_OP_ID

enum { DG_NUM_ELEMENTWISE_OPS = DG_OP_FUSED };

typedef enum {
    DG_FAMILY_ELEMENTWISE,
    DG_FAMILY_FUSED,
    DG_FAMILY_BUNDLE,
    DG_FAMILY_REDUCE,
    DG_FAMILY_SCAN,
    DG_FAMILY_SOFTMAX,
    DG_FAMILY_NORM,
    DG_FAMILY_MATMUL,
    DG_FAMILY_CONV,
    DG_FAMILY_ATTENTION,
    DG_FAMILY_POOL,
    DG_FAMILY_RESIZE,
    DG_FAMILY_GATHER,
    DG_FAMILY_SCATTER,
    DG_FAMILY_PUT,
    DG_FAMILY_CAT,
    DG_FAMILY_STRUCTURE,
    DG_NUM_FAMILIES
} dg_family;

enum {
    DG_PRIVATE = 1 << 0,     /* gets no Python function from its row alone */
    DG_TO_FLOAT = 1 << 1,    /* integer operands promote to float32 */
    DG_COMPARES = 1 << 2,    /* the result is bool */
    DG_WIDE_SCALAR = 1 << 3, /* in a half type, a wider float operand (a scalar) is not rounded first */
    DG_DIVIDES = 1 << 4,     /* fails on an integer divisor of zero */
    DG_MAY_FAIL = 1 << 5,    /* fails on some values */
    DG_SELECTS = 1 << 6,     /* a reduction with no value for an empty axis */
    DG_EPILOGUE = 1 << 7,    /* an elementwise chain can be fused behind it */
    DG_GRAPH_ONLY = 1 << 8,  /* cannot be applied to tensors */
    DG_EFFECT = 1 << 9,      /* never folded, merged, dropped or reordered */
    DG_CHEAP = 1 << 10,      /* unary, and less work than a pass over memory: worth a loop behind a * b + c */
};

typedef struct {
    const char *name;
    dg_family family;
    int arity;
    int kinds; /* dg_kind bits */
    int flags;
} dg_op_info;

extern const dg_op_info dg_ops[DG_NUM_OPS];

#define DG_ATTRIBUTE_1(name, type) type name;
#define DG_ATTRIBUTE_2(name, type) type name[2];
#define DG_ATTRIBUTE(name, type, count) DG_ATTRIBUTE_##count(name, type)
/* Has no padding, so it can be compared and hashed as bytes. */
typedef struct {
    DG_ATTRIBUTES(DG_ATTRIBUTE)
} dg_attrs;

typedef struct {
    const char *name;
    size_t offset;
    int count;
    bool is_real;
} dg_attribute_info;

/* Ends with a row that has no name. */
extern const dg_attribute_info dg_attributes[];

static inline bool dg_is_elementwise(dg_op op) {
    return (int)op < DG_NUM_ELEMENTWISE_OPS;
}

static inline bool dg_is_product(dg_op op) {
    return dg_ops[op].family == DG_FAMILY_MATMUL || dg_ops[op].family == DG_FAMILY_CONV;
}

/* Whether some operand values make the op fail, so that it must run even if its result is unused. */
bool dg_may_fail(dg_op op, const dg_attrs *attrs);

/* Whether a product in `dtype` can convert a second operand of dtype `stored` as it reads it. */
bool dg_product_converts(dg_dtype dtype, dg_dtype stored);

/* Validates operands and attributes, and gives the result's dtype and shape, row-major. */
dg_status dg_infer(dg_op op, const dg_attrs *attrs, int count, const dg_layout *inputs, dg_layout *result,
                   dg_error *error);

/* Gives `result` the dense strides that torch would: mostly those of the leading full-size operand. */
void dg_follow_operands(dg_op op, int count, const dg_layout *inputs, dg_layout *result);

#endif
