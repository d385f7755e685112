/* Regard: exact scaled dot-product attention, forward and backward.
 *
 * Describe a problem and where its results go, make a plan, and run it as often as you like:
 *
 *     regard_forward_plan(&problem, &args, &plan);
 *     regard_workspace_size(plan, &problem, &args.run.workspace_bytes);
 *     regard_forward(plan, &problem, &args);
 *
 * A struct with a `size` field must have it set to sizeof the struct. Such structs grow only at the end, and zero is
 * the default of every field. Structs without `size` never change. Every function may be called from any thread. The
 * library never prints, aborts or exits. */
#ifndef REGARD_H
#define REGARD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define REGARD_VERSION_MAJOR 0
#define REGARD_VERSION_MINOR 1
#define REGARD_VERSION_PATCH 0

#if defined(__GNUC__)
#define REGARD_API __attribute__((visibility("default")))
#else
#define REGARD_API
#endif

/* The largest batch, token count, head count or head dim. */
#define REGARD_MAX_SIZE ((int64_t)1 << 29)

/* A workspace must start at a multiple of this many bytes. */
#define REGARD_WORKSPACE_ALIGNMENT 16

/* ---- Status ---- */

typedef enum regard_status {
    REGARD_OK = 0,
    REGARD_INVALID = 1,      /* the call, or an earlier one on its GPU, breaks a rule; nothing was written */
    REGARD_UNSUPPORTED = 2,  /* the call is legal, but no engine, or not this plan, serves it; nothing was written */
    REGARD_DEVICE_ERROR = 3, /* the driver or the kernel compiler is missing or failed */
    REGARD_OUT_OF_MEMORY = 4 /* of the host */
} regard_status;

/* Why this thread's latest failed call failed. Valid until its next call into the library. */
REGARD_API const char *regard_last_error(void);

/* "major.minor.patch" of the loaded library. */
REGARD_API const char *regard_version(void);

/* ---- Tensors ---- */

typedef enum regard_dtype {
    REGARD_ABSENT = 0, /* an optional tensor that is not given */
    REGARD_F32 = 1,
    REGARD_F16 = 2,
    REGARD_BF16 = 3,
    REGARD_E4M3 = 4, /* FP8 with no infinities */
    REGARD_E5M2 = 5,
    REGARD_BOOL = 6, /* one byte; for a bias that keeps the keys where it is not 0 */
    REGARD_F64 = 7,  /* for checking; lse and d_lse are then F64 too */
    REGARD_I32 = 8,  /* this and the next are only for functions and masks */
    REGARD_I64 = 9
} regard_dtype;

/* A view of [batch, token, head, dim]. Its shape comes from the problem. Strides count elements and are not negative;
 * an input may have strides of 0. The stride of an axis of size 1 is ignored.
 *
 *   packed tensors   have no batch axis
 *   paged k and v    batch is the page, and token the slot within it
 *   lse and d_lse    have no dim axis
 *   bias and d_bias  token is the query, and dim the key; d_bias is summed over its axes of stride 0 */
typedef struct regard_tensor {
    void *data;
    int32_t dtype;    /* a regard_dtype */
    int32_t reserved; /* 0 */
    int64_t batch_stride, token_stride, head_stride, dim_stride;
} regard_tensor;

/* A contiguous [batch, tokens, heads, dim] or [tokens, heads, dim] tensor. */
static inline regard_tensor regard_bshd(void *data, regard_dtype dtype, int64_t tokens, int64_t heads, int64_t dim) {
    regard_tensor tensor = {data, (int32_t)dtype, 0, tokens * heads * dim, heads * dim, dim, 1};
    return tensor;
}

/* A contiguous [batch, heads, tokens, dim] tensor. With a dim of 1 it describes a head-major lse. */
static inline regard_tensor regard_bhsd(void *data, regard_dtype dtype, int64_t heads, int64_t tokens, int64_t dim) {
    regard_tensor tensor = {data, (int32_t)dtype, 0, heads * tokens * dim, dim, tokens * dim, 1};
    return tensor;
}

/* fp32 values indexed by [batch, head]; a stride of 0 shares a value. Absent while `data` is NULL. */
typedef struct regard_head_values {
    const float *data;
    int64_t batch_stride, head_stride;
} regard_head_values;

/* ---- Functions ---- */

#define REGARD_MAX_RANK 4
#define REGARD_MAX_NODES 256 /* of a mask's function */
#define REGARD_MAX_SCORE_NODES 1024
#define REGARD_MAX_ARRAYS 16

/* Strides count elements and are not negative. In the score function of an F64 q, arrays and nodes may be F64 wherever
 * they may be F32. */
typedef struct regard_array {
    const void *data;
    int32_t dtype; /* BOOL, I32, I64 or F32 */
    int32_t rank;
    int64_t sizes[REGARD_MAX_RANK], strides[REGARD_MAX_RANK];
} regard_array;

/* Each has torch's meaning, and integers wrap. Arguments have the node's own dtype unless a comment says otherwise. */
typedef enum regard_op {
    REGARD_OP_BATCH, /* these four are the indices, I32 or I64 */
    REGARD_OP_HEAD,
    REGARD_OP_QUERY,
    REGARD_OP_KEY,
    REGARD_OP_SCALAR,  /* scalars[index] */
    REGARD_OP_LOAD,    /* arrays[index] at integer arguments, which count from the end if negative, and are clamped */
    REGARD_OP_CONVERT, /* from any dtype */
    REGARD_OP_SELECT,  /* the second argument where the first, a BOOL, is true, and else the third */

    REGARD_OP_ADD, /* these six take integers or F32 */
    REGARD_OP_SUBTRACT,
    REGARD_OP_MULTIPLY,
    REGARD_OP_MINIMUM,
    REGARD_OP_MAXIMUM,
    REGARD_OP_ABS,

    REGARD_OP_LESS, /* these three take two of any one dtype, and are BOOL */
    REGARD_OP_LESS_EQUAL,
    REGARD_OP_EQUAL,

    REGARD_OP_FLOOR_DIVIDE, /* these four take integers; the first two round down, and give 0 for a divisor of 0 */
    REGARD_OP_REMAINDER,
    REGARD_OP_SHIFT_LEFT,
    REGARD_OP_SHIFT_RIGHT,

    REGARD_OP_AND, /* these three take integers or BOOL */
    REGARD_OP_OR,
    REGARD_OP_XOR,

    REGARD_OP_DIVIDE, /* these three take F32 */
    REGARD_OP_FLOOR,
    REGARD_OP_SQRT,

    REGARD_OP_SCORE,  /* this and the rest are F32, and only for score functions; the score is F64 if q is */
    REGARD_OP_DETACH, /* its argument, with no gradient */
    REGARD_OP_EXP,
    REGARD_OP_EXPM1,
    REGARD_OP_LOG,
    REGARD_OP_LOG1P,
    REGARD_OP_TANH,
    REGARD_OP_ERF,
    REGARD_OP_SIN,
    REGARD_OP_COS,
    REGARD_OP_POW
} regard_op;

typedef struct regard_node {
    int32_t op;                    /* a regard_op */
    int32_t dtype;                 /* BOOL, I32, I64 or F32 */
    int32_t args[REGARD_MAX_RANK]; /* earlier nodes, as many as the operation takes */
    int32_t index;                 /* of a scalar or an array */
} regard_node;

/* An F32 node takes `real`, and the others `integer`. */
typedef union regard_scalar {
    int64_t integer;
    double real;
} regard_scalar;

/* The last node is the result. The three lists are in the host's memory, and the arrays' data in the device's. */
typedef struct regard_function {
    const regard_node *nodes;
    const regard_scalar *scalars;
    const regard_array *arrays;
    int32_t node_count, scalar_count, array_count;
    int32_t reserved; /* 0 */
} regard_function;

/* ---- Masks ---- */

typedef enum regard_mask_kind {
    REGARD_NO_MASK = 0,
    REGARD_MASK_FUNCTION = 1,
    REGARD_MASK_DENSE = 2,
    REGARD_MASK_INTERVALS = 3,
    REGARD_MASK_BLOCKS = 4
} regard_mask_kind;

typedef enum regard_mask_flag {
    REGARD_MASK_BY_BATCH = 1 << 0, /* each sequence has a pattern of its own */
    REGARD_MASK_BY_HEAD = 1 << 1   /* each query head has */
} regard_mask_flag;

/* Which keys each query sees, with both counted from their sequence's start. regard_build_mask fills `data`, and a call
 * is given the same struct.
 *
 * The sizes must be the call's, with two exceptions. A `batch` or `heads` of 1 without its flag fits any. And where the
 * call is packed or paged, seq_q or seq_kv need only cover each sequence. */
typedef struct regard_mask {
    void *data;     /* memory of the device, at a multiple of REGARD_WORKSPACE_ALIGNMENT; it may be copied elsewhere */
    size_t bytes;   /* at least regard_mask_size's */
    int32_t kind;   /* a regard_mask_kind */
    uint32_t flags; /* regard_mask_flag bits */
    int64_t batch, heads, seq_q, seq_kv;
    int64_t bitmaps; /* room for this many partly visible cells, or 0 for the default; a GPU needs it for all */
} regard_mask;

/* ---- The problem ---- */

typedef enum regard_device_type { REGARD_CPU = 0, REGARD_CUDA = 1 } regard_device_type;

typedef enum regard_flag {
    REGARD_CAUSAL = 1 << 0,           /* the right bound is 0, whatever window_right says */
    REGARD_TOP_LEFT = 1 << 1,         /* the diagonal starts at the first key; by default it ends at the last */
    REGARD_HAS_WINDOW_LEFT = 1 << 2,  /* window_left is set */
    REGARD_HAS_WINDOW_RIGHT = 1 << 3, /* window_right is set */
    REGARD_HAS_SCALE = 1 << 4,        /* scale is set; by default it is 1 / sqrt(dim_qk) */
    REGARD_DETERMINISTIC = 1 << 5,    /* the backward gives the same bits on every run; the forward always does */
    REGARD_BATCH_INVARIANT = 1 << 6,  /* a sequence's o and lse have the same bits whatever else is in the batch */
    REGARD_ALLOW_TF32 = 1 << 7        /* a GPU may round the f32 operands of a product to TF32; set it in both passes */
} regard_flag;

/* The inputs and options, the same for the forward and its backward. All pointers but `engine` and the lists of
 * `score` point to memory of the device. Only a run follows them: planning looks at whether they are NULL and at their
 * alignment, and there the `data` of a regard_tensor may be NULL, which stands for an aligned address. */
typedef struct regard_problem {
    size_t size;

    int32_t device_type;  /* a regard_device_type */
    int32_t device_index; /* the CUDA device's ordinal */
    int32_t target;       /* for explain alone: a compute capability, such as 90, in place of a present device's */
    uint32_t flags;       /* regard_flag bits */
    const char *engine;   /* pins an engine by name; if it declines, that is an error */

    int64_t batch;  /* sequences */
    int64_t seq_q;  /* q's token axis: rows of a sequence, or of the whole tensor when it is packed */
    int64_t seq_kv; /* the same for k and v; 0 when they are paged */
    int64_t heads_q;
    int64_t heads_kv; /* 0 means heads_q */
    int64_t dim_qk;
    int64_t dim_v; /* 0 means dim_qk */
    regard_tensor q, k, v;

    int64_t window_left, window_right; /* keys seen on each side of the diagonal; each has a flag */
    double scale;                      /* has a flag */
    double softcap;                    /* 0 means none */
    regard_tensor bias;                /* F32, q's dtype or BOOL */
    regard_head_values alibi_slopes;   /* by query head */
    const float *sinks;                /* [heads_q] */

    double dropout_p;                    /* in [0, 1) */
    uint64_t dropout_seed;               /* plus *dropout_seed_device, if that is given */
    uint64_t dropout_offset;             /* plus *dropout_offset_device, if that is given */
    const uint64_t *dropout_seed_device; /* read when the kernel runs, so a graph replay can see new values */
    const uint64_t *dropout_offset_device;

    const int32_t *cu_seqlens_q;  /* [batch + 1]: makes q, o and lse packed */
    const int32_t *cu_seqlens_kv; /* [batch + 1]: makes k and v packed */
    const int32_t *seqlens_q;     /* [batch]: the used lengths */
    const int32_t *seqlens_kv;
    int64_t max_seqlen_q, max_seqlen_kv; /* hints; a wrong one can cost speed, never correctness */

    const int32_t *page_table; /* [batch, max_pages]: makes k and v paged; needs seqlens_kv */
    int64_t page_table_stride; /* between sequences; 0 means max_pages */
    int64_t max_pages, page_count, page_size;

    regard_head_values q_descale, k_descale, v_descale; /* by KV head; only for FP8 tensors */

    regard_mask mask; /* optional; a key must pass both it and the window */

    /* Optional: replaces each score, after the scale and the softcap and before the bias and ALiBi. Its result has the
     * score's dtype. Queries and keys count from their sequence's start. What it gives at a hidden pair is ignored.
     * On a GPU a plan serves one list of nodes, with any scalars and arrays. */
    regard_function score;

    /* How many SMs the persistent kernels leave free for other streams, such as a collective's. It must leave the call
     * one. The CPU ignores it. */
    int64_t sm_margin;
} regard_problem;

/* ---- Arguments ---- */

/* Must call task(context, begin, end) on ranges that cover [0, count) once, on any threads, and return when all have
 * returned. Tasks never wait for each other. */
typedef void (*regard_task)(void *context, int64_t begin, int64_t end);
typedef void (*regard_parallel_for)(void *pool, int64_t count, regard_task task, void *context);

/* What a run borrows from its caller. Planning ignores it. */
typedef struct regard_resources {
    void *workspace; /* device memory with any contents; runs that may overlap in time need one each */
    size_t workspace_bytes;
    void *stream;                     /* a CUstream or cudaStream_t; NULL is the legacy default stream */
    regard_parallel_for parallel_for; /* the CPU's threads; NULL means the library's own */
    void *pool;                       /* passed to parallel_for */
    int32_t threads;                  /* the most CPU threads to use; 0 means one for each core, within the CPU quota */
    int32_t reserved;                 /* 0 */
} regard_resources;

typedef struct regard_forward_args {
    size_t size;
    regard_resources run;
    regard_tensor o;         /* q's dtype; for an FP8 q, BF16, F16, E4M3 or E5M2 */
    regard_tensor lse;       /* optional; F32 */
    const float *out_scale;  /* optional, with an FP8 q: o is multiplied by this one value before it is stored */
    float *out_amax;         /* optional, with an FP8 q: receives the largest |o| before out_scale */
    regard_tensor max_logit; /* optional, like lse: each row's largest logit, sinks aside, or -inf if it sees no key */
} regard_forward_args;

typedef struct regard_backward_args {
    size_t size;
    regard_resources run;
    regard_tensor o, lse;     /* inputs: the forward's results, or their merge over several key ranges */
    regard_tensor d_o;        /* input */
    regard_tensor d_lse;      /* optional input */
    regard_tensor dq, dk, dv; /* outputs, each in its input's dtype */
    regard_tensor d_bias;     /* optional output, in the bias's dtype */
    float *d_sinks;           /* optional output: [heads_q] */
    float *d_alibi_slopes;    /* optional output: [batch, heads_q], even if the batch shares its slopes */
    /* Optional: a list in the host's memory, with an entry for each of score.arrays. An entry is NULL, or receives that
     * array's gradient: contiguous, with its sizes and dtype. A plan fixes which are NULL. */
    void *const *d_arrays;
} regard_backward_args;

/* ---- Output layout ---- */

/* The dtypes and strides that new outputs should have; each `data` is NULL. o and dq keep q's order of strides with
 * the gaps removed, dk keeps k's and dv keeps v's. lse is head-major. For paged k and v, dk and dv are absent. */
typedef struct regard_layout {
    size_t size;
    regard_tensor o, lse, dq, dk, dv;
} regard_layout;

/* Needs no data and no device. */
REGARD_API regard_status regard_output_layout(const regard_problem *problem, regard_layout *layout);

/* ---- Plans ---- */

/* Immutable; any threads and streams may run it at once. It fixes the pass, the device, the dtypes, the head counts
 * and dims, the features, the layout class and sm_margin. Batch, lengths, strides, scale and window may differ in each
 * run. */
typedef struct regard_plan regard_plan;

/* These route the problem, and compile or load its kernels. `args` may be NULL, which stands for the layout of
 * regard_output_layout, with no optional gradients. */
REGARD_API regard_status regard_forward_plan(const regard_problem *problem, const regard_forward_args *args,
                                             regard_plan **plan);
REGARD_API regard_status regard_backward_plan(const regard_problem *problem, const regard_backward_args *args,
                                              regard_plan **plan);

/* Work that was launched with the plan, or captured in a graph, stays valid. Takes NULL. */
REGARD_API void regard_plan_destroy(regard_plan *plan);

/* The name of the plan's engine. */
REGARD_API const char *regard_plan_engine(const regard_plan *plan);

/* For callers who cache plans: calls whose keys have equal bytes get equal plans. A key means nothing in another
 * process. These validate the call, and cost far less than planning. */
typedef struct regard_key {
    uint64_t words[16];
} regard_key;

REGARD_API regard_status regard_forward_key(const regard_problem *problem, const regard_forward_args *args,
                                            regard_key *key);
REGARD_API regard_status regard_backward_key(const regard_problem *problem, const regard_backward_args *args,
                                             regard_key *key);

/* ---- Runs ---- */

/* The workspace that a run of the plan on this problem needs. It depends on declared shapes alone, and may be 0. */
REGARD_API regard_status regard_workspace_size(const regard_plan *plan, const regard_problem *problem, size_t *bytes);

/* On a GPU these only launch on the stream. They never allocate, compile, synchronise or read device memory, so they
 * can be captured in a graph. On the CPU they return when the results are written.
 *
 * A bad length, offset or page id on a GPU gives NaN wherever it reaches. The first run, merge or append on that device
 * after the GPU got there returns REGARD_INVALID, and later ones work. */
REGARD_API regard_status regard_forward(const regard_plan *plan, const regard_problem *problem,
                                        const regard_forward_args *args);
REGARD_API regard_status regard_backward(const regard_plan *plan, const regard_problem *problem,
                                         const regard_backward_args *args);

/* ---- Merging partial results ---- */

/* The results of the same queries over two sets of keys, and where the result over both goes. Each o is
 * [batch, seq_q, heads_q, dim_v], and may be F32, F16 or BF16 whatever the others are; each lse is F32. On the CPU all
 * may be F64 instead. For packed tensors, batch is 1. */
typedef struct regard_merge_args {
    size_t size;
    regard_resources run; /* no workspace is needed */
    int32_t device_type, device_index;
    int64_t batch, seq_q, heads_q, dim_v;
    regard_tensor o_a, lse_a; /* a row whose lse is infinite saw no key, and its o is ignored */
    regard_tensor o_b, lse_b;
    regard_tensor o, lse; /* each may be exactly one of its two inputs; lse is optional */
} regard_merge_args;

/* Needs no plan. On a GPU the first call compiles or loads a small kernel, even if it has no rows; apart from that it
 * only launches on the stream. Any call can be captured in a graph. */
REGARD_API regard_status regard_merge(const regard_merge_args *args);

/* ---- Appending to a cache ---- */

typedef enum regard_append_flags {
    REGARD_ROTARY_INTERLEAVED = 1 << 0, /* pair i is the columns 2 i and 2 i + 1; otherwise i and i + pairs */
    REGARD_ROTARY_Q_AT_START = 1 << 1   /* all of a sequence's queries turn as its first new token does */
} regard_append_flags;

/* New keys and values, the cache that they join, and optionally a rotary embedding of those keys and of the queries. */
typedef struct regard_append_args {
    size_t size;
    regard_resources run; /* no workspace is needed */
    int32_t device_type, device_index;
    int64_t batch, tokens, heads_kv, dim_qk, dim_v;
    regard_tensor k, v;             /* [batch, tokens, heads_kv, dim], each of its cache's dtype */
    regard_tensor k_cache, v_cache; /* [page_count, page_size, heads_kv, dim]; where they overlap, either is written */
    const int32_t *page_table;      /* [batch, max_pages]; without it, sequence b has page b and no other */
    int64_t page_table_stride;      /* between sequences; 0 means max_pages */
    int64_t max_pages, page_count, page_size;
    const int32_t *seqlens_kv; /* [batch]: the new tokens go behind so many */
    int32_t *new_seqlens_kv;   /* output [batch]: the seqlens_kv of the forward that follows */

    /* With `pairs` above 0, the first 2 * pairs columns of each key and query turn. They must not be FP8. */
    int64_t pairs, positions;
    regard_tensor cos, sin;         /* [positions, pairs], on the token and dim axes */
    const int32_t *first_positions; /* optional [batch]: of the first new token, in place of seqlens_kv */
    int64_t seq_q, heads_q;         /* both 0 for no q */
    regard_tensor q, rotated_q;     /* [batch, seq_q, heads_q, dim_qk]; the second is an output */
    uint32_t flags;                 /* regard_append_flags */
    int32_t reserved;               /* 0 */
} regard_append_args;

/* Needs no plan, and loads and launches as regard_merge does. On no device does it refuse a bad length, position or
 * page id. It skips the tokens that such a value reaches, and a forward with new_seqlens_kv and that table reports it:
 * a bad length stays bad, and a position outside cos makes the length -1. */
REGARD_API regard_status regard_append(const regard_append_args *args);

/* ---- Building masks ---- */

/* Only the source of the mask's kind is read. An array's first two sizes are the mask's batch and heads, or 1 where the
 * mask lacks that flag. Keys and blocks that the mask does not have are ignored. */
typedef struct regard_mask_args {
    size_t size;
    regard_resources run; /* no workspace is needed */
    int32_t device_type, device_index;
    regard_mask mask;
    regard_function function; /* its result is a BOOL: whether the query sees the key */
    regard_array seen;        /* dense: BOOL [batch, heads, seq_q, seq_kv] */
    regard_array begin,
        end;             /* intervals: integers [batch, heads, seq_q, n]; a query sees the keys in any [begin, end) */
    regard_array chosen; /* blocks: integers [batch, heads, query blocks, n], in any order; -1 is none */
    int64_t block_rows, block_keys;
} regard_mask_args;

/* The memory that the mask needs. It depends on declared sizes and strides alone, and needs no data and no device. */
REGARD_API regard_status regard_mask_size(const regard_mask_args *args, size_t *bytes);

/* Fills mask.data, which then holds all that calls need: the source may change or go. A mask must not be built again
 * between a forward and its backward. On a GPU the first build of a process loads a kernel, unless a plan with a mask
 * has. After that it only launches on the stream, and can be captured in a graph. */
REGARD_API regard_status regard_build_mask(const regard_mask_args *args);

/* Counts the pairs that one head of one sequence sees. */
typedef struct regard_survey {
    size_t size;
    int64_t batch, head;
    int64_t seq_q, seq_kv; /* the sequence's lengths */
    uint32_t flags;        /* this and the window are as in a problem */
    int32_t reserved;      /* 0 */
    int64_t window_left, window_right;
    int64_t tile_rows, tile_keys; /* with `tiles` */
    int64_t *tiles;               /* optional output: the visible pairs of each tile, row by row */
    int64_t visible;              /* output */
    int64_t computed;             /* output: the pairs of the cells that hold a visible one */
} regard_survey;

/* The mask's data must be in the host's memory. */
REGARD_API regard_status regard_survey_mask(const regard_mask *mask, regard_survey *survey);

/* ---- Explaining ---- */

typedef struct regard_route {
    size_t size;
    char engine[32];     /* the chosen engine; empty if all decline */
    char variants[1024]; /* the names of its kernel variants, separated by spaces */
    char text[4096];     /* the facts, then a line for each engine: chosen, or why not */
} regard_route;

/* These compile nothing, and with problem->target set they need no GPU. If every engine declines they fill `route`
 * and return REGARD_UNSUPPORTED. `args` is as for planning. */
REGARD_API regard_status regard_forward_explain(const regard_problem *problem, const regard_forward_args *args,
                                                regard_route *route);
REGARD_API regard_status regard_backward_explain(const regard_problem *problem, const regard_backward_args *args,
                                                 regard_route *route);

/* ---- Kernel variants and the machine ---- */

/* One compiled form of a GPU kernel. The library owns it, and may add fields at its end. */
typedef struct regard_variant {
    size_t size;
    const char *name, *engine, *family;
    int32_t threads, shared_bytes; /* of one block */
} regard_variant;

/* Calls `visit` with each variant that can run on the compute capability `target`, or with all if that is 0.
 * The variant is valid during that call. */
REGARD_API regard_status regard_list_variants(int32_t target, void (*visit)(void *context, const regard_variant *),
                                              void *context);

typedef struct regard_compilation {
    size_t size;
    int32_t cached;   /* 1 if the cache already held it */
    int32_t reserved; /* 0 */
    char path[4096];  /* its cache entry; empty if the cache cannot be written */
    char log[4096];   /* the compiler's report of registers, spills and warnings */
} regard_compilation;

/* Puts a variant into the kernel cache. Needs NVRTC and no GPU. `result` may be NULL. */
REGARD_API regard_status regard_compile_variant(const char *name, int32_t target, regard_compilation *result);

/* Adds a folder in which to look for NVRTC, ahead of the system's. It has no effect once NVRTC is open. */
REGARD_API regard_status regard_add_nvrtc_folder(const char *folder);

typedef struct regard_device_info {
    size_t size;
    int32_t target; /* compute capability: 90 for an H100 */
    int32_t multiprocessors;
    char name[128];
} regard_device_info;

/* REGARD_DEVICE_ERROR if there is no driver or no such CUDA device. */
REGARD_API regard_status regard_get_device_info(int32_t index, regard_device_info *info);

/* Lines of text on the version, the engines, the driver, the devices, NVRTC and the cache, cut to fit `capacity`. */
REGARD_API regard_status regard_describe_system(char *text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
