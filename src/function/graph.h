/* A call's score function, ready to be interpreted or printed: its nodes, and for a backward its derivatives as further
 * nodes. */
#ifndef RG_FUNCTION_GRAPH_H
#define RG_FUNCTION_GRAPH_H

#include <stdbool.h>

#include "function/operations.h"
#include "problem/call.h"

/* The one operation that only derivatives use: rg_chain. */
enum { OP_CHAIN = OP_COUNT };

/* A product that is 0 if either factor is, so that what is not finite does no harm where it has no weight. */
static inline double rg_chain(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }

enum { READS_SCORE = 1 << INDICES };

/* Every graph starts with these. */
enum { RG_SCORE_NODE, RG_ZERO_NODE, RG_ONE_NODE, RG_FIRST_NODES };

/* What a node is needed for. */
typedef enum { RG_FOR_VALUE = 1, RG_FOR_SLOPE = 2, RG_FOR_ARRAYS = 4 } rg_purpose;

typedef union {
    i64 integer;
    double real;
} rg_number;

typedef struct {
    u8 op, type;
    u8 operand_type;                 /* of the last argument */
    u8 reads;                        /* READS bits */
    u8 purposes;                     /* rg_purpose bits */
    bool is_active;                  /* whether a gradient passes through it to the score or to a wanted array */
    int arguments, args[ARRAY_RANK]; /* those that it lacks are RG_SCORE_NODE */
    int array;                       /* of a load */
    int derivative;                  /* the node of the result's derivative by this one, or RG_ZERO_NODE */
    int scalar;                      /* of a scalar that the function gives: 1 + its place in the list */
    rg_number constant;              /* of a scalar */
    double reach;                    /* of an integer: no value of it is larger in size */
} rg_node;

typedef struct {
    rg_node *nodes;
    int count;
    int value, slope; /* the result, and its derivative by the score; in a forward that is RG_ONE_NODE */
    Array arrays[MOST_ARRAYS];
    Array gradients[MOST_ARRAYS]; /* with a count of 0 unless it is wanted */
} rg_graph;

/* Narrowing makes I32 of each I64 node that fits, by the call's sizes and scalars. It changes no value. The last
 * choice narrows only what fits in every modest call: see form.h. */
typedef enum { RG_GIVEN_INTEGERS, RG_NARROW_INTEGERS, RG_MODEST_INTEGERS } rg_integers;

/* These two read only what is set for a workspace's size. Both give 0 where there is nothing. */
int rg_most_nodes(const rg_call *call);
int64_t rg_gradient_elements(const rg_call *call, int array);

/* graph->nodes must have room for rg_most_nodes. */
void rg_make_graph(const rg_call *call, rg_integers integers, rg_graph *graph);

/* Whether the node is a load whose array gets terms: the gradient by the result, chained with its derivative. */
static inline bool rg_has_terms(const rg_node *node) { return node->op == OP_LOAD && node->derivative != RG_ZERO_NODE; }

static inline bool rg_is_real(int type) { return type == REGARD_F32 || type == REGARD_F64; }

#endif
