/* Every step of a build, and a read of its bitmaps by keep_scores, for NVRTC to compile. Nothing runs it. */
#include "mask/build.h"
#include "score/mask.h"

typedef struct {
    BuiltMask mask;
    GivenArray given;
    float *scores;
    int step;
} StepParams;

KERNEL(steps, 128, 1, StepParams) {
    const BuiltMask mask = params.mask;
    const GivenArray given = params.given;
    int step = params.step;
    Value values[MOST_NODES * 2];
    Bounds bounds[MOST_NODES];
    MaskScratch scratch = {{values, 2}, bounds};
    i64 item = (i64)cta_index() * 128 + thread_index();
    if (step == 0) copy_group(&mask.head->source, 0, &given, item);
    if (step == 1) pack_row(mask.head, &given, item);
    if (step == 2) sort_blocks(&mask.head->source, item);
    if (step == 3) classify_patch(&mask, item, scratch);
    if (step == 4) count_stripe(&mask, item);
    if (step == 5) count_line(&mask, item);
    if (step == 6) place_lines(&mask);
    if (step == 7) fill_line(&mask, item, scratch.strips);
    if (step == 8) {
        const u16 *quarters = (const u16 *)(mask.bitmaps + item / 4);
        keep_scores(params.scores, CELL, 0, quarters[item % 4], MINUS_INFINITY);
    }
}
