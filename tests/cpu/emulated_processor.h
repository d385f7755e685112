/* For choice.c: a processor with AVX2 claims all that the tests emulate. */
#ifndef TESTS_EMULATED_PROCESSOR_H
#define TESTS_EMULATED_PROCESSOR_H

#include <cpuid.h>
#include <string.h>

#define __builtin_cpu_supports(feature) (strncmp(feature, "avx512", 6) == 0 || __builtin_cpu_supports(feature))

/* Bits 22 and 24 of EDX in leaf 7, subleaf 0, are AMX-BF16 and AMX-TILE. */
static inline int emulated_cpuid(unsigned leaf, unsigned subleaf, unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
    int known = __get_cpuid_count(leaf, subleaf, a, b, c, d);
    if (leaf == 7 && subleaf == 0) *d |= 0x1400000u;
    return known;
}

#define __get_cpuid_count emulated_cpuid

#endif
