/* A bad offset, length, page id or mask, and the form in which a kernel leaves one for the host. */
#ifndef MATH_FAULT_H
#define MATH_FAULT_H

#include "math/sequence.h"

enum {
    FAULT_NONE,
    FAULT_CU_SEQLENS_Q,
    FAULT_SEQLENS_Q,
    FAULT_CU_SEQLENS_KV,
    FAULT_SEQLENS_KV,
    FAULT_PAGE_TABLE,
    FAULT_MASK_SIZE,    /* the value is a length: of the keys if the slot is 1, and else of the queries */
    FAULT_MASK_BITMAPS, /* the value counts the partial cells */
    FAULT_ARGUMENTS
};

/* Where a value lies in its array, and what it may be. */
typedef struct {
    int index, slot, least, most;
} FaultPlace;

typedef struct {
    int argument, value;
    FaultPlace place;
} Fault;

/* A NaN in every float format. */
#define SPOILT_BITS 0xffffffffu

/* The first of the offsets, then of the used lengths, of the queries and then of the keys. */
INLINE Fault first_length_fault(const Lengths *queries, const Lengths *keys, int batch) {
    NO_UNROLL for (int argument = FAULT_CU_SEQLENS_Q; argument <= FAULT_SEQLENS_KV; argument++) {
        Lengths side = argument <= FAULT_SEQLENS_Q ? *queries : *keys;
        int of_offsets = argument == FAULT_CU_SEQLENS_Q || argument == FAULT_CU_SEQLENS_KV;
        const int *values = of_offsets ? side.offsets : side.used;
        NO_UNROLL for (int b = 0; values && b < batch + of_offsets; b++) {
            int least = of_offsets && b > 0 ? values[b - 1] : 0;
            int most = of_offsets || !side.offsets ? side.tokens : side.offsets[b + 1] - side.offsets[b];
            Fault fault = {argument, values[b], {b, 0, least, most}};
            if (fault.value < least || fault.value > most) return fault;
        }
    }
    Fault none = {FAULT_NONE, 0, {0, 0, 0, 0}};
    return none;
}

/* It lies in host memory, where a GPU may have no atomics. One thread of a bad call writes the place and then the
 * headline, unless a headline is waiting; the host takes it by setting it to 0. A headline is one word, so it is never
 * torn. It holds the argument, the value and a check of the place, which calls on two streams may write at once. */
typedef struct {
    u64 headline;
    FaultPlace place;
} Mailbox;

#define HEADLINE_ARGUMENT_SHIFT 61

INLINE u64 fault_headline(Fault fault) {
    const u64 odd = 0x9e3779b97f4a7c15ull;
    u64 check = ((u64)(u32)fault.place.index << 32 | (u32)fault.place.slot) * odd;
    check = ((check ^ check >> 32) + ((u64)(u32)fault.place.least << 32 | (u32)fault.place.most)) * odd;
    return (u64)fault.argument << HEADLINE_ARGUMENT_SHIFT | check >> 35 << 32 | (u32)fault.value;
}

#endif
