/* The tensor cores: mma and wgmma. Each warp of a warpgroup computes its own 16 rows, at moments of its own. */
#include "machine.h"
#include "numbers.h"

/* An operand's rows have 32 bytes along k: two pieces, each of 8 or 16 elements. */
enum { M = 16, MAX_K = 32, MAX_N = 256, FP8_SUM_BITS = 13 };

#define INNER static inline __attribute__((always_inline))

typedef float Two __attribute__((vector_size(8), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4)));

/* d = a b, for one warp. Along M, the two rows that a lane holds are neighbours. b lies as it does in memory. */
static _Alignas(64) struct { float a[MAX_K][M], b[MAX_K * MAX_N], d[MAX_N][M]; } tile;

INNER size_t place_of_row(size_t row) { return row % 8 * 2 + row / 8; }

/* `each` is the number of elements in a register. */
INNER void scatter_a_fragment(size_t lane, const float *wide, size_t each) {
    for (size_t i = 0; i < 4; i++)
        for (size_t j = 0; j < each; j++) tile.a[(i / 2 * 4 + lane % 4) * each + j][lane / 4 * 2 + i % 2] = *wide++;
}

INNER void load_a_fragment(int dtype, size_t lane, const u32 *registers) {
    float wide[16];
    widen(dtype, registers, wide);
    if (is_fp8(dtype))
        scatter_a_fragment(lane, wide, 4);
    else
        scatter_a_fragment(lane, wide, 2);
}

/* b's element (k, column) is at k * k_step + column * n_step. */
INNER void multiply(size_t n, size_t depth, size_t k_step, size_t n_step) {
    for (size_t column = 0; column < n; column += 4) {
        Floats sums[4][2] = {0};
        for (size_t k = 0; k < depth; k++)
            for (size_t i = 0; i < 4; i++)
                for (size_t half = 0; half < 2; half++)
                    sums[i][half] += *(Floats *)&tile.a[k][8 * half] * tile.b[k * k_step + (column + i) * n_step];
        for (size_t i = 0; i < 8; i++) *(Floats *)&tile.d[column + i / 2][i % 2 * 8] = sums[i / 2][i % 2];
    }
}

/* Of floats that are not negative, whose bits are in the same order. */
INNER Floats largest(Floats a, Floats b) {
    Integers is_a = (Integers)a > (Integers)b;
    return (Floats)(((Integers)a & is_a) | ((Integers)b & ~is_a));
}

/* The power of two in x's exponent field, where a subnormal has `least`. */
INNER Floats power_of(Floats x, float least) {
    return (Floats)((Words)largest((Floats)((Words)x & 0x7f800000), (Floats){0} + least) & (Words)(x != 0));
}

/* d += a b, as FP8 wgmma does it. The products and d are aligned to the largest exponent among them, and each is cut
 * towards zero at FP8_SUM_BITS below that. So is their sum, at its own exponent. */
INNER void accumulate_narrowly(size_t n, float least) {
    const u32 kept = ~0U << (FLT_MANT_DIG - 1 - FP8_SUM_BITS);
    float a_powers[MAX_K][M], b_powers[MAX_K];
    for (size_t k = 0; k < MAX_K; k++)
        for (size_t row = 0; row < M; row += 8)
            *(Floats *)&a_powers[k][row] = power_of(*(Floats *)&tile.a[k][row], least);
    for (size_t column = 0; column < n; column++) {
        const float *b = &tile.b[column * MAX_K];
        for (size_t k = 0; k < MAX_K; k += 8) *(Floats *)&b_powers[k] = power_of(*(const Floats *)&b[k], least);
        for (size_t first = 0; first < M; first += 8) {
            Floats d = *(Floats *)&tile.d[column][first], plain = d;
            Floats top = largest(power_of(d, 0), (Floats){0} + 0x1p-100F);
            for (size_t k = 0; k < MAX_K; k++) {
                top = largest(top, *(Floats *)&a_powers[k][first] * b_powers[k]);
                plain += *(Floats *)&tile.a[k][first] * b[k];
            }
            Floats scale = (1 << FP8_SUM_BITS) / top;
            Words sum = (Words) __builtin_convertvector(d * scale, Integers);
            for (size_t k = 0; k < MAX_K; k++)
                sum += (Words) __builtin_convertvector(*(Floats *)&tile.a[k][first] * b[k] * scale, Integers);
            Words cut = (Words)(__builtin_convertvector((Integers)sum, Floats) / scale) & kept;
            Words is_finite = (Words)(plain * 0 == 0);
            *(Floats *)&tile.d[column][first] = (Floats)((cut & is_finite) | ((Words)plain & ~is_finite));
        }
    }
}

/* d + product, rounded towards zero, as the tensor cores round an fp32 accumulator. */
INNER Four add_truncating(Four d, Four product) {
    typedef int Signs __attribute__((vector_size(16)));
    Four sum = d + product, part = sum - d, rest = (d - (sum - part)) + (product - part);
    return (Four)((Signs)sum + (((rest < 0) & (sum > 0)) | ((rest > 0) & (sum < 0))));
}

INNER void load_d_fragment(size_t lane, const float *d, size_t n, bool add) {
    for (size_t i = 0; i < n / 2; i++)
        tile.d[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 * 2 + i / 2 % 2] = add ? d[i] : 0;
}

INNER void store_d_fragment(size_t lane, float *d, size_t n, bool add) {
    for (size_t column = lane % 4 * 2; column < n; column += 8, d += 4) {
        Two left = *(Two *)&tile.d[column][lane / 4 * 2], right = *(Two *)&tile.d[column + 1][lane / 4 * 2];
        Four product = {left[0], right[0], left[1], right[1]};
        *(Four *)d = add ? add_truncating(*(Four *)d, product) : product;
    }
}

/* ---- mma ---- */

/* The products are taken in the order of k, as wgmma's are. `each` is the number of elements in a register. */
INNER void multiply_fragments(Warp *warp, int dtype, size_t each) {
    Two sums[2][LANES];
    float a[LANES][16], wide[16];
    Floats b[MAX_K];
    EACH_LANE(lane) {
        const Operands *operands = &warp->lanes[lane].operands;
        const u32 *registers = operands->in[1];
        widen(dtype, operands->in[0], a[lane]);
        widen(dtype, &(Piece){registers[0], registers[1]}, wide);
        for (size_t i = 0; i < 2 * each; i++) b[(size_t)lane % 4 * 2 * each + i][lane / 4] = wide[i];
    }
    for (size_t half = 0; half < 2; half++) {
        Floats rows[8] = {0};
        for (size_t k = 0; k < 8 * each; k++) {
            size_t lane = k / each % 4, reg = k / (4 * each), element = (reg * 2 + half) * each + k % each;
            for (size_t row = 0; row < 8; row++)
                rows[row] += b[(2 * lane + reg) * each + k % each] * a[4 * row + lane][element];
        }
        memcpy(sums[half], rows, sizeof rows);
    }
    EACH_LANE(lane) {
        Four *d = warp->lanes[lane].operands.out;
        *d = add_truncating(*d, (Four){sums[0][lane][0], sums[0][lane][1], sums[1][lane][0], sums[1][lane][1]});
    }
}

VECTORISED static void execute_mma(Warp *warp) {
    int dtype = (int)warp->lanes[0].operands.value;
    if (is_fp8(dtype))
        multiply_fragments(warp, dtype, 4);
    else if (dtype == DTYPE_F32)
        multiply_fragments(warp, DTYPE_F32, 1);
    else if (dtype == DTYPE_BF16)
        multiply_fragments(warp, DTYPE_BF16, 2);
    else
        multiply_fragments(warp, DTYPE_F16, 2);
}

void mma_of_dtype(int dtype, float *d, const u32 *a, const u32 *b) {
    warp_instruction("mma", execute_mma, (Operands){.value = (u32)dtype, .out = d, .in = {a, b}});
}

/* ---- wgmma's operands in shared memory ---- */

typedef struct {
    u32 start, leading, stride, swizzle;
    bool transposed;
} Matrix;

static Matrix decode(u64 descriptor, bool transposed) {
    static const u32 swizzles[] = {0, 128, 64, 32};
    if (descriptor & ~0xc0003fff3fff3fffULL)
        fault("the wgmma descriptor %016llx has a reserved bit or a base offset set", descriptor);
    return (Matrix){(u32)(descriptor & 0x3fff) << 4, (u32)(descriptor >> 16 & 0x3fff) << 4,
                    (u32)(descriptor >> 32 & 0x3fff) << 4, swizzles[descriptor >> 62], transposed};
}

/* The address of the eight elements from (mn, k) on. They run along k, or if the matrix is transposed along mn.
 * Two FP8 elements count as one here. */
INNER u32 piece_address(const Matrix *matrix, u32 mn, u32 k) {
    u32 width = matrix->swizzle;
    u32 offset = 0;
    if (!width)
        offset = mn / 8 * matrix->stride + k / 8 * matrix->leading + (matrix->transposed ? k : mn) % 8 * 16;
    else if (matrix->transposed)
        offset = (2 * mn >> __builtin_ctz(width)) * matrix->leading + (2 * mn & (width - 1)) + k / 8 * matrix->stride +
                 k % 8 * width;
    else
        offset = mn / 8 * matrix->stride + mn % 8 * width + 2 * k;
    return swizzled(matrix->start + offset, width);
}

/* Piece `i` of an operand starts at this mn and k. */
INNER u32 piece_mn(const Matrix *matrix, u32 i) { return matrix->transposed ? i / 16 * 8 : i / 2; }
INNER u32 piece_k(const Matrix *matrix, u32 i) { return matrix->transposed ? i % 16 : i % 2 * 8; }

static void check_matrix(const Block *block, const Matrix *matrix, u32 first, u32 count) {
    for (u32 i = 0; i < 2 * count; i++) {
        u32 address = piece_address(matrix, first + piece_mn(matrix, i), piece_k(matrix, i));
        u32 offset = address - SHARED_START;
        if (offset + 16ULL <= machine.launch->shared_bytes && block->written_at[offset / 16] <= block->fences) continue;
        shared_pointer(block, "wgmma's read", address, 16, 16);
        check_fenced(block, "wgmma", address, 16);
    }
}

INNER const char *piece_at(const Block *block, const Matrix *matrix, u32 first, u32 i) {
    return block->shared + piece_address(matrix, first + piece_mn(matrix, i), piece_k(matrix, i)) - SHARED_START;
}

INNER void load_a(const Block *block, const Matrix *matrix, int dtype, u32 first) {
    size_t length = piece_length(dtype);
    for (u32 i = 0; i < 2 * M; i++) {
        float wide[16];
        widen(dtype, piece_at(block, matrix, first, i), wide);
        size_t row = piece_mn(matrix, i), k = piece_k(matrix, i) * length / 8;
        for (size_t j = 0; j < length; j++)
            *(matrix->transposed ? &tile.a[k][place_of_row(row + j)] : &tile.a[k + j][place_of_row(row)]) = wide[j];
    }
}

INNER void load_b(const Block *block, const Matrix *b, int dtype, u32 n) {
    size_t length = piece_length(dtype);
    for (u32 i = 0; i < 2 * n; i++)
        widen(dtype, piece_at(block, b, 0, i),
              &tile.b[b->transposed ? piece_k(b, i) * n + piece_mn(b, i) : i * length]);
}

/* ---- wgmma. A warp's products run in order: when they are issued, or at a later wait. ---- */

typedef struct {
    SimProduct form;
    Matrix a, b;
    float *d[LANES];
    const u32 *a_registers[LANES];
    u32 a_values[LANES][4]; /* when it was issued */
    u32 group;
    bool done;
} Product;

VECTORISED static void run_product(const Warp *warp, Product *product) {
    const SimProduct *form = &product->form;
    if (product->done) return;
    product->done = true;
    if (form->a_registers)
        EACH_LANE(lane) load_a_fragment(form->dtype, lane, product->a_values[lane]);
    else
        load_a(warp->block, &product->a, form->dtype, warp->index % 4 * M);
    load_b(warp->block, &product->b, form->dtype, (u32)form->n);
    size_t n = (size_t)form->n;
    if (is_fp8(form->dtype)) {
        EACH_LANE(lane) load_d_fragment(lane, product->d[lane], n, form->add);
        accumulate_narrowly(n, form->dtype == DTYPE_E4M3 ? 0x1p-6F : 0x1p-14F);
    } else if (form->b_transposed) {
        multiply(n, 16, n, 1);
    } else {
        multiply(n, 16, 1, 16);
    }
    EACH_LANE(lane) store_d_fragment(lane, product->d[lane], n, form->add && !is_fp8(form->dtype));
}

static void run_products(Warp *warp, size_t count) {
    for (size_t i = 0; i < count; i++) run_product(warp, (Product *)warp->products.items + i);
}

static u64 hash_of(const SimProduct *form) {
    u64 flags = (u64)form->n << 3 | (u64)form->add << 2 | (u64)form->a_transposed << 1 | (u64)form->b_transposed;
    return ((form->a * 0x9e3779b97f4a7c15ULL) ^ form->b) * 0xbf58476d1ce4e5b9ULL + flags;
}

static void check_form(const Warp *warp, const SimProduct *form) {
    if ((warp->index | 3) >= warp->block->warp_count) fault("wgmma needs a whole warpgroup");
    if (!warp->fenced) fault("a warp's first wgmma needs a wgmma_fence before it");
    if (form->n < 8 || form->n > MAX_N || form->n % 8) fault("wgmma's n is %d, not a multiple of 8 to 256", form->n);
    EACH_LANE(lane)
    if (hash_of(warp->lanes[lane].operands.in[0]) != hash_of(form))
        fault("wgmma needs the same descriptors and flags in every lane, but lane %d differs", lane);
}

static void issue_product(Warp *warp) {
    const SimProduct *form = warp->lanes[0].operands.in[0];
    check_form(warp, form);
    warp->product_history = warp->product_history * 0x100000001b3ULL + hash_of(form);

    Product *product = list_append(&warp->products, sizeof *product);
    product->form = *form;
    product->group = warp->product_groups;
    product->done = false;
    product->a = decode(form->a, form->a_transposed);
    product->b = decode(form->b, form->b_transposed);
    if (!form->a_registers) check_matrix(warp->block, &product->a, warp->index % 4 * M, M);
    check_matrix(warp->block, &product->b, 0, (u32)form->n);
    EACH_LANE(lane) {
        const SimProduct *own = warp->lanes[lane].operands.in[0];
        product->d[lane] = own->d;
        product->a_registers[lane] = own->a_registers;
        if (own->a_registers) memcpy(product->a_values[lane], own->a_registers, sizeof *product->a_values);
    }
    if (warp->eager_products) run_products(warp, warp->products.count);
}

static void check_a_registers(const Product *product) {
    if (!product->form.a_registers) return;
    EACH_LANE(lane)
    if (memcmp(product->a_values[lane], product->a_registers[lane], sizeof *product->a_values) != 0)
        fault("lane %d has changed the A registers of a wgmma before this wait for it", lane);
}

static void await_products(Warp *warp) {
    require_same_value(warp);
    const Product *products = warp->products.items;
    size_t due = 0;
    while (due < warp->products.count && products[due].group + warp->lanes[0].operands.value < warp->product_groups)
        check_a_registers(&products[due++]);
    run_products(warp, completes_early(4) ? warp->products.count : due);
    list_drop_first(&warp->products, due, sizeof *products);
}

static void commit_products(Warp *warp) {
    warp->product_groups++;
    warp->eager_products = completes_early(3);
}

static void note_fence(Warp *warp) { warp->fenced = true; }

void wgmma_fence(void) { warp_instruction(__func__, note_fence, (Operands){0}); }
void wgmma_start(const SimProduct *product) { warp_instruction("wgmma", issue_product, (Operands){.in = {product}}); }
void wgmma_commit(void) { warp_instruction(__func__, commit_products, (Operands){0}); }
void wgmma_wait(int pending) { warp_instruction(__func__, await_products, (Operands){.value = (u32)pending}); }
