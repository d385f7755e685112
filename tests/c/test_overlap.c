/* The overlap search against marking every byte, and on views too large for that. */
#include "problem/view.h"

#include "check.h"
#include "problem/operand.h"

enum { TRIALS = 100000, MEMORY_BYTES = 4096 };

static rg_view with_span(rg_view view) {
    view.span = view.element_bytes;
    for (int axis = 0; axis < RG_AXES; axis++)
        view.span += (view.sizes[axis] - 1) * view.strides[axis] * view.element_bytes;
    return view;
}

static rg_view random_view(void) {
    rg_view view = {.element_bytes = 1 << random_below(3)};
    view.address = (uintptr_t)(random_below(40) * view.element_bytes);
    for (int axis = 0; axis < RG_AXES; axis++) {
        view.sizes[axis] = 1 + random_below(random_below(2) ? 2 : 4);
        view.strides[axis] = view.sizes[axis] > 1 ? random_below(random_below(3) ? 40 : 6) : 0;
    }
    return with_span(view);
}

/* Sets the bit `mine` in each byte of the view. Returns the bits that any of them had before. */
static int mark(const rg_view *view, unsigned char *bytes, int mine) {
    int found = 0;
    for (int64_t n = 0; n < view->sizes[0] * view->sizes[1] * view->sizes[2] * view->sizes[3]; n++) {
        int64_t at = (int64_t)view->address, rest = n;
        for (int axis = 0; axis < RG_AXES; rest /= view->sizes[axis++])
            at += rest % view->sizes[axis] * view->strides[axis] * view->element_bytes;
        for (int byte = 0; byte < view->element_bytes; byte++) {
            found |= bytes[at + byte];
            bytes[at + byte] |= (unsigned char)mine;
        }
    }
    return found;
}

static void test_against_marking(void) {
    int shared = 0, interleaved = 0, folded = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        unsigned char bytes[MEMORY_BYTES] = {0};
        rg_view a = random_view(), b = random_view();
        bool itself = mark(&a, bytes, 1), both = mark(&b, bytes, 2) & 1;
        CHECK(rg_view_overlaps_itself(&a) == (itself ? RG_OVERLAPPING : RG_DISJOINT));
        CHECK(rg_views_overlap(&a, &b) == (both ? RG_OVERLAPPING : RG_DISJOINT));
        folded += itself;
        shared += both;
        interleaved += !both && a.address < b.address + (uintptr_t)b.span && b.address < a.address + (uintptr_t)a.span;
    }
    CHECK(shared > TRIALS / 10 && interleaved > TRIALS / 10 && folded > TRIALS / 10 && folded < TRIALS / 2);
}

/* Some heads of a 16-bit [64, 2^20, 48, 128] buffer, from `first` elements into each token. */
static rg_view slice(int64_t first, int64_t heads) {
    const int64_t tokens = 1 << 20, width = (int64_t)48 * 128;
    return with_span((rg_view){.address = (uintptr_t)(4096 + 2 * first),
                               .sizes = {64, tokens, heads, 128},
                               .strides = {tokens * width, width, 128, 1},
                               .element_bytes = 2});
}

static void test_large_views(void) {
    rg_view q = slice(0, 32), k = slice(4096, 8), v = slice(5120, 8), late_v = slice(5121, 8);
    CHECK(rg_views_overlap(&q, &k) == RG_DISJOINT && rg_views_overlap(&v, &k) == RG_DISJOINT);
    CHECK(rg_views_overlap(&q, &v) == RG_DISJOINT && rg_view_overlaps_itself(&q) == RG_DISJOINT);
    CHECK(rg_views_overlap(&late_v, &k) == RG_DISJOINT && rg_views_overlap(&late_v, &q) == RG_OVERLAPPING);

    /* Steps of 4 and 6 from an even and an odd byte never meet, but the search would have to try each. */
    rg_view even =
        with_span((rg_view){.address = 0, .sizes = {1, 1 << 28, 1, 1}, .strides = {0, 4}, .element_bytes = 1});
    rg_view odd =
        with_span((rg_view){.address = 1, .sizes = {1, 1 << 28, 1, 1}, .strides = {0, 6}, .element_bytes = 1});
    CHECK(rg_views_overlap(&even, &odd) == RG_UNDECIDED);
}

static void test_one_view_too_many(void) {
    static const float values[1];
    rg_views views = {0};
    for (int i = 0; i < RG_MOST_VIEWS; i++) CHECK_OK(rg_add_array(&views, "array", values, 4, 1, RG_REQUIRED));
    regard_tensor tensor = regard_bshd((void *)values, REGARD_F32, 1, 1, 1);
    CHECK_FAILS(rg_add_array(&views, "array", values, 4, 1, RG_REQUIRED), REGARD_UNSUPPORTED, "one array too many");
    CHECK_FAILS(rg_add_head_values(&views, "slopes", &(regard_head_values){.data = values}, 1, 1), REGARD_UNSUPPORTED,
                "slopes is one array too many");
    CHECK_FAILS(rg_add_tensor(&views, "q", &tensor, (rg_shape){{1, 1, 1, 1}}, ~0U, RG_REQUIRED), REGARD_UNSUPPORTED,
                "q is one array too many");
    CHECK(views.count == RG_MOST_VIEWS);
}

int main(void) {
    test_against_marking();
    test_large_views();
    test_one_view_too_many();
    return check_summary();
}
