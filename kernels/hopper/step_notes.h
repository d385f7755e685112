/* Under a mask, only the loader can tell an item's steps. It passes each to the other warps in a note.
 *
 * A step's turn at its tile's sum of dQ then goes by arrival: in the order of keys, a block that every query sees would
 * open every tile, and stall all the others. A CTA works its steps off in the order of its claims, and makes one claim
 * at a time, so it only ever waits for claims that were made earlier. */
#ifndef HOPPER_STEP_NOTES_H
#define HOPPER_STEP_NOTES_H

#include "io/ring.h"
#include "score/cell_mask.h"
#include "work/mask_walk.h"

enum { NOTES = 6 }; /* even, so that a note always has the same one of the two dQ writers */

typedef struct {
    int row, head; /* `head` counts within the group */
    u32 cells[2];  /* of the item's first 64 keys, and of the others */
    u32 turn;
    int is_last; /* of the turns */
} Step;

typedef struct {
    Step steps[NOTES];
    Slot slots[NOTES];
    u32 posted;
} StepNotes;

INLINE void notes_init(StepNotes *notes, u32 readers) {
    slots_init(notes->slots, NOTES, 1, readers);
    notes->posted = 0;
}

INLINE void post_step(StepNotes *notes, Step step) {
    u32 n = notes->posted++;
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
