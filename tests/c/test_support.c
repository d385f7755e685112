/* The tables in docs/reference/support.md are what the paths declare.
 * Run from the repository's root; --rewrite updates it. */
#include <stdio.h>
#include <string.h>

#include "api/route.h"
#include "check.h"
#include "cuda/cuda.h"
#include "problem/words.h"

enum { PAGE_BYTES = 1 << 15, MOST_COLUMNS = 32 };
enum { DEVICE, Q_DTYPES, KV_DTYPES, DIM_QK, DIM_V, LAYOUT, FIRST_FEATURE };

typedef rg_destination column;

static const char file_name[] = "docs/reference/support.md";
static const char begin_mark[] = "<!-- begin generated -->\n", end_mark[] = "<!-- end generated -->\n";
static char page[PAGE_BYTES];

#define APPEND(...) rg_append_format(page, sizeof page, __VA_ARGS__)

/* The path's own rule may ask for a later chip than its engine does. */
static int least_target(const column *of, rg_pass pass) {
    int dtype = __builtin_ctz(of->path->capabilities[pass].q_dtypes);
    rg_facts plain = {.pass = (int32_t)pass, .q_dtype = dtype, .kv_dtype = dtype, .dim_qk = 128, .dim_v = 128};
    const int *target = rg_cuda_targets;
    while (*target && (*target < of->engine->min_target ||
                       (of->path->declines && of->path->declines(&plain, &(rg_device){.target = *target}))))
        target++;
    return *target;
}

static void append_device(const column *of, rg_pass pass) {
    const rg_engine *engine = of->engine;
    int least = least_target(of, pass);
    if (engine->device_type == REGARD_CPU)
        APPEND("CPU%s", engine->only_when_pinned ? ", when pinned or for f64" : "");
    else if (!engine->max_target)
        APPEND("sm_%d and later", least);
    else if (engine->max_target == least)
        APPEND("sm_%d", least);
    else
        APPEND("sm_%d to sm_%d", least, engine->max_target);
    if (engine->caveat) APPEND(", when pinned: %s", engine->caveat);
}

static void append_head_dim(rg_dim_limits can) {
    if (can.most && can.most == can.multiple) {
        APPEND("%d", can.most);
        return;
    }
    if (can.multiple > 1)
        APPEND("multiples of %d", can.multiple);
    else
        APPEND("any");
    if (can.most) APPEND(" up to %d", can.most);
}

static void append_cell(const column *of, rg_pass pass, int row) {
    const rg_capabilities *can = &of->path->capabilities[pass];
    switch (row) {
    case DEVICE: append_device(of, pass); break;
    case Q_DTYPES: rg_append_dtypes(page, sizeof page, can->q_dtypes); break;
    case KV_DTYPES: rg_append_dtypes(page, sizeof page, can->kv_dtypes); break;
    case DIM_QK: append_head_dim(can->dim_qk); break;
    case DIM_V: append_head_dim(can->dim_v); break;
    case LAYOUT: APPEND("%s", can->layout_class == RG_ALIGNED ? "aligned" : "any"); break;
    default: APPEND("%s", can->features >> (row - FIRST_FEATURE) & 1 ? "yes" : "no"); break;
    }
}

static void append_row(const column *columns, rg_pass pass, int row) {
    static const char *const titles[] = {"device", "q", "k and v", "dim_qk", "dim_v", "layout"};
    APPEND("| ");
    if (row < FIRST_FEATURE)
        APPEND("%s", titles[row]);
    else
        rg_append_features(page, sizeof page, 1u << (row - FIRST_FEATURE));
    for (; columns->path; columns++) {
        APPEND(" | ");
        append_cell(columns, pass, row);
    }
    APPEND(" |\n");
}

static void append_table(rg_pass pass, const char *title, uint32_t other_pass_features) {
    column columns[MOST_COLUMNS + 1] = {0};
    int count = 0;
    APPEND("\n## %s\n\n| Path |", title);
    for (const rg_engine *const *engine = rg_engines; *engine; engine++) {
        for (const rg_path *const *path = (*engine)->paths; *path; path++) {
            if (!(*path)->capabilities[pass].q_dtypes || !CHECK(count < MOST_COLUMNS)) continue;
            columns[count++] = (column){*engine, *path};
            APPEND(" `%s`", (*engine)->name);
            if ((*path)->name) APPEND(" %s", (*path)->name);
            APPEND(" |");
        }
    }
    APPEND("\n|---|");
    for (int i = 0; i < count; i++) APPEND("---|");
    APPEND("\n");
    for (int row = 0; row < FIRST_FEATURE + RG_FEATURE_COUNT; row++)
        if (row < FIRST_FEATURE || !(other_pass_features >> (row - FIRST_FEATURE) & 1)) append_row(columns, pass, row);
}

int main(int argc, char **argv) {
    static char old[PAGE_BYTES];
    FILE *file = fopen(file_name, "r");
    CHECK(file && fread(old, 1, sizeof old - 1, file) > 0);
    if (file) (void)fclose(file);
    const char *begin = strstr(old, begin_mark), *end = strstr(old, end_mark);
    if (!CHECK(begin && end)) return check_summary();

    APPEND("%.*s%s", (int)(begin - old), old, begin_mark);
    append_table(RG_FORWARD, "Forward", RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS | RG_D_SINKS | RG_D_ALIBI_SLOPES);
    append_table(RG_BACKWARD, "Backward", RG_PAGED | RG_BATCH_INVARIANT | RG_MAX_LOGIT);
    APPEND("\n%s", end);
    if (argc == 2 && strcmp(argv[1], "--rewrite") == 0) {
        file = fopen(file_name, "w");
        CHECK(file && fputs(page, file) >= 0);
        CHECK(file && fclose(file) == 0);
    } else {
        check_at(__FILE__, __LINE__, strcmp(page, old) == 0, "docs/reference/support.md to match the engines",
                 "a stale table; run build/tests/c/test_support --rewrite");
    }
    return check_summary();
}
