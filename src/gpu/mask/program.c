#include "gpu/mask/program.h"

#include <stdbool.h>

#include "mask/spec.h"

enum { UNUSED, TOKEN_PART, PAIR_PART, WORD_PART };

/* Strips are reused once their last reader has read them. */
typedef struct {
    bool is_taken[MOST_NODES];
    int count; /* that were ever taken */
} pool;

typedef struct {
    int part;
    int value_readers, word_readers; /* that are still to come */
    u8 strip, word_strip;
} node_state;

typedef struct {
    const Function *function;
    node_state nodes[MOST_NODES];
    pool strips, pair_strips;
    CellProgram *program;
} arranger;

static u8 take_strip(pool *from) {
    int strip = 0;
    while (from->is_taken[strip]) strip++;
    from->is_taken[strip] = true;
    from->count = max_int(from->count, strip + 1);
    return (u8)strip;
}

static bool reads_both(const Node *node) { return node->reads & READS_QUERY && node->reads & READS_KEY; }

/* Counting those that repeat the first. */
static int argument_count(const Function *function, const Node *node) {
    if (node->op == OP_LOAD) return function->arrays[node->constant.integer].rank;
    return node->op <= OP_SCALAR ? 0 : node->op == OP_SELECT ? 3 : 2;
}

static bool can_give_words(const Function *function, const Node *node) {
    if (node->op == OP_AND || node->op == OP_OR || node->op == OP_XOR) return node->type == TYPE_BOOL;
    bool compares = node->op == OP_LESS || node->op == OP_LESS_EQUAL || node->op == OP_EQUAL;
    return compares && !reads_both(&function->nodes[node->args[0]]) && !reads_both(&function->nodes[node->args[1]]);
}

/* The word part reads a node of both indices as words. */
static bool is_read_as_words(const arranger *a, int node, int reader_part) {
    return reader_part == WORD_PART && reads_both(&a->function->nodes[node]);
}

static int *readers_of(arranger *a, int node, int reader_part) {
    return is_read_as_words(a, node, reader_part) ? &a->nodes[node].word_readers : &a->nodes[node].value_readers;
}

/* From the result back, so a node's readers are known. If one of them needs values, it gives values. */
static void choose_parts(arranger *a) {
    const Function *function = a->function;
    ++*readers_of(a, function->node_count - 1, WORD_PART);
    for (int i = function->node_count - 1; i >= 0; i--) {
        const Node *node = &function->nodes[i];
        node_state *state = &a->nodes[i];
        if (!state->value_readers && !state->word_readers) continue;
        bool gives_words = !state->value_readers && can_give_words(function, node);
        state->part = !reads_both(node) ? TOKEN_PART : gives_words ? WORD_PART : PAIR_PART;
        for (int j = 0; j < argument_count(function, node); j++) ++*readers_of(a, node->args[j], state->part);
    }
}

/* Returns the form of the node's strip, and frees that if this is its last reader. */
static int read_node(arranger *a, int node, int reader_part, int *strip) {
    const node_state *state = &a->nodes[node];
    int form = is_read_as_words(a, node, reader_part)       ? AS_WORDS
               : state->part == PAIR_PART                   ? BY_PAIR
               : a->function->nodes[node].reads & READS_KEY ? BY_KEY
                                                            : BY_QUERY;
    *strip = form == AS_WORDS ? state->word_strip : state->strip;
    if (reader_part == PAIR_PART && form != BY_PAIR) return form; /* the loop's next turn reads it again */
    if (--*readers_of(a, node, reader_part) == 0)
        (form == BY_PAIR ? &a->pair_strips : &a->strips)->is_taken[*strip] = false;
    return form;
}

static Instruction instruction_of(arranger *a, int index) {
    const Node *node = &a->function->nodes[index];
    node_state *state = &a->nodes[index];
    Instruction in = {.op = node->op, .type = node->type, .operand_type = node->operand_type, .node = (u8)index};
    for (int i = 0, strip; i < argument_count(a->function, node); i++) {
        in.forms |= (u8)(read_node(a, node->args[i], state->part, &strip) << 2 * i);
        in.strips |= (u32)strip << 8 * i;
    }
    if (state->value_readers) {
        in.keeps |= KEEPS_VALUES;
        in.out = state->strip = take_strip(state->part == PAIR_PART ? &a->pair_strips : &a->strips);
    }
    if (state->word_readers) {
        in.keeps |= KEEPS_WORDS;
        in.word_out = state->word_strip = take_strip(&a->strips);
    }
    return in;
}

/* Returns where it ends. */
static int append_part(arranger *a, int part, int count) {
    for (int i = 0; i < a->function->node_count; i++)
        if (a->nodes[i].part == part) a->program->instructions[count++] = instruction_of(a, i);
    return count;
}

/* A node of the pair part may have two strips. But all the words that are held at once end in one, two at a time, so
 * there is at most one more of them than the word part has nodes. In quarters, MOST_NODES + 1 strips always do. */
int rg_arrange_function(const Function *function, CellProgram *program) {
    arranger a = {.function = function, .program = program};
    choose_parts(&a);
    program->token_end = append_part(&a, TOKEN_PART, 0);
    program->pair_end = append_part(&a, PAIR_PART, program->token_end);
    program->word_end = append_part(&a, WORD_PART, program->pair_end);
    program->result_form = read_node(&a, function->node_count - 1, WORD_PART, &program->result);
    program->strips = a.strips.count;
    bool fits = PROGRAM_SHARED(a.strips.count + PAIR_KEYS * a.pair_strips.count, CELL) <= BUILD_SHARED;
    program->side = fits ? CELL : 32;
    program->pair_keys = fits ? PAIR_KEYS : 1;
    return PROGRAM_SHARED(a.strips.count + program->pair_keys * a.pair_strips.count, program->side);
}
