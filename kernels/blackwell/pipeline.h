/* What the warps of a pair of CTAs share: the tiles, shared and tensor memory, and the barriers between them. */
#ifndef BLACKWELL_PIPELINE_H
#define BLACKWELL_PIPELINE_H

#include "blackwell/spec.h"
#include "io/ring.h"
#include "sum/rows_carry.h"
#include "work/walk.h"

STATIC_ASSERT(!K_DIM || TARGET == 107, "only sm_107 has k_dim; other chips give wrong results with it");
STATIC_ASSERT(PRODUCT_K == (K_DIM ? 64 : 32), "a product has a k of 64 with k_dim, and of 32 without");
STATIC_ASSERT(KV_STAGES >= 2, "the KV ring needs two stages");
STATIC_ASSERT(BLACKWELL_SHARED(OUT_DTYPE, KV_STAGES) <= BLACKWELL_SHARED_LIMIT, "too much shared memory");

enum {
    DIM = BLACKWELL_DIM,
    KEYS = BLACKWELL_KEYS,
    RUN_STEPS = RUN_KEYS(KEYS) / KEYS,
    GROUPS = BLACKWELL_GROUPS,
    GROUP_ROWS = BLACKWELL_GROUP_ROWS,
    Q_STAGES = BLACKWELL_Q_STAGES(OUT_DTYPE, KV_STAGES),
    HALF_BYTES = BLACKWELL_STAGE_BYTES / 2, /* a CTA's half of a step's K (64 keys) or V (64 columns) */
    PAIR_WARPS = 2 * GROUP_ROWS / 32        /* of a group */
};

/* ---- Tensor memory, in columns. The groups take turns with S, which is free again once it is in registers. ---- */

enum {
    S_TMEM = 0,
    P_TMEM = S_TMEM + KEYS,              /* KEYS / 4 for each group */
    O_TMEM = P_TMEM + KEYS,              /* DIM for each group */
    TMEM_COLUMNS = O_TMEM + GROUPS * DIM /* all that there are */
};

/* ---- Shared memory ---- */

/* A barrier that the products wait for counts only in the leader. One that they signal counts in both CTAs. */
typedef struct {
    char q[Q_STAGES][GROUPS][GROUP_ROWS * DIM];
    char k[KV_STAGES][HALF_BYTES];
    char v[KV_STAGES][HALF_BYTES];
    char o[BLACKWELL_O_BYTES(OUT_DTYPE)];
    Slot q_slots[Q_STAGES], k_slots[KV_STAGES], v_slots[KV_STAGES];
    Slot p_slots[GROUPS]; /* empty when P V is done, so that o may be touched as well */
    u64 s_full[GROUPS], s_empty;
    u32 tmem; /* the address of the tensor memory */
} Shared;

STATIC_ASSERT(sizeof(Shared) <= BLACKWELL_SHARED(OUT_DTYPE, KV_STAGES), "the spec's size is too small");

INLINE void barriers_init(Shared *shared) {
    slots_init(shared->q_slots, Q_STAGES, 1, 1);
    slots_init(shared->k_slots, KV_STAGES, 1, 1);
    slots_init(shared->v_slots, KV_STAGES, 1, 1);
    slots_init(shared->p_slots, GROUPS, PAIR_WARPS, 1);
    UNROLL for (int group = 0; group < GROUPS; group++) mbarrier_init(shared_address(&shared->s_full[group]), 1);
    mbarrier_init(shared_address(&shared->s_empty), PAIR_WARPS);
    mbarrier_init_fence();
}

/* Takes TMEM over from whoever arrives at the barrier, once its phase of this number is over. Phase -1 always is. */
INLINE void take_tmem(u32 barrier, u32 phase) {
    mbarrier_wait_for_pair(barrier, phase & 1);
    tensor_fence_after_sync();
}

/* A warp hands TMEM to the products. It has waited for its loads and stores of them. */
INLINE void give_tmem(u32 barrier) {
    tensor_fence_before_sync();
    mbarrier_arrive_at_leader(barrier);
}

/* ---- Tiles. Pairs have a static schedule, so each warp works out the same tiles by itself. ---- */

/* Group g has the 256 rows from row + 256 g on, of which the leader has the first 128. */
typedef struct {
    Work work;
    Band band;
    int kv_head;
    int row, key; /* the first of each */
    int steps;
    Range seen[GROUPS]; /* the steps in which a group sees some key */
} Tile;

#define EACH_TICKET(ticket, p)                                                                                         \
    NO_UNROLL for (u32 ticket = cta_index() / 2, tickets = work_tickets(&(p)->list); (ticket) < tickets;               \
                   (ticket) = static_ticket_after(ticket, cta_count() / 2))

INLINE Tile tile_of_ticket(const BlackwellParams *p, u32 ticket) {
    Tile tile;
    tile.work = work_of_ticket(&p->call, &p->list, ticket);
    tile.band = band_of_work(&p->call, &tile.work);
    tile.kv_head = kv_head_of(&p->call, tile.work.head);
    tile.row = tile_of_work(&tile.work, p->first_rows_first) * BLACKWELL_TILE_ROWS;
    tile.key = first_key_of_walk(tile.band, tile.row, 1);
    tile.steps = 0;
    UNROLL for (int group = 0; group < GROUPS; group++) {
        int row = tile.row + 2 * GROUP_ROWS * group;
        Range keys = band_keys(tile.band, row, row + 2 * GROUP_ROWS);
        int sees = row < tile.band.rows && keys.begin < keys.end;
        tile.seen[group].begin = sees ? (keys.begin - tile.key) / KEYS : 0;
        tile.seen[group].end = sees ? divide_up(keys.end - tile.key, KEYS) : 0;
        tile.steps = max_int(tile.steps, tile.seen[group].end);
    }
    return tile;
}

/* This CTA's first row of the group. */
INLINE int first_row(const Tile *tile, int group) { return tile->row + (2 * group + (int)pair_rank()) * GROUP_ROWS; }

#endif
