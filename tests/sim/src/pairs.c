/* Pairs of blocks. Both start at once, and each may exit before the other. */
#include "machine.h"

Block *block_of_pair(const char *what, Block *block, u32 rank) {
    if (!machine.launch->pairs) fault("%s needs a launch with clusters of two blocks", what);
    if (block->index % 2 == rank) return block;
    if (!block->peer) fault("%s needs block %u, which has exited", what, block->index ^ 1);
    return block->peer;
}

u32 pair_rank(void) { return machine.launch->pairs ? machine.thread->block->index % 2 : 0; }

static void meet_pair(Warp *warp) {
    Block *blocks[] = {block_of_pair("sync_pair", warp->block, 0), block_of_pair("sync_pair", warp->block, 1)};
    hold(warp, AT_PAIR);
    warp->block->warps_at_pair++;
    if (blocks[0]->warps_at_pair + blocks[1]->warps_at_pair < 2 * warp->block->warp_count) return;
    for (int rank = 0; rank < 2; rank++) {
        blocks[rank]->warps_at_pair = 0;
        for (u32 i = 0; i < blocks[rank]->warp_count; i++) wake(&blocks[rank]->warps[i], FULL_WARP);
    }
    machine.progress++;
}

void sync_pair(void) { warp_instruction(__func__, meet_pair, (Operands){0}); }

static void arrive_at_leader(Warp *warp) {
    require_same_value(warp);
    mbarrier_count_arrival(block_of_pair(warp->instruction, warp->block, 0), warp->lanes[0].operands.value);
}

void mbarrier_arrive_at_leader(u32 barrier) {
    warp_instruction(__func__, arrive_at_leader, (Operands){.value = barrier});
}

static void arrive_at_both(Warp *warp) {
    require_same_value(warp);
    for (u32 rank = 0; rank < 2; rank++)
        mbarrier_count_arrival(block_of_pair(warp->instruction, warp->block, rank), warp->lanes[0].operands.value);
}

void mbarrier_arrive_at_both(u32 barrier) { warp_instruction(__func__, arrive_at_both, (Operands){.value = barrier}); }

void send_to_peer(u32 address, u32 word, u32 barrier) {
    Block *peer = block_of_pair(__func__, machine.thread->block, pair_rank() ^ 1);
    memcpy(shared_for_writing(peer, __func__, address, 4, 4), &word, 4);
    mbarrier_count_arrival(peer, barrier);
    yield();
}
