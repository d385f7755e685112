/* The dropout mapping: its fixed values, its fit to the register layouts, and its statistics. */
#include <math.h>

#include "check.h"
#include "math/dropout.h"

enum { LAST = REGARD_MAX_SIZE - 1, SIDE = 512 };

static const int patch_steps[] = {0, 1, 8, 9};

typedef struct {
    u64 seed, offset;
    int batch, head, query, key;
} position;

static int keeps(position at, double p, int query, int key) {
    Dropout dropout = dropout_make(at.seed, at.offset, dropout_threshold(p));
    return dropout_keeps(dropout, at.batch, at.head, at.query + query, at.key + key);
}

static bool same_words(PhiloxWords a, PhiloxWords b) { return a.x == b.x && a.y == b.y && a.z == b.z && a.w == b.w; }

/* The known answers that Philox's authors give: zeros, ones and the digits of pi. */
static void test_philox(void) {
    CHECK(same_words(philox((PhiloxWords){0}, 0, 0), (PhiloxWords){0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
    CHECK(same_words(philox((PhiloxWords){~0u, ~0u, ~0u, ~0u}, ~0u, ~0u),
                     (PhiloxWords){0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}));
    CHECK(same_words(philox((PhiloxWords){0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}, 0xA4093822, 0x299F31D0),
                     (PhiloxWords){0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

/* The vectors of docs/reference/dropout.md. They never change. */
static void test_vectors(void) {
    static const struct {
        position at;
        double p;
        u64 kept;
    } vectors[] = {{{0, 0, 0, 0, 0, 0}, 0.5, 0x0D5AE0E2BB4F501A},
                   {{0, 4, 0, 0, 0, 0}, 0.5, 0x0E2ABDBD4E03E0BA},
                   {{1, 0, 0, 0, 9, 0}, 0.5, 0x015481D6D394EE71},
                   {{1234, 8, 2, 5, 77, 100}, 0.1, 0xFFFFFFFEDDF76FED},
                   {{0x0123456789ABCDEF, 0xFEDCBA9876543210, 65536, 71279, LAST, LAST - 63}, 0.25, 0x6B9D45FEBEFD3AFF},
                   {{~0ull, ~0ull, LAST, LAST, 12, 7}, 0.9, 0x00000800000B0820}};
    for (size_t i = 0; i < sizeof vectors / sizeof vectors[0]; i++) {
        u64 kept = 0;
        for (int n = 0; n < 64; n++) kept |= (u64)keeps(vectors[i].at, vectors[i].p, 0, n) << n;
        CHECK(kept == vectors[i].kept);
    }
}

/* Of each 16 x 16 block of an accumulator, a lane holds rows lane / 4 + {0, 8}, columns 2 * (lane % 4) + {0, 1, 8, 9}.
 */
static void test_one_patch_serves_a_lane(bool transposed) {
    Dropout dropout = dropout_make(7, 12, dropout_threshold(0.5));
    for (int n = 0; n < 32 * 64; n++) {
        int lane = n % 32, first_query = n / 32 % 8 * 16, first_key = n / 256 * 16;
        DropoutPatch patch;
        for (int element = 0; element < 8; element++) {
            int row = lane / 4 + 8 * (element / 2 % 2), column = 2 * (lane % 4) + element % 2 + 8 * (element / 4);
            int query = transposed ? column : row, key = transposed ? row : column;
            if (element == 0) patch = dropout_patch(dropout, 1, 2, first_query + query, first_key + key);
            CHECK(same_words(patch.bytes, dropout_patch(dropout, 1, 2, first_query + query, first_key + key).bytes));
            CHECK(dropout_patch_keeps(patch, query, key) ==
                  dropout_keeps(dropout, 1, 2, first_query + query, first_key + key));
        }
    }
}

/* Within five standard deviations. */
static bool is_plausible(double count, double trials, double p) {
    return fabs(count - trials * p) <= 5 * sqrt(trials * p * (1 - p));
}

/* Without the dither, 0.1 would be off by ten standard deviations and 0.001 would drop nothing. */
static void test_rates(void) {
    static const double rates[] = {0, 0.001, 0.1, 0.5, 0.9, 0.999};
    for (size_t i = 0; i < sizeof rates / sizeof rates[0]; i++) {
        Dropout dropout = dropout_make(3, 0, dropout_threshold(rates[i]));
        int dropped[16] = {0}, total = 0;
        const int patches = 1 << 18;
        for (int n = 0; n < patches; n++) {
            DropoutPatch patch = dropout_patch(dropout, 0, 0, n / 512 * 16, n % 512 * 16);
            for (int slot = 0; slot < 16; slot++)
                dropped[slot] += !dropout_patch_keeps(patch, patch_steps[slot / 4], patch_steps[slot % 4]);
        }
        for (int slot = 0; slot < 16; slot++) {
            CHECK(is_plausible(dropped[slot], patches, rates[i]));
            total += dropped[slot];
        }
        CHECK(is_plausible(total, 16.0 * patches, rates[i]));
    }
}

/* Two masks drop the same score as often as chance has it. */
static bool are_independent(position a, position b, int side) {
    const double p = 0.3;
    int both = 0;
    for (int query = 0; query < side; query++)
        for (int key = 0; key < side; key++) both += !keeps(a, p, query, key) && !keeps(b, p, query, key);
    return is_plausible(both, (double)side * side, p * p);
}

static void test_every_bit_matters(void) {
    const position zero = {0};
    CHECK(!are_independent(zero, zero, 48));
    for (int bit = 0; bit < 64; bit++) {
        CHECK(are_independent(zero, (position){.seed = 1ull << bit}, 48));
        CHECK(are_independent(zero, (position){.offset = 1ull << bit}, 48));
    }
    for (int bit = 0; bit < 29; bit++) {
        CHECK(are_independent(zero, (position){.batch = 1 << bit}, 48));
        CHECK(are_independent(zero, (position){.head = 1 << bit}, 48));
        CHECK(are_independent(zero, (position){.query = 1 << bit}, 48));
        CHECK(are_independent(zero, (position){.key = 1 << bit}, 48));
    }
}

static void test_neighbours(void) {
    const position zero = {0};
    for (int i = 1; i < 16; i++)
        CHECK(are_independent(zero, (position){.query = patch_steps[i / 4], .key = patch_steps[i % 4]}, SIDE));

    /* The next call's mask is no shifted copy of this one's, and no two coordinates can stand in for each other. */
    for (int shift = 0; shift <= 64; shift++) {
        CHECK(are_independent((position){.offset = 4}, (position){.key = shift}, 48));
        CHECK(are_independent((position){.offset = 4}, (position){.query = shift}, 48));
        CHECK(are_independent((position){.offset = 4}, (position){.seed = (u64)shift}, 48));
        CHECK(are_independent((position){.batch = 1}, (position){.head = shift}, 48));
    }
}

int main(void) {
    test_philox();
    test_vectors();
    test_one_patch_serves_a_lane(false);
    test_one_patch_serves_a_lane(true);
    test_rates();
    test_every_bit_matters();
    test_neighbours();
    return check_summary();
}
