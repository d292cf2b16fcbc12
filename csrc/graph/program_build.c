/* From a placed graph to steps. Every node that is not a view gets a buffer, and temporaries get a lifetime.
 */
#include <stdlib.h>
#include <string.h>

#include "graph/memory_plan.h"
#include "graph/passes/passes.h"
#include "graph/program.h"

typedef struct {
    dg_value owner;    /* the node whose buffer this one lies in */
    dg_value last_use; /* of this node or of a view of it */
    bool assigned;
    dg_operand buffer; /* until memory is planned, the index of an arena buffer is that of its lifetime */
} placement;

typedef struct {
    dg_program *program;
    const dg_graph *graph;
    placement *nodes;
    DG_LIST(dg_lifetime) lifetimes;
    dg_error *error;
} builder;

/* An update works in place if nothing needs its base afterwards, itself included. */
static bool updates_in_place(const builder *b, dg_value value) {
    const dg_node *node = dg_node_at(b->graph, value);
    const dg_value base = node->inputs[0];
    const dg_node *before = dg_node_at(b->graph, base);
    return before->op != DG_OP_VIEW && before->op != DG_OP_INPUT && before->op != DG_OP_CONSTANT &&
           b->nodes[base].last_use == value && dg_graph_root(b->graph, node->inputs[1]) != base &&
           dg_same_strides(&before->layout, &node->layout);
}

static void assign(builder *b, dg_value value, dg_space space, int64_t index) {
    placement *owner = &b->nodes[b->nodes[value].owner];
    owner->assigned = true;
    owner->buffer = (dg_operand){space, index, 0};
}

static dg_status find_owners(builder *b) {
    const dg_graph *graph = b->graph;
    for (dg_value value = 0; value < graph->nodes.count; value++)
        for (int i = 0; i < dg_node_at(graph, value)->num_inputs; i++)
            b->nodes[dg_graph_root(graph, dg_node_at(graph, value)->inputs[i])].last_use = value;
    for (dg_value value = 0; value < graph->nodes.count; value++) {
        const dg_node *node = dg_node_at(graph, value);
        const bool shares =
            node->op == DG_OP_VIEW || (node->op == DG_OP_UPDATE && updates_in_place(b, value));
        b->nodes[value].owner = shares ? b->nodes[node->inputs[0]].owner : value;
        if (node->op == DG_OP_INPUT) {
            assign(b, value, DG_IN_INPUT, node->attrs.index);
        } else if (node->op == DG_OP_CONSTANT) {
            assign(b, value, DG_IN_CONSTANT, value);
            b->program->constant_bytes += node->constant->bytes;
        } else if (node->op == DG_OP_OUTPUT) {
            assign(b, node->inputs[0], DG_IN_OUTPUT, b->program->outputs.count);
            if (!DG_APPEND(b->program->outputs, (dg_program_output){.layout = node->view}))
                return DG_OUT_OF_MEMORY(b->error);
        }
    }
    return DG_OK;
}

static dg_status begin_step(builder *b, dg_value value, int num_inputs) {
    const dg_program_step step = {value, NULL, b->program->operands.count, num_inputs, 0};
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
    *operand = (dg_operand){DG_IN_ARENA, b->lifetimes.count, 0};
    const dg_lifetime lifetime = {.bytes = bytes, .first = b->program->steps.count - 1};
    return DG_APPEND(b->lifetimes, lifetime) ? DG_OK : DG_OUT_OF_MEMORY(b->error);
}

/* Adds the part of the value's buffer that `layout` describes. */
static dg_status add_value(builder *b, dg_value value, const dg_layout *layout) {
    placement *owner = &b->nodes[b->nodes[value].owner];
    if (!owner->assigned)
        DG_TRY(
            new_temporary(b, dg_bytes(&dg_node_at(b->graph, b->nodes[value].owner)->layout), &owner->buffer));
    owner->assigned = true;
    return add_operand(b, (dg_operand){owner->buffer.space, owner->buffer.index,
                                       layout->offset * dg_itemsize(layout->dtype)});
}

static dg_status add_values(builder *b, int count, const dg_value *values) {
    for (int i = 0; i < count; i++)
        DG_TRY(add_value(b, values[i], &dg_node_at(b->graph, values[i])->layout));
    return DG_OK;
}

/* A kernel that computes `work` and writes it into the buffer of `target`. */
static dg_status add_kernel(builder *b, dg_value value, const dg_node *work, dg_value target) {
    if (dg_numel(&work->layout) == 0)
        return DG_OK;
    DG_TRY(begin_step(b, value, work->num_inputs));
    DG_TRY(add_values(b, work->num_inputs, work->inputs));
    DG_TRY(add_value(b, target, &work->layout));
    dg_layout *inputs = dg_graph_layouts(b->graph, work->num_inputs, work->inputs);
    if (!inputs)
        return DG_OUT_OF_MEMORY(b->error);
    dg_kernel **kernel = &b->program->steps.items[b->program->steps.count - 1].kernel;
    const dg_step step = {work->op, work->attrs, work->chain, work->num_inputs, inputs, work->layout};
    const dg_status status = b->graph->backend->prepare(&step, kernel, b->error);
    free(inputs);
    DG_TRY(status);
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
    dg_layout picked;
    switch (node->op) {
    case DG_OP_UPDATE:
        if (b->nodes[value].owner == value)
            DG_TRY(add_copy(b, value, node->inputs[0], value, &node->layout));
        dg_compose(&node->layout, &node->view, &picked);
        return add_copy(b, value, node->inputs[1], value, &picked);
    case DG_OP_STORE:
        return add_copy(b, value, node->inputs[1], node->inputs[0], &node->view);
    case DG_OP_FOREIGN:
    case DG_OP_CHECK:
        return add_host_step(b, value);
    default:
        return dg_ops[node->op].family == DG_FAMILY_STRUCTURE ? DG_OK : add_kernel(b, value, node, value);
    }
}

static dg_status lower(builder *b) {
    dg_program *program = b->program;
    DG_TRY(find_owners(b));
    for (dg_value value = 0; value < b->graph->nodes.count; value++)
        DG_TRY(add_steps(b, value));
    DG_TRY(dg_plan_memory(b->lifetimes.items, b->lifetimes.count, &program->arena_bytes, b->error));
    for (int64_t i = 0; i < program->operands.count && b->lifetimes.count > 0; i++) {
        dg_operand *operand = &program->operands.items[i];
        if (operand->space == DG_IN_ARENA)
            operand->offset += b->lifetimes.items[operand->index].offset;
    }
    program->anchored_bytes = program->arena_bytes;
    for (int64_t i = 0; i < program->outputs.count; i++) {
        program->outputs.items[i].anchor = program->anchored_bytes;
        program->anchored_bytes += dg_round_up(dg_bytes(&program->outputs.items[i].layout), DG_ALIGNMENT);
    }
    return DG_OK;
}

dg_status dg_program_build(dg_graph *graph, dg_program *program, dg_error *error) {
    program->graph = *graph;
    *graph = (dg_graph){.backend = graph->backend};
    DG_TRY(dg_optimize(&program->graph, error));
    builder b = {
        program, &program->graph, dg_zeroed(program->graph.nodes.count, sizeof(placement)), {0}, error};
    const dg_status status = b.nodes ? lower(&b) : DG_OUT_OF_MEMORY(error);
    free(b.nodes);
    free(b.lifetimes.items);
    return status;
}

void dg_program_clear(dg_program *program) {
    for (int64_t i = 0; i < program->steps.count; i++)
        program->graph.backend->free_kernel(program->steps.items[i].kernel);
    free(program->steps.items);
    free(program->operands.items);
    free(program->outputs.items);
    dg_graph_clear(&program->graph);
    memset(program, 0, sizeof *program);
}
