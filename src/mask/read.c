#include "mask/read.h"

#include <fenv.h>
#include <stdbool.h>

#include "problem/integers.h"

/* In the floating-point mode of the build. Apart, so that only a cell that has spilled pays for the strips. */
static __attribute__((noinline)) void evaluate(const MaskSource *source, const MaskBox *box, u64 *words) {
    Value values[MOST_NODES * RG_STRIP];
    fenv_t own;
    fegetenv(&own);
    fesetenv(FE_DFL_ENV);
    source_words(source, box, (Strips){values, RG_STRIP}, words);
    fesetenv(&own);
}

void rg_read_cell(const BuiltMask *mask, int64_t plane, Range queries, int column, u64 *words) {
    int row = queries.begin / CELL, count = queries.end - queries.begin;
    const MaskRecord *record = record_of(&mask->by_query, plane, row, column);
    if (!(record->partial & cell_bit(column))) {
        u64 word = record->seen & cell_bit(column) ? bits_below(mask->shape.seq_kv - column * CELL) : 0;
        for (int i = 0; i < count; i++) words[i] = word;
    } else if (cell_slot(record, column) < (u32)mask->shape.slots) {
        const u64 *bitmap = mask->by_query.bitmaps + (int64_t)cell_slot(record, column) * CELL + queries.begin % CELL;
        for (int i = 0; i < count; i++) words[i] = from_quarters(bitmap[i]);
    } else {
        MaskBox box = cell_box(&mask->shape, plane, row, column);
        box.rows = queries;
        evaluate(&mask->head->source, &box, words);
    }
}

/* ---- Surveys ---- */

static int64_t *tile_of(const regard_survey *survey, int query, int key) {
    int64_t across = rg_divide_up(survey->seq_kv, survey->tile_keys);
    return survey->tiles + query / survey->tile_rows * across + key / survey->tile_keys;
}

static void add_to_tiles(const regard_survey *survey, int query, int first_key, u64 word) {
    while (word) {
        int key = first_key + first_bit(word);
        u64 own = word & bits_below((int)(rg_round_up(key + 1, survey->tile_keys) - first_key));
        *tile_of(survey, query, key) += count_bits(own);
        word ^= own;
    }
}

/* Returns its visible pairs. */
static int survey_cell(const BuiltMask *mask, int64_t plane, Band band, Range queries, Range keys,
                       const regard_survey *survey) {
    int rows = queries.end - queries.begin, count = keys.end - keys.begin, column = keys.begin / CELL;
    bool is_full = !(record_of(&mask->by_query, plane, queries.begin / CELL, column)->partial & cell_bit(column)) &&
                   band_covers(band, queries.begin, rows, keys.begin, count);
    int64_t *tile = survey->tiles ? tile_of(survey, queries.begin, keys.begin) : NULL;
    if (is_full && (!tile || tile == tile_of(survey, queries.end - 1, keys.end - 1))) {
        if (tile) *tile += (int64_t)rows * count;
        return rows * count;
    }
    u64 words[CELL];
    int visible = 0;
    rg_read_cell(mask, plane, queries, column, words);
    for (int query = queries.begin; query < queries.end; query++) {
        Range own = band_keys(band, query, query + 1);
        u64 word = words[query - queries.begin] & bits_between(own.begin - keys.begin, own.end - keys.begin);
        visible += count_bits(word);
        if (tile) add_to_tiles(survey, query, keys.begin, word);
    }
    return visible;
}

void rg_survey_mask(const BuiltMask *mask, Band band, regard_survey *survey) {
    int64_t plane = plane_of(&mask->shape, (int)survey->batch, (int)survey->head);
    survey->visible = survey->computed = 0;
    for (int row = 0; row * CELL < band.rows; row++) {
        Range queries = cell_tokens(row, 1, band.rows), reach = band_keys(band, queries.begin, queries.end);
        for (int column = reach.begin / CELL; column * CELL < reach.end; column++) {
            u32 ahead = record_of(&mask->by_query, plane, row, column)->seen >> column % RECORD_CELLS;
            if (!ahead) column |= RECORD_CELLS - 1;
            if (!(ahead & 1)) continue;
            Range keys = cell_tokens(column, 1, band.keys);
            int visible = survey_cell(mask, plane, band, queries, keys, survey);
            survey->visible += visible;
            if (visible) survey->computed += (int64_t)(queries.end - queries.begin) * (keys.end - keys.begin);
        }
    }
}
