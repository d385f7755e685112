#include "cpu/walk.h"

#include "mask/classify.h"
#include "mask/read.h"

typedef struct {
    int64_t first, count;
} planes;

/* Those of the block's KV heads. */
static planes planes_of(const rg_job *job, const rg_block *block) {
    const MaskShape *shape = &job->mask.shape;
    return (planes){plane_of(shape, block->sequence.index, block->kv_head * job->group),
                    shape->flags & MASK_BY_HEAD ? block->kv_heads * job->group : 1};
}

/* Of the record that holds this column, over all the cells that some rows lie in. */
static CellBits cells_of_rows(const rg_job *job, const rg_block *block, int row, int count, int column) {
    planes own = planes_of(job, block);
    Range tokens = rg_tokens_of(block, row, count);
    CellBits bits = {0, 0};
    for (int64_t plane = own.first; plane < own.first + own.count; plane++) {
        for (int line = tokens.begin / CELL; line * CELL < tokens.end; line++) {
            const MaskRecord *record = record_of(&job->mask.by_query, plane, line, column);
            bits.some_seen |= record->seen;
            bits.some_hidden |= ~record->seen | record->partial;
        }
    }
    return bits;
}

Range rg_next_shown_tile(const rg_job *job, const rg_block *block, int key, Range keys) {
    while (key < keys.end) {
        int column = key / CELL;
        u32 ahead = cells_of_rows(job, block, 0, block->rows, column).some_seen >> column % RECORD_CELLS;
        if (ahead) return rg_tile_from(max_int(key, (column + first_bit(ahead)) * CELL), keys);
        key = (column / RECORD_CELLS + 1) * RECORD_CELLS * CELL;
    }
    return (Range){key, key};
}

int64_t rg_cells_that_see(const rg_job *job, const rg_block *block, Range tile) {
    planes own = planes_of(job, block);
    int64_t cells = 0;
    for (int64_t plane = own.first; plane < own.first + own.count; plane++)
        cells += line_of(&job->mask.by_key, plane, tile.begin / CELL)->seen;
    return cells;
}

int rg_next_seeing_query(const rg_job *job, int sequence, int head, int key, Range queries) {
    int64_t plane = plane_of(&job->mask.shape, sequence, head);
    for (int row = queries.begin / CELL; row * CELL < queries.end; row = (row / RECORD_CELLS + 1) * RECORD_CELLS) {
        u32 ahead = record_of(&job->mask.by_key, plane, key / CELL, row)->seen >> row % RECORD_CELLS;
        if (ahead) return clamp_int((row + first_bit(ahead)) * CELL, queries.begin, queries.end);
    }
    return queries.end;
}

/* A word for each lane of the panel. Each plane among them is read once. */
static void read_lanes(const rg_job *job, const rg_block *block, int row, int column, u64 *words) {
    const MaskShape *shape = &job->mask.shape;
    const int *head = block->head + row, *token = block->token + row;
    Range tokens = rg_tokens_of(block, row, job->panel);
    for (u64 left = bits_below(job->panel); left;) {
        int own_head = head[first_bit(left)];
        u64 of_tokens[RG_MAX_PANEL];
        for (int first = tokens.begin; first < tokens.end; first = (first / CELL + 1) * CELL) {
            Range queries = {first, min_int((first / CELL + 1) * CELL, tokens.end)};
            rg_read_cell(&job->mask, plane_of(shape, block->sequence.index, own_head), queries, column,
                         of_tokens + (first - tokens.begin));
        }
        for (int lane = 0; lane < job->panel; lane++) {
            if (shape->flags & MASK_BY_HEAD && head[lane] != own_head) continue;
            words[lane] = of_tokens[token[lane] - tokens.begin];
            left &= ~(1ull << lane);
        }
    }
}

Range rg_shown_keys(const rg_job *job, const rg_block *block, int row, Range keys, rg_shown *shown) {
    int column = keys.begin / CELL, origin = column * CELL;
    CellBits bits = cells_of_rows(job, block, row, job->panel, column);
    shown->is_partial = bits.some_hidden & cell_bit(column);
    if (!(bits.some_seen & cell_bit(column))) {
        memset(shown->halves, 0, sizeof shown->halves); /* a few queries take a tile that any of their panels sees */
        return (Range){keys.begin, keys.begin};
    }
    if (!shown->is_partial) return keys;

    u64 words[RG_MAX_PANEL] = {0}, any = 0;
    read_lanes(job, block, row, column, words);
    for (int lane = 0; lane < job->panel; lane++) {
        shown->halves[0][lane] = (int32_t)(u32)words[lane];
        shown->halves[1][lane] = (int32_t)(u32)(words[lane] >> 32);
        any |= words[lane];
    }
    any &= bits_between(keys.begin - origin, keys.end - origin);
    return any ? (Range){origin + first_bit(any), origin + last_bit(any) + 1} : (Range){keys.begin, keys.begin};
}
