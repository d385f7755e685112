/* The operands are small integers, so every order of summing and way of rounding gives the same result. The product has
 * a whole block and a part of one, two steps of depth, and a different pitch for each matrix. */
#include "cpu/trial.h"

#include "problem/dtype.h"

enum { ROWS = RG_MAX_GRAIN + 19, DEPTH = RG_MAX_GRAIN, A_PITCH = DEPTH + 16, C_PITCH = RG_MAX_PANEL + 1 };

typedef union {
    float pair;
    uint16_t halves[2];
} operand;

static int a_term(int row, int term) { return (row * 7 + term * 3 + row * term) % 31 - 15; }
static int b_term(int term, int lane) { return (term * 5 + lane * 11 + term * lane) % 37 - 18; }

static float pair_of(int first, int second) {
    operand both;
    rg_store(both.halves, REGARD_BF16, 0, first);
    rg_store(both.halves, REGARD_BF16, 1, second);
    return both.pair;
}

/* c holds the product times `factor`, and nothing past its last row. */
static bool holds_product(const float *c, int panel, int factor) {
    for (int row = 0; row <= ROWS; row++)
        for (int lane = 0; lane < panel; lane++) {
            int sum = 0;
            for (int term = 0; row < ROWS && term < 2 * DEPTH; term++) sum += a_term(row, term) * b_term(term, lane);
            if (c[row * C_PITCH + lane] != (float)(sum * factor)) return false;
        }
    return true;
}

bool rg_passes_trial(const rg_bf16_path *path) {
    float a[2 * RG_MAX_GRAIN * A_PITCH] = {0}, b[DEPTH * RG_MAX_PANEL], c[(ROWS + 1) * C_PITCH] = {0};
    float keep[RG_MAX_PANEL];
    for (int t = 0; t < DEPTH; t++) {
        for (int row = 0; row < 2 * RG_MAX_GRAIN; row++)
            a[row * A_PITCH + t] = pair_of(a_term(row, 2 * t), a_term(row, 2 * t + 1));
        for (int lane = 0; lane < RG_MAX_PANEL; lane++)
            b[t * RG_MAX_PANEL + lane] = pair_of(b_term(2 * t, lane), b_term(2 * t + 1, lane));
    }
    for (int lane = 0; lane < RG_MAX_PANEL; lane++) keep[lane] = 3;
    rg_product product = {c, a, b, C_PITCH, A_PITCH, 1, RG_MAX_PANEL, ROWS, DEPTH, .factor = 2};
    if (path->enter) path->enter();
    path->multiply(&product);
    product.keep = keep;
    path->multiply(&product);
    if (path->leave) path->leave();
    return holds_product(c, path->floats->panel, 2 * 3 + 1);
}
