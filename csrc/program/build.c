/* From a placed graph to steps. Every node that is not a view gets a buffer, and temporaries get a lifetime.
 */
#include <stdlib.h>
#include <string.h>

#include "graph/passes/passes.h"
#include "program/in_place.h"
#include "program/kernels.h"
#include "program/memory_plan.h"
#include "program/parts.h"

typedef struct {
    bool assigned;
    bool skewed;       /* an input whose own address is not aligned */
    bool copied;       /* an input that lies at its anchor */
    dg_operand buffer; /* until memory is planned, the index of an arena buffer is that of its lifetime */
} placement;

typedef struct {
    dg_program *program;
    const dg_graph *graph;
    const dg_region *regions;
    int64_t num_inputs; /* up to the last that is used */
    placement *nodes;   /* VALUES_PER_NODE for each of the graph's */
    dg_home *homes;     /* the same */
    dg_value last_foreign_step;
    dg_value last_host_step; /* a check, or a foreign step that is not captured */
    DG_LIST(dg_lifetime) lifetimes;
    dg_kernel_table kernels;
    dg_layout *input_layouts; /* these two have room for any step */
    bool *aligned;
    dg_error *error;
} builder;

/* Two more values stand for each write: a copy of the elements that it replaces, and an update's picks. */
enum { VALUES_PER_NODE = 3 };

static dg_value replaced_by(const builder *b, dg_value write) {
    return (dg_value)b->graph->nodes.count + write;
}

static dg_value picked_by(const builder *b, dg_value update) {
    return 2 * (dg_value)b->graph->nodes.count + update;
}

static dg_layout layout_of(const builder *b, dg_value value) {
    const int64_t count = b->graph->nodes.count;
    const dg_node *node = dg_node_at(b->graph, (dg_value)(value % count));
    dg_layout layout = node->layout;
    if (value >= 2 * count)
        dg_compose(&node->layout, &node->view, &layout);
    else if (value >= count)
        layout = dg_row_major(&dg_node_at(b->graph, node->inputs[node->num_inputs - 1])->layout);
    return layout;
}

static bool is_captured_foreign(const dg_graph *graph, const dg_node *node) {
    return node->op == DG_OP_FOREIGN && node->attrs.capturable && !dg_is_host(graph->backend);
}

static bool needs_host(const dg_graph *graph, const dg_node *node) {
    return node->op == DG_OP_CHECK || (node->op == DG_OP_FOREIGN && !is_captured_foreign(graph, node));
}

static void find_last_stops(builder *b) {
    for (dg_value value = 0; value < b->graph->nodes.count; value++) {
        const dg_node *node = dg_node_at(b->graph, value);
        if (node->op == DG_OP_FOREIGN)
            b->last_foreign_step = value;
        if (needs_host(b->graph, node))
            b->last_host_step = value;
    }
}

static void assign(builder *b, dg_value value, dg_space space, int64_t index) {
    placement *owner = &b->nodes[b->homes[value].owner];
    owner->assigned = true;
    owner->buffer = (dg_operand){.space = space, .index = index};
}

static bool add_output(builder *b, const dg_node *node) {
    const dg_operand *buffer = &b->nodes[b->homes[node->inputs[0]].owner].buffer;
    const int64_t held = buffer->space == DG_IN_HELD ? buffer->index : -1;
    if (held < 0)
        assign(b, node->inputs[0], DG_IN_OUTPUT, b->program->outputs.count);
    return DG_APPEND(b->program->outputs,
                     (dg_program_output){.layout = node->view, .index = node->attrs.index, .held = held});
}

static dg_status assign_buffers(builder *b) {
    const dg_graph *graph = b->graph;
    find_last_stops(b);
    DG_TRY(dg_find_homes(graph, b->homes, b->error));
    for (dg_value value = 0; value < graph->nodes.count; value++) {
        const dg_node *node = dg_node_at(graph, value);
        if (node->op == DG_OP_INPUT) {
            assign(b, value, DG_IN_INPUT, node->attrs.index);
            b->nodes[value].skewed = !dg_is_aligned(b->regions[node->attrs.index].address);
            b->num_inputs = dg_max(b->num_inputs, node->attrs.index + 1);
        } else if (node->op == DG_OP_CONSTANT) {
            assign(b, value, DG_IN_CONSTANT, value);
            const bool packed = !dg_is_host(graph->backend);
            b->nodes[value].buffer.offset = packed ? b->program->constant_bytes : 0;
            b->program->constant_bytes += dg_round_up(node->constant->bytes, packed ? DG_WIDEST_LOAD : 1);
        } else if (node->op == DG_OP_RESULT &&
                   is_captured_foreign(graph, dg_node_at(graph, node->inputs[0]))) {
            assign(b, value, DG_IN_HELD, b->program->num_held++);
        } else if (node->op == DG_OP_OUTPUT && !add_output(b, node)) {
            return DG_OUT_OF_MEMORY(b->error);
        }
    }
    return DG_OK;
}

/* Arguments are in graph order. */
static void mark_copied_arguments(builder *b) {
    const dg_program *program = b->program;
    for (int64_t i = 0, value = 0; i < program->arguments.count; i++) {
        const dg_operand *buffer = &b->nodes[value].buffer;
        while (buffer->space != DG_IN_INPUT || buffer->index != program->arguments.items[i].index)
            buffer = &b->nodes[++value].buffer;
        b->nodes[value].copied = program->arguments.items[i].anchor >= 0;
    }
}

static dg_status begin_step(builder *b, dg_value value, int num_inputs) {
    const dg_program_step step = {
        .node = value, .first_operand = b->program->operands.count, .num_inputs = num_inputs};
    return DG_APPEND(b->program->steps, step) ? DG_OK : DG_OUT_OF_MEMORY(b->error);
}

static dg_status add_operand(builder *b, dg_operand operand) {
    dg_program *program = b->program;
    if (operand.space == DG_IN_ARENA)
        b->lifetimes.items[operand.index].last = program->steps.count - 1;
    const int count = ++program->steps.items[program->steps.count - 1].num_operands;
    program->widest_step = (int)dg_max(program->widest_step, count);
    return DG_APPEND(program->operands, operand) ? DG_OK : DG_OUT_OF_MEMORY(b->error);
}

static dg_status new_temporary(builder *b, int64_t bytes, dg_operand *operand) {
    *operand = (dg_operand){.space = DG_IN_ARENA, .index = b->lifetimes.count};
    const dg_lifetime lifetime = {.bytes = bytes, .first = b->program->steps.count - 1};
    return DG_APPEND(b->lifetimes, lifetime) ? DG_OK : DG_OUT_OF_MEMORY(b->error);
}

static int64_t byte_offset(const builder *b, dg_value value, const dg_layout *layout) {
    return (b->homes[value].offset + layout->offset) * dg_itemsize(layout->dtype);
}

/* Adds the part of the value's buffer that `layout` describes. */
static dg_status add_value(builder *b, dg_value value, const dg_layout *layout) {
    placement *owner = &b->nodes[b->homes[value].owner];
    if (!owner->assigned) {
        const dg_layout whole = layout_of(b, b->homes[value].owner);
        DG_TRY(new_temporary(b, dg_bytes(&whole), &owner->buffer));
    }
    owner->assigned = true;
    dg_operand part = owner->buffer;
    part.offset += byte_offset(b, value, layout);
    return add_operand(b, part);
}

static bool lies_aligned(const builder *b, dg_value value, const dg_layout *layout) {
    const placement *owner = &b->nodes[b->homes[value].owner];
    return (owner->copied || !owner->skewed) && dg_is_aligned((uintptr_t)byte_offset(b, value, layout));
}

static dg_status prepare(builder *b, const dg_node *work, dg_value target, dg_kernel **kernel) {
    dg_layout *inputs = b->input_layouts;
    for (int i = 0; i < work->num_inputs; i++) {
        inputs[i] = layout_of(b, work->inputs[i]);
        b->aligned[i] = lies_aligned(b, work->inputs[i], &inputs[i]);
    }
    b->aligned[work->num_inputs] = lies_aligned(b, target, &work->layout);
    const dg_step step = {work->op, work->attrs,  work->chain, work->num_inputs,
                          inputs,   work->layout, b->aligned};
    return dg_kernel_for(&b->kernels, b->program, &step, kernel, b->error);
}

static dg_status add_values(builder *b, int count, const dg_value *values) {
    for (int i = 0; i < count; i++) {
        const dg_layout layout = layout_of(b, values[i]);
        DG_TRY(add_value(b, values[i], &layout));
    }
    return DG_OK;
}

/* A kernel that computes `work` and writes it into the buffer of `target`. */
static dg_status add_kernel(builder *b, dg_value value, const dg_node *work, dg_value target) {
    if (dg_numel(&work->layout) == 0)
        return DG_OK;
    DG_TRY(begin_step(b, value, work->num_inputs));
    DG_TRY(add_values(b, work->num_inputs, work->inputs));
    DG_TRY(add_value(b, target, &work->layout));
    dg_kernel **kernel = &b->program->steps.items[b->program->steps.count - 1].kernel;
    DG_TRY(prepare(b, work, target, kernel));
    dg_operand scratch;
    DG_TRY(new_temporary(b, (*kernel)->scratch_bytes, &scratch));
    return add_operand(b, scratch);
}

static dg_status add_copy(builder *b, dg_value value, dg_value from, dg_value target,
                          const dg_layout *layout) {
    const dg_node work = {.op = DG_OP_CAST,
                          .num_inputs = 1,
                          .inputs = &from,
                          .attrs = {.dtype = layout->dtype},
                          .layout = *layout};
    return add_kernel(b, value, &work, target);
}

/* On a device only a check or a foreign step stops a run, and what is written at an anchor is then not passed
 * on. */
static bool may_be_undone(const builder *b, dg_value value) {
    const dg_op op = dg_node_at(b->graph, value)->op;
    const dg_value owner = b->homes[value].owner;
    return (op == DG_OP_PUT || op == DG_OP_UPDATE) && !b->homes[value].done &&
           dg_node_at(b->graph, owner)->op == DG_OP_INPUT && !b->nodes[owner].copied &&
           (dg_is_host(b->graph->backend) || value < dg_max(b->last_foreign_step, b->last_host_step));
}

static bool writes_for_good(const builder *b, dg_value value) {
    const dg_op op = dg_node_at(b->graph, value)->op;
    return op == DG_OP_STORE ||
           ((dg_is_elementwise(op) || op == DG_OP_FUSED) && b->homes[value].owner != value);
}

/* Keeps the elements that a write replaces. A put's gather also meets a bad index before anything is written.
 */
static dg_status add_keeping(builder *b, dg_value value) {
    const dg_node *node = dg_node_at(b->graph, value);
    const dg_value kept = replaced_by(b, value);
    const dg_node gather = {.op = DG_OP_GATHER,
                            .num_inputs = 2,
                            .inputs = node->inputs,
                            .attrs = node->attrs,
                            .layout = layout_of(b, kept)};
    b->homes[kept].owner = kept;
    b->homes[picked_by(b, value)] = b->homes[value];
    const int64_t position = b->program->steps.count;
    DG_TRY(node->op == DG_OP_PUT ? add_kernel(b, value, &gather, kept)
                                 : add_copy(b, value, picked_by(b, value), kept, &gather.layout));
    if (position < b->program->steps.count) /* an empty one is no step */
        b->program->steps.items[position].only_uncaptured =
            !dg_is_host(b->graph->backend) && value > b->last_host_step;
    return DG_OK;
}

/* Writes `values` where an update or a put writes its own. */
static dg_status add_write(builder *b, dg_value value, dg_value values) {
    dg_node work = *dg_node_at(b->graph, value);
    if (work.op == DG_OP_UPDATE) {
        const dg_layout picked = layout_of(b, picked_by(b, value));
        return add_copy(b, value, values, value, &picked);
    }
    dg_value inputs[] = {work.inputs[0], work.inputs[1], values};
    work.attrs.accumulates &= values == work.inputs[2];
    work.attrs.in_place = b->homes[value].owner != value;
    work.inputs = inputs;
    return add_kernel(b, value, &work, value);
}

static dg_status add_host_step(builder *b, dg_value value) {
    const dg_node *node = dg_node_at(b->graph, value);
    b->program->num_foreign += node->op == DG_OP_FOREIGN;
    DG_TRY(begin_step(b, value, node->num_inputs));
    DG_TRY(add_values(b, node->num_inputs, node->inputs));
    for (dg_value next = value + 1;
         next < b->graph->nodes.count && dg_node_at(b->graph, next)->op == DG_OP_RESULT; next++)
        DG_TRY(add_values(b, 1, &next));
    return DG_OK;
}

static dg_status add_steps(builder *b, dg_value value) {
    const dg_node *node = dg_node_at(b->graph, value);
    if (b->homes[value].done)
        return DG_OK;
    if (may_be_undone(b, value))
        DG_TRY(add_keeping(b, value));
    switch (node->op) {
    case DG_OP_UPDATE:
        if (b->homes[value].owner == value)
            DG_TRY(add_copy(b, value, node->inputs[0], value, &node->layout));
        return add_write(b, value, node->inputs[1]);
    case DG_OP_PUT:
        return add_write(b, value, node->inputs[2]);
    case DG_OP_STORE:
        return add_copy(b, value, node->inputs[1], node->inputs[0], &node->view);
    case DG_OP_FOREIGN:
    case DG_OP_CHECK:
        return add_host_step(b, value);
    default:
        return dg_ops[node->op].family == DG_FAMILY_STRUCTURE ? DG_OK : add_kernel(b, value, node, value);
    }
}

/* ---- What only a device needs ---- */

/* A held result is released at its last use if that is in the graph that makes it. The others last for as
 * long as the run or the capture: outputs, those that a later graph or a host step reads, and an undo's
 * indices. */
static dg_status mark_releases(const builder *b) {
    const dg_program *program = b->program;
    struct {
        int64_t segment; /* where it is made, from 1 */
        dg_operand *last_use;
    } *held = dg_zeroed(program->num_held, sizeof *held);
    if (!held)
        return DG_OUT_OF_MEMORY(b->error);
    for (int64_t i = 0, segment = 1; i < program->steps.count; i++) {
        const dg_program_step *step = &program->steps.items[i];
        if (i == program->run_length || needs_host(b->graph, dg_node_at(b->graph, step->node)))
            segment++;
        for (int j = 0; j < step->num_operands; j++) {
            dg_operand *operand = &program->operands.items[step->first_operand + j];
            if (operand->space != DG_IN_HELD)
                continue;
            if (!held[operand->index].segment)
                held[operand->index].segment = segment;
            held[operand->index].last_use = held[operand->index].segment == segment ? operand : NULL;
        }
    }
    for (int64_t i = 0; i < program->outputs.count; i++)
        if (program->outputs.items[i].held >= 0)
            held[program->outputs.items[i].held].last_use = NULL;
    for (int64_t i = 0; i < program->num_held; i++)
        if (held[i].last_use)
            held[i].last_use->releases = true;
    free(held);
    return DG_OK;
}

static dg_status upload_constants(const builder *b) {
    const dg_backend *device = b->graph->backend;
    dg_program *program = b->program;
    DG_TRY(device->alloc(device, program->constant_bytes, &program->constants, b->error));
    char *packed = dg_zeroed(program->constant_bytes, 1);
    if (!packed)
        return DG_OUT_OF_MEMORY(b->error);
    for (dg_value value = 0; value < b->graph->nodes.count; value++) {
        const dg_node *node = dg_node_at(b->graph, value);
        if (node->op == DG_OP_CONSTANT)
            memcpy(packed + b->nodes[value].buffer.offset, node->constant->data,
                   (size_t)dg_bytes(&node->layout));
    }
    const dg_run_of_bytes run = {program->constants->data, packed, program->constant_bytes};
    const dg_status status = device->upload(device, run, b->error);
    free(packed);
    return status == DG_OK ? device->publish(program->constants, b->error) : status;
}

static dg_status move_to_device(const builder *b) {
    DG_TRY(mark_releases(b));
    const dg_backend *device = b->graph->backend;
    DG_TRY(device->load(device, b->program->kernels.count, b->program->kernels.items, b->error));
    if (b->program->constant_bytes > 0)
        DG_TRY(upload_constants(b));
    b->program->captures = dg_captures_new();
    return b->program->captures ? DG_OK : DG_OUT_OF_MEMORY(b->error);
}

static dg_status lower(builder *b) {
    dg_program *program = b->program;
    const dg_backend *device = b->graph->backend;
    if (!dg_is_host(device))
        device->make_room(device, DG_HEADROOM);
    DG_TRY(assign_buffers(b));
    DG_TRY(dg_find_arguments(program, b->regions, b->error));
    mark_copied_arguments(b);
    bool is_stoppable = true;
    for (dg_value value = 0; value < b->graph->nodes.count; value++) {
        is_stoppable &= !writes_for_good(b, value);
        DG_TRY(add_steps(b, value));
        program->stoppable = is_stoppable ? program->steps.count : program->stoppable;
    }
    program->run_length = program->steps.count;
    for (dg_value value = (dg_value)b->graph->nodes.count - 1; value >= 0; value--)
        if (may_be_undone(b, value))
            DG_TRY(add_write(b, value, replaced_by(b, value)));
    DG_TRY(dg_plan_memory(b->lifetimes.items, b->lifetimes.count, device->alignment, &program->arena_bytes,
                          b->error));
    for (int64_t i = 0; i < program->operands.count && b->lifetimes.count > 0; i++) {
        dg_operand *operand = &program->operands.items[i];
        if (operand->space == DG_IN_ARENA)
            operand->offset += b->lifetimes.items[operand->index].offset;
    }
    DG_TRY(dg_place_anchors(program, b->num_inputs, b->error));
    return dg_is_host(device) ? DG_OK : move_to_device(b);
}

dg_status dg_program_build(dg_graph *graph, const dg_region *regions, dg_program *program, dg_error *error) {
    program->graph = *graph;
    *graph = (dg_graph){.backend = graph->backend};
    DG_TRY(dg_optimize(&program->graph, error));
    const int64_t values = VALUES_PER_NODE * program->graph.nodes.count;
    const int most_operands = dg_most_operands(&program->graph) + 1;
    builder b = {.program = program,
                 .graph = &program->graph,
                 .regions = regions,
                 .nodes = dg_zeroed(values, sizeof(placement)),
                 .homes = dg_zeroed(values, sizeof(dg_home)),
                 .input_layouts = dg_zeroed(most_operands, sizeof(dg_layout)),
                 .aligned = dg_zeroed(most_operands, sizeof(bool)),
                 .error = error};
    const dg_status status =
        b.nodes && b.homes && b.input_layouts && b.aligned ? lower(&b) : DG_OUT_OF_MEMORY(error);
    free(b.nodes);
    free(b.homes);
    free(b.lifetimes.items);
    free(b.input_layouts);
    free(b.aligned);
    dg_kernel_table_clear(&b.kernels);
    return status;
}

void dg_program_clear(dg_program *program) {
    dg_captures_free(program->captures);
    for (int64_t i = 0; i < program->kernels.count; i++)
        program->graph.backend->free_kernel(program->kernels.items[i]);
    free(program->kernels.items);
    dg_storage_release(program->constants);
    free(program->steps.items);
    free(program->operands.items);
    free(program->outputs.items);
    free(program->arguments.items);
    free(program->write_backs.items);
    dg_graph_clear(&program->graph);
    memset(program, 0, sizeof *program);
}
