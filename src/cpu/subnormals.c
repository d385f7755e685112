#include "cpu/subnormals.h"

#include "problem/dtype.h"

typedef uint16_t term __attribute__((may_alias));

static bool is_subnormal(term x) { return (uint16_t)((x & 0x7FFF) - 1) < 0x7F; }

static bool any_subnormal(const term *terms, int count) {
    uint16_t found = 0;
    for (int i = 0; i < count; i++) found |= is_subnormal(terms[i]);
    return found;
}

/* Its value, without the slow arithmetic on a subnormal float. */
static double subnormal_value(term x) { return (x & 0x8000 ? -0x1p-133 : 0x1p-133) * (x & 0x7F); }

static const term *row_of(const float *pairs, int row, ptrdiff_t pitch) { return (const term *)(pairs + row * pitch); }

static void add_term(const rg_product *product, int row, int lane, term subnormal, term other) {
    float *c = product->c + row * product->c_pitch + lane;
    double value = subnormal_value(subnormal) * rg_load(&other, REGARD_BF16, 0);
    *c = (float)(*c + value * (product->keep ? 1 : product->factor));
}

void rg_add_subnormals_of_a(const rg_product *product, int panel) {
    for (int row = 0; row < product->rows; row++) {
        const term *a = row_of(product->a, row, product->a_row_step);
        if (!any_subnormal(a, 2 * product->depth)) continue;
        for (int t = 0; t < 2 * product->depth; t++) {
            if (!is_subnormal(a[t])) continue;
            const term *b = row_of(product->b, t / 2, product->b_pitch) + t % 2;
            for (int lane = 0; lane < panel; lane++, b += 2)
                if (*b & 0x7FFF) add_term(product, row, lane, a[t], *b);
        }
    }
}

void rg_add_subnormals_of_b(const rg_product *product, int panel) {
    for (int t = 0; t < product->depth; t++) {
        const term *b = row_of(product->b, t, product->b_pitch);
        if (!any_subnormal(b, 2 * panel)) continue;
        for (int i = 0; i < 2 * panel; i++)
            for (int row = 0; is_subnormal(b[i]) && row < product->rows; row++) {
                term a = row_of(product->a, row, product->a_row_step)[2 * t + i % 2];
                if (a & 0x7FFF) add_term(product, row, i / 2, b[i], a);
            }
    }
}
