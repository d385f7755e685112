/* The forward's FP8 operands: their place in shared memory, and the instructions that multiply them.
 * operands_16.h has the same names. */
#ifndef HOPPER_OPERANDS_FP8_H
#define HOPPER_OPERANDS_FP8_H

#include "hopper/fp8_carry.h"
#include "hopper/tiles.h"

STATIC_ASSERT(DIM_QK % 64 == 0 && DIM_QK <= 256 && DIM_V % 64 == 0 && DIM_V <= 256, "unsupported head dim");
STATIC_ASSERT(CONSUMERS == 2 || CONSUMERS == 3, "registers are shared out among two or three consumers");
STATIC_ASSERT(BLOCK_N % 32 == 0 && BLOCK_N <= 128, "a product takes 32 keys, and a row's mask must fit in one word");
STATIC_ASSERT(FP8_STAGES(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, QK_FORM) >= 2, "too much shared memory");

#define Q_IN_REGISTERS (QK_FORM == QK_HELD)
#define WIDENS (QK_FORM == QK_WIDE)

enum {
    PING_PONG = 0,
    PRODUCT_K = 32, /* what one wgmma sums over */
    QK_PRODUCTS = DIM_QK / (WIDENS ? 16 : 32),
    KV_ROWS = BLOCK_N,
    Q_STAGES = FP8_Q_STAGES(QK_FORM),
    KV_STAGES = FP8_STAGES(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, QK_FORM),
    Q_BYTES = FP8_QK_BYTES(64, DIM_QK, QK_FORM),
    K_BYTES = FP8_QK_BYTES(BLOCK_N, DIM_QK, QK_FORM),
    V_BYTES = FP8_MATRIX_BYTES(BLOCK_N, DIM_V),
    VT_BYTES = 32 * DIM_V, /* 32 keys of V, transposed: rows of 32 bytes, swizzled */
    PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40
};

typedef Fp8ForwardParams Params;

typedef struct {
    char q[CONSUMERS][Q_STAGES][Q_BYTES];
    char k[KV_STAGES][K_BYTES];
    char v[KV_STAGES][V_BYTES];
    char vt[KV_STAGES][BLOCK_N / 32][VT_BYTES];
#if FP8_CARRY_IS_SHARED(DIM_V)
    NearCarry carries[4 * CONSUMERS];
#endif
    TileQueue queue;
    Slot q_slots[CONSUMERS * Q_STAGES], k_slots[KV_STAGES], v_slots[KV_STAGES], vt_slots[KV_STAGES];
    Slot narrow_k_slots[KV_STAGES]; /* with WIDENS, TMA fills these, and then the converters k_slots */
    float unread[2];                /* see keep_ahead_of_wait */
} Shared;

STATIC_ASSERT(sizeof(Shared) <= FP8_SHARED(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, QK_FORM), "the spec's size is too small");

/* The i-th product of S = Q K^T. Q is in `registers`, or else is the operand `q`. */
INLINE void multiply_qk(float *s, const u32 *registers, u32 q, u32 k, int i) {
    if (WIDENS)
        WGMMA_SS(BLOCK_N, s, i > 0, k_major(q, 64, i), K_MAJOR, k_major(k, BLOCK_N, i), K_MAJOR);
    else if (Q_IN_REGISTERS)
        WGMMA_FP8_RS(BLOCK_N, s, i > 0, &registers[4 * i], k_major(k, BLOCK_N, i));
    else
        WGMMA_FP8_SS(BLOCK_N, s, i > 0, k_major(q, 64, i), k_major(k, BLOCK_N, i));
}

INLINE u32 values_operand(const Shared *shared, u32 stage, u32 skew) {
    return operand_of(shared_address(shared->vt) + stage * BLOCK_N * DIM_V + skew, 1);
}

/* The i-th product of o += P V. The descriptor's high word says: 256 bytes between groups of 8 rows, 32-byte swizzle.
 */
INLINE void multiply_pv(float *o, const u32 *p, u32 v, int i) {
    WGMMA_FP8_RS(DIM_V, o, 1, &p[4 * i], (u64)(256 >> 4 | 3u << 30) << 32 | (v + i * (VT_BYTES >> 4)));
}

#endif
