#include "ops/transfer.h"

/* Whether one run of bytes is all of both. */
static bool lie_alike(const dg_layout *a, const dg_layout *b) {
    return a->dtype == b->dtype && dg_same_strides(a, b) && dg_is_dense(a);
}

static dg_status by_way_of(const dg_backend *backend, const dg_tensor *to, const dg_tensor *from,
                           dg_error *error) {
    dg_tensor between = {.layout = dg_dense_like(&from->layout)};
    DG_TRY(dg_transfer_new(backend, &between, from, error));
    const dg_status status = dg_transfer(to, &between, error);
    dg_storage_release(between.storage);
    return status;
}

dg_status dg_transfer(const dg_tensor *to, const dg_tensor *from, dg_error *error) {
    const dg_backend *source = from->storage->backend;
    const dg_backend *target = to->storage->backend;
    if (source == target || dg_numel(&to->layout) == 0)
        return dg_run_op(DG_OP_CAST, &(dg_attrs){.dtype = to->layout.dtype}, 1, from, to, error);
    /* Only dense runs of bytes cross, and only to or from the host. */
    if (!dg_is_dense(&from->layout))
        return by_way_of(source, to, from, error);
    if (!dg_is_host(source) && !dg_is_host(target))
        return by_way_of(source->host, to, from, error);
    if (!lie_alike(&to->layout, &from->layout))
        return by_way_of(target, to, from, error);
    const dg_run_of_bytes run = {dg_tensor_data(to), dg_tensor_data(from), dg_bytes(&to->layout)};
    return dg_is_host(source) ? target->upload(target, run, error) : source->download(source, run, error);
}

dg_status dg_transfer_new(const dg_backend *backend, dg_tensor *to, const dg_tensor *from, dg_error *error) {
    DG_TRY(dg_allocate(backend, to, error));
    const dg_status status = dg_transfer(to, from, error);
    if (status != DG_OK) {
        dg_storage_release(to->storage);
        to->storage = NULL;
    }
    return status;
}

dg_tensor dg_borrow(dg_storage *stand_in, const dg_backend *backend, char *data, const dg_layout *layout) {
    *stand_in = (dg_storage){.data = data, .backend = backend};
    return (dg_tensor){.storage = stand_in, .layout = *layout};
}
