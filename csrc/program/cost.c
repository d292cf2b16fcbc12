/* The arithmetic and the memory traffic that a step stands for, whichever way its kernel goes about it. */
#include "program/program.h"

static double distinct_bytes(const dg_layout *layout) {
    double bytes = (double)dg_itemsize(layout->dtype);
    for (int axis = 0; axis < layout->rank; axis++)
        bytes *= (double)(layout->strides[axis] ? layout->shape[axis] : dg_min(layout->shape[axis], 1));
    return bytes;
}

static double flops_of(const dg_graph *graph, const dg_node *node) {
    const double results = (double)dg_numel(&node->layout);
    const dg_layout *second = node->num_inputs > 1 ? &dg_node_at(graph, node->inputs[1])->layout : NULL;
    if (second && node->op == DG_OP_MATMUL)
        return 2 * results * (double)second->shape[second->rank - 2];
    if (second && dg_ops[node->op].family == DG_FAMILY_CONV) {
        const dg_node *windows = node->op == DG_OP_CONV2D ? node : dg_node_at(graph, node->inputs[0]);
        return 2 * (double)dg_numel(&windows->layout) *
               (double)(second->shape[1] * second->shape[2] * second->shape[3]);
    }
    if (second && node->op == DG_OP_ATTENTION) {
        const int64_t *shape = node->layout.shape;
        return 2 * results / (double)shape[3] * (double)second->shape[2] *
               (double)(second->shape[3] + shape[3]);
    }
    return 0;
}

dg_step_cost dg_cost_of(const dg_program *program, const dg_program_step *step) {
    const dg_graph *graph = &program->graph;
    const dg_node *node = dg_node_at(graph, step->node);
    const bool writes_part = node->op == DG_OP_UPDATE || node->op == DG_OP_STORE;
    if (node->op == DG_OP_PUT)
        return (dg_step_cost){.bytes = 2 * distinct_bytes(&dg_node_at(graph, node->inputs[2])->layout)};
    dg_step_cost cost = {flops_of(graph, node), distinct_bytes(writes_part ? &node->view : &node->layout), 0};
    for (int i = writes_part; i < node->num_inputs; i++) {
        const dg_layout *layout = &dg_node_at(graph, node->inputs[i])->layout;
        const double bytes = distinct_bytes(node->op == DG_OP_GATHER && i == 0 ? &node->layout : layout);
        cost.bytes += bytes;
        if (dg_node_at(graph, dg_graph_root(graph, node->inputs[i]))->op == DG_OP_INPUT)
            cost.input_bytes += bytes;
    }
    return cost;
}
