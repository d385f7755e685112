/* What the scorers tell the adders, and what a thread that holds columns of the result does about it. So the adders
 * know nothing of items or walks.
 *
 * There is one buffer for an order, and one for the weights that come with it. Two named barriers guard both. */
#ifndef WIDE_ORDERS_H
#define WIDE_ORDERS_H

#include "score/layout.h"
#include "sum/carry.h"
#include "wide/shape.h"

/* An order's kind, and what it has for each row. */
enum {
    ADDS,       /* the factor that rescales the sums first */
    CLOSES_RUN, /* the three of CarryFactors */
    STORES,     /* a RowEnd: the factor, and the two halves of the address */
    ENDS,

    KIND = 3,
    IS_FIRST_RUN = 4,
    IS_LAST_RUN = 8,
    IN_FLOATS = 16
};

/* For a thread's two rows. */
typedef struct {
    u32 kind;
    float rows[2][3];
} Order;

enum { ORDER_GIVEN = 2, ORDER_DONE, OTHER_BARRIERS, ORDER_THREADS = 2 * ROWS + 128 };

/* ---- Making one ---- */

INLINE Order order_of(u32 kind, const float *factors) {
    Order order = {kind, {{factors[0], 0, 0}, {factors[1], 0, 0}}};
    return order;
}

INLINE Order order_to_close(CarryFactors f, int is_first, int is_last) {
    Order order = {(u32)(CLOSES_RUN | (is_first ? IS_FIRST_RUN : 0) | (is_last ? IS_LAST_RUN : 0)),
                   {{f.of_carry[0], f.of_run[0], f.of_rest[0]}, {f.of_carry[1], f.of_run[1], f.of_rest[1]}}};
    return order;
}

INLINE Order order_to_store(const RowEnd *ends, int in_floats) {
    Order order = {(u32)(STORES | (in_floats ? IN_FLOATS : 0)), {{0}}};
    UNROLL for (int r = 0; r < 2; r++) {
        order.rows[r][0] = ends[r].factor;
        order.rows[r][1] = float_of_bits((u32)(u64)ends[r].to);
        order.rows[r][2] = float_of_bits((u32)((u64)ends[r].to >> 32));
    }
    return order;
}

/* ---- Passing it on. `first` is the first row of a strip. ---- */

INLINE u32 order_address(int first, int r) { return shared_at(ORDER_OFFSET + 16 * (u32)row_in_strip(first, r)); }

/* The scorers write the weights between these two. */
INLINE void await_adders(void) { barrier_sync(ORDER_DONE, ORDER_THREADS); }

INLINE void give_order(const Order *order, int first) {
    UNROLL for (int r = 0; r < 2; r++) {
        float four[4] = {order->rows[r][0], order->rows[r][1], order->rows[r][2], float_of_bits(order->kind)};
        shared_store_floats(order_address(first, r), four);
    }
    barrier_arrive(ORDER_GIVEN, ORDER_THREADS);
}

/* One with no weights. */
INLINE void pass_order(const Order *order, int first) {
    await_adders();
    give_order(order, first);
}

INLINE void dismiss_adders(int first) {
    const float none[2] = {0, 0};
    Order order = order_of(ENDS, none);
    pass_order(&order, first);
}

/* The adders are done with the last order, and its weights. */
INLINE void await_order(void) {
    barrier_arrive(ORDER_DONE, ORDER_THREADS);
    barrier_sync(ORDER_GIVEN, ORDER_THREADS);
}

INLINE Order read_order(int first) {
    float four[2][4];
    UNROLL for (int r = 0; r < 2; r++) shared_load_floats(four[r], order_address(first, r));
    Order order = {(u32)warp_uniform((int)bits_of_float(four[0][3])),
                   {{four[0][0], four[0][1], four[0][2]}, {four[1][0], four[1][1], four[1][2]}}};
    return order;
}

/* ---- Obeying it, with an accumulator of a strip's `columns` columns and no product in flight ---- */

/* wgmma's results may be touched only behind a pin. One in every step would make ptxas copy them. */
INLINE void settle(float *sums, int columns) {
    (void)sums, (void)columns;
#if WGMMA
    pin_floats(sums, columns / 2);
#endif
}

INLINE void rescale(float *sums, int columns, const Order *order) {
    if (RESULT != RESULT_O || USUALLY(!warp_any(order->rows[0][0] != 1 || order->rows[1][0] != 1))) return;
    settle(sums, columns);
    UNROLL for (int i = 0; i < columns / 2; i++) sums[i] *= order->rows[i / 2 % 2][0];
}

INLINE u32 pack_result(float low, float high) {
    return MMA_DTYPE == IN_DTYPE ? pack_pair(low, high) : pack_bf16_pair(low, high);
}

/* Neighbours swap pairs first, so that a quad writes whole sectors. `room` columns exist from `to` on. */
INLINE void store_rounded(char *to, i64 stride, int room, const float *sums, int columns, int r, float factor) {
    int lane = (int)(thread_index_anew() % 4), odd = lane % 2, own = (odd ? 8 : 0) + (lane & 2 ? 4 : 0);
    to += own * stride;
    room -= own;
    UNROLL for (int i = 0; i < columns; i += 16) {
        const float *from = &sums[i / 2 + 2 * r];
        u32 left = pack_result(from[0] * factor, from[1] * factor),
            right = pack_result(from[4] * factor, from[5] * factor);
        u32 other = bits_of_float(warp_exchange(float_of_bits(odd ? left : right), 1));
        u32 pairs[2] = {odd ? other : left, odd ? right : other};
        if (!STRIDED) global_store_pair_if(i < room, to + 2L * i, pairs[0], pairs[1]);
        UNROLL for (int j = 0; STRIDED && j < 4; j++) {
            if (i < room) *(u16 *)(to + (i + j) * stride) = (u16)(pairs[j / 2] >> j % 2 * 16);
        }
    }
}

INLINE void store_floats(float *to, int room, const float *sums, int columns, int r, float factor) {
    to += thread_index_anew() % 4 * 2UL;
    UNROLL for (int i = 0; i < columns; i += 8) {
        const float *from = &sums[i / 2 + 2 * r];
        global_store_pair_if(i < room, to + i, bits_of_float(from[0] * factor), bits_of_float(from[1] * factor));
    }
}

INLINE void store_row(const float *sums, int first, int columns, int r, const Order *order, const Call *call) {
    const float *row = order->rows[r];
    char *to = (char *)((u64)bits_of_float(row[2]) << 32 | bits_of_float(row[1]));
    i64 stride = STRIDED ? result_view(call)->dim : 2;
    int room = to ? dim_of(call, HAS_DP ? FOR_S : FOR_DP) - first : 0;
    if (!warp_any(room > 0)) return;
    if (CACHED && order->kind & IN_FLOATS)
        store_floats((float *)to + first, room, sums, columns, r, row[0]);
    else
        store_rounded(to + first * stride, stride, room, sums, columns, r, row[0]);
}

/* The accumulator has the result's columns from `first` on. A loop over its rows would be too long to be unrolled. */
INLINE void store_sums(float *sums, int first, int columns, const Order *order, const Call *call) {
    settle(sums, columns);
    store_row(sums, first, columns, 0, order, call);
    store_row(sums, first, columns, 1, order, call);
}

/* The carry is staged, in less room than carry_add's. `totals` has a piece for each eight columns. */
enum { CARRY_STAGE = 4 };

INLINE void close_sums(float *sums, int columns, const Order *order, Carried *stage, Carried *totals) {
    const float *upper = order->rows[0], *lower = order->rows[1];
    const CarryFactors given = {{upper[0], lower[0]}, {upper[1], lower[1]}, {upper[2], lower[2]}},
                       ones = {{1, 1}, {1, 1}, {1, 1}};
    settle(sums, columns);
    UNROLL for (int i = 0, zero = hidden_zero(); i < columns / 8; i += CARRY_STAGE) {
        carry_in_pieces(stage + zero, totals + zero + i, sums + 4 * i, CARRY_STAGE, RESULT == RESULT_O ? &given : &ones,
                        (order->kind & IS_FIRST_RUN) != 0, (order->kind & IS_LAST_RUN) != 0);
    }
}

#endif
