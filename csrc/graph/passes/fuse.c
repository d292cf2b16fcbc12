/* Joins elementwise ops into chains, and puts a chain behind the matmul, convolution or norm that feeds it.
 *
 * Walking backwards, a node joins a group if all its consumers are in that group and it has the group's
 * shape. So only a group's last node is used from outside, and nothing is computed twice.
 *
 * On a device a launch costs as much as a few ops on a million elements. So up to that size an op whose
 * result is broadcast joins too, such as a batch norm's scale, and is computed for every element. */
#include <stdlib.h>

#include "graph/passes/passes.h"

enum { UNUSED = -1, SHARED = -2 };
/* On a GPU, a broadcast value is computed again for up to this many elements, to save its launch. */
enum { MOST_RECOMPUTED = 1 << 20 };

typedef struct {
    dg_value group; /* the last node of the group that this one is in; until then, of its consumers' group */
    /* The rest counts for a group's last node. */
    dg_value first; /* its elementwise members form a list, in graph order */
    dg_value next;
    dg_value head; /* the op that the chain is an epilogue of, or UNUSED */
    int links;
    int inputs;     /* an upper bound */
    bool is_stored; /* it may be computed in an input, which only a chain with no head can be */
} member;

static bool has_fitting_shape(const dg_graph *graph, const dg_node *node, const dg_layout *shape) {
    return dg_ask_same_shape(&node->layout, shape) ||
           (!dg_is_host(graph->backend) && dg_is_elementwise(node->op) && !dg_ask_is_empty(shape) &&
            dg_ask_has_at_most(shape, MOST_RECOMPUTED));
}

static bool try_to_join(const dg_graph *graph, member *members, dg_value value) {
    const dg_node *node = dg_node_at(graph, value);
    const dg_value last = members[value].group;
    if (last < 0 || !has_fitting_shape(graph, node, &dg_node_at(graph, last)->layout))
        return false;
    member *group = &members[last];
    if ((dg_ops[node->op].flags & DG_EPILOGUE) && group->head == UNUSED && !group->is_stored) {
        group->head = value;
        return true;
    }
    if (!dg_is_elementwise(node->op) || group->links == DG_MAX_LINKS ||
        group->inputs + node->num_inputs - 1 > DG_MAX_CHAIN_INPUTS)
        return false;
    group->links++;
    group->inputs += node->num_inputs - 1;
    members[value].next = group->first;
    group->first = value;
    return true;
}

static void form_groups(const dg_graph *graph, member *members) {
    for (dg_value value = 0; value < graph->nodes.count; value++)
        members[value] =
            (member){UNUSED, value, UNUSED, UNUSED, 1, dg_node_at(graph, value)->num_inputs, false};
    const dg_value last_fallible = dg_last_fallible(graph);
    for (dg_value value = (dg_value)graph->nodes.count - 1; value >= 0; value--) {
        const dg_node *node = dg_node_at(graph, value);
        if (!try_to_join(graph, members, value))
            members[value].group = value;
        if (dg_replaces_input(graph, node) && node->inputs[1] > last_fallible)
            members[node->inputs[1]].is_stored = true;
        const dg_value offer = dg_is_elementwise(node->op) ? members[value].group : SHARED;
        for (int i = 0; i < node->num_inputs; i++) {
            dg_value *group = &members[node->inputs[i]].group;
            *group = *group == UNUSED || *group == offer ? offer : SHARED;
        }
    }
}

static int position_in(const dg_value *values, int count, dg_value value) {
    int i = 0;
    while (i < count && values[i] != value)
        i++;
    return i;
}

/* Fills the chain, and `values` with the old graph's node for each of the chain's inputs and links. */
static void build_chain(const dg_graph *graph, const member *members, dg_value last, dg_chain *chain,
                        dg_value *values) {
    int count = 0;
    if (members[last].head != UNUSED)
        values[count++] = members[last].head;
    for (dg_value value = members[last].first; value != UNUSED; value = members[value].next) {
        const dg_node *node = dg_node_at(graph, value);
        for (int i = 0; i < node->num_inputs; i++)
            if (members[node->inputs[i]].group != last &&
                position_in(values, count, node->inputs[i]) == count)
                values[count++] = node->inputs[i];
    }
    chain->num_inputs = count;
    for (dg_value value = members[last].first; value != UNUSED; value = members[value].next) {
        const dg_node *node = dg_node_at(graph, value);
        dg_link *link = &chain->links[chain->num_links++];
        *link = (dg_link){.op = (uint8_t)node->op, .dtype = (uint8_t)node->attrs.dtype};
        for (int i = 0; i < node->num_inputs; i++)
            link->args[i] = (uint8_t)position_in(values, count, node->inputs[i]);
        values[count++] = value;
    }
}

static dg_value fuse_node(const dg_rewriter *rewriter, dg_node *node) {
    const member *members = rewriter->context;
    const member *group = &members[rewriter->position];
    if (group->group != rewriter->position)
        return DG_DROPPED;
    if (group->links == 1 && group->head == UNUSED)
        return dg_graph_add(rewriter->to, node);

    dg_chain chain = {0};
    dg_value values[DG_MAX_CHAIN_INPUTS + DG_MAX_LINKS] = {0};
    build_chain(rewriter->from, members, rewriter->position, &chain, values);
    dg_value inputs[DG_MAX_CHAIN_INPUTS + 1]; /* a head has at most two of its own, and stands for one */
    dg_node fused = {.op = DG_OP_FUSED, .inputs = inputs, .layout = node->layout, .chain = &chain};
    if (group->head != UNUSED) {
        const dg_node *head = dg_node_at(rewriter->from, group->head);
        fused.op = head->op;
        fused.attrs = head->attrs;
        for (int i = 0; i < head->num_inputs; i++)
            inputs[fused.num_inputs++] = rewriter->renamed[head->inputs[i]];
    }
    for (int i = 0; i < chain.num_links; i++)
        fused.attrs.asserts |= dg_node_at(rewriter->from, values[chain.num_inputs + i])->attrs.asserts;
    for (int i = group->head != UNUSED; i < chain.num_inputs; i++)
        inputs[fused.num_inputs++] = rewriter->renamed[values[i]];
    return dg_graph_add(rewriter->to, &fused);
}

dg_status dg_fuse(dg_graph *graph, dg_error *error) {
    member *members = dg_zeroed(graph->nodes.count, sizeof *members);
    if (!members)
        return DG_OUT_OF_MEMORY(error);
    form_groups(graph, members);
    const dg_status status = dg_rewrite(graph, fuse_node, members, error);
    free(members);
    return status;
}
