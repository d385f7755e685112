/* AMX's instructions and Linux's permission, as Intel's manual and Linux's define them. Whatever would fault on a real
 * processor ends the program, and so does a thread that configures its tiles twice or leaves them configured.
 *
 * EMULATED_AMX=refused makes the system refuse, and EMULATED_AMX=wrong makes the products wrong. */
#ifndef TESTS_EMULATED_AMX_H
#define TESTS_EMULATED_AMX_H

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { EMULATED_TILES = 8, MOST_ROWS = 16, MOST_ROW_BYTES = 64 };

typedef struct {
    int rows, row_bytes;
    words data[MOST_ROWS];
} emulated_tile;

static _Thread_local emulated_tile tiles[EMULATED_TILES];
static _Thread_local bool is_configured;
static atomic_bool is_permitted;
static atomic_int configured_threads;

static void fault_unless(bool condition, const char *cause) {
    if (condition) return;
    (void)fprintf(stderr, "emulated AMX: %s\n", cause);
    _Exit(1);
}

static bool is_posed(const char *trouble) {
    const char *posed = getenv("EMULATED_AMX");
    return posed && strcmp(posed, trouble) == 0;
}

static long emulated_syscall(long number, long code, long feature) {
    fault_unless(number == 158 && code == 0x1023 && feature == 18, "not arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA)");
    is_permitted = !is_posed("refused");
    if (!is_permitted) errno = ENOSPC;
    return is_permitted ? 0 : -1;
}

#define syscall emulated_syscall

/* Byte 0 is the palette, and 1 the row to restart at. From 16 come 16 words of row bytes, and from 48, 16 bytes of
 * rows. */
static void tile_configure(const void *shapes) {
    const uint8_t *bytes = shapes;
    fault_unless(!is_configured, "the tiles were not released, or are configured again in a loop");
    fault_unless(bytes[0] == 1, "the palette is not 1");
    for (int i = 1; i < 16; i++) fault_unless(bytes[i] == 0, "the start row or a reserved byte is set");
    for (int i = 0; i < 16; i++) {
        int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
        fault_unless(row_bytes <= MOST_ROW_BYTES && rows <= MOST_ROWS && !rows == !row_bytes, "a tile has a bad shape");
        fault_unless(i < EMULATED_TILES || !rows, "a tile past the palette's is configured");
        if (i < EMULATED_TILES) tiles[i] = (emulated_tile){.rows = rows, .row_bytes = row_bytes};
    }
    is_configured = true;
    configured_threads++;
}

static void tile_release(void) {
    configured_threads -= is_configured;
    is_configured = false;
}

__attribute__((destructor)) static void check_release(void) {
    fault_unless(configured_threads == 0, "a thread has not released its tiles");
}

static emulated_tile *usable_tile(int number) {
    fault_unless(is_permitted, "tiles are used without the system's permission");
    fault_unless(is_configured && number < EMULATED_TILES && tiles[number].rows, "a tile is not configured");
    fault_unless(tiles[number].row_bytes % 4 == 0, "a row does not hold whole floats");
    return &tiles[number];
}

static void tile_zero(int number) { memset(usable_tile(number)->data, 0, sizeof tiles->data); }

static void tile_load(int number, const float *from, ptrdiff_t pitch) {
    emulated_tile *tile = usable_tile(number);
    tile_zero(number);
    for (int row = 0; row < tile->rows; row++) memcpy(&tile->data[row], from + row * pitch, (size_t)tile->row_bytes);
}

static void tile_store(int number, float *to, ptrdiff_t pitch) {
    const emulated_tile *tile = usable_tile(number);
    for (int row = 0; row < tile->rows; row++) memcpy(to + row * pitch, &tile->data[row], (size_t)tile->row_bytes);
}

static inline vec normal_or_zero(words x) { return (vec)(x & ((words)((x & 0x7F800000u) != 0) | 0x80000000u)); }

static inline vec flushed_fma(words a, words b, vec c) {
    return normal_or_zero((words)vec_fma(normal_or_zero(a), normal_or_zero(b), c));
}

/* The low and the high halves are summed apart, then added, and then added to c. Subnormals count as 0 throughout.
 * The arithmetic is not checked, which makes it ten times as fast under the sanitizers. */
__attribute__((no_sanitize("address", "undefined"))) static void
multiply_tiles(emulated_tile *c, const emulated_tile *a, const emulated_tile *b, int depth) {
    for (int row = 0; row < c->rows; row++) {
        vec low = {0}, high = {0};
        for (int k = 0; k < depth; k++) {
            words x = (words){0} + a->data[row][k], y = b->data[k];
            low = flushed_fma(x << 16, y << 16, low);
            high = flushed_fma(x & 0xFFFF0000u, y & 0xFFFF0000u, high);
        }
        vec sum = normal_or_zero(c->data[row]) + normal_or_zero((words)(low + high));
        c->data[row] = (words)normal_or_zero((words)sum);
    }
}

static void tile_dot(int sums, int left, int right) {
    fault_unless(sums != left && sums != right && left != right, "a product names one tile twice");
    emulated_tile *c = usable_tile(sums), *a = usable_tile(left), *b = usable_tile(right);
    fault_unless(c->rows == a->rows && c->row_bytes == b->row_bytes && a->row_bytes == 4 * b->rows,
                 "the shapes of a product do not fit");
    multiply_tiles(c, a, b, sums == 3 && is_posed("wrong") ? b->rows - 1 : b->rows);
}

#endif
