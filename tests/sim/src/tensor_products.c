/* The FP8 products of tcgen05 for a pair of blocks, and their commits.
 *
 * A product computes when it is issued or when a commit that covers it arrives, and is unfinished until that arrival.
 * A commit arrives at a random later step, or at the latest when no thread can run. */
#include "numbers.h"
#include "tensor.h"

enum { MAX_K = 64, MAX_N = 256, PIECE = 16 };

typedef struct {
    u32 start, leading, stride, swizzle;
    bool transposed;
} Matrix;

typedef struct {
    Block *blocks[2];
    const Thread *thread;
    u64 serial;
    u32 n, k, d, a_column;
    int a_dtype, b_dtype;
    bool add, a_in_cells, computed;
    Matrix a, b;
    Use use;
} Product;

typedef struct {
    Block *blocks[2];
    const Thread *thread;
    u64 serial, due; /* it covers the thread's products before `serial` */
    u32 barrier;
} Commit;

static List products, commits;
static u64 issued;

static Product *product_at(size_t index) { return (Product *)products.items + index; }
static Commit *commit_at(size_t index) { return (Commit *)commits.items + index; }

/* ---- Descriptors ---- */

static u32 field(u64 bits, int first, int count) { return (u32)(bits >> first) & ((1U << count) - 1); }

static Matrix decode_matrix(u64 descriptor, bool transposed) {
    static const u32 swizzles[8] = {[2] = 128, [4] = 64, [6] = 32};
    Matrix matrix = {field(descriptor, 0, 14) * 16, field(descriptor, 16, 14) * 16, field(descriptor, 32, 14) * 16,
                     swizzles[field(descriptor, 61, 3)], transposed};
    if (field(descriptor, 46, 3) != 1) fault("bits 46 to 48 of the matrix descriptor %016llx must be 1", descriptor);
    if (field(descriptor, 14, 2) || field(descriptor, 30, 2) || field(descriptor, 49, 12) || !matrix.swizzle)
        fault("the matrix descriptor %016llx has a reserved bit set, or a mode that is not simulated", descriptor);
    return matrix;
}

static void decode_form(u32 form, Product *product) {
    const u32 simulated = 3 << 4 | 1 << 7 | 1 << 10 | 1 << 16 | 63 << 17 | 31 << 24 | 1 << 29;
    if (form & ~simulated || field(form, 4, 2) != 1 || field(form, 24, 5) * 16 != 2 * TENSOR_LANES)
        fault("the instruction descriptor %08x is not simulated: only dense FP8 into 256 rows of fp32 is", form);
    if (field(form, 29, 1) && settings.target != 107)
        fault("the instruction descriptor %08x sets k_dim, which sm_%d lacks", form, settings.target);
    product->a_dtype = field(form, 7, 3) ? DTYPE_E5M2 : DTYPE_E4M3;
    product->b_dtype = field(form, 10, 3) ? DTYPE_E5M2 : DTYPE_E4M3;
    product->b.transposed = field(form, 16, 1);
    product->n = field(form, 17, 6) * 8;
    product->k = field(form, 29, 1) ? 64 : 32;
    u32 step = product->b.transposed ? 32 : 16;
    if (!product->n || product->n > MAX_N || product->n % step)
        fault("a product's n is %u, not a multiple of %u up to 256", product->n, step);
}

/* The address of the 16 elements from (mn, k) on. They run along k, or if the matrix is transposed along mn. */
static u32 piece_address(const Matrix *matrix, u32 mn, u32 k) {
    u32 width = matrix->swizzle;
    u32 offset = matrix->transposed ? mn / width * matrix->leading + mn % width + k / 8 * matrix->stride + k % 8 * width
                                    : mn / 8 * matrix->stride + mn % 8 * width + k;
    return swizzled(matrix->start + offset, width);
}

/* ---- Computing ---- */

static _Alignas(64) float a_values[TENSOR_LANES][MAX_K], b_values[MAX_K][MAX_N];

/* Element (mn, k) goes to to[mn * mn_step + k * k_step]. */
static void read_matrix(const Block *block, const Matrix *matrix, int dtype, u32 count, u32 depth, float *to,
                        size_t mn_step, size_t k_step) {
    if (!matrix->transposed && matrix->start % matrix->swizzle + depth > matrix->swizzle)
        fault("a product's %u elements along k pass the end of a swizzled row of %u bytes", depth, matrix->swizzle);
    for (u32 mn = 0; mn < count; mn += matrix->transposed ? PIECE : 1) {
        for (u32 k = 0; k < depth; k += matrix->transposed ? 1 : PIECE) {
            u32 address = piece_address(matrix, mn, k);
            float wide[PIECE];
            widen_fp8(dtype, (const u8 *)shared_pointer(block, "a product's read", address, PIECE, PIECE), wide);
            check_fenced(block, "a product", address, PIECE);
            for (size_t i = 0; i < PIECE; i++)
                to[mn * mn_step + k * k_step + i * (matrix->transposed ? mn_step : k_step)] = wide[i];
        }
    }
}

VECTORISED static void accumulate(const Product *product, TensorMemory *memory) {
    for (size_t row = 0; row < TENSOR_LANES; row += 4) {
        for (size_t column = 0; column < product->n; column += 16) {
            Floats sums[4][2] = {0};
            for (size_t k = 0; k < product->k; k++)
                for (size_t i = 0; i < 8; i++)
                    sums[i / 2][i % 2] += a_values[row + i / 2][k] * *(Floats *)&b_values[k][column + i % 2 * 8];
            for (size_t i = 0; i < 8; i++) {
                Floats *d = (Floats *)&memory->cells[row + i / 2][product->d + column + i % 2 * 8];
                *d = product->add ? *d + sums[i / 2][i % 2] : sums[i / 2][i % 2];
            }
        }
    }
}

static void compute(Product *product) {
    if (product->computed) return;
    product->computed = true;
    u32 half = product->n / 2;
    for (size_t rank = 0; rank < 2; rank++)
        read_matrix(product->blocks[rank], &product->b, product->b_dtype, half, product->k, &b_values[0][rank * half],
                    1, MAX_N);
    for (size_t rank = 0; rank < 2; rank++) {
        const Block *block = product->blocks[rank];
        if (!product->a_in_cells)
            read_matrix(block, &product->a, product->a_dtype, TENSOR_LANES, product->k, a_values[0], MAX_K, 1);
        for (size_t row = 0; product->a_in_cells && row < TENSOR_LANES; row++)
            for (size_t k = 0; k < product->k; k += PIECE)
                widen_fp8(product->a_dtype, (const u8 *)&block->tensor->cells[row][product->a_column] + k,
                          &a_values[row][k]);
        accumulate(product, block->tensor);
    }
}

/* ---- Issuing ---- */

static bool in_pair(Block *const *blocks, const Block *block) { return blocks[0] == block || blocks[1] == block; }

/* Only products of one thread with the same d and shape are sure to run in order. */
static bool follows(const Product *later, const Product *earlier) {
    return later && later->thread == earlier->thread && later->d == earlier->d && later->n == earlier->n &&
           later->k == earlier->k;
}

static void check_clashes(const char *what, const Block *block, Use use, const Product *own) {
    for (size_t i = 0; i < products.count; i++) {
        const Product *other = product_at(i);
        u64 strips = clashing(use, other->use);
        if (strips && in_pair(other->blocks, block) && !follows(own, other))
            fault("%s uses column %u of tensor memory while a product from warp %u may still %s it", what,
                  first_column(strips), other->thread->warp->index, strips & other->use.written ? "write" : "read");
    }
}

void check_against_products(const char *what, const Block *block, Use use) { check_clashes(what, block, use, NULL); }

static void find_pair(const char *what, Block **blocks) {
    for (u32 rank = 0; rank < 2; rank++) blocks[rank] = block_of_pair(what, machine.thread->block, rank);
    if (machine.thread->block != blocks[0]) fault("%s must come from the pair's leader", what);
}

static void issue(Product product, u64 a, u64 b, u32 form) {
    const char *what = "a product";
    product.thread = machine.thread;
    product.serial = issued++;
    find_pair(what, product.blocks);
    decode_form(form, &product);
    product.b = decode_matrix(b, product.b.transposed);
    if (!product.a_in_cells) product.a = decode_matrix(a, false);
    if ((product.d | product.a_column) >> 16) fault("a product's cells must start at lane 0");
    for (size_t rank = 0; rank < 2; rank++) {
        const Block *block = product.blocks[rank];
        product.use.written = strips_of(what, block, product.d, product.n);
        if (product.a_in_cells) product.use.read = strips_of(what, block, product.a_column, product.k / 4);
        check_against_warps(block, product.use);
    }
    if (product.use.read & product.use.written) fault("a product's a and d overlap");
    check_clashes(what, product.blocks[0], product.use, &product);
    *(Product *)list_append(&products, sizeof product) = product;
    if (!completes_early(4)) return;
    for (size_t i = 0; i < products.count; i++)
        if (follows(&product, product_at(i))) compute(product_at(i));
}

void tensor_product(u32 d, int add, u64 a, u64 b, u32 form) { issue((Product){.d = d, .add = add}, a, b, form); }

void tensor_product_from_tmem(u32 d, int add, u32 a, u64 b, u32 form) {
    issue((Product){.d = d, .add = add, .a_column = a, .a_in_cells = true}, 0, b, form);
}

/* ---- Commits ---- */

void tensor_commit(u32 barrier) {
    Commit commit = {.thread = machine.thread, .serial = issued, .due = ~0ULL, .barrier = barrier};
    find_pair(__func__, commit.blocks);
    for (size_t rank = 0; rank < 2; rank++) mbarrier_check(commit.blocks[rank], barrier);
    if (completes_early(2))
        commit.due = machine.step + (settings.timing == TIMING_RANDOM ? random_below(1U << random_below(10)) : 0);
    *(Commit *)list_append(&commits, sizeof commit) = commit;
    yield();
}

static void arrive(size_t index) {
    Commit commit = *commit_at(index);
    *commit_at(index) = *commit_at(--commits.count);
    size_t kept = 0;
    for (size_t i = 0; i < products.count; i++) {
        Product *product = product_at(i);
        if (product->thread != commit.thread || product->serial >= commit.serial) {
            *product_at(kept++) = *product;
            continue;
        }
        compute(product);
        for (size_t rank = 0; rank < 2; rank++)
            hand_over(commit.blocks[rank]->tensor->from_product, product->use.read | product->use.written);
    }
    products.count = kept;
    for (size_t rank = 0; rank < 2; rank++) mbarrier_count_arrival(commit.blocks[rank], commit.barrier);
    machine.progress++;
}

void commits_run_due(void) {
    for (size_t i = commits.count; i-- > 0;)
        if (commit_at(i)->due <= machine.step) arrive(i);
}

bool commits_run_one(bool any) {
    size_t first = commits.count ? random_below((u32)commits.count) : 0;
    for (size_t i = 0; i < commits.count; i++) {
        size_t index = (first + i) % commits.count;
        const Commit *commit = commit_at(index);
        if (any || mbarrier_is_awaited(commit->blocks[0], commit->barrier) ||
            mbarrier_is_awaited(commit->blocks[1], commit->barrier)) {
            arrive(index);
            return true;
        }
    }
    return false;
}

void commits_check_exit(const Block *block) {
    for (size_t i = 0; i < commits.count; i++)
        if (in_pair(commit_at(i)->blocks, block))
            fault("block %u exits while a commit is on its way to the mbarrier at shared offset %u", block->index,
                  commit_at(i)->barrier - SHARED_START);
}

void commits_reset(void) { products.count = commits.count = 0; }
