/* A mask's function, arranged so that a warp evaluates a cell with little work for each pair. It is data, like the
 * function. src/gpu/mask/program.c makes it, and warp_cell.h runs it. Its instructions come in three parts:
 *
 *   token   Nodes that do not read both the query and the key. Each is evaluated once for each token.
 *   pair    Whatever needs a value for each pair. This part is a loop over the keys, a few at a time.
 *   word    Comparisons of a query's value with a key's, and AND, OR and XOR, which give a word for each query. */
#ifndef MASK_PROGRAM_H
#define MASK_PROGRAM_H

#include "mask/source.h"

/* What a strip holds. One that is the same for all pairs counts as by query. Those by pair are numbered apart. */
enum { BY_QUERY, BY_KEY, BY_PAIR, AS_WORDS };

enum { KEEPS_VALUES = 1, KEEPS_WORDS = 2 };

enum { PAIR_KEYS = 4 }; /* in a turn of the loop */

typedef struct ALIGNED(4) {
    u8 op, type, operand_type;
    u8 node;     /* which has its constant */
    u32 strips;  /* of its arguments, a byte each */
    u8 forms;    /* of those strips, two bits each */
    u8 keeps;    /* of a pair instruction */
    u8 out;      /* the strip of its values */
    u8 word_out; /* and that of its words */
} Instruction;

/* A strip has `side` values, and one by pair `pair_keys` times as many. A side is a whole cell's, unless the strips
 * would not fit. Then it is 32, a cell is done in quarters, and the loop takes one key at a time. */
typedef struct {
    int token_end, pair_end, word_end;
    int side, pair_keys;
    int strips; /* not counting those by pair, which follow */
    int result, result_form;
    Instruction instructions[MOST_NODES];
} CellProgram;

/* The strips follow a word for each token of a cell. */
#define PROGRAM_SHARED(strips, side) (8 * (CELL + (strips) * (side)))

#endif
