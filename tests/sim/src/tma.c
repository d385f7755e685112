/* The copy engine. A transfer is checked when it is issued, and moves at a random later step, or at the last moment.
 *
 * A load poisons its destination at once, and lands at the latest when no thread can run. A store reads shared memory
 * and writes global memory at two separate moments, which are at the latest those of the waits for them. */
#include <stdlib.h>

#include "driver.h"
#include "machine.h"

#define NEVER (~0ULL)

typedef enum { LOAD, STORE, ADD } Kind;

/* The part of a row of the box that lies within the tensor. */
typedef struct {
    char *global;
    u32 offset, bytes;
} Run;

typedef struct {
    Kind kind;
    Block *block, *signalled; /* a load's mbarrier lies in the second */
    const Thread *thread;     /* NULL once the block has exited */
    u32 shared, bytes, swizzle, barrier;
    List runs;
    char *data; /* the box without its swizzle, once it has been read */
    bool committed;
    u64 due;
    bool of_copies; /* a load of no bytes, which lands a thread's cp.async copies and then arrives */
    List copies;
} Transfer;

static List transfers;
static u64 next_due = NEVER;

static Transfer *transfer_at(size_t index) { return (Transfer *)transfers.items + index; }

/* ---- Moving the data ---- */

static void schedule(Transfer *transfer) {
    transfer->due = completes_early(2) ? machine.step : NEVER;
    if (settings.timing == TIMING_RANDOM && transfer->due != NEVER)
        transfer->due += random_below(1U << random_below(12));
    if (transfer->due < next_due) next_due = transfer->due;
}

static char *shared_piece(const Transfer *transfer, u32 offset) {
    return transfer->block->shared + swizzled(transfer->shared + offset, transfer->swizzle) - SHARED_START;
}

static void allocate_data(Transfer *transfer) {
    transfer->data = calloc(transfer->bytes + 1, 1);
    if (!transfer->data) fault("the simulator has no memory for a copy");
}

static void land_load(Transfer *transfer) {
    if (transfer->of_copies) {
        land_copies(&transfer->copies);
        mbarrier_count_arrival(transfer->block, transfer->barrier);
        return;
    }
    allocate_data(transfer);
    const Run *runs = transfer->runs.items;
    for (size_t i = 0; i < transfer->runs.count; i++)
        memcpy(transfer->data + runs[i].offset, runs[i].global, runs[i].bytes);
    for (u32 offset = 0; offset < transfer->bytes; offset += 16)
        memcpy(shared_piece(transfer, offset), transfer->data + offset, 16);
    mbarrier_deliver(transfer->signalled, transfer->barrier, transfer->bytes);
}

static void read_shared(Transfer *transfer) {
    if (transfer->data) return;
    allocate_data(transfer);
    for (u32 offset = 0; offset < transfer->bytes; offset += 16)
        memcpy(transfer->data + offset, shared_piece(transfer, offset), 16);
    schedule(transfer);
}

static void write_global(Transfer *transfer) {
    read_shared(transfer);
    for (const Run *run = transfer->runs.items; run < (Run *)transfer->runs.items + transfer->runs.count; run++) {
        const char *from = transfer->data + run->offset;
        if (transfer->kind == STORE) memcpy(run->global, from, run->bytes);
        for (u32 i = 0; transfer->kind == ADD && i < run->bytes / sizeof(float); i++)
            ((float *)run->global)[i] += ((const float *)from)[i];
    }
}

static void discard(size_t index) {
    free(transfer_at(index)->runs.items);
    free(transfer_at(index)->data);
    free(transfer_at(index)->copies.items);
    *transfer_at(index) = *transfer_at(--transfers.count);
}

static void finish(size_t index) {
    Transfer *transfer = transfer_at(index);
    if (transfer->kind == LOAD)
        land_load(transfer);
    else
        write_global(transfer);
    discard(index);
    machine.progress++;
}

/* ---- For the scheduler ---- */

void bulk_run_due(void) {
    if (machine.step < next_due) return;
    next_due = NEVER;
    for (size_t i = transfers.count; i-- > 0;) {
        Transfer *transfer = transfer_at(i);
        if (transfer->due > machine.step)
            next_due = transfer->due < next_due ? transfer->due : next_due;
        else if (transfer->kind != LOAD && !transfer->data)
            read_shared(transfer);
        else
            finish(i);
    }
}

/* Finishes one at random: any, or only a load that a thread waits for. */
bool bulk_run_one(bool any) {
    size_t first = random_below((u32)transfers.count);
    for (size_t i = 0; i < transfers.count; i++) {
        size_t index = (first + i) % transfers.count;
        const Transfer *transfer = transfer_at(index);
        if (!any && (transfer->kind != LOAD || !mbarrier_is_awaited(transfer->signalled, transfer->barrier))) continue;
        finish(index);
        return true;
    }
    return false;
}

void bulk_check_exit(const Block *block) {
    for (u32 i = 0; i < block->warp_count * LANES; i++) {
        const Thread *thread = &block->warps[i / LANES].lanes[i % LANES];
        if (thread->open_stores || thread->unawaited_stores)
            fault("block %u exits with bulk stores in flight: warp %u has not %s", block->index, i / LANES,
                  thread->open_stores ? "committed them" : "waited until they are read");
    }
    for (size_t i = 0; i < transfers.count; i++) {
        Transfer *transfer = transfer_at(i);
        if (!transfer->thread || (transfer->block != block && transfer->signalled != block)) continue;
        if (transfer->kind == LOAD)
            fault("block %u exits with a load in flight: %u bytes from warp %u, for the mbarrier at shared offset %u",
                  block->index, transfer->bytes, transfer->thread->warp->index, transfer->barrier - SHARED_START);
        transfer->thread = NULL;
    }
}

void bulk_reset(void) {
    while (transfers.count) discard(0);
    next_due = NEVER;
}

/* ---- Issuing ---- */

static Transfer *issue(const char *what, Kind kind, u32 shared, u32 bytes, u32 alignment, u32 barrier) {
    Thread *thread = machine.thread;
    if (bytes % 16) fault("%s of %u bytes is misaligned: it needs a multiple of 16", what, bytes);
    char *memory = shared_pointer(thread->block, what, shared, bytes, alignment);
    if (kind == LOAD) {
        mbarrier_check(thread->block, barrier);
        memset(memory, POISON, bytes);
        memset(thread->block->written_at + (shared - SHARED_START) / 16, 0, bytes / 16 * sizeof(u32));
    } else {
        check_fenced(thread->block, what, shared, bytes);
        thread->open_stores = true;
    }
    Transfer *transfer = list_append(&transfers, sizeof *transfer);
    *transfer = (Transfer){kind, thread->block, thread->block, thread, shared, bytes, .barrier = barrier};
    schedule(transfer);
    return transfer;
}

static void add_run(const char *what, Transfer *transfer, const void *global, u32 offset, u32 bytes) {
    check_global(what, global, bytes, 16, transfer->kind != LOAD);
    *(Run *)list_append(&transfer->runs, sizeof(Run)) = (Run){(char *)global, offset, bytes};
}

static const Map *decode(const TensorMap *tensor_map) {
    const Map *map = (const Map *)tensor_map;
    tma_prefetch_map(tensor_map);
    if (map->magic != MAP_MAGIC) fault("the tensor map was never encoded");
    return map;
}

/* Whether row `row` of the box lies within the tensor, and if so its address at column 0. */
static bool locate_row(const Map *map, const int *at, u32 row, uint64_t *address) {
    *address = map->base;
    for (int axis = 1; axis < map->rank; axis++) {
        i64 coordinate = (i64)at[axis] + row % map->box[axis];
        row /= map->box[axis];
        if (coordinate < 0 || (u64)coordinate >= map->sizes[axis]) return false;
        *address += (u64)coordinate * map->strides[axis];
    }
    return true;
}

/* In place of what lies out of bounds, the hardware reads at the map's base or near it. */
static void check_stand_in_reads(const char *what, const Map *map, u32 bytes_within, u32 box_bytes) {
    const void *base = pointer_of(map->base);
    if (!bytes_within && !buffer_holding(base, 0, false))
        fault("%s of a box that is wholly out of bounds needs the map's base, %p, to lie in a buffer", what, base);
    if (bytes_within < box_bytes && map->flags & MAP_IS_LARGE && !buffer_holding(base, LARGE_MAP_BYTES, false))
        fault("%s of a box that is out of bounds, with bit 85 of the map set, needs 128 KiB of buffer from its base",
              what);
}

static void issue_box(const char *what, Kind kind, u32 shared, const TensorMap *tensor_map, const int *at,
                      u32 barrier) {
    const Map *map = decode(tensor_map);
    if (map->rank != 5) fault("%s needs a map of rank 5, not %d", what, map->rank);
    if ((i64)at[0] * map->element_bytes % 16)
        fault("%s at column %d is misaligned: it needs a multiple of 16 bytes", what, at[0]);
    u32 rows = 1;
    for (int axis = 0; axis < map->rank; axis++) {
        if (kind != LOAD && at[axis] < 0) fault("%s has the negative coordinate %d on axis %d", what, at[axis], axis);
        if (axis) rows *= map->box[axis];
    }
    u32 row_bytes = (u32)map->box[0] * map->element_bytes;
    Transfer *transfer = issue(what, kind, shared, rows * row_bytes, 128, barrier);
    transfer->swizzle = map->swizzle;

    i64 first = at[0] < 0 ? 0 : at[0];
    i64 end = (i64)at[0] + map->box[0] < (i64)map->sizes[0] ? (i64)at[0] + map->box[0] : (i64)map->sizes[0];
    for (u32 row = 0; row < rows && first < end; row++) {
        uint64_t address = 0;
        if (locate_row(map, at, row, &address))
            add_run(what, transfer, pointer_of(address + (u64)first * map->element_bytes),
                    row * row_bytes + (u32)(first - at[0]) * map->element_bytes,
                    (u32)(end - first) * map->element_bytes);
    }
    u32 bytes_within = (u32)transfer->runs.count * (u32)(end - first) * map->element_bytes;
    if (kind == LOAD) check_stand_in_reads(what, map, bytes_within, transfer->bytes);
}

/* A kernel's parameters lie on each thread's stack. */
void tma_prefetch_map(const TensorMap *map) {
    if (((uintptr_t)map ^ (uintptr_t)machine.thread->fiber) >= SIM_STACK_BYTES)
        check_global("a tensor map", map, sizeof *map, _Alignof(TensorMap), false);
}

void tma_load(u32 to, const TensorMap *map, const int *at, u32 barrier, u64 policy) {
    (void)policy;
    issue_box(__func__, LOAD, to, map, at, barrier);
}

void tma_load_for_pair(u32 to, const TensorMap *map, const int *at, u32 barrier) {
    Block *leader = block_of_pair(__func__, machine.thread->block, 0);
    mbarrier_check(leader, barrier);
    issue_box(__func__, LOAD, to, map, at, barrier);
    transfer_at(transfers.count - 1)->signalled = leader;
}

void tma_load_to_both(u32 to, const TensorMap *map, const int *at, u32 barrier) {
    Block *peer = block_of_pair(__func__, machine.thread->block, pair_rank() ^ 1);
    mbarrier_check(peer, barrier);
    for (int copy = 0; copy < 2; copy++) issue_box(__func__, LOAD, to, map, at, barrier);
    Transfer *second = transfer_at(transfers.count - 1);
    second->block = second->signalled = peer;
    memset(shared_pointer(peer, __func__, to, second->bytes, 128), POISON, second->bytes);
}

void tma_store(const TensorMap *map, const int *at, u32 from, u64 policy) {
    (void)policy;
    issue_box(__func__, STORE, from, map, at, 0);
}

void bulk_load(u32 to, const void *from, u32 bytes, u32 barrier, u64 policy) {
    (void)policy;
    add_run(__func__, issue(__func__, LOAD, to, bytes, 16, barrier), from, 0, bytes);
}

void mbarrier_arrive_after_copies(u32 barrier) {
    Transfer *transfer = issue(__func__, LOAD, SHARED_START, 0, 16, barrier);
    transfer->of_copies = true;
    transfer->copies = machine.thread->copies;
    machine.thread->copies = (List){0};
}

void bulk_store(void *to, u32 from, u32 bytes) {
    add_run(__func__, issue(__func__, STORE, from, bytes, 16, 0), to, 0, bytes);
}

void bulk_add_floats(void *to, u32 from, u32 bytes) {
    add_run(__func__, issue(__func__, ADD, from, bytes, 16, 0), to, 0, bytes);
}

/* ---- Waiting for stores ---- */

void bulk_commit(void) {
    Thread *thread = machine.thread;
    for (size_t i = 0; i < transfers.count; i++)
        if (transfer_at(i)->thread == thread && transfer_at(i)->kind != LOAD) transfer_at(i)->committed = true;
    thread->unawaited_stores |= thread->open_stores;
    thread->open_stores = false;
}

static void wait_for_stores(bool until_written) {
    Thread *thread = machine.thread;
    if (thread->unawaited_stores) yield();
    thread->unawaited_stores = false;
    for (size_t i = transfers.count; i-- > 0;) {
        Transfer *transfer = transfer_at(i);
        if (transfer->thread != thread || !transfer->committed) continue;
        if (until_written)
            finish(i);
        else
            read_shared(transfer);
    }
}

void bulk_wait_read(void) { wait_for_stores(false); }
void bulk_wait_written(void) { wait_for_stores(true); }
