/* Shared and global memory: the checks on every access, and the instructions of kernels/ptx/memory.h. */
#include <sys/mman.h>

#include "machine.h"
#include "numbers.h"

enum { VAIN_POLL_LIMIT = 2, LINE_BYTES = 128 };

/* ---- A block's shared memory lies in an area of its own, so that a stray pointer is known to be meant for it ---- */

enum { SHARED_MARGIN = 1 << 18, SHARED_AREA = 3 * SHARED_MARGIN };

static char *free_shared; /* each begins with a pointer to the next */

char *shared_allocate(void) {
    char *shared = free_shared;
    if (shared) {
        free_shared = *(char **)shared;
        return shared;
    }
    char *area = mmap(NULL, SHARED_AREA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return area == MAP_FAILED ? NULL : area + SHARED_MARGIN;
}

void shared_free(char *shared) {
    if (!shared) return;
    *(char **)shared = free_shared;
    free_shared = shared;
}

/* ---- Checks ---- */

char *shared_pointer(const Block *block, const char *what, u32 address, u64 bytes, u32 alignment) {
    u32 offset = address - SHARED_START;
    if (offset + bytes > machine.launch->shared_bytes)
        fault("%s of %llu bytes at shared offset %d is outside the block's %u bytes", what, bytes, (int)offset,
              machine.launch->shared_bytes);
    if (offset & (alignment - 1))
        fault("%s at shared offset %u is misaligned: it needs a multiple of %u", what, offset, alignment);
    return block->shared + offset;
}

char *shared_for_writing(Block *block, const char *what, u32 address, u64 bytes, u32 alignment) {
    char *pointer = shared_pointer(block, what, address, bytes, alignment);
    u32 offset = address - SHARED_START;
    for (u64 piece = offset / 16; piece * 16 < offset + bytes; piece++) block->written_at[piece] = block->fences + 1;
    return pointer;
}

void fence_async_shared(void) { machine.thread->block->fences++; }

void check_fenced(const Block *block, const char *what, u32 address, u32 bytes) {
    u32 offset = address - SHARED_START;
    for (u32 piece = offset / 16; piece * 16 < offset + bytes; piece++)
        if (block->written_at[piece] == block->fences + 1)
            fault("%s reads shared offset %u, which a thread has written with no fence_async_shared since", what,
                  piece * 16);
}

static _Noreturn void fault_global(const char *what, const void *address, u64 bytes, const char *rule) {
    char place[256];
    describe_address(address, place, sizeof place);
    fault("%s of %llu bytes at %s %s", what, bytes, place, rule);
}

static bool may_still_run(u64 kernel) { return kernel > stream_order.finished && kernel < stream_order.latest; }

/* Which 64ths of stretch `i` an access touches. */
static u64 parts_touched(const Buffer *buffer, u64 i, uintptr_t address, u64 bytes) {
    int bits = buffer->stretch_bits - 6;
    u64 first = address >> bits, last = (address + bytes - 1) >> bits;
    return (first >> 6 < i ? ~0ULL : ~0ULL << first % 64) & (last >> 6 > i ? ~0ULL : ~0ULL >> (63 - last % 64));
}

void check_global(const char *what, const void *address, u64 bytes, u32 alignment, bool writes) {
    Buffer *buffer = buffer_holding(address, bytes, writes);
    if (!buffer)
        fault_global(what, address, bytes, writes ? "is outside every writable buffer" : "is outside every buffer");
    if ((uintptr_t)address & (alignment - 1)) fault_global(what, address, bytes, "is misaligned");
    bool is_early = machine.launch->overlap && !machine.thread->block->waited_for_previous;
    u64 first = (uintptr_t)buffer->start >> buffer->stretch_bits;
    for (u64 i = (uintptr_t)address >> buffer->stretch_bits; i << buffer->stretch_bits < (uintptr_t)address + bytes;
         i++) {
        Uses *uses = &buffer->uses[i - first];
        u64 parts = is_early || writes ? parts_touched(buffer, i, (uintptr_t)address, bytes) : 0;
        bool is_being_written = may_still_run(uses->written) && uses->written_parts & parts;
        if (is_early && (may_still_run(buffer->added) || is_being_written || (writes && may_still_run(uses->read))))
            fault_global(what, address, bytes, "comes before wait_for_previous_kernel, and an earlier kernel uses it");
        if (writes) uses->written_parts = parts | (uses->written > stream_order.finished ? uses->written_parts : 0);
        *(writes ? &uses->written : &uses->read) = stream_order.latest;
    }
}

static bool is_shared(const void *pointer) {
    return (uintptr_t)pointer - (uintptr_t)machine.thread->block->shared + SHARED_MARGIN < SHARED_AREA;
}

static u32 address_of(const void *pointer) {
    return SHARED_START + (u32)((uintptr_t)pointer - (uintptr_t)machine.thread->block->shared);
}

void check_access(const void *address, u64 bytes, u32 alignment, int writes) {
    const Module *module = machine.launch->module;
    Block *block = machine.thread->block;
    if (!writes && (const char *)address >= module->start && (const char *)address < module->end) return;
    if (!is_shared(address))
        check_global(writes ? "a store" : "a load", address, bytes, alignment, writes);
    else if (writes)
        shared_for_writing(block, "a store", address_of(address), bytes, alignment);
    else
        shared_pointer(block, "a load", address_of(address), bytes, alignment);
}

/* ---- Shared memory ---- */

void *shared_memory(void) { return machine.thread->block->shared; }

u32 shared_address(const void *pointer) {
    if ((uintptr_t)pointer - (uintptr_t)machine.thread->block->shared > 1U << 20)
        fault("shared_address is given %p, which is not in shared memory", pointer);
    return address_of(pointer);
}

void shared_load_floats(float *four, u32 address) {
    memcpy(four, shared_pointer(machine.thread->block, __func__, address, 16, 16), 16);
}

void shared_store_floats(u32 address, const float *four) {
    memcpy(shared_for_writing(machine.thread->block, __func__, address, 16, 16), four, 16);
}

u32 shared_load_word(u32 address) { return *(u32 *)shared_pointer(machine.thread->block, __func__, address, 4, 4); }

void shared_store_word(u32 address, u32 word) {
    memcpy(shared_for_writing(machine.thread->block, __func__, address, 4, 4), &word, 4);
}

void shared_store_volatile(u32 address, float x, float y) {
    memcpy(shared_for_writing(machine.thread->block, __func__, address, 8, 8), (float[]){x, y}, 8);
}

/* A lane's `in[0]` is its row in shared memory, and its `out` is its four registers. */
static void gather_rows(Warp *warp) {
    EACH_LANE(lane) {
        u32 *four = warp->lanes[lane].operands.out;
        for (int i = 0; i < 4; i++) four[i] = ((const u32 *)warp->lanes[8 * i + lane / 4].operands.in[0])[lane % 4];
    }
}

static void gather_columns(Warp *warp) {
    EACH_LANE(lane) {
        u32 *four = warp->lanes[lane].operands.out;
        for (int i = 0; i < 4; i++) {
            const Thread *rows = &warp->lanes[8 * i + 2 * (lane % 4)];
            four[i] = ((const u16 *)rows[0].operands.in[0])[lane / 4] |
                      (u32)((const u16 *)rows[1].operands.in[0])[lane / 4] << 16;
        }
    }
}

/* A lane's `in[0]` is its four registers, and its `out` is its row. */
static void scatter_rows(Warp *warp) {
    EACH_LANE(lane) {
        const u32 *four = warp->lanes[lane].operands.in[0];
        for (int i = 0; i < 4; i++) ((u32 *)warp->lanes[8 * i + lane / 4].operands.out)[lane % 4] = four[i];
    }
}

void load_matrices(u32 *four, u32 row) {
    const char *from = shared_pointer(machine.thread->block, __func__, row, 16, 16);
    warp_instruction(__func__, gather_rows, (Operands){.out = four, .in = {from}});
}

void load_matrices_transposed(u32 *four, u32 row) {
    const char *from = shared_pointer(machine.thread->block, __func__, row, 16, 16);
    warp_instruction(__func__, gather_columns, (Operands){.out = four, .in = {from}});
}

void store_matrices(u32 row, const u32 *four) {
    char *to = shared_for_writing(machine.thread->block, __func__, row, 16, 16);
    warp_instruction(__func__, scatter_rows, (Operands){.out = to, .in = {four}});
}

/* ---- cp.async. Until a copy lands, its destination is poisoned. ---- */

typedef struct {
    char *to;
    const void *from;
    u32 group;
    u8 bytes;
    bool landed;
} Copy;

static void land(Copy *copy) {
    if (copy->landed) return;
    copy->landed = true;
    if (copy->from)
        memcpy(copy->to, copy->from, copy->bytes);
    else
        memset(copy->to, 0, copy->bytes);
}

static void start_copy(const char *what, u32 to, const void *from, u8 bytes, bool valid) {
    Thread *thread = machine.thread;
    char *destination = shared_for_writing(thread->block, what, to, bytes, bytes);
    if (valid) check_global(what, from, bytes, bytes, false);
    Copy *copy = list_append(&thread->copies, sizeof *copy);
    *copy = (Copy){memset(destination, POISON, bytes), valid ? from : NULL, thread->copy_groups, bytes, false};
    if (completes_early(4)) land(copy);
}

void copy_async(u32 to, const void *from, int valid) { start_copy(__func__, to, from, 16, valid); }
void copy_commit(void) { machine.thread->copy_groups++; }

void copy_wait(int pending) {
    Thread *thread = machine.thread;
    Copy *copies = thread->copies.items;
    size_t due = 0;
    while (due < thread->copies.count && copies[due].group + (u32)pending < thread->copy_groups) land(&copies[due++]);
    list_drop_first(&thread->copies, due, sizeof *copies);
}

void land_copies(const List *copies) {
    for (size_t i = 0; i < copies->count; i++) land((Copy *)copies->items + i);
}

/* ---- Global memory ---- */

void global_load_words(u32 *four, const void *from) {
    check_global(__func__, from, 16, 16, false);
    memcpy(four, from, 16);
}

void global_store_words(void *to, const u32 *four) {
    check_global(__func__, to, 16, 16, true);
    memcpy(to, four, 16);
}

u32 atomic_add(u32 *counter, u32 amount) {
    check_access(counter, sizeof *counter, sizeof *counter, true);
    yield();
    u32 old = *counter;
    *counter = old + amount;
    if (amount) machine.progress++;
    return old;
}

void atomic_max_if(int wanted, u32 *word, u32 value) {
    if (!wanted) return;
    check_global(__func__, word, sizeof *word, sizeof *word, true);
    if (value > *word) *word = value;
}

/* In global memory the hardware flushes subnormals. */
void atomic_add_float(float *sum, float amount) {
    check_access(sum, sizeof *sum, sizeof *sum, true);
    *sum = is_shared(sum) ? *sum + amount : flushed(flushed(*sum) + flushed(amount));
}

void atomic_add_floats(float *sums, const float *four) {
    check_global(__func__, sums, 16, 16, true);
    for (int i = 0; i < 4; i++) sums[i] = flushed(flushed(sums[i]) + flushed(four[i]));
}

/* A thread that keeps reading the same values sleeps, so that the scheduler can tell when nothing else is left. */
u32 load_acquire(const u32 *counter) {
    Thread *thread = machine.thread;
    check_global(__func__, counter, sizeof *counter, sizeof *counter, false);
    bool is_news = true;
    for (int i = 0; i < 2; i++) is_news &= thread->polled[i].address != counter || thread->polled[i].value != *counter;
    thread->vain_polls = is_news ? 0 : thread->vain_polls + 1;
    thread->polled[1] = thread->polled[0];
    thread->polled[0].address = counter;
    thread->polled[0].value = *counter;
    if (thread->vain_polls >= VAIN_POLL_LIMIT)
        suspend(POLLING);
    else
        yield();
    return *counter;
}

/* It leaves no trace for check_global to find. */
void store_for_next_kernel(u32 *word, u32 value) {
    const Block *block = machine.thread->block;
    if (!buffer_holding(word, sizeof *word, true))
        fault_global("a store", word, sizeof *word, "is outside every writable buffer");
    if (block->let_next_start || (machine.launch->overlap && !block->waited_for_previous))
        fault_global("a store", word, sizeof *word, "for the next kernel may meet one that is running");
    *word = value;
}

void discard_line(void *line) {
    check_global(__func__, line, LINE_BYTES, LINE_BYTES, true);
    memset(line, POISON, LINE_BYTES);
}
