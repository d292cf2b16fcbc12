#include "core/layout.h"

#include <inttypes.h>
#include <stdio.h>

dg_status dg_check_shape(const char *op, const dg_layout *layout, dg_error *error) {
    int64_t count = 1;
    for (int axis = 0; axis < layout->rank; axis++) {
        if (layout->shape[axis] < 0)
            return DG_FAIL(error, DG_BAD_VALUE, "%s: negative size in %s", op, dg_shape_text(layout).text);
        /* An empty axis does not excuse the others: strides are products of them. */
        if (__builtin_mul_overflow(count, dg_max(layout->shape[axis], 1), &count) || count > DG_MAX_ELEMENTS)
            return DG_FAIL(error, DG_BAD_VALUE, "%s: shape %s is too large; the limit is 2^48 elements", op,
                           dg_shape_text(layout).text);
    }
    return DG_OK;
}

int64_t dg_numel(const dg_layout *layout) {
    int64_t count = 1;
    for (int axis = 0; axis < layout->rank; axis++)
        count *= layout->shape[axis];
    return count;
}

int64_t dg_span(const dg_layout *layout) {
    int64_t span = 1;
    for (int axis = 0; axis < layout->rank; axis++) {
        if (layout->shape[axis] == 0)
            return 0;
        span += (layout->shape[axis] - 1) * layout->strides[axis];
    }
    return span;
}

int64_t dg_bytes(const dg_layout *layout) {
    return dg_span(layout) * dg_itemsize(layout->dtype);
}

bool dg_same_shape(const dg_layout *a, const dg_layout *b) {
    if (a->rank != b->rank)
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] != b->shape[axis])
            return false;
    return true;
}

bool dg_same_strides(const dg_layout *a, const dg_layout *b) {
    if (!dg_same_shape(a, b))
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] > 1 && a->strides[axis] != b->strides[axis])
            return dg_numel(a) == 0;
    return true;
}

bool dg_is_dense(const dg_layout *layout) {
    const dg_layout dense = dg_dense_like(layout);
    return dg_same_strides(layout, &dense);
}

bool dg_is_row_major(const dg_layout *layout) {
    const dg_layout dense = dg_row_major(layout);
    return dg_same_strides(layout, &dense);
}

bool dg_may_repeat(const dg_layout *layout) {
    int order[DG_MAX_RANK] = {0};
    dg_stride_order(layout, order);
    int64_t reach = 0;
    for (int i = layout->rank - 1; i >= 0; i--) {
        const int axis = order[i];
        if (layout->shape[axis] > 1 && layout->strides[axis] <= reach)
            return dg_numel(layout) > 0;
        reach += (layout->shape[axis] - 1) * layout->strides[axis];
    }
    return false;
}

void dg_stride_order(const dg_layout *layout, int *order) {
    int places[DG_MAX_RANK];
    int count = 0;
    for (int axis = 0; axis < layout->rank; axis++) {
        order[axis] = axis;
        if (layout->shape[axis] <= 1 || layout->strides[axis] == 0)
            continue;
        int i = count;
        places[count++] = axis;
        for (; i > 0 && layout->strides[order[places[i - 1]]] < layout->strides[axis]; i--)
            order[places[i]] = order[places[i - 1]];
        order[places[i]] = axis;
    }
}

void dg_channels_last_order(int rank, int *order) {
    for (int i = 0; i < rank; i++)
        order[i] = i == 0 ? 0 : i == rank - 1 ? 1 : i + 1;
}

void dg_make_dense(dg_layout *layout, const int *order) {
    int64_t stride = 1;
    for (int i = layout->rank - 1; i >= 0; i--) {
        const int axis = order ? order[i] : i;
        layout->strides[axis] = stride;
        stride *= dg_max(layout->shape[axis], 1);
    }
    layout->offset = 0;
}

dg_layout dg_row_major(const dg_layout *layout) {
    dg_layout result = *layout;
    dg_make_dense(&result, NULL);
    return result;
}

dg_layout dg_dense_like(const dg_layout *layout) {
    int order[DG_MAX_RANK];
    dg_stride_order(layout, order);
    dg_layout result = *layout;
    dg_make_dense(&result, order);
    return result;
}

dg_layout dg_flat(dg_dtype dtype, int64_t count) {
    return (dg_layout){.dtype = dtype, .rank = 1, .shape = {count}, .strides = {1}};
}

dg_layout dg_permuted(const dg_layout *layout, const int *order) {
    dg_layout result = *layout;
    for (int i = 0; i < layout->rank; i++) {
        result.shape[i] = layout->shape[order[i]];
        result.strides[i] = layout->strides[order[i]];
    }
    return result;
}

bool dg_broadcast(const dg_layout *layout, const dg_layout *to, dg_layout *result) {
    const int added = to->rank - layout->rank;
    if (added < 0)
        return false;
    dg_layout stretched = {.dtype = layout->dtype, .rank = to->rank, .offset = layout->offset};
    for (int axis = 0; axis < to->rank; axis++) {
        stretched.shape[axis] = to->shape[axis];
        if (axis < added)
            continue;
        if (layout->shape[axis - added] == to->shape[axis])
            stretched.strides[axis] = layout->strides[axis - added];
        else if (layout->shape[axis - added] != 1)
            return false;
    }
    *result = stretched;
    return true;
}

/* Drops axes of size 1 and joins neighbours that are contiguous with each other. */
static dg_layout merge_axes(const dg_layout *layout) {
    dg_layout merged = {.dtype = layout->dtype, .offset = layout->offset};
    for (int axis = 0; axis < layout->rank; axis++) {
        if (layout->shape[axis] == 1)
            continue;
        const int last = merged.rank - 1;
        if (last >= 0 && merged.strides[last] == layout->strides[axis] * layout->shape[axis])
            merged.shape[last] *= layout->shape[axis];
        else
            merged.shape[merged.rank++] = layout->shape[axis];
        merged.strides[merged.rank - 1] = layout->strides[axis];
    }
    return merged;
}

/* Splits a row-major position in `base` into indices, adds them `times` over to `indices`, and returns
 * the distance in memory that they stand for. */
static int64_t add_indices(const dg_layout *base, int64_t position, int64_t times, int64_t *indices) {
    int64_t distance = 0;
    for (int axis = base->rank - 1; axis >= 0; axis--) {
        const int64_t index = axis > 0 ? position % base->shape[axis] : position;
        position /= base->shape[axis];
        indices[axis] += index * times;
        distance += index * base->strides[axis];
    }
    return distance;
}

/* A view is strided in `base`'s memory if no index of `base` ever carries into the next as the view is
 * walked. Gives that layout, and the last index that the view touches along each axis of `base`. */
static bool trace_view(const dg_layout *base, const dg_layout *view, dg_layout *result, int64_t *last) {
    dg_layout traced = *view;
    traced.offset = base->offset + add_indices(base, view->offset, 1, last);
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] > 1)
            traced.strides[axis] = add_indices(base, view->strides[axis], view->shape[axis] - 1, last);
    for (int axis = 0; axis < base->rank; axis++)
        if (last[axis] >= base->shape[axis])
            return false;
    *result = traced;
    return true;
}

bool dg_compose(const dg_layout *base, const dg_layout *view, dg_layout *result) {
    if (dg_numel(view) == 0 || dg_numel(base) == 0) {
        const int64_t offset = base->offset;
        *result = *view;
        result->offset = offset;
        return true;
    }
    const dg_layout merged = merge_axes(base);
    int64_t last[DG_MAX_RANK] = {0};
    return trace_view(&merged, view, result, last);
}

bool dg_disjoint(const dg_layout *base, const dg_layout *a, const dg_layout *b) {
    if (dg_numel(a) == 0 || dg_numel(b) == 0)
        return true;
    if (a->offset + dg_span(a) <= b->offset || b->offset + dg_span(b) <= a->offset)
        return true;
    int64_t first[2][DG_MAX_RANK] = {{0}};
    int64_t last[2][DG_MAX_RANK] = {{0}};
    dg_layout unused;
    if (!trace_view(base, a, &unused, last[0]) || !trace_view(base, b, &unused, last[1]))
        return false;
    add_indices(base, a->offset, 1, first[0]);
    add_indices(base, b->offset, 1, first[1]);
    for (int axis = 0; axis < base->rank; axis++)
        if (last[0][axis] < first[1][axis] || last[1][axis] < first[0][axis])
            return true;
    return false;
}

dg_text dg_tuple_text(int count, const int64_t *values) {
    dg_text result = {"("};
    size_t used = 1;
    for (int i = 0; i < count; i++)
        used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%" PRId64, i ? ", " : "",
                                 values[i]);
    snprintf(result.text + used, sizeof result.text - used, count == 1 ? ",)" : ")");
    return result;
}

dg_text dg_shape_text(const dg_layout *layout) {
    return dg_tuple_text(layout->rank, layout->shape);
}
