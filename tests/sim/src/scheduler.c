/* Starts blocks in order and runs their warps in a random one.
 *
 * A step runs each runnable lane of one warp, upward or downward, until it stops. A warp keeps its turn for a random
 * while, and a few warps are slow, so that the others get as far ahead as their barriers allow. */
#include <stdlib.h>

#include "machine.h"

enum { MAX_RESIDENT_THREADS = 16384, MAX_SM_BLOCKS = 16, SM_REGISTERS = 65536, POLL_STEPS = 64, IDLE_LIMIT = 200 };

Machine machine;

static Context scheduler;
static List ready; /* pointers to the warps that have a runnable lane */
static u32 lanes_left;
static bool downward, reporting, pollers_exist, started_early, any_waited;
static Context *reporter;

/* ---- In the threads ---- */

static Context *next_context(Warp *warp) {
    if (!lanes_left) {
        machine.thread = NULL;
        return &scheduler;
    }
    int lane = downward ? LANES - 1 - __builtin_clz(lanes_left) : __builtin_ctz(lanes_left);
    lanes_left &= ~(1U << lane);
    machine.thread = &warp->lanes[lane];
    machine.thread->state = RUNNABLE;
    return &machine.thread->fiber->context;
}

void yield(void) {
    Context *own = &machine.thread->fiber->context;
    fiber_switch(own, next_context(machine.thread->warp));
    while (reporting) {
        report_stack();
        fiber_switch(own, reporter);
    }
}

void suspend(State reason) {
    Thread *thread = machine.thread;
    thread->state = reason;
    thread->warp->runnable &= ~lane_bit(thread);
    if (reason == POLLING) {
        thread->warp->polling |= lane_bit(thread);
        pollers_exist = true;
    }
    yield();
}

void wake(Warp *warp, u32 lanes) {
    warp->runnable |= lanes;
    if (!lanes || warp->ready_slot >= 0) return;
    warp->ready_slot = (int)ready.count;
    *(Warp **)list_append(&ready, sizeof(Warp *)) = warp;
}

void wake_pollers(void) {
    for (size_t i = 0; pollers_exist && i < machine.blocks.count; i++) {
        Block *block = ((Block **)machine.blocks.items)[i];
        for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++) {
            wake(warp, warp->polling);
            warp->polling = 0;
        }
    }
    pollers_exist = false;
}

void report_stack_of(Thread *thread) {
    Context own;
    reporter = &own;
    reporting = true;
    fiber_switch(&own, &thread->fiber->context);
}

static void thread_main(void) {
    machine.launch->kernel->start(machine.launch->parameters);
    Thread *thread = machine.thread;
    if (thread->copies.count) fault("a thread exits with cp.async copies in flight");
    if (thread->warp->products.count) fault("a thread exits with wgmma in flight");
    machine.progress++;
    thread->warp->alive &= ~lane_bit(thread);
    lane_exited(thread->warp);
    suspend(EXITED);
}

/* ---- Blocks ---- */

static void start_warp(Block *block, u32 index) {
    const SimKernel *kernel = machine.launch->kernel;
    Warp *warp = &block->warps[index];
    warp->block = block;
    warp->index = index;
    warp->alive = FULL_WARP;
    warp->ready_slot = -1;
    warp->slow = random_below(4) == 0;
    warp->eager_products = completes_early(2);
    warp->registers = (u32)min_int((int)(SM_REGISTERS / kernel->threads / kernel->blocks / 8 * 8), 256);
    EACH_LANE(lane) {
        warp->lanes[lane] = (Thread){fiber_create(thread_main), warp, block, .index = index * LANES + (u32)lane};
        if (!warp->lanes[lane].fiber) fault("the simulator has no memory for a stack");
    }
    wake(warp, FULL_WARP);
}

static Block *start_block(u32 index) {
    u32 warps = machine.launch->threads / LANES;
    u32 shared_bytes = machine.launch->shared_bytes;
    Block *block = calloc(1, sizeof *block + warps * sizeof(Warp));
    if (!block) fault("the simulator has no memory for a block");
    *(Block **)list_append(&machine.blocks, sizeof(Block *)) = block;
    block->index = index;
    block->warp_count = block->live_warps = warps;
    block->shared = shared_allocate();
    block->written_at = calloc(shared_bytes / 16 + 1, sizeof *block->written_at);
    if (!block->shared || !block->written_at) fault("the simulator has no memory for a block");
    memset(block->shared, POISON, shared_bytes);
    for (u32 warp = 0; warp < warps; warp++) start_warp(block, warp);
    return block;
}

/* Returns the number of blocks. */
static u32 start_cluster(u32 index) {
    Block *first = start_block(index);
    if (!machine.launch->pairs) return 1;
    first->peer = start_block(index + 1);
    first->peer->peer = first;
    return 2;
}

static void free_block(Block *block) {
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++) {
        EACH_LANE(lane) {
            if (warp->lanes[lane].fiber) fiber_destroy(warp->lanes[lane].fiber);
            free(warp->lanes[lane].copies.items);
        }
        free(warp->products.items);
    }
    free(block->mbarriers.items);
    free(block->written_at);
    free(block->tensor);
    shared_free(block->shared);
    free(block);
}

static void end_block(Block *block) {
    bulk_check_exit(block);
    commits_check_exit(block);
    tensor_check_exit(block);
    if (block->peer) block->peer->peer = NULL;
    for (u32 warp = 0; warp < block->warp_count; warp++)
        if (block->warps[warp].product_history != block->warps[warp & ~3U].product_history)
            fault("warps %u and %u of block %u have not issued the same wgmma", warp & ~3U, warp, block->index);
    if (!block->waited_for_previous) started_early = true;
    Block **blocks = (Block **)machine.blocks.items;
    for (size_t i = 0; i < machine.blocks.count; i++)
        if (blocks[i] == block) blocks[i] = blocks[--machine.blocks.count];
    free_block(block);
}

static u32 resident_blocks(void) {
    const Launch *launch = machine.launch;
    int by_shared = settings.sm_shared_bytes / (int)(launch->shared_bytes + RESERVED_SHARED_BYTES);
    int by_threads = min_int(settings.sm_threads / (int)launch->threads, MAX_SM_BLOCKS);
    /* Only so many are sure to have registers. */
    int per_sm = min_int(min_int(by_shared, by_threads), (int)launch->kernel->blocks);
    int blocks = min_int(per_sm * settings.multiprocessors, MAX_RESIDENT_THREADS / (int)launch->threads);
    return (u32)(settings.resident_blocks ? min_int(blocks, settings.resident_blocks) : blocks);
}

/* ---- Overlapped launches: check_global does the rest ---- */

void wait_for_previous_kernel(void) { machine.thread->block->waited_for_previous = any_waited = true; }

void let_next_kernel_start(void) {
    machine.thread->block->let_next_start = true;
    if (!machine.thread->block->waited_for_previous) started_early = true;
}

/* ---- The scheduler ---- */

static Warp *choose_warp(void) {
    for (;;) {
        Warp *warp = ((Warp **)ready.items)[random_below((u32)ready.count)];
        if (random_below(256) == 0) warp->slow = random_below(4) == 0;
        if (!warp->slow || random_below(16) == 0) return warp;
    }
}

static void run_warp(Warp *warp) {
    static const u32 longest_turns[] = {2, 16, 256, 4096};
    for (u32 steps = 1 + random_below(longest_turns[random_below(4)]); steps && warp->runnable; steps--) {
        lanes_left = warp->runnable;
        downward = random_below(2);
        fiber_switch(&scheduler, next_context(warp));
        machine.step++;
        bulk_run_due();
        commits_run_due();
    }
    if (warp->runnable) return;
    Warp **warps = (Warp **)ready.items;
    Warp *last = warps[--ready.count];
    warps[warp->ready_slot] = last;
    last->ready_slot = warp->ready_slot;
    warp->ready_slot = -1;
    if (!warp->block->live_warps) end_block(warp->block);
}

/* No thread can run: this is the latest moment for a load to land. Returns false on a deadlock. */
static bool end_idleness(u32 idle_rounds) {
    if (pollers_exist && idle_rounds == 0) {
        wake_pollers();
        return true;
    }
    if (bulk_run_one(false) || commits_run_one(false) || bulk_run_one(true) || commits_run_one(true)) return true;
    if (!pollers_exist || idle_rounds > IDLE_LIMIT) return false;
    wake_pollers();
    return true;
}

void run_grid(void) {
    const Launch *launch = machine.launch;
    u32 resident = resident_blocks();
    u32 started = 0;
    u32 idle_rounds = 0;
    u64 idle_progress = 0;
    u64 next_poll = 0;
    stream_order.latest++;
    if (!launch->overlap) stream_order.finished = stream_order.latest - 1;

    while (started < launch->blocks || machine.blocks.count) {
        while (started < launch->blocks && machine.blocks.count + launch->pairs < resident)
            started += start_cluster(started);
        if (machine.step >= next_poll) {
            wake_pollers();
            next_poll = machine.step + POLL_STEPS + 8 * ready.count * LANES;
        }
        if (ready.count) {
            run_warp(choose_warp());
            continue;
        }
        if (machine.progress != idle_progress) idle_rounds = 0;
        idle_progress = machine.progress;
        if (!end_idleness(idle_rounds++))
            fault_deadlock(started < launch->blocks ? "deadlock, before all blocks have started" : "deadlock");
    }
    while (bulk_run_one(true)) {
    }
    if (launch->overlap && !any_waited) fault("no block has waited for the previous kernel, so no later one can");
    if (!started_early) stream_order.finished = stream_order.latest - 1;
}

void free_grid(void) {
    for (size_t i = 0; i < machine.blocks.count; i++) free_block(((Block **)machine.blocks.items)[i]);
    free(machine.blocks.items);
    bulk_reset();
    commits_reset();
    ready.count = 0;
    reporting = pollers_exist = started_early = any_waited = false;
}
