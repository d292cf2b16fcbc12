#include "graph/passes/passes.h"

#include <stdlib.h>

bool dg_has_op(const dg_graph *graph, dg_op op) {
    for (dg_value value = 0; value < graph->nodes.count; value++)
        if (dg_node_at(graph, value)->op == op)
            return true;
    return false;
}

int *dg_count_uses(const dg_graph *graph) {
    int *uses = dg_zeroed(graph->nodes.count, sizeof *uses);
    for (dg_value value = 0; uses && value < graph->nodes.count; value++) {
        const dg_node *node = dg_node_at(graph, value);
        for (int i = 0; i < node->num_inputs; i++)
            uses[node->inputs[i]]++;
    }
    return uses;
}

bool dg_is_reshape(const dg_graph *graph, const dg_node *node) {
    return node->op == DG_OP_VIEW && dg_ask_is_row_major(&node->view) &&
           dg_ask_as_many(&node->view, &dg_node_at(graph, node->inputs[0])->layout);
}

bool dg_is_literal(const dg_graph *graph, dg_value value, double *number) {
    const dg_node *root = dg_node_at(graph, dg_graph_root(graph, value));
    if (root->op != DG_OP_CONSTANT || !root->from_literals || !dg_ask_has_one(&root->layout))
        return false;
    *number = dg_scalar_real(dg_scalar_load(root->layout.dtype, root->constant->data));
    return true;
}

static bool is_fallible(const dg_node *node) {
    bool fails = node->op == DG_OP_CHECK || node->op == DG_OP_FOREIGN || dg_may_fail(node->op, &node->attrs);
    for (int64_t i = 0; node->chain && i < (node->op == DG_OP_BUNDLE ? node->attrs.groups : 1); i++)
        for (const dg_link *link = node->chain[i].links;
             link < node->chain[i].links + node->chain[i].num_links; link++)
            fails |= dg_may_fail(link->op, &(dg_attrs){.dtype = link->dtype});
    return fails;
}

dg_value dg_last_fallible(const dg_graph *graph) {
    dg_value value = (dg_value)graph->nodes.count - 1;
    while (value >= 0 && !is_fallible(dg_node_at(graph, value)))
        value--;
    return value;
}

bool dg_replaces_input(const dg_graph *graph, const dg_node *node) {
    return node->op == DG_OP_STORE &&
           dg_ask_as_many(&node->view, &dg_node_at(graph, node->inputs[0])->layout) &&
           dg_ask_is_dense(&node->view);
}

dg_graph dg_empty_like(const dg_graph *graph) {
    return (dg_graph){
        .backend = graph->backend, .placed = graph->placed, .has_hidden_writes = graph->has_hidden_writes};
}

dg_status dg_rewrite_into(const dg_graph *graph, dg_rule *rule, void *context, dg_graph *result,
                          dg_error *error) {
    dg_graph to = dg_empty_like(graph);
    DG_LIST(dg_value) inputs = {0};
    dg_value *renamed = dg_zeroed(graph->nodes.count, sizeof *renamed);
    dg_rewriter rewriter = {graph, &to, renamed, 0, context};
    dg_status status = renamed && DG_RESERVE(to.nodes, graph->nodes.count) ? DG_OK : DG_OUT_OF_MEMORY(error);
    for (; status == DG_OK && rewriter.position < graph->nodes.count; rewriter.position++) {
        dg_node node = *dg_node_at(graph, rewriter.position);
        if (!DG_RESERVE(inputs, node.num_inputs)) {
            status = DG_OUT_OF_MEMORY(error);
            break;
        }
        for (int i = 0; i < node.num_inputs; i++)
            inputs.items[i] = renamed[node.inputs[i]];
        node.inputs = inputs.items;
        renamed[rewriter.position] = rule(&rewriter, &node);
        if (renamed[rewriter.position] == DG_NO_VALUE) {
            *error = to.error;
            status = error->status;
        }
    }
    free(inputs.items);
    free(renamed);
    if (status == DG_OK)
        *result = to;
    else
        dg_graph_clear(&to);
    return status;
}

dg_status dg_rewrite(dg_graph *graph, dg_rule *rule, void *context, dg_error *error) {
    dg_graph result;
    DG_TRY(dg_rewrite_into(graph, rule, context, &result, error));
    dg_graph_clear(graph);
    *graph = result;
    return DG_OK;
}

static dg_status run_passes(dg_graph *graph, dg_pass *const *passes, dg_error *error) {
    for (; *passes; passes++) {
        DG_TRY((*passes)(graph, error));
        DG_TRY(dg_graph_verify(graph, error));
    }
    return DG_OK;
}

dg_status dg_optimize_values(dg_graph *graph, dg_error *error) {
    return run_passes(graph,
                      (dg_pass *[]){dg_drop_dead, dg_merge_literals, dg_fold_constants, dg_simplify,
                                    dg_merge_common, dg_drop_dead, NULL},
                      error);
}

dg_status dg_place_graph(dg_graph *graph, dg_error *error) {
    /* Norms are found before simplification moves their ops to the far side of views. */
    return run_passes(graph,
                      (dg_pass *[]){dg_drop_dead, dg_merge_literals, dg_fold_constants, dg_find_norms,
                                    dg_simplify, dg_read_weights_uncast, dg_merge_common, dg_drop_dead,
                                    dg_choose_between_halves, dg_sink_checks, dg_choose_layouts, dg_fuse,
                                    NULL},
                      error);
}

dg_status dg_optimize(dg_graph *graph, dg_error *error) {
    if (!graph->placed)
        DG_TRY(dg_place_graph(graph, error));
    return dg_is_host(graph->backend) ? DG_OK : run_passes(graph, (dg_pass *[]){dg_bundle, NULL}, error);
}
