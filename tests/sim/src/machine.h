/* The simulated GPU while it runs one kernel. All of its threads are fibers of the one host thread that launched it. */
#ifndef SIM_MACHINE_H
#define SIM_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "fiber.h"
#include "host.h"
#include "ptx/instructions.h"

enum { LANES = 32, NAMED_BARRIERS = 16, SHARED_START = 1024, POISON = 0xff /* NaN in every format */ };

#define FULL_WARP 0xffffffffu
#define EACH_LANE(lane) for (int(lane) = 0; (lane) < LANES; (lane)++)

typedef struct Block Block;
typedef struct Warp Warp;
typedef struct TensorMemory TensorMemory;

/* A growing array. */
typedef struct {
    void *items;
    size_t count, capacity;
} List;

/* A lane's part in a warp-wide instruction. */
typedef struct {
    u32 value, selector, result;
    void *out;
    const void *in[2];
} Operands;

typedef enum {
    RUNNABLE,
    IN_WARP_INSTRUCTION,
    AT_NAMED_BARRIER,
    AT_MBARRIER,
    AT_REGISTERS,
    AT_PAIR,
    POLLING,
    EXITED
} State;

typedef struct {
    Fiber *fiber;
    Warp *warp;
    Block *block;
    u32 index;
    State state;
    Operands operands;

    u32 barrier, parity; /* the mbarrier that it waits for */
    struct {
        const u32 *address;
        u32 value;
    } polled[2]; /* its latest two load_acquires */
    u32 vain_polls;

    List copies; /* cp.async, not yet waited for */
    u32 copy_groups;
    bool open_stores, unawaited_stores; /* bulk stores that are not committed; committed, but not waited for */
} Thread;

struct Warp {
    Thread lanes[LANES];
    Block *block;
    u32 index;
    u32 alive, runnable, polling; /* lane masks */
    int ready_slot;               /* in the scheduler's list, or -1 */
    bool slow;

    u32 arrived; /* lanes that wait in `instruction` */
    const char *instruction;
    void (*execute)(Warp *warp);
    bool needs_all_lanes;

    u32 registers; /* of each lane */

    List products; /* wgmma, not yet waited for */
    u32 product_groups;
    bool eager_products, fenced;
    u64 product_history; /* a hash of all that it has issued, which a warpgroup must agree on */

    u64 tensor_fence; /* when it last ran tensor_fence_after_sync */
};

typedef struct {
    u32 expected, arrived; /* in threads; `expected` is 0 for the whole block */
    u32 members, waiting;  /* warp masks */
} NamedBarrier;

struct Block {
    u32 index, warp_count, live_warps;
    char *shared;
    u32 *written_at; /* for each 16 bytes of shared memory: `fences` + 1 when a thread last wrote them */
    u32 fences;
    NamedBarrier barriers[NAMED_BARRIERS];
    List mbarriers;
    u32 free_registers; /* what setmaxnreg has released, in registers of a warp's lanes */
    bool waited_for_previous, let_next_start;
    Block *peer; /* the other block of its pair, while that lives */
    u32 warps_at_pair;
    TensorMemory *tensor;
    Warp warps[];
};

typedef struct {
    const Launch *launch;
    Thread *thread; /* that is running; NULL in the scheduler */
    List blocks;    /* pointers to those alive */
    u64 step;       /* counts the scheduler's choices */
    u64 progress;   /* counts the events that may end a wait */
    u64 random;
} Machine;

extern Machine machine;

static inline u32 random_below(u32 limit) {
    machine.random = machine.random * 6364136223846793005ULL + 1442695040888963407ULL;
    return (u32)((machine.random >> 32) * limit >> 32);
}

/* Whether some asynchronous work completes now, although nothing requires it yet. */
static inline bool completes_early(u32 one_in) {
    return settings.timing == TIMING_RANDOM ? random_below(one_in) == 0 : settings.timing == TIMING_EARLIEST;
}

static inline u32 lane_bit(const Thread *thread) { return 1U << thread->index % LANES; }

/* ---- scheduler.c ---- */

void run_grid(void);
void free_grid(void);

/* Stops the running thread until `wake` names it. */
void suspend(State reason);
void wake(Warp *warp, u32 lanes);
void yield(void);
void wake_pollers(void);

/* Resumes a stopped thread only to add its call stack to the report. */
void report_stack_of(Thread *thread);

/* ---- fault.c ---- */

/* Ends the launch. The report names the running thread and its source lines. */
_Noreturn void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fault_deadlock(const char *what);
void report_stack(void);

void *list_append(List *list, size_t item_bytes);
void list_drop_first(List *list, size_t count, size_t item_bytes);

/* ---- warps.c ---- */

u32 meet(const char *name, void (*execute)(Warp *warp), bool needs_all_lanes);

/* Waits for the other lanes. The last to arrive calls `execute`, which sees every lane's operands. All then go on,
 * unless `execute` calls `hold`. Returns the lane's result. */
static inline u32 warp_instruction(const char *name, void (*execute)(Warp *warp), Operands operands) {
    machine.thread->operands = operands;
    return meet(name, execute, true);
}

void hold(Warp *warp, State reason);
void require_same_value(const Warp *warp);
void lane_exited(Warp *warp);

/* ---- memory.c ---- */

char *shared_allocate(void); /* NULL if there is no memory */
void shared_free(char *shared);

/* These fault unless the access is legal. `what` names it. */
char *shared_pointer(const Block *block, const char *what, u32 address, u64 bytes, u32 alignment);
char *shared_for_writing(Block *block, const char *what, u32 address, u64 bytes, u32 alignment);
void check_global(const char *what, const void *address, u64 bytes, u32 alignment, bool writes);

/* Faults if a thread has written these bytes since the block's last fence_async_shared. */
void check_fenced(const Block *block, const char *what, u32 address, u32 bytes);

/* Of a list that was a thread's `copies`. */
void land_copies(const List *copies);

/* Where a swizzle of this width, 0 for none, puts the byte that would lie at `address`. */
static inline u32 swizzled(u32 address, u32 width) {
    return width ? address ^ (address >> 7 & (width / 16 - 1)) << 4 : address;
}

/* ---- mbarriers.c ---- */

void mbarrier_check(const Block *block, u32 barrier);
void mbarrier_count_arrival(Block *block, u32 barrier);
void mbarrier_deliver(Block *block, u32 barrier, u32 bytes);
bool mbarrier_is_awaited(const Block *block, u32 barrier);
void mbarrier_report(const Block *block, u32 barrier);

/* ---- tma.c ---- */

void bulk_run_due(void);
bool bulk_run_one(bool any); /* false if there was none */
void bulk_check_exit(const Block *block);
void bulk_reset(void);

/* ---- pairs.c, tensor_memory.c and tensor_products.c ---- */

/* The leader of the block's pair for rank 0, else the other. Faults if that has exited. */
Block *block_of_pair(const char *what, Block *block, u32 rank);

void tensor_check_exit(const Block *block);

/* As the bulk_ functions. */
void commits_run_due(void);
bool commits_run_one(bool any);
void commits_check_exit(const Block *block);
void commits_reset(void);

#endif
