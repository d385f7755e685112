/* Instructions that a whole warp executes: shuffles, votes, named barriers and setmaxnreg. */
#include "machine.h"

u32 thread_index(void) { return machine.thread->index; }
u32 cta_index(void) { return machine.thread->block->index; }
u32 cta_count(void) { return machine.launch->blocks; }

void pause_clocks(u32 clocks) {
    if (clocks) yield();
}

/* ---- Meeting ---- */

static bool held;

void hold(Warp *warp, State reason) {
    held = true;
    EACH_LANE(lane) if (warp->alive >> lane & 1) warp->lanes[lane].state = reason;
}

static void execute_if_complete(Warp *warp) {
    if (warp->needs_all_lanes && warp->alive != FULL_WARP)
        fault("%s needs the whole warp, but lanes %08x have exited", warp->instruction, ~warp->alive);
    if (warp->arrived != warp->alive) return;
    warp->arrived = 0;
    held = false;
    warp->execute(warp);
    if (!held) wake(warp, warp->alive);
}

u32 meet(const char *name, void (*execute)(Warp *warp), bool needs_all_lanes) {
    Thread *thread = machine.thread;
    Warp *warp = thread->warp;
    if (!warp->arrived) {
        warp->instruction = name;
        warp->execute = execute;
        warp->needs_all_lanes = needs_all_lanes;
    } else if (warp->instruction != name) {
        fault("the warp has diverged: this lane is in %s, but lanes %08x are in %s", name, warp->arrived,
              warp->instruction);
    }
    thread->state = IN_WARP_INSTRUCTION;
    warp->arrived |= lane_bit(thread);
    warp->runnable &= ~lane_bit(thread);
    if (warp->arrived == warp->alive || warp->alive != FULL_WARP) execute_if_complete(warp);
    yield();
    return thread->operands.result;
}

static const Operands *first_operands(const Warp *warp) { return &warp->lanes[__builtin_ctz(warp->alive)].operands; }

void require_same_value(const Warp *warp) {
    const Operands *first = first_operands(warp);
    EACH_LANE(lane) {
        const Operands *other = &warp->lanes[lane].operands;
        if (warp->alive >> lane & 1 && (other->value != first->value || other->selector != first->selector))
            fault("%s needs the same operands in every lane, but lane %d has %d and %d, not %d and %d",
                  warp->instruction, lane, (int)other->value, (int)other->selector, (int)first->value,
                  (int)first->selector);
    }
}

/* ---- Shuffles and votes ---- */

static void do_nothing(Warp *warp) { (void)warp; }

static void shuffle(Warp *warp) {
    Thread *lanes = warp->lanes;
    EACH_LANE(lane) lanes[lane].operands.result = lanes[lanes[lane].operands.selector % LANES].operands.value;
}

static void vote(Warp *warp) {
    u32 ballot = 0;
    EACH_LANE(lane) ballot |= warp->lanes[lane].operands.value << lane;
    EACH_LANE(lane) warp->lanes[lane].operands.result = ballot;
}

static void gather_bits(Warp *warp) {
    u32 bits = 0;
    EACH_LANE(lane) bits |= warp->lanes[lane].operands.value;
    EACH_LANE(lane) warp->lanes[lane].operands.result = bits;
}

void sync_warp(void) { meet(__func__, do_nothing, false); }

float warp_exchange(float x, int lane_xor) {
    Operands operands = {.selector = machine.thread->index ^ (u32)lane_xor};
    memcpy(&operands.value, &x, sizeof x);
    u32 bits = warp_instruction(__func__, shuffle, operands);
    memcpy(&x, &bits, sizeof x);
    return x;
}

u32 warp_read(u32 x, int lane) {
    return warp_instruction(__func__, shuffle, (Operands){.value = x, .selector = (u32)lane});
}

int warp_any(int condition) { return warp_instruction(__func__, vote, (Operands){.value = condition != 0}) != 0; }
u32 warp_ballot(int condition) { return warp_instruction(__func__, vote, (Operands){.value = condition != 0}); }
u32 warp_or(u32 x) { return warp_instruction(__func__, gather_bits, (Operands){.value = x}); }
int warp_uniform(int x) { return (int)warp_instruction(__func__, shuffle, (Operands){.value = (u32)x}); }

int elect_one(void) {
    warp_instruction(__func__, do_nothing, (Operands){0});
    return machine.thread->index % LANES == 0;
}

/* ---- Named barriers. They count whole warps, as the hardware does. ---- */

static void release_if_complete(Block *block, NamedBarrier *barrier) {
    if (!barrier->arrived || barrier->arrived < (barrier->expected ? barrier->expected : block->live_warps * LANES))
        return;
    for (u32 warp = 0; warp < block->warp_count; warp++)
        if (barrier->waiting >> warp & 1) wake(&block->warps[warp], block->warps[warp].alive);
    *barrier = (NamedBarrier){0};
    machine.progress++;
}

static void arrive_at_barrier(Warp *warp, bool waits) {
    require_same_value(warp);
    u32 id = first_operands(warp)->value;
    u32 threads = first_operands(warp)->selector;
    NamedBarrier *barrier = &warp->block->barriers[id];
    if (barrier->arrived && barrier->expected != threads)
        fault("barrier %u is given %u threads here, but %u by warps %08x", id, threads, barrier->expected,
              barrier->members);
    if (barrier->members >> warp->index & 1) fault("the warp arrives twice at barrier %u before it completes", id);
    barrier->expected = threads;
    barrier->arrived += LANES;
    barrier->members |= 1U << warp->index;
    if (waits) {
        barrier->waiting |= 1U << warp->index;
        hold(warp, AT_NAMED_BARRIER);
    }
    release_if_complete(warp->block, barrier);
}

static void arrive_and_wait(Warp *warp) { arrive_at_barrier(warp, true); }
static void arrive_only(Warp *warp) { arrive_at_barrier(warp, false); }

static Operands barrier_operands(int id, int threads) {
    if (id < 1 || id >= NAMED_BARRIERS) fault("the barrier is %d, but must be 1 to 15", id);
    if (threads < LANES || threads % LANES || (u32)threads > machine.launch->threads)
        fault("barrier %d counts %d threads, but must count whole warps of the block", id, threads);
    return (Operands){.value = (u32)id, .selector = (u32)threads};
}

void sync_cta(void) {
    machine.thread->operands = (Operands){0};
    meet(__func__, arrive_and_wait, false);
}

void barrier_sync(int id, int threads) { warp_instruction(__func__, arrive_and_wait, barrier_operands(id, threads)); }
void barrier_arrive(int id, int threads) { warp_instruction(__func__, arrive_only, barrier_operands(id, threads)); }

void lane_exited(Warp *warp) {
    if (warp->arrived) execute_if_complete(warp);
    if (warp->alive) return;
    warp->block->live_warps--;
    release_if_complete(warp->block, &warp->block->barriers[0]);
}

/* ---- Moving registers between warps ---- */

static void grant_registers(Block *block) {
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++) {
        u32 wanted = warp->lanes[0].operands.value;
        if (warp->lanes[0].state != AT_REGISTERS || warp->runnable) continue;
        if (warp->registers + block->free_registers < wanted) continue;
        block->free_registers += warp->registers - wanted;
        warp->registers = wanted;
        wake(warp, warp->alive);
    }
}

static void resize_registers(Warp *warp) {
    require_same_value(warp);
    u32 wanted = first_operands(warp)->value;
    bool grows = first_operands(warp)->selector;
    if (wanted < 24 || wanted > 256 || wanted % 8) fault("%u registers are not a multiple of 8 from 24 to 256", wanted);
    /* With room for 256 a thread, what it starts with is the compiler's choice. */
    if (warp->registers != 256 && (grows ? wanted < warp->registers : wanted > warp->registers))
        fault("the warp has %u registers, and cannot %s to %u", warp->registers, grows ? "grow" : "shrink", wanted);
    hold(warp, AT_REGISTERS);
    if (!grows) {
        warp->block->free_registers += warp->registers - wanted;
        warp->registers = wanted;
    }
    grant_registers(warp->block);
}

void registers_shrink_to(int count) { warp_instruction(__func__, resize_registers, (Operands){.value = (u32)count}); }

void registers_grow_to(int count) {
    warp_instruction(__func__, resize_registers, (Operands){.value = (u32)count, .selector = true});
}
