/* A warp evaluates a cell. Lane i has queries i and i + 32, and for a function's nodes the keys of those numbers too.
 */
#ifndef MASK_WARP_CELL_H
#define MASK_WARP_CELL_H

#include "mask/warp.h"

enum {
    LANE_ROWS = CELL / 32,
    MOST_VALUES = LANE_ROWS * PAIR_KEYS, /* that a lane gets from one instruction */
    COMPARED_KEYS = 8
};

/* Some keys of a box. A query or a key past the box's end stands for its last. */
typedef struct {
    MaskBox box;
    int keys, key_step; /* a multiple of COMPARED_KEYS, and how far apart they are */
} Sample;

INLINE u64 *cell_words(void) { return (u64 *)shared_memory(); }

/* ---- Strips ---- */

/* A lane's values lie at i * row_step + j * key_step, for its i-th token and the turn's j-th key. In a program for
 * quarters both steps are 0, so the lane does the same thing several times over. */
typedef struct {
    Value *first;
    int row_step, key_step;
} LaneValues;

INLINE Value *strip_at(const CellProgram *program, int strip) {
    int first = CELL + strip * program->side;
    return (Value *)shared_memory() + first;
}

INLINE int pair_key_step(const CellProgram *program) { return program->pair_keys > 1; }

INLINE LaneValues token_values(const CellProgram *program, int strip) {
    LaneValues values = {strip_at(program, strip) + own_lane(), program->side - 32, 0};
    return values;
}

/* For the turn that starts at this key. */
INLINE LaneValues pair_values(const CellProgram *program, int strip, int form, int key) {
    if (form == BY_KEY) {
        LaneValues values = {strip_at(program, strip) + key, 0, pair_key_step(program)};
        return values;
    }
    LaneValues values = token_values(program, form == BY_PAIR ? program->strips + strip * program->pair_keys : strip);
    values.key_step = form == BY_PAIR ? CELL * pair_key_step(program) : 0;
    return values;
}

INLINE Value *value_at(LaneValues values, int i) {
    int offset = i % LANE_ROWS * values.row_step + i / LANE_ROWS * values.key_step;
    return values.first + offset;
}

INLINE void write_values(LaneValues to, int count, const Value *values) {
    UNROLL for (int i = 0; i < count; i++) value_at(to, i)->integer = values[i].integer;
}

INLINE int strip_of_argument(Instruction in, int argument) { return (int)(in.strips >> 8 * argument & 255); }
INLINE int form_of_argument(Instruction in, int argument) { return in.forms >> 2 * argument & 3; }

/* ---- Values: LANE_ROWS of them for a token instruction, and MOST_VALUES for a pair instruction ---- */

INLINE void read_argument(const CellProgram *program, Instruction in, int argument, int key, int count, Value *out) {
    int strip = strip_of_argument(in, argument);
    LaneValues from = count == LANE_ROWS ? token_values(program, strip)
                                         : pair_values(program, strip, form_of_argument(in, argument), key);
    UNROLL for (int i = 0; i < count; i++) out[i].integer = value_at(from, i)->integer;
}

INLINE void run_load(const CellProgram *program, const Function *function, Instruction in, int key, int count,
                     Value *out) {
    const Array *array = &function->arrays[function->nodes[in.node].constant.integer];
    i64 elements[MOST_VALUES] = {0};
    NO_UNROLL for (int axis = 0; axis < array->rank; axis++) {
        i64 stride = array->strides[axis];
        int size = array->sizes[axis];
        read_argument(program, in, axis, key, count, out);
        UNROLL for (int i = 0; i < count; i++) elements[i] += array_index(out[i].integer, size) * stride;
    }
    load_values((const char *)function + array->data, in.type, elements, count, out);
}

INLINE void run_operation(const CellProgram *program, const Function *function, Instruction in, int key, int count,
                          Value *out) {
    if (in.op == OP_LOAD) {
        run_load(program, function, in, key, count, out);
        return;
    }
    Value a[MOST_VALUES], b[MOST_VALUES], c[MOST_VALUES];
    read_argument(program, in, 0, key, count, a);
    read_argument(program, in, 1, key, count, b);
    if (in.op == OP_SELECT) {
        read_argument(program, in, 2, key, count, c);
        operate(OP_SELECT, in.type, in.operand_type, a, b, c, count, out);
    } else {
        operate(in.op, in.type, in.operand_type, a, b, b, count, out);
    }
}

INLINE int index_value(const Sample *sample, int op, int token) {
    const MaskBox *box = &sample->box;
    if (op == OP_QUERY) return min_int(box->rows.begin + token, box->rows.end - 1);
    if (op == OP_KEY) return min_int(box->keys.begin + token * sample->key_step, box->keys.end - 1);
    return op == OP_BATCH ? box->batch : box->head;
}

INLINE void run_tokens(const CellProgram *program, const Function *function, const Sample *sample) {
    NO_UNROLL for (int at = 0; at < program->token_end; at++) {
        Instruction in = program->instructions[at];
        LaneValues to = token_values(program, in.out);
        Value out[LANE_ROWS];
        if (in.op < INDICES) {
            UNROLL for (int i = 0; i < LANE_ROWS; i++) {
                out[i].integer = index_value(sample, in.op, own_lane() + i * to.row_step);
            }
        } else if (in.op == OP_SCALAR) {
            UNROLL for (int i = 0; i < LANE_ROWS; i++) out[i] = function->nodes[in.node].constant;
        } else {
            run_operation(program, function, in, 0, LANE_ROWS, out);
        }
        write_values(to, LANE_ROWS, out);
    }
}

INLINE void append_bits(const CellProgram *program, int strip, int key, const Value bools[MOST_VALUES]) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        Value *word = value_at(token_values(program, strip), i);
        u32 bits = 0;
        UNROLL for (int j = 0; j < PAIR_KEYS; j++) bits |= (u32)bools[j * LANE_ROWS + i].integer << j;
        word->integer = (key ? word->integer : 0) | (i64)((u64)(pair_key_step(program) ? bits : bits & 1) << key);
    }
}

INLINE void run_pairs(const CellProgram *program, const Function *function, int keys) {
    if (program->pair_end == program->token_end) return;
    NO_UNROLL for (int key = 0; key < keys; key += program->pair_keys) {
        NO_UNROLL for (int at = program->token_end; at < program->pair_end; at++) {
            Instruction in = program->instructions[at];
            Value out[MOST_VALUES];
            run_operation(program, function, in, key, MOST_VALUES, out);
            if (in.keeps & KEEPS_VALUES) write_values(pair_values(program, in.out, BY_PAIR, key), MOST_VALUES, out);
            if (in.keeps & KEEPS_WORDS) append_bits(program, in.word_out, key, out);
        }
    }
}

/* ---- Words. Their bits past the sample's keys mean nothing. ---- */

/* Of a strip of bools that is not by pair. */
INLINE void read_words(const CellProgram *program, int strip, int form, Value words[LANE_ROWS]) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++) words[i] = *value_at(token_values(program, strip), i);
    if (form == BY_QUERY) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) words[i].integer = -words[i].integer;
    } else if (form == BY_KEY) {
        u32 low = warp_ballot((int)words[0].integer), high = warp_ballot((int)words[1].integer);
        UNROLL for (int i = 0; i < LANE_ROWS; i++) words[i].integer = (i64)((u64)high << 32 | low);
    }
}

typedef struct {
    Value own[LANE_ROWS];
    const Value *of_keys;
    int keys;
} Comparands;

INLINE int holds(int op, int type, Value a, Value b) {
    if (type == TYPE_F32) return (int)real_operation(op, a.real, b.real).integer;
    if (type == TYPE_I64) return (int)integer_operation(op, a.integer, b.integer);
    return (int)integer_operation(op, (int)a.integer, (int)b.integer);
}

/* All that most masks do for each pair. Its first three arguments are constants. */
INLINE void compare_loop(int op, int type, int key_is_first, const Comparands *x, Value words[LANE_ROWS]) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++) words[i].integer = 0;
    NO_UNROLL for (int first = x->keys - COMPARED_KEYS; first >= 0; first -= COMPARED_KEYS) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            u64 word = (u64)words[i].integer << COMPARED_KEYS;
            UNROLL for (int j = 0; j < COMPARED_KEYS; j++) {
                Value key = x->of_keys[first + j];
                if (key_is_first ? holds(op, type, key, x->own[i]) : holds(op, type, x->own[i], key)) word |= 1u << j;
            }
            words[i].integer = (i64)word;
        }
    }
}

INLINE void compare_as(int type, int op, int key_is_first, const Comparands *x, Value words[LANE_ROWS]) {
    if (op == OP_EQUAL)
        compare_loop(OP_EQUAL, type, 0, x, words);
    else if (op == OP_LESS && key_is_first)
        compare_loop(OP_LESS, type, 1, x, words);
    else if (op == OP_LESS)
        compare_loop(OP_LESS, type, 0, x, words);
    else if (key_is_first)
        compare_loop(OP_LESS_EQUAL, type, 1, x, words);
    else
        compare_loop(OP_LESS_EQUAL, type, 0, x, words);
}

INLINE void compare(const CellProgram *program, Instruction in, int keys, Value words[LANE_ROWS]) {
    int key_is_first = form_of_argument(in, 0) == BY_KEY;
    Comparands x;
    read_argument(program, in, key_is_first, 0, LANE_ROWS, x.own);
    x.of_keys = strip_at(program, strip_of_argument(in, !key_is_first));
    x.keys = keys;
    if (in.operand_type == TYPE_F32)
        compare_as(TYPE_F32, in.op, key_is_first, &x, words);
    else if (in.operand_type == TYPE_I64)
        compare_as(TYPE_I64, in.op, key_is_first, &x, words);
    else
        compare_as(TYPE_I32, in.op, key_is_first, &x, words);
}

INLINE void run_words(const CellProgram *program, int keys) {
    NO_UNROLL for (int at = program->pair_end; at < program->word_end; at++) {
        Instruction in = program->instructions[at];
        Value out[LANE_ROWS], other[LANE_ROWS];
        if (in.op < OP_AND) {
            compare(program, in, keys, out);
        } else {
            read_words(program, strip_of_argument(in, 0), form_of_argument(in, 0), out);
            read_words(program, strip_of_argument(in, 1), form_of_argument(in, 1), other);
            UNROLL for (int i = 0; i < LANE_ROWS; i++) {
                i64 a = out[i].integer, b = other[i].integer;
                out[i].integer = in.op == OP_AND ? a & b : in.op == OP_OR ? a | b : a ^ b;
            }
        }
        sync_warp(); /* the words may replace keys' values, which every lane reads */
        write_values(token_values(program, in.word_out), LANE_ROWS, out);
    }
}

/* ---- A cell ---- */

INLINE void run_program(const CellProgram *program, const Function *function, const Sample *sample,
                        u64 words[LANE_ROWS]) {
    int side = program->side, keys = min_int(sample->keys, side);
    words[0] = words[1] = 0;
    NO_UNROLL for (int row = 0; row < CELL; row += side) {
        NO_UNROLL for (int key = 0; key < sample->keys; key += side) {
            Sample part = *sample;
            part.box.rows.begin += row;
            part.box.keys.begin += key;
            Value found[LANE_ROWS];
            sync_warp();
            run_tokens(program, function, &part);
            sync_warp();
            run_pairs(program, function, keys);
            run_words(program, keys);
            read_words(program, program->result, program->result_form, found);
            if (row == 0) words[0] |= ((u64)found[0].integer & bits_below(keys)) << key;
            if (row + side == CELL) words[1] |= ((u64)found[1].integer & bits_below(keys)) << key;
        }
    }
}

/* The words of the lane's queries, and the bits that they may have. Only a function takes fewer keys than CELL. */
INLINE u64 evaluate_sample(const BuildParams *p, const Sample *sample, u64 words[LANE_ROWS]) {
    const MaskSource *source = &p->mask.head->source;
    if (p->mask.shape.kind == MASK_FUNCTION) {
        run_program(&p->with.program, &source->function, sample, words);
        return bits_below(sample->keys);
    }
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        words[i] = table_word(source, &sample->box, index_value(sample, OP_QUERY, own_lane() + 32 * i));
    }
    return bits_below(sample->box.keys.end - sample->box.keys.begin);
}

#endif
