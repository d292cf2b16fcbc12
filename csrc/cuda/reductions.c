/* Plans reductions, norms, softmax and scans (kernels/reductions.cuh). */
#include "cuda/source.h"

enum {
    WARP = 32,
    MOST_PARTS = 1024,    /* one block folds them all in a few loads per thread */
    LOADS_PER_THREAD = 4, /* what a thread is given where there is work enough for all */
    BLOCKS_TO_FILL = 4,   /* per processor, to hide a load's latency */
    LARGEST_STATE = 24,   /* in bytes: Moments<double> */
    LARGEST_SUMMARY = 16,
    MOST_SCATTERED = 8192, /* elements of a group that are better read out of order than in three launches */
};

typedef struct {
    dg_array x;
    char fold[32]; /* its type in kernels/folds.cuh */
    dg_order order, kept;
    int64_t outer, length, inner;
    int64_t joined; /* how many neighbouring slices make one result: a channels-last group's channels */
    int lanes;
    int64_t team, blocks, parts;
} reduction;

static int64_t power_at_least(int64_t count, int64_t limit) {
    int64_t power = 1;
    while (power < count && power < limit)
        power *= 2;
    return power;
}

static bool is_across(const reduction *r) {
    return r->inner > 1;
}

/* Appends the axes in the bit set `chosen`, and returns the product of their sizes. */
static int64_t append_axes(dg_order *to, const dg_order *from, unsigned chosen) {
    int64_t count = 1;
    for (int i = 0; i < from->rank; i++) {
        if (chosen >> i & 1) {
            to->axes[to->rank++] = from->axes[i];
            count *= from->axes[i].size;
        }
    }
    return count;
}

/* `reduced` is a bit set of positions in `order`. Those behind the last of them are the inner axes. */
static reduction reduction_in(const dg_array *x, const char *fold, const dg_order *order, unsigned reduced,
                              bool may_go_across) {
    reduction r = {.x = *x, .joined = 1};
    snprintf(r.fold, sizeof r.fold, "%s<%s>", fold, dg_wide_text(x->layout.dtype));
    const unsigned inner = reduced && may_go_across ? ~0U << (32 - __builtin_clz(reduced)) : 0;
    r.outer = append_axes(&r.order, order, ~reduced & ~inner);
    r.kept = r.order;
    r.length = append_axes(&r.order, order, reduced);
    r.inner = append_axes(&r.order, order, inner);
    append_axes(&r.kept, order, inner);
    return r;
}

/* With `in_sequence`, the reduced axes are walked row-major whichever way they lie. */
static reduction reduction_along(const dg_array *x, const char *fold, int64_t axes, bool in_sequence) {
    dg_order order = dg_memory_order(&x->layout);
    unsigned reduced = 0;
    for (int i = 0, axis = 0; i < order.rank; i++) {
        if (!(axes >> order.axes[i].axis & 1))
            continue;
        reduced |= 1U << i;
        while (in_sequence && (!(axes >> axis & 1) || x->layout.shape[axis] == 1))
            axis++;
        if (in_sequence)
            order.axes[i] = (struct dg_order_axis){axis, x->layout.shape[axis], 1};
        axis++;
    }
    return reduction_in(x, fold, &order, reduced, true);
}

/* Sizes the teams, and splits the slices if they alone cannot fill the chip. */
static void share_out(const dg_planner *p, reduction *r, int most_lanes, bool may_split) {
    const dg_path path = dg_path_of(&r->x.layout, &r->order);
    const int64_t run = is_across(r) ? r->inner : dg_max(r->length, 1);
    r->lanes = dg_packed_lanes(&path, r->x.aligned, (int)dg_min(most_lanes, run & -run));
    const int64_t count = r->outer * r->inner / (is_across(r) ? r->lanes : 1);
    const int64_t loads = r->length / (is_across(r) ? 1 : r->lanes);
    const int64_t full = (int64_t)p->kernel->device->processors * BLOCKS_TO_FILL;
    const int64_t widest = is_across(r) ? DG_BLOCK / power_at_least(r->inner / r->lanes, WARP) : DG_BLOCK;
    r->team = power_at_least(
        count * loads >= full * DG_BLOCK * LOADS_PER_THREAD ? loads / LOADS_PER_THREAD : loads, widest);
    r->blocks = dg_ceil_div(count, DG_BLOCK / r->team);
    const int64_t each = loads / r->team;
    const bool splits =
        may_split && r->blocks < full / 2 && each > (r->joined > 1 ? 1 : 2 * LOADS_PER_THREAD);
    r->parts =
        splits ? dg_min(dg_min(dg_ceil_div(full, r->blocks), dg_ceil_div(each, LOADS_PER_THREAD)), MOST_PARTS)
               : 1;
}

static void begin_reduction(dg_source *s, dg_planner *p, const reduction *r) {
    dg_begin_kernel(s, p, r->lanes);
    dg_add_number(s, "slices", r->outer * r->inner);
    dg_add_number(s, "length", r->length);
    dg_add_number(s, "inner", r->inner);
    dg_add_number(s, "team", r->team);
}

static void begin_on_input(dg_source *s, dg_planner *p, const reduction *r) {
    begin_reduction(s, p, r);
    dg_add_array(s, "x", r->lanes, &r->x, &r->order);
}

static void end_reduction(dg_source *s, const reduction *r, const char *kernel) {
    dg_end_kernel(s, "reductions", r->blocks, r->parts, "%s<%s, %s>(k);", kernel, r->fold,
                  dg_bool_text(is_across(r)));
}

/* Folds the parts, begins a kernel whose slices are the parts' states, and returns its reduction. */
static reduction begin_on_parts(dg_source *s, dg_planner *p, const reduction *r) {
    const dg_place states = dg_scratch(p, r->outer * r->parts * r->inner * LARGEST_STATE);
    begin_on_input(s, p, r);
    dg_add_pointer(s, "char", "states", states);
    end_reduction(s, r, "fold_parts");

    reduction rest = *r;
    rest.outer = r->outer * r->inner / r->joined;
    rest.length = r->parts * r->joined;
    rest.inner = rest.parts = rest.lanes = 1;
    rest.team = power_at_least(rest.length, DG_BLOCK);
    rest.blocks = dg_ceil_div(rest.outer, DG_BLOCK / rest.team);
    const dg_path path = dg_joined_path(4, (int64_t[]){r->outer, r->inner / r->joined, r->parts, r->joined},
                                        (int64_t[]){r->parts * r->inner, r->joined, r->inner, 1});
    begin_reduction(s, p, &rest);
    dg_add_operand(s, "x", r->fold, 1, states, &path, true);
    return rest;
}

void dg_plan_reduce(dg_planner *p) {
    const dg_op op = p->step->op;
    const dg_array x = dg_input(p, 0);
    const char *fold = op == DG_OP_SUM    ? "Sum"
                       : op == DG_OP_MEAN ? "Mean"
                       : op == DG_OP_AMAX ? "Amax"
                       : op == DG_OP_AMIN ? "Amin"
                                          : "Argmax";
    reduction r = reduction_along(&x, fold, p->step->attrs.axes, op == DG_OP_ARGMAX);
    share_out(p, &r, dg_full_lanes(x.layout.dtype), true);
    dg_source s;
    reduction last = r;
    if (r.parts > 1)
        last = begin_on_parts(&s, p, &r);
    else
        begin_on_input(&s, p, &r);
    dg_add_number(&s, "total", r.length);
    const dg_epilogue epilogue = dg_own_epilogue(p);
    dg_add_epilogue(&s, is_across(&last) ? last.lanes : 1, &epilogue, &r.kept);
    end_reduction(&s, &last, "reduce");
}

void dg_plan_scan(dg_planner *p) {
    const dg_array x = dg_input(p, 0);
    reduction r = reduction_along(&x, "", INT64_C(1) << p->step->attrs.axis, false);
    snprintf(r.fold, sizeof r.fold, "%s", dg_kind_of(x.layout.dtype) == DG_FLOATS ? "double" : "int64_t");
    share_out(p, &r, 1, false);
    dg_source s;
    begin_on_input(&s, p, &r);
    const dg_epilogue epilogue = dg_own_epilogue(p);
    dg_add_epilogue(&s, 1, &epilogue, &r.order);
    end_reduction(&s, &r, "cumulative_sum");
}

/* ---- Norms and softmax ---- */

static void add_eps(dg_source *s) {
    dg_add_text(s, "    double eps;\n");
    dg_add_real(s, s->planner->step->attrs.eps);
}

static void plan_split_rescale(dg_planner *p, const reduction *r, const dg_epilogue *epilogue) {
    dg_source s;
    const reduction rest = begin_on_parts(&s, p, r);
    const dg_place summaries = dg_scratch(p, rest.outer * LARGEST_SUMMARY);
    dg_add_pointer(&s, "char", "states", summaries);
    add_eps(&s);
    end_reduction(&s, &rest, "summarise");

    /* A thread's lanes share one summary if they stay within a group. */
    const int64_t per_outer = r->inner / r->joined;
    dg_begin_kernel(&s, p, r->joined > 1 ? (int)dg_min(r->lanes, r->joined & -r->joined) : r->lanes);
    const int64_t blocks = dg_add_count(&s, dg_numel(&r->x.layout));
    dg_add_array(&s, "x", s.lanes, &r->x, &r->order);
    char type[32];
    snprintf(type, sizeof type, "Summary<%s>", dg_wide_text(r->x.layout.dtype));
    const dg_path path = dg_joined_path(4, (int64_t[]){r->outer, r->length, per_outer, r->joined},
                                        (int64_t[]){per_outer, 0, 1, 0});
    dg_add_operand(&s, "summaries", type, s.lanes, summaries, &path, true);
    dg_add_epilogue(&s, s.lanes, epilogue, &r->order);
    dg_end_kernel(&s, "reductions", blocks, 1, "apply_summaries<%s>(k);", r->fold);
}

static void plan_rescale(dg_planner *p, reduction r, const dg_epilogue *epilogue) {
    share_out(p, &r, dg_full_lanes(r.x.layout.dtype), true);
    if (r.parts > 1 || r.joined > 1) {
        plan_split_rescale(p, &r, epilogue);
        return;
    }
    dg_source s;
    begin_on_input(&s, p, &r);
    add_eps(&s);
    dg_add_epilogue(&s, r.lanes, epilogue, &r.order);
    end_reduction(&s, &r, "rescale");
}

void dg_plan_softmax(dg_planner *p) {
    const dg_array x = dg_input(p, 0);
    const dg_epilogue epilogue = dg_own_epilogue(p);
    const char *fold = p->step->op == DG_OP_SOFTMAX ? "Softmax" : "LogSoftmax";
    plan_rescale(p, reduction_along(&x, fold, INT64_C(1) << p->step->attrs.axis, false), &epilogue);
}

void dg_plan_safe_softmax(dg_planner *p, const dg_array *scores) {
    const dg_epilogue epilogue = dg_plain_epilogue(scores);
    plan_rescale(p, reduction_along(scores, "SafeSoftmax", INT64_C(1) << (scores->layout.rank - 1), false),
                 &epilogue);
}

/* Splits the channels into groups and the channels of a group. In a large channels-last image a slice is one
 * channel, so that reads are coalesced, and a group's slices are joined afterwards. */
static reduction reduction_by_group(const dg_array *x, int64_t groups) {
    const dg_order memory = dg_memory_order(&x->layout);
    const int64_t channels = x->layout.shape[1] / groups;
    const int64_t per_group = dg_numel(&x->layout) / (x->layout.shape[0] * groups);
    const bool by_channel = memory.rank > 0 && memory.axes[memory.rank - 1].axis == 1 &&
                            per_group > channels && per_group > MOST_SCATTERED;
    dg_order order = {0};
    unsigned reduced = 0;
    for (int i = 0; i < memory.rank; i++) {
        const int axis = memory.axes[i].axis;
        if (axis == 1)
            order.axes[order.rank++] = (struct dg_order_axis){1, groups, channels};
        reduced |= (unsigned)(axis > 1 || (axis == 1 && !by_channel)) << order.rank;
        order.axes[order.rank++] = axis == 1 ? (struct dg_order_axis){1, channels, 1} : memory.axes[i];
    }
    reduction r = reduction_in(x, "Moments", &order, reduced, by_channel);
    r.joined = by_channel ? channels : 1;
    return r;
}

void dg_plan_norm(dg_planner *p) {
    const dg_array x = dg_input(p, 0);
    const dg_attrs *attrs = &p->step->attrs;
    const dg_epilogue epilogue = dg_own_epilogue(p);
    const int64_t trailing = (INT64_C(1) << x.layout.rank) - (INT64_C(1) << attrs->axis);
    const char *fold = p->step->op == DG_OP_RMS_NORM ? "Squares" : "Moments";
    plan_rescale(p,
                 p->step->op == DG_OP_GROUP_NORM ? reduction_by_group(&x, attrs->groups)
                                                 : reduction_along(&x, fold, trailing, false),
                 &epilogue);
}
