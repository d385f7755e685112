/* The forward's 16-bit operands: their place in shared memory, and the instructions that multiply them.
 * operands_fp8.h has the same names. */
#ifndef HOPPER_OPERANDS_16_H
#define HOPPER_OPERANDS_16_H

#include "hopper/tiles.h"

STATIC_ASSERT(DIM_QK % 16 == 0 && DIM_QK <= 256 && DIM_V % 16 == 0 && DIM_V <= 256, "unsupported head dim");
STATIC_ASSERT(CONSUMERS == 2 || CONSUMERS == 3, "registers are shared out among two or three consumers");
STATIC_ASSERT(BLOCK_N % 16 == 0 && BLOCK_N <= 128, "a row's mask must fit in one word");
STATIC_ASSERT(FORWARD_KV_ROWS(CONSUMERS, BLOCK_N, SKEW, 0) <= 256, "a TMA box has at most 256 rows");
STATIC_ASSERT(!SKEW || !SCORES, "skew serves no score feature");
STATIC_ASSERT(FORWARD_SHARED(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, SKEW) +
                      STAGED_BIAS * FORWARD_BIAS_BYTES(CONSUMERS, BLOCK_N) <=
                  HOPPER_SHARED_LIMIT,
              "too much shared memory");
STATIC_ASSERT(!STAGED_BIAS || !MASKED, "a staged bias is asked for a block ahead, which a mask does not tell");

#define O_THROUGH_SHARED FORWARD_O_THROUGH_SHARED(DIM_V)

/* Loads for each score need the registers for addresses. Each of three consumers has 132 for wgmma's operands. */
#define Q_IN_REGISTERS                                                                                                 \
    (O_THROUGH_SHARED && !LOADS_FOR_EACH_SCORE && (CONSUMERS == 2 || DIM_QK / 4 + 3 * BLOCK_N / 4 + DIM_V / 2 <= 132))

enum {
    PING_PONG = 1,
    PRODUCT_K = 16, /* what one wgmma sums over */
    QK_PRODUCTS = DIM_QK / 16,
    KV_ROWS = FORWARD_KV_ROWS(CONSUMERS, BLOCK_N, SKEW, 0),
    Q_STAGES = FORWARD_Q_STAGES(DIM_QK, CONSUMERS, SKEW),
    KV_STAGES = FORWARD_KV_STAGES(DIM_QK, SKEW),
    Q_BYTES = MATRIX_BYTES(64, DIM_QK),
    K_BYTES = MATRIX_BYTES(KV_ROWS, DIM_QK),
    V_BYTES = MATRIX_BYTES(KV_ROWS, DIM_V)
};

typedef ForwardParams Params;

typedef struct {
    char q[CONSUMERS][Q_STAGES][Q_BYTES];
#if O_THROUGH_SHARED
    char o[CONSUMERS][MATRIX_BYTES(64, DIM_V)];
#endif
    char k[KV_STAGES][K_BYTES];
    char v[KV_STAGES][V_BYTES];
    float lse[BLOCK_M];
    TileQueue queue;
    WITH_MASK(BlockNote notes[KV_STAGES][CONSUMERS];)
    Slot q_slots[CONSUMERS][Q_STAGES]; /* each tile passes through these, with or without rows */
    Slot k_slots[KV_STAGES], v_slots[KV_STAGES];
    Slot o_slots[CONSUMERS];      /* for o and lse */
    WITH_PAGES(Slot landings[2];) /* of K and of V in FP8 */
    float unread[2];              /* see keep_ahead_of_wait */
} Shared;

STATIC_ASSERT(sizeof(Shared) <= FORWARD_SHARED(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, SKEW),
              "the spec's size is too small");

/* The i-th product of S = Q K^T. Q is in `registers`, or else is the operand `q`. */
INLINE void multiply_qk(float *s, const u32 *registers, u32 q, u32 k, int i) {
    if (Q_IN_REGISTERS)
        WGMMA_RS(BLOCK_N, s, i > 0, &registers[4 * i], k_major(k, KV_ROWS, i), K_MAJOR);
    else
        WGMMA_SS(BLOCK_N, s, i > 0, k_major(q, 64, i), K_MAJOR, k_major(k, KV_ROWS, i), K_MAJOR);
}

INLINE u32 values_operand(const Shared *shared, u32 stage, u32 skew) {
    return operand_of(shared_address(shared->v) + stage * V_BYTES + skew, KV_ROWS);
}

/* The i-th product of o += P V. */
INLINE void multiply_pv(float *o, const u32 *p, u32 v, int i) {
    WGMMA_RS(DIM_V, o, 1, &p[4 * i], mn_major(v, i), MN_MAJOR);
}

#endif
