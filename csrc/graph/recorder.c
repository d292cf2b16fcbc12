#include "graph/recorder.h"

#include <stdlib.h>

#include "core/heap.h"
#include "graph/constants.h"
#include "graph/passes/passes.h"

/* What one region or storage holds now. */
typedef struct {
    dg_value value;       /* DG_NO_VALUE for a region that has not been used */
    dg_layout layout;     /* how that value lies in it: dense, and all of it */
    dg_value input;       /* a region's INPUT node */
    int64_t index;        /* and its attribute */
    dg_storage *symbolic; /* a reference to such a storage, which tells when no tensor is left over it */
    int64_t first_store;  /* a later store has overwritten all of a region's that come before this one */
    bool carries;
    bool written;
    bool imported;
} record;

typedef struct {
    int64_t region;
    dg_value input, value;
    dg_layout view;
} pending_store;

struct dg_recorder {
    uint64_t id;
    dg_storage *witness;
    dg_graph graph;
    int64_t num_regions;
    dg_region *regions;
    DG_LIST(record) records; /* the regions' come first */
    DG_LIST(pending_store) stores;
    dg_constants constants;
    dg_attrs rules;
    unsigned precisions;
    dg_outline *outline; /* borrowed; usually NULL */
    bool is_in_outline;  /* the ops that come now are among those that a transcript's outline has */
    bool stopped;
    bool refuses_imports;
    bool follows_gradients;
    dg_give_up_handler *handler;
    void *context;
};

static _Thread_local dg_recorder *current;

dg_recorder *dg_current_recorder(void) {
    return current;
}

void dg_set_current_recorder(dg_recorder *recorder) {
    current = recorder;
}

uint64_t dg_recorder_id(const dg_recorder *recorder) {
    return recorder ? recorder->id : 0;
}

bool dg_follows_gradients(const dg_recorder *recorder) {
    return recorder && recorder->follows_gradients;
}

dg_recorder *dg_recorder_new(const dg_backend *host, int64_t num_regions, const dg_region *regions,
                             dg_give_up_handler *handler, void *context) {
    static atomic_ullong last_id;
    dg_recorder *recorder = malloc(sizeof *recorder);
    if (!recorder)
        return NULL;
    *recorder = (dg_recorder){.id = ++last_id,
                              .witness = dg_storage_wrap(host, NULL, 0, NULL, NULL),
                              .graph = {.backend = host},
                              .num_regions = num_regions,
                              .regions = dg_zeroed(num_regions, sizeof *regions),
                              .handler = handler,
                              .context = context};
    if (!recorder->witness || !recorder->regions || !DG_RESERVE(recorder->records, num_regions)) {
        dg_recorder_free(recorder);
        return NULL;
    }
    for (int64_t i = 0; i < num_regions; i++) {
        recorder->regions[i] = regions[i];
        recorder->records.items[recorder->records.count++] =
            (record){.value = DG_NO_VALUE, .layout = {.rank = -1}, .index = i};
    }
    return recorder;
}

void dg_recorder_free(dg_recorder *recorder) {
    if (!recorder)
        return;
    dg_graph_clear(&recorder->graph);
    dg_storage_release(recorder->witness);
    for (int64_t i = 0; i < recorder->records.count; i++)
        dg_storage_release(recorder->records.items[i].symbolic);
    free(recorder->regions);
    free(recorder->records.items);
    free(recorder->stores.items);
    free(recorder);
}

static bool is_live(const dg_recorder *recorder) {
    return recorder && !recorder->stopped;
}

void dg_give_up(dg_recorder *recorder, const char *reason, const char *message) {
    if (!is_live(recorder))
        return;
    recorder->stopped = true;
    recorder->handler(recorder->context, reason, message);
}

static void out_of_memory(dg_recorder *recorder) {
    dg_give_up(recorder, "limit", "there is no memory for the recording");
}

static dg_value checked(dg_recorder *recorder, dg_value value) {
    if (value == DG_NO_VALUE)
        dg_give_up(recorder, "limit", recorder->graph.error.message);
    return value;
}

int64_t dg_recorded_work(const dg_recorder *recorder) {
    return is_live(recorder) ? recorder->graph.nodes.count + recorder->stores.count : 0;
}

void dg_record_device(dg_recorder *recorder, const dg_backend *device) {
    if (!is_live(recorder) || dg_is_host(device))
        return;
    if (!dg_is_host(recorder->graph.backend) && recorder->graph.backend != device)
        dg_give_up(recorder, "unsupported", "it uses more than one GPU");
    recorder->graph.backend = device;
}

const dg_backend *dg_recorded_device(const dg_recorder *recorder) {
    return recorder->graph.backend;
}

unsigned dg_recorded_precisions(const dg_recorder *recorder) {
    return recorder->precisions;
}

void dg_follow_rules(dg_recorder *recorder, const dg_attrs *rules) {
    if (is_live(recorder))
        recorder->rules = *rules;
}

void dg_follow_gradients(dg_recorder *recorder, int64_t region) {
    if (is_live(recorder))
        recorder->follows_gradients = recorder->records.items[region].carries = true;
}

void dg_shape_region(dg_recorder *recorder, int64_t region, int64_t index, const dg_layout *layout) {
    if (!is_live(recorder))
        return;
    recorder->records.items[region].layout = dg_ask_row_major(layout);
    recorder->records.items[region].index = index;
}

void dg_freeze_region(dg_recorder *recorder, int64_t region) {
    if (is_live(recorder))
        recorder->records.items[region].imported = true;
}

void dg_only_outline(dg_recorder *recorder, dg_outline *outline) {
    recorder->outline = outline;
}

void dg_set_in_outline(dg_recorder *recorder, bool is_in_outline) {
    recorder->is_in_outline = is_in_outline;
}

/* Begins an event, whose tensors are `count` and then `last`. Returns whether to record it. */
static bool begin(dg_recorder *recorder, dg_op op, const dg_attrs *attrs, int count, const dg_tensor *tensors,
                  const dg_tensor *last) {
    if (!is_live(recorder))
        return false;
    if (recorder->outline)
        dg_outline_event(recorder->outline, op, attrs);
    for (int i = 0; i < count + (last != NULL); i++) {
        const dg_tensor *tensor = i < count ? &tensors[i] : last;
        if (recorder->outline)
            dg_outline_tensor(recorder->outline, recorder->id, tensor);
        else if (!recorder->is_in_outline)
            dg_pin_layout(&tensor->layout);
    }
    return !recorder->outline;
}

/* ---- Finding a tensor's memory ---- */

static int64_t region_holding(const dg_recorder *recorder, const dg_tensor *tensor) {
    const uintptr_t address = (uintptr_t)dg_tensor_data(tensor);
    int64_t low = 0;
    for (int64_t high = recorder->num_regions; low < high;) {
        const int64_t middle = (low + high) / 2;
        if (recorder->regions[middle].address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    const dg_region *region = low > 0 ? &recorder->regions[low - 1] : NULL;
    return region && (int64_t)(address - region->address) + dg_bytes(&tensor->layout) <= region->bytes
               ? low - 1
               : -1;
}

/* Gives the tensor's record and its layout there, or NULL, having given up. */
static record *find(dg_recorder *recorder, const dg_tensor *tensor, dg_layout *layout) {
    const int64_t itemsize = dg_itemsize(tensor->layout.dtype);
    const bool known = tensor->storage->recording == recorder->id;
    const int64_t index = known ? tensor->storage->record : region_holding(recorder, tensor);
    if (index < 0) {
        dg_give_up(recorder, "unknown-tensor",
                   "it uses a tensor that is neither an argument nor reachable from the target");
        return NULL;
    }
    record *found = &recorder->records.items[index];
    const int64_t distance =
        known ? tensor->layout.offset * itemsize
              : (int64_t)((uintptr_t)dg_tensor_data(tensor) - recorder->regions[index].address);
    *layout = tensor->layout;
    layout->offset = distance / itemsize;
    if (index < recorder->num_regions && found->value == DG_NO_VALUE && !found->imported) {
        dg_record_device(recorder, recorder->regions[index].backend);
        if (found->layout.rank < 0)
            found->layout = dg_flat(layout->dtype, recorder->regions[index].bytes / itemsize);
        if (recorder->regions[index].stays) /* an outline has the others */
            dg_pin_layout(&found->layout);
        const dg_node input = {.op = DG_OP_INPUT,
                               .attrs = {.index = found->index},
                               .layout = found->layout,
                               .carries = found->carries};
        found->value = found->input = checked(recorder, dg_graph_add(&recorder->graph, &input));
    }
    if (!found->imported && (found->layout.dtype != layout->dtype || distance % itemsize))
        dg_give_up(recorder, "unsupported", "it reads the same memory as two dtypes");
    return recorder->stopped ? NULL : found;
}

/* ---- Reading and writing ---- */

static dg_value constant_copy(dg_recorder *recorder, const dg_tensor *tensor) {
    return checked(recorder, dg_constant_for(&recorder->constants, &recorder->graph, tensor));
}

static bool covers(const record *memory, const dg_layout *layout) {
    return dg_ask_as_many(layout, &memory->layout) && dg_ask_is_dense(layout);
}

/* The record's value with its axes in memory order, so that offsets in the storage are row-major offsets. */
static dg_value in_memory_order(dg_graph *graph, const record *memory) {
    const dg_layout logical = dg_ask_row_major(&memory->layout);
    const dg_layout permuted = dg_ask_in_order_of(&logical, &memory->layout);
    return dg_graph_view(graph, memory->value, &permuted);
}

static dg_value read_memory(dg_recorder *recorder, const dg_tensor *tensor) {
    if (recorder->stopped)
        return DG_NO_VALUE;
    if (dg_ask_is_empty(&tensor->layout))
        return constant_copy(recorder, tensor);
    dg_layout layout;
    const record *memory = find(recorder, tensor, &layout);
    if (!memory)
        return DG_NO_VALUE;
    if (memory->imported) /* its owner may have changed it since the last read */
        return constant_copy(recorder, tensor);
    if (dg_ask_same_strides(&layout, &memory->layout))
        return memory->value;
    return checked(recorder,
                   dg_graph_view(&recorder->graph, in_memory_order(&recorder->graph, memory), &layout));
}

static bool carries(const dg_recorder *recorder, dg_value value) {
    return value != DG_NO_VALUE && dg_node_at(&recorder->graph, value)->carries;
}

static dg_value read_tensor(dg_recorder *recorder, const dg_tensor *tensor) {
    const dg_value value = read_memory(recorder, tensor);
    return tensor->cut && carries(recorder, value)
               ? checked(recorder,
                         dg_graph_structure(&recorder->graph, DG_OP_DETACH, 0, value, DG_NO_VALUE, NULL))
               : value;
}

static void add_record(dg_recorder *recorder, dg_storage *storage, record memory) {
    enum { LEAST_FRAGMENTING_BYTES = 1 << 20 };
    if (storage->bytes >= LEAST_FRAGMENTING_BYTES)
        dg_trim_heap_if_grown();
    dg_record_device(recorder, storage->backend);
    recorder->precisions |= 1U << memory.layout.dtype;
    storage->recording = recorder->id;
    storage->record = recorder->records.count;
    if (storage->data && storage->bytes && !memory.imported && !storage->witness)
        storage->witness = dg_storage_retain(recorder->witness);
    if (!DG_APPEND(recorder->records, memory))
        out_of_memory(recorder);
    else if (!storage->data)
        recorder->records.items[storage->record].symbolic = dg_storage_retain(storage);
}

static void define(dg_recorder *recorder, const dg_tensor *tensor, dg_value value) {
    if (checked(recorder, value) != DG_NO_VALUE)
        add_record(recorder, tensor->storage, (record){.value = value, .layout = tensor->layout});
}

static void defer_store(dg_recorder *recorder, pending_store store) {
    if (!DG_APPEND(recorder->stores, store)) {
        out_of_memory(recorder);
        return;
    }
    /* A store to the very elements of the one before takes that one's place. */
    pending_store *last = &recorder->stores.items[recorder->stores.count - 1];
    if (recorder->stores.count > 1 && last[-1].input == store.input &&
        dg_ask_same_elements(&last[-1].view, &store.view)) {
        last[-1] = store;
        recorder->stores.count--;
    }
}

static void write_tensor(dg_recorder *recorder, const dg_tensor *tensor, dg_value value) {
    if (checked(recorder, value) == DG_NO_VALUE || dg_ask_is_empty(&tensor->layout))
        return;
    dg_layout layout;
    record *memory = find(recorder, tensor, &layout);
    if (!memory)
        return;
    if (memory->imported) {
        dg_give_up(recorder, "escape",
                   memory - recorder->records.items < recorder->num_regions
                       ? "it writes to a tensor that is taken as a constant"
                       : "it writes to memory that belongs to NumPy or another library");
        return;
    }
    /* The memory's other tensors keep their histories, which no one value can stand for. */
    recorder->graph.has_hidden_writes |=
        tensor->cut && (carries(recorder, value) || carries(recorder, memory->value));
    memory->written = true;
    const int64_t index = memory - recorder->records.items;
    const bool is_whole = covers(memory, &layout);
    if (index < recorder->num_regions) {
        defer_store(recorder, (pending_store){index, memory->input, value, layout});
        memory->first_store = is_whole ? recorder->stores.count - 1 : memory->first_store;
    }
    if (!is_whole) {
        dg_graph *graph = &recorder->graph;
        value = dg_graph_structure(graph, DG_OP_UPDATE, 0, in_memory_order(graph, memory), value, &layout);
        if (checked(recorder, value) == DG_NO_VALUE)
            return;
        layout = dg_ask_row_major(&dg_node_at(graph, value)->layout);
    }
    memory->value = value;
    memory->layout = layout;
}

/* ---- Events ---- */

/* Gives the tensors' present values, for the caller to free. NULL, having given up, if memory ran out. */
static dg_value *read_all(dg_recorder *recorder, int count, const dg_tensor *tensors,
                          dg_value (*read)(dg_recorder *, const dg_tensor *)) {
    dg_value *values = dg_zeroed(count, sizeof *values);
    if (!values)
        out_of_memory(recorder);
    for (int i = 0; values && i < count; i++)
        values[i] = read(recorder, &tensors[i]);
    return values;
}

void dg_record_op(dg_recorder *recorder, dg_op op, const dg_attrs *attrs, int count, const dg_tensor *inputs,
                  const dg_tensor *result) {
    dg_value *values = begin(recorder, op, attrs, count, inputs, result)
                           ? read_all(recorder, count, inputs, read_tensor)
                           : NULL;
    if (!values)
        return;
    dg_attrs ruled = *attrs;
    ruled.tf32 = dg_is_product(op) && recorder->rules.tf32;
    recorder->precisions |= (unsigned)ruled.tf32 << DG_FLOAT16;
    ruled.asserts = dg_may_fail(op, attrs) && recorder->rules.asserts;
    define(recorder, result, dg_graph_op(&recorder->graph, op, &ruled, count, values));
    free(values);
}

void dg_record_copy(dg_recorder *recorder, const dg_tensor *to, const dg_tensor *from, bool fresh) {
    if (begin(recorder, fresh ? DG_OP_CAST : DG_OP_STORE, NULL, 1, from, to))
        (fresh ? define : write_tensor)(
            recorder, to, dg_graph_conform(&recorder->graph, read_tensor(recorder, from), &to->layout));
}

static void sweep_constants(dg_recorder *recorder) {
    bool *live = dg_zeroed(recorder->graph.nodes.count, sizeof *live);
    if (!live) {
        out_of_memory(recorder);
        return;
    }
    for (int64_t i = 0; i < recorder->records.count; i++) {
        const record *memory = &recorder->records.items[i];
        if (memory->value != DG_NO_VALUE && !(memory->symbolic && memory->symbolic->references == 1))
            live[memory->value] = true;
    }
    for (int64_t i = 0; i < recorder->stores.count; i++)
        live[recorder->stores.items[i].value] = true;
    dg_sweep_constants(&recorder->constants, &recorder->graph, live);
    free(live);
}

void dg_record_literal(dg_recorder *recorder, const dg_tensor *tensor, const dg_tensor *values) {
    if (!begin(recorder, DG_OP_CONSTANT, NULL, 1, values, tensor)) {
        if (is_live(recorder))
            dg_outline_literal(recorder->outline, values);
        return;
    }
    if (dg_is_time_to_sweep(&recorder->constants))
        sweep_constants(recorder);
    if (is_live(recorder))
        define(recorder, tensor,
               (recorder->is_in_outline ? dg_constant_in_outline
                                        : dg_constant_for)(&recorder->constants, &recorder->graph, values));
}

void dg_record_import(dg_recorder *recorder, const dg_tensor *tensor) {
    if (!is_live(recorder) || dg_ask_is_empty(&tensor->layout) || region_holding(recorder, tensor) >= 0)
        return;
    if (!dg_is_host(tensor->storage->backend))
        dg_give_up(recorder, "unknown-tensor",
                   "it imports GPU memory that is neither an argument's nor a weight's");
    if (recorder->refuses_imports)
        dg_give_up(recorder, "escape",
                   "it makes a tensor from host data that may come from a NumPy argument");
    add_record(recorder, tensor->storage, (record){.imported = true});
}

void dg_refuse_imports(dg_recorder *recorder) {
    if (is_live(recorder))
        recorder->refuses_imports = true;
}

void dg_record_check(dg_recorder *recorder, const dg_tensor *tensor, const dg_tensor *seen) {
    if (!begin(recorder, DG_OP_CHECK, NULL, 0, NULL, tensor))
        return;
    dg_pin_layout(&seen->layout);
    dg_graph *graph = &recorder->graph;
    const dg_value value = dg_graph_structure(graph, DG_OP_ARRANGE, 0, read_tensor(recorder, tensor),
                                              DG_NO_VALUE, &seen->layout);
    checked(recorder, dg_graph_structure(graph, DG_OP_CHECK, 0, value, dg_graph_constant(graph, seen), NULL));
}

/* A foreign step's operand, with eager's strides where that costs no more than a dense copy. Only dense
 * values can be arranged, so one with gaps or repeats is picked from all of its memory, arranged as eager had
 * that. The queries, keys and values of one projection then share a copy, if they need any. */
static dg_value read_arranged(dg_recorder *recorder, const dg_tensor *tensor) {
    dg_graph *graph = &recorder->graph;
    dg_layout layout;
    const bool is_part = !dg_ask_is_empty(&tensor->layout) && !dg_ask_is_dense(&tensor->layout);
    const record *memory = is_part ? find(recorder, tensor, &layout) : NULL;
    /* Memory that is written piece by piece could be copied as a whole after each piece. */
    if (!memory || memory->imported || memory->written)
        return dg_graph_structure(graph, DG_OP_ARRANGE, 0, read_tensor(recorder, tensor), DG_NO_VALUE,
                                  &tensor->layout);
    record arranged = *memory;
    arranged.value = dg_graph_structure(graph, DG_OP_ARRANGE, 0, memory->value, DG_NO_VALUE, &memory->layout);
    return dg_graph_view(graph, in_memory_order(graph, &arranged), &layout);
}

void dg_record_foreign(dg_recorder *recorder, const dg_attrs *attrs, int num_inputs, int num_results,
                       const dg_tensor *tensors) {
    dg_value *values = begin(recorder, DG_OP_FOREIGN, NULL, num_inputs + num_results, tensors, NULL)
                           ? read_all(recorder, num_inputs, tensors, read_arranged)
                           : NULL;
    if (!values)
        return;
    dg_graph *graph = &recorder->graph;
    const dg_node call = {.op = DG_OP_FOREIGN, .num_inputs = num_inputs, .inputs = values, .attrs = *attrs};
    dg_value step = checked(recorder, dg_graph_add(graph, &call));
    free(values);
    for (int i = 0; i < num_results; i++) {
        const dg_tensor *result = &tensors[num_inputs + i];
        const dg_node node = {.op = DG_OP_RESULT,
                              .num_inputs = 1,
                              .inputs = &step,
                              .attrs = {.index = i},
                              .layout = result->layout};
        define(recorder, result, dg_graph_add(graph, &node));
    }
}

void dg_record_output(dg_recorder *recorder, int64_t index, const dg_tensor *tensor) {
    if (!begin(recorder, DG_OP_OUTPUT, NULL, 0, NULL, tensor))
        return;
    const dg_layout dense =
        dg_ask_is_dense(&tensor->layout) ? tensor->layout : dg_ask_dense_like(&tensor->layout);
    checked(recorder, dg_graph_structure(&recorder->graph, DG_OP_OUTPUT, index, read_tensor(recorder, tensor),
                                         DG_NO_VALUE, &dense));
}

void dg_record_stand_in(dg_recorder *recorder, dg_storage *storage, int64_t region) {
    if (!is_live(recorder))
        return;
    storage->recording = recorder->id;
    storage->record = region;
}

bool dg_is_from_literals(dg_recorder *recorder, const dg_tensor *tensor) {
    if (!is_live(recorder) || dg_ask_is_empty(&tensor->layout))
        return is_live(recorder);
    dg_layout layout;
    const record *memory = find(recorder, tensor, &layout);
    return memory && (memory->imported || dg_node_at(&recorder->graph, memory->value)->from_literals);
}

int64_t dg_recorded_place(dg_recorder *recorder, const dg_tensor *tensor, int64_t *offset) {
    dg_layout layout;
    const record *memory = is_live(recorder) ? find(recorder, tensor, &layout) : NULL;
    if (!memory)
        return -1;
    if (memory->imported) {
        dg_give_up(recorder, "escape", "it returns memory that belongs to NumPy or another library");
        return -1;
    }
    *offset = layout.offset;
    return memory - recorder->records.items;
}

bool dg_region_was_written(const dg_recorder *recorder, int64_t region) {
    return recorder->records.items[region].written;
}

int64_t dg_surviving_storages(const dg_recorder *recorder) {
    return recorder->witness->references - 1;
}

const dg_region *dg_recorded_regions(const dg_recorder *recorder) {
    return recorder->regions;
}

bool dg_recorder_finish(dg_recorder *recorder, dg_graph *graph) {
    pending_store *stores = recorder->stores.items;
    int64_t kept = 0;
    for (int64_t i = 0; i < recorder->stores.count; i++)
        if (i >= recorder->records.items[stores[i].region].first_store)
            stores[kept++] = stores[i];
    recorder->stores.count = kept;
    for (int64_t i = 0; is_live(recorder) && i < recorder->stores.count; i++)
        stores[i].value =
            dg_graph_structure(&recorder->graph, DG_OP_SNAPSHOT, 0, stores[i].value, DG_NO_VALUE, NULL);
    for (int64_t i = 0; is_live(recorder) && i < recorder->stores.count; i++)
        checked(recorder, dg_graph_structure(&recorder->graph, DG_OP_STORE, 0, stores[i].input,
                                             stores[i].value, &stores[i].view));
    dg_error error;
    if (is_live(recorder) && recorder->constants.has_swept && dg_drop_dead(&recorder->graph, &error) != DG_OK)
        out_of_memory(recorder);
    if (!is_live(recorder))
        return false;
    recorder->stopped = true;
    *graph = recorder->graph;
    recorder->graph = (dg_graph){.backend = graph->backend};
    return true;
}
