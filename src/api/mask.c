#include <inttypes.h>
#include <string.h>

#include "gpu/mask/build.h"
#include "mask/read.h"
#include "mask/recipe.h"
#include "problem/error.h"
#include "problem/integers.h"
#include "problem/mask.h"
#include "problem/sized.h"
#include "problem/validate.h"

regard_status regard_mask_size(const regard_mask_args *args, size_t *bytes) {
    if (!bytes) return rg_fail(REGARD_INVALID, "bytes is NULL; it must point to where the size goes");
    rg_recipe recipe;
    rg_views views;
    RG_TRY(rg_read_recipe(args, &recipe, &views));
    *bytes = (size_t)recipe.head.bytes;
    return REGARD_OK;
}

regard_status regard_build_mask(const regard_mask_args *args) {
    rg_recipe recipe;
    rg_views views;
    RG_TRY(rg_read_recipe(args, &recipe, &views));
    RG_TRY(rg_add_mask_memory(&views, &recipe.args.mask, recipe.head.bytes, RG_WRITTEN));
    RG_TRY(rg_check_memory(&recipe.args.run, &views, 0));
    if (recipe.args.device_type == REGARD_CUDA) return rg_build_mask_on_gpu(&recipe);
    rg_build_mask_on_host(&recipe);
    return REGARD_OK;
}

/* ---- Surveys ---- */

static regard_status check_within(const char *name, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "survey.%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, name, value,
                   least, most);
}

/* An axis that fits any call takes any index. */
static int64_t last_index(int64_t size, bool differ) { return (size == 1 && !differ ? REGARD_MAX_SIZE : size) - 1; }

static regard_status read_built_mask(const regard_mask *given, regard_mask *mask) {
    if (!given) return rg_fail(REGARD_INVALID, "mask is NULL; it must point to a struct");
    *mask = *given;
    RG_TRY(rg_read_mask_shape(mask));
    rg_views views = {.count = 0};
    RG_TRY(rg_add_mask_memory(&views, mask, MASK_HEAD_BYTES, RG_REQUIRED));
    RG_TRY(rg_check_memory(&(regard_resources){0}, &views, 0));
    return rg_check_mask_is_built(mask);
}

static regard_status read_survey(const regard_mask *mask, const regard_survey *survey, Band *band) {
    if (survey->reserved) return rg_fail(REGARD_INVALID, "survey.reserved is %d; it must be 0", survey->reserved);
    RG_TRY(check_within("batch", survey->batch, 0, last_index(mask->batch, mask->flags & REGARD_MASK_BY_BATCH)));
    RG_TRY(check_within("head", survey->head, 0, last_index(mask->heads, mask->flags & REGARD_MASK_BY_HEAD)));
    RG_TRY(check_within("seq_q", survey->seq_q, 0, mask->seq_q));
    RG_TRY(check_within("seq_kv", survey->seq_kv, 0, mask->seq_kv));
    if (survey->tiles) RG_TRY(check_within("tile_rows", survey->tile_rows, 1, REGARD_MAX_SIZE));
    if (survey->tiles) RG_TRY(check_within("tile_keys", survey->tile_keys, 1, REGARD_MAX_SIZE));
    regard_problem like = {
        .flags = survey->flags, .window_left = survey->window_left, .window_right = survey->window_right};
    RG_TRY(rg_read_window(&like));
    Window window = {(int)like.window_left, (int)like.window_right, (like.flags & REGARD_TOP_LEFT) != 0};
    *band = band_make(window, (int)survey->seq_q, (int)survey->seq_kv);
    return REGARD_OK;
}

regard_status regard_survey_mask(const regard_mask *mask, regard_survey *survey) {
    regard_mask checked = {0};
    regard_survey result;
    Band band = {0};
    RG_TRY(rg_read_sized("survey", survey, RG_SIZE_THROUGH(regard_survey, computed), sizeof result, &result));
    RG_TRY(read_built_mask(mask, &checked));
    RG_TRY(read_survey(&checked, &result, &band));
    if (result.tiles) {
        int64_t tiles = rg_divide_up(result.seq_q, result.tile_rows) * rg_divide_up(result.seq_kv, result.tile_keys);
        memset(result.tiles, 0, (size_t)tiles * sizeof *result.tiles);
    }
    BuiltMask built = rg_built_mask(&checked);
    rg_survey_mask(&built, band, &result);
    rg_write_sized(survey, &result, sizeof result);
    return REGARD_OK;
}
