/* Builds a mask on a GPU. docs/internals/masks.md has the steps. */
#include "mask/warp_copy.h"
#include "mask/warp_place.h"

/* The steps whose items the declared shapes give. */
INLINE void take_item(const BuildParams *p, i64 item) {
    if (p->step == STEP_COPY)
        copy_runs(p, item);
    else if (p->step == STEP_PACK)
        pack_words(p, item);
    else if (p->step == STEP_SORT)
        sort_lists(p, item);
    else
        place_item(p, item);
}

INLINE void store_head_piece(const BuildParams *p) {
    u64 *words = (u64 *)p->mask.head + (i64)p->which * HEAD_PIECE_WORDS;
    NO_UNROLL for (int word = 32 * (int)cta_index() + own_lane(); word < p->items; word += 32 * (int)cta_count()) {
        words[word] = p->with.piece[word];
    }
}

KERNEL(regard_build_mask_step, 32, BUILD_CTAS_AN_SM, BuildParams) {
    const BuildParams *p = &params;
    wait_for_previous_kernel();
    let_next_kernel_start();
    switch (p->step) {
    case STEP_HEAD: store_head_piece(p); break;
    case STEP_GUESS_PATCHES: guess_patches(p); break;
    case STEP_GUESS_CELLS: guess_records(p); break;
    case STEP_SETTLE: settle_cells(p); break;
    case STEP_FILL: fill_bitmaps(p); break;
    default: NO_UNROLL for (i64 item = cta_index(); item < p->items; item += cta_count()) take_item(p, item); break;
    }
}
