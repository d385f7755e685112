/* A score function on a panel: its values and slopes, and the terms of its arrays' gradients. */
#ifndef RG_CPU_KERNELS_FUNCTION_H
#define RG_CPU_KERNELS_FUNCTION_H

#include "cpu/kernels/softmax.h"
#include "cpu/kernels/strips.h"

/* For the vector from `lane` on, and the keys from `key` on. */
VECTOR_INLINE strips strips_for(rg_scores s, const rg_function_run *run, int lane, int key) {
    int lane_reads = READS_SCORE;
    for (int i = 1; i < LANES; i++)
        lane_reads |=
            (s.head[lane + i] != s.head[lane]) * READS_HEAD | (s.token[lane + i] != s.token[lane]) * READS_QUERY;
    return (strips){run->graph,
                    run->strips,
                    s.token + lane,
                    s.head + lane,
                    run->sequence,
                    s.first_key + key,
                    min_int(s.keys - key, RG_STRIP_KEYS),
                    lane_reads};
}

/* The lanes past the queries are hidden, since the function may give anything there. */
static void apply_function(const rg_scores *scores, const rg_function_run *function) {
    const rg_scores s = *scores;
    const rg_function_run run = *function;
    for (int lane = 0; lane < s.queries; lane += LANES) {
        ints is_query = {0};
        for (int i = 0; i < LANES; i++) is_query[i] = -(lane + i < s.queries);
        for (int first = 0; first < s.keys; first += RG_STRIP_KEYS) {
            const strips part = strips_for(s, &run, lane, first);
            run_strips(&part, score_at(s, first, lane), s.pitch, RG_FOR_VALUE | (run.slopes ? RG_FOR_SLOPE : 0),
                       first == 0);
            strip value = strip_at(&part, run.graph->value), slope = strip_at(&part, run.graph->slope);
            for (int key = 0; key < part.keys; key++) {
                float *score = score_at(s, first + key, lane);
                ptrdiff_t side = side_index(first + key, lane);
                if (run.inputs) vec_store(run.inputs + side, vec_load(score));
                vec_store(score, vec_select(is_query, reals_of(value, key), vec_splat(-INFINITY)));
                if (!run.slopes) continue;
                vec own = reals_of(slope, key);
                vec_store(run.slopes + side, run.has_softcap ? own * vec_load(run.slopes + side) : own);
            }
        }
    }
}

VECTOR_INLINE void add_terms(rg_array_sums to, const i64 elements[LANES], const double addends[LANES], int lanes) {
    if (to.sums) {
        for (int lane = 0; lane < lanes; lane++) to.sums[elements[lane]] += addends[lane];
    } else {
        for (int lane = 0; lane < lanes; lane++) to.in_place[elements[lane]] += (float)addends[lane];
    }
}

/* Terms whose element is the same for all keys, or for all lanes, are summed first. */
static void add_load_terms(const strips *part, const rg_node *load, const float *d_scores, ptrdiff_t pitch, int lanes,
                           rg_array_sums to) {
    const Array *gradient = &part->graph->gradients[load->array];
    strip partial = strip_at(part, load->derivative);
    i64 common[LANES] = {0}, elements[LANES];
    double addends[LANES] = {0};
    add_axes(part, load, gradient, false, 0, common);
    for (int key = 0; key < part->keys; key++) {
        vec outer = vec_load(d_scores + key * pitch), inner = reals_of(partial, key);
        vec product = vec_select((outer != 0.0f) & (inner != 0.0f), outer * inner, (vec){0});
        if (!is_by_key(load)) {
            for (int lane = 0; lane < LANES; lane++) addends[lane] += product[lane];
            continue;
        }
        if (!(load->reads & part->lane_reads)) { /* the lanes past the queries hold 0 */
            quad folded = vec_fold(product);
            elements[0] = common_element(part, load, gradient, key);
            addends[0] = ((double)folded[0] + folded[1]) + ((double)folded[2] + folded[3]);
            add_terms(to, elements, addends, 1);
            continue;
        }
        for (int lane = 0; lane < LANES; lane++) addends[lane] = product[lane];
        memcpy(elements, common, sizeof common);
        add_axes(part, load, gradient, true, key, elements);
        add_terms(to, elements, addends, lanes);
    }
    if (!is_by_key(load)) add_terms(to, common, addends, lanes);
}

static void add_array_gradients(const rg_scores *d_scores, const rg_function_run *run, const rg_array_sums *sums) {
    const rg_scores s = *d_scores;
    const rg_graph *graph = run->graph;
    for (int lane = 0; lane < s.queries; lane += LANES)
        for (int first = 0; first < s.keys; first += RG_STRIP_KEYS) {
            const strips part = strips_for(s, run, lane, first);
            run_strips(&part, run->inputs + side_index(first, lane), PANEL, RG_FOR_ARRAYS, first == 0);
            for (const rg_node *node = graph->nodes; node < graph->nodes + graph->count; node++)
                if (rg_has_terms(node))
                    add_load_terms(&part, node, score_at(s, first, lane), s.pitch, min_int(s.queries - lane, LANES),
                                   sums[node->array]);
        }
}

#endif
