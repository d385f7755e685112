/* Under a mask, only the loader can tell an item's steps. It passes each to the other warps in a note. */
#ifndef HOPPER_STEP_NOTES_H
#define HOPPER_STEP_NOTES_H

#include "io/ring.h"
#include "score/cell_mask.h"
#include "work/mask_walk.h"

enum { NOTES = 8 }; /* even, so that a note always has the same one of the two dQ writers */

typedef struct ALIGNED(16) {
    int row, head; /* `head` counts within the group */
    u32 cells[2];  /* of the item's first 64 keys, and of the others */
} Step;

typedef struct {
    Step steps[NOTES];
    Slot slots[NOTES];
    MaskRecord records[2]; /* the loader's own: those that `cells` come from */
} StepNotes;

INLINE void post_step(StepNotes *notes, u32 n, Step step) {
    await(empty_of(&notes->slots[n % NOTES]), n / NOTES - 1);
    notes->steps[n % NOTES] = step;
    mbarrier_arrive(full_of(&notes->slots[n % NOTES]));
}

/* The CTA's n-th step, for one thread. It must then arrive at note_release_barrier. */
INLINE Step await_step(const StepNotes *notes, u32 n) {
    await(full_of(&notes->slots[n % NOTES]), n / NOTES);
    return notes->steps[n % NOTES];
}

INLINE u32 note_release_barrier(const StepNotes *notes, u32 n) { return empty_of(&notes->slots[n % NOTES]); }

/* The same for a whole warp, with the release. */
INLINE Step take_step(const StepNotes *notes, u32 n) {
    Step step = await_step(notes, n);
    hand_over(note_release_barrier(notes, n));
    return step;
}

#endif
