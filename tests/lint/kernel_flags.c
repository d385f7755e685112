/* Prints the file and the macros of the first and the last variant of each kernel family, a line each. Those two take
 * opposite sides of most #ifs, so linting them covers a kernel. */
#include <stdio.h>

#include "gpu/registry.h"

enum { OLDEST_TARGET = 80, NEWEST_TARGET = 120 };

static void keep_ends(void *context, const rg_variant *variant) {
    rg_variant *ends = context;
    if (!ends[0].family) ends[0] = *variant;
    ends[1] = *variant;
}

static void print_variant(const rg_variant *variant, int target) {
    rg_description d;
    rg_describe_variant(variant, &d);
    printf("%s -DTARGET=%d", d.program.path, target);
    for (int i = 0; i < d.program.constant_count; i++) printf(" -D%s=%d", d.constants[i].macro, d.constants[i].value);
    printf("\n");
}

int main(void) {
    for (const rg_family *const *family = rg_families; *family; family++) {
        rg_variant ends[2] = {0};
        rg_each_variant(*family, keep_ends, ends);
        if (!ends[0].family) return 1;
        print_variant(&ends[0], (*family)->min_target ? (*family)->min_target : OLDEST_TARGET);
        print_variant(&ends[1], (*family)->max_target ? (*family)->max_target : NEWEST_TARGET);
    }
    return 0;
}
