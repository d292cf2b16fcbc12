/* Plans a chain: the order in which its operands are walked, and the loops that run on each block. */
#include <stdlib.h>
#include <string.h>

#include "cpu/chain_plan.h"

/* Two rows of this length make a block that repays its overhead. */
enum { LONG_ROW = 256 };

typedef struct {
    const dg_loop_set *loops;
    dg_dtype head; /* what input 0 stands for */
    int num_operands;
    dg_dtype dtypes[DG_MAX_OPERANDS];
    int rank;
    int64_t shape[DG_MAX_RANK + 2];
    int64_t strides[DG_MAX_OPERANDS][DG_MAX_RANK + 2]; /* in elements */
    int num_instructions;
    dg_instruction instructions[DG_MAX_INSTRUCTIONS];
} planner;

/* ---- The walk ---- */

/* Adds an axis inside the ones so far, or joins it to the last if `may_join` and every operand agrees. */
static void add_axis(planner *p, int64_t size, const int64_t *strides, bool may_join) {
    for (int i = 0; may_join && i < p->num_operands; i++)
        may_join = p->strides[i][p->rank - 1] == strides[i] * size;
    if (may_join)
        p->shape[p->rank - 1] *= size;
    else
        p->shape[p->rank++] = size;
    for (int i = 0; i < p->num_operands; i++)
        p->strides[i][p->rank - 1] = strides[i];
}

/* A `width` of 0 leaves the rows as long as they can be. False if they cannot have the width asked for. */
static bool plan_walk(planner *p, const dg_layout *inputs, const dg_layout *output, int64_t width) {
    dg_layout operands[DG_MAX_OPERANDS];
    for (int i = 0; i < p->num_operands; i++) {
        dg_broadcast(i < p->num_operands - 1 ? &inputs[i] : output, output, &operands[i]);
        p->dtypes[i] = operands[i].dtype;
    }
    int order[DG_MAX_RANK];
    dg_stride_order(output, order);
    int64_t strides[DG_MAX_OPERANDS] = {0};
    add_axis(p, 1, strides, false);
    int64_t inside = dg_numel(output);
    for (int i = 0; i < output->rank; i++) {
        const int64_t size = output->shape[order[i]];
        if (size == 1)
            continue;
        for (int j = 0; j < p->num_operands; j++)
            strides[j] = operands[j].strides[order[i]];
        add_axis(p, size, strides, p->rank > 1 && inside != width);
        inside /= size;
    }
    if (p->rank == 1 || width == 1)
        add_axis(p, 1, strides, false);
    return width == 0 || p->shape[p->rank - 1] == width;
}

static void swap_axes(planner *p, int first, int second) {
    for (int i = 0; i <= p->num_operands; i++) {
        int64_t *values = i < p->num_operands ? p->strides[i] : p->shape;
        const int64_t moved = values[first];
        values[first] = values[second];
        values[second] = moved;
    }
}

/* If an input is contiguous along some outer axis, makes that the axis of rows, so that each block reads
 * whole cache lines of it. Returns whether there was one. */
static bool favour_transposed_input(planner *p) {
    const int rows = p->rank - 2;
    for (int i = 0; i < p->num_operands; i++) {
        for (int axis = 1; axis <= rows && p->strides[i][rows + 1] > 1; axis++) {
            if (p->strides[i][axis] != 1)
                continue;
            swap_axes(p, axis, rows);
            return true;
        }
    }
    return false;
}

/* A block spans the last two axes, and one of size 2, as a rotary embedding has, would leave it nearly empty.
 * Moves such an axis just outside them. */
static void move_pair_outward(planner *p) {
    const int last = p->rank - 1;
    const bool rows_are_pairs = last >= 2 && p->shape[last] == 2;
    if (!rows_are_pairs && !(last >= 3 && p->shape[last - 1] == 2 && p->shape[last] < LONG_ROW))
        return;
    for (int axis = rows_are_pairs ? last : last - 1; axis > dg_max(1, last - 2); axis--)
        swap_axes(p, axis, axis - 1);
}

/* ---- The instructions ---- */

static dg_class class_of(dg_dtype dtype) {
    dtype = dg_computed_in(dtype);
    return dtype == DG_INT64 ? DG_CLASS_INT64 : dtype == DG_FLOAT32 ? DG_CLASS_FLOAT : DG_CLASS_DOUBLE;
}

static bool is_one_row(const planner *p, int value) {
    if (value < p->num_operands)
        return p->strides[value][p->rank - 2] == 0;
    return p->instructions[value - p->num_operands].one_row;
}

/* Whether the op loops can use an operand where it lies. */
static bool is_direct(const planner *p, int operand) {
    const int last = p->rank - 1;
    return dg_computed_in(p->dtypes[operand]) == p->dtypes[operand] &&
           (p->strides[operand][last] == 1 || p->shape[last] == 1);
}

/* Returns the number of the result. */
static int emit(planner *p, dg_loop *loop, dg_dtype result, int a, int b, int c) {
    p->instructions[p->num_instructions] = (dg_instruction){
        .loop = loop,
        .sources = {(uint8_t)a, (uint8_t)b, (uint8_t)c},
        .itemsize = (uint8_t)dg_itemsize(dg_computed_in(result)),
        .one_row = is_one_row(p, a) && is_one_row(p, b) && is_one_row(p, c),
    };
    return p->num_operands + p->num_instructions++;
}

static int emit_unary(planner *p, dg_loop *loop, dg_dtype result, int source) {
    return emit(p, loop, result, source, source, source);
}

/* Brings a result from its class back to the values that its dtype can hold. */
static int narrow(planner *p, int value, dg_dtype dtype) {
    if (dg_computed_in(dtype) == dtype)
        return value;
    return emit_unary(p, dg_is_half(dtype) ? p->loops->round_to[dtype] : p->loops->load[DG_INT64][dtype],
                      dtype, value);
}

/* Converts a value of dtype `from` to what the link needs, with contiguous rows. */
static int convert(planner *p, int value, dg_dtype from, const dg_link *link) {
    const dg_dtype to = link->dtype;
    const bool stays_wide = dg_link_operand(link, from) != to;
    const dg_dtype target = !dg_is_half(to) ? to : stays_wide || from != DG_FLOAT64 ? DG_FLOAT32 : DG_FLOAT16;
    const bool in_memory = value < p->num_operands;
    const bool unchanged =
        class_of(from) == class_of(to) && (dg_promote(from, to) == to || target == DG_FLOAT32);
    if (!unchanged || (in_memory && !is_direct(p, value)))
        value = emit_unary(p, p->loops->load[in_memory ? from : dg_computed_in(from)][target], to, value);
    return dg_is_half(to) && from != to && !stays_wide ? narrow(p, value, to) : value;
}

static int count_uses(const dg_chain *chain, int value) {
    int uses = 0;
    for (int i = 0; i < chain->num_links; i++)
        for (int j = 0; j < dg_ops[chain->links[i].op].arity; j++)
            uses += chain->links[i].args[j] == value;
    return uses;
}

/* Whether link `i` is a product that only the next link, a sum, uses: one pass then does both. */
static bool feeds_next_sum(const dg_chain *chain, int i) {
    if (i + 1 >= chain->num_links)
        return false;
    const dg_link *product = &chain->links[i];
    const dg_link *sum = product + 1;
    const int value = chain->num_inputs + i;
    return product->op == DG_OP_MUL && sum->op == DG_OP_ADD && product->dtype == DG_FLOAT32 &&
           sum->dtype == DG_FLOAT32 && (sum->args[0] == value || sum->args[1] == value) &&
           count_uses(chain, value) == 1;
}

/* Whether link `i` is a float that only the next link uses, and that one is cheap enough to join it. */
static bool feeds_cheap_op(const dg_chain *chain, int i) {
    const dg_link *next = &chain->links[i + 1];
    const int value = chain->num_inputs + i;
    return i + 1 < chain->num_links && (dg_ops[next->op].flags & DG_CHEAP) && next->dtype == DG_FLOAT32 &&
           next->args[0] == value && count_uses(chain, value) == 1;
}

static bool is_last_cast_to_byte(const dg_chain *chain, int i, const dg_dtype *dtypes) {
    const dg_link *link = &chain->links[i];
    return i == chain->num_links - 1 && link->op == DG_OP_CAST &&
           (link->dtype == DG_INT8 || link->dtype == DG_UINT8) &&
           class_of(dtypes[link->args[0]]) == DG_CLASS_FLOAT;
}

static void emit_chain(planner *p, const dg_chain *chain) {
    int values[DG_MAX_CHAIN_INPUTS + DG_MAX_LINKS] = {0};
    dg_dtype dtypes[DG_MAX_CHAIN_INPUTS + DG_MAX_LINKS] = {0};
    for (int i = 0; i < chain->num_inputs; i++) {
        values[i] = i;
        dtypes[i] = p->dtypes[i];
    }
    if (p->head != dtypes[0]) {
        values[0] = convert(p, 0, dtypes[0], &(dg_link){.op = DG_OP_CAST, .dtype = (uint8_t)p->head});
        dtypes[0] = p->head;
    }
    int result = 0;
    for (int i = 0; i < chain->num_links; i++) {
        dg_link link = chain->links[i];
        int arity = dg_ops[link.op].arity;
        dg_loop *loop = p->loops->ops[link.op][class_of(link.dtype)];
        if (feeds_next_sum(chain, i)) {
            const uint8_t *terms = chain->links[i + 1].args;
            link.args[arity++] = terms[terms[0] == chain->num_inputs + i];
            i++;
            loop = p->loops->scaled[feeds_cheap_op(chain, i) ? chain->links[++i].op : DG_OP_CAST];
        }
        if (is_last_cast_to_byte(chain, i, dtypes)) {
            const dg_link widening = {.op = DG_OP_CAST, .dtype = DG_FLOAT32};
            const int floats = convert(p, values[link.args[0]], dtypes[link.args[0]], &widening);
            emit_unary(p, p->loops->store_float_as_byte, link.dtype, floats);
            return;
        }
        int sources[3] = {0};
        for (int j = 0; j < 3; j++)
            sources[j] =
                j < arity ? convert(p, values[link.args[j]], dtypes[link.args[j]], &link) : sources[0];
        const dg_dtype dtype = dg_link_result(&link);
        result = sources[0];
        if (link.op != DG_OP_CAST) {
            result = emit(p, loop, dtype, sources[0], sources[1], sources[2]);
            p->instructions[p->num_instructions - 1].divides =
                dg_may_fail(link.op, &(dg_attrs){.dtype = link.dtype});
            /* The store narrows the last result anyway. */
            if (!(dg_ops[link.op].flags & DG_COMPARES) && i < chain->num_links - 1)
                result = narrow(p, result, dtype);
        }
        values[chain->num_inputs + i] = result;
        dtypes[chain->num_inputs + i] = dtype;
    }
    const int output = p->num_operands - 1;
    if (result != output + p->num_instructions || !p->num_instructions || !is_direct(p, output))
        emit_unary(p, p->loops->store[p->dtypes[output]], p->dtypes[output], result);
}

/* Gives each result a register that no live value holds, and returns how many that takes. */
static int assign_registers(planner *p) {
    int last_use[DG_MAX_OPERANDS + DG_MAX_INSTRUCTIONS] = {0};
    for (int i = 0; i < p->num_instructions; i++)
        for (int j = 0; j < 3; j++)
            last_use[p->instructions[i].sources[j]] = i;
    int busy_until[DG_MAX_INSTRUCTIONS];
    int count = 0;
    for (int i = 0; i < p->num_instructions - 1; i++) {
        int reg = 0;
        while (reg < count && busy_until[reg] >= i)
            reg++;
        count = (int)dg_max(count, reg + 1);
        busy_until[reg] = last_use[p->num_operands + i];
        p->instructions[i].reg = (uint8_t)reg;
    }
    return count;
}

static dg_chain_plan *finish(planner *p, const dg_chain *chain, bool transposed) {
    const dg_dtype dtype = p->dtypes[p->num_operands - 1];
    const bool only_copies = chain->num_links == 1 && chain->links[0].op == DG_OP_CAST &&
                             p->dtypes[0] == dtype && p->head == dtype;
    if (only_copies || dg_kind_of(dtype) == DG_OPAQUE)
        emit_unary(p, p->loops->copy[dtype], dtype, 0);
    else
        emit_chain(p, chain);
    int64_t widest = 4;
    for (int i = 0; i < p->num_instructions; i++)
        widest = dg_max(widest, p->instructions[i].itemsize);
    p->instructions[p->num_instructions - 1].itemsize = 0;
    p->instructions[p->num_instructions - 1].one_row = false;
    const int registers = assign_registers(p);

    const size_t code_bytes = (size_t)p->num_instructions * sizeof(dg_instruction);
    dg_chain_plan *plan =
        malloc(sizeof *plan + (size_t)p->num_operands * sizeof plan->strides[0] + code_bytes);
    if (!plan)
        return NULL;
    plan->num_operands = p->num_operands;
    plan->first_itemsize = dg_itemsize(p->dtypes[0]);
    plan->output_itemsize = dg_itemsize(dtype);
    plan->rank = p->rank;
    for (int axis = 0; axis < p->rank; axis++) {
        plan->shape[axis] = p->shape[axis];
        for (int i = 0; i < p->num_operands; i++)
            plan->strides[i][axis] = p->strides[i][axis] * dg_itemsize(p->dtypes[i]);
    }
    plan->register_bytes = dg_min(4096, DG_REGISTER_FILE_BYTES / dg_max(registers, 1) & -DG_ALIGNMENT);
    plan->block_elements = plan->register_bytes / widest;
    plan->block_columns = transposed ? dg_min(32, plan->block_elements) : plan->block_elements;
    plan->num_instructions = p->num_instructions;
    plan->instructions = (dg_instruction *)plan->strides[p->num_operands];
    memcpy(plan->instructions, p->instructions, code_bytes);
    return plan;
}

dg_chain_plan *dg_epilogue_prepare(const dg_chain *chain, const dg_layout *inputs, const dg_layout *output,
                                   dg_dtype head, int64_t width, bool *fits) {
    planner p = {.loops = dg_cpu_loops(), .head = head, .num_operands = chain->num_inputs + 1};
    *fits = plan_walk(&p, inputs, output, width);
    if (!*fits)
        return NULL;
    const bool transposed = width == 0 && favour_transposed_input(&p);
    if (width == 0 && !transposed)
        move_pair_outward(&p);
    return finish(&p, chain, transposed);
}

dg_chain_plan *dg_chain_prepare(const dg_chain *chain, const dg_layout *inputs, const dg_layout *output) {
    bool fits = false;
    return dg_epilogue_prepare(chain, inputs, output, inputs[0].dtype, 0, &fits);
}

dg_chain_plan *dg_copy_prepare(const dg_layout *from, const dg_layout *to) {
    const dg_chain cast = dg_chain_of(DG_OP_CAST, to->dtype);
    return dg_chain_prepare(&cast, from, to);
}
