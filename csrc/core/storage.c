#include "core/storage.h"

#include <stdlib.h>

dg_storage *dg_storage_wrap(const struct dg_backend *backend, void *data, int64_t bytes,
                            void (*release)(void *), void *owner) {
    dg_storage *storage = malloc(sizeof *storage);
    if (!storage) {
        if (release)
            release(owner);
        return NULL;
    }
    *storage =
        (dg_storage){.data = data, .bytes = bytes, .backend = backend, .release = release, .owner = owner};
    atomic_init(&storage->references, 1);
    return storage;
}

dg_storage *dg_storage_retain(dg_storage *storage) {
    atomic_fetch_add_explicit(&storage->references, 1, memory_order_relaxed);
    return storage;
}

void dg_storage_release(dg_storage *storage) {
    if (!storage || atomic_fetch_sub_explicit(&storage->references, 1, memory_order_acq_rel) > 1)
        return;
    /* An owner may hold another storage, and so on for any length, so those wait here and do not recurse. */
    static _Thread_local dg_storage *waiting;
    static _Thread_local bool freeing;
    storage->next_to_free = waiting;
    waiting = storage;
    if (freeing)
        return;
    freeing = true;
    while ((storage = waiting)) {
        waiting = storage->next_to_free;
        if (storage->release)
            storage->release(storage->owner);
        dg_storage_release(storage->witness);
        free(storage);
    }
    freeing = false;
}

char *dg_tensor_data(const dg_tensor *tensor) {
    char *data = tensor->storage->data;
    return data ? data + tensor->layout.offset * dg_itemsize(tensor->layout.dtype) : NULL;
}
