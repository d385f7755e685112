/* A score function at one pair. What depends on the score stays in double. Any other F32 node is rounded as in torch,
 * since a floor or a comparison may follow it. */
#include "function/evaluate.h"
#include "reference/reference.h"

static void gather_arguments(const rg_ref *ref, const rg_node *node, rg_number args[ARRAY_RANK]) {
    for (int i = 0; i < ARRAY_RANK; i++) args[i] = ref->values[node->args[i]];
}

double rg_ref_apply_function(const rg_ref *ref, const rg_ref_row *row, int64_t key, double score) {
    const int64_t at[INDICES] = {row->sequence->index, row->head, row->index, key};
    const rg_graph *graph = &ref->score;
    ref->values[RG_SCORE_NODE].real = score;
    for (int i = RG_SCORE_NODE + 1; i < graph->count; i++) {
        const rg_node *node = &graph->nodes[i];
        rg_number args[ARRAY_RANK], *value = &ref->values[i];
        gather_arguments(ref, node, args);
        *value = node->op < INDICES ? (rg_number){at[node->op]} : rg_evaluate(graph, node, args);
        if (node->type == REGARD_F32 && !(node->reads & READS_SCORE)) value->real = (float)value->real;
    }
    return ref->values[graph->value].real;
}

void rg_ref_add_array_gradients(const rg_ref *ref, double d_result) {
    const rg_graph *graph = &ref->score;
    for (const rg_node *node = graph->nodes; node < graph->nodes + graph->count; node++) {
        if (!rg_has_terms(node)) continue;
        rg_number indices[ARRAY_RANK];
        gather_arguments(ref, node, indices);
        i64 element = rg_element_at(&graph->gradients[node->array], indices);
        ref->d_arrays[node->array][element] += rg_chain(d_result, ref->values[node->derivative].real);
    }
}
