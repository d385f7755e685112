/* The memory that an argument covers, and whether two arguments share any. */
#ifndef RG_VIEW_H
#define RG_VIEW_H

#include <stdbool.h>

#include "regard.h"

enum { RG_BATCH, RG_TOKEN, RG_HEAD, RG_DIM, RG_AXES };

/* No view spans more bytes than this, so sums of a few spans fit an int64_t. */
#define RG_MAX_SPAN ((int64_t)1 << 60)

/* Has at least one element, and no negative stride. */
typedef struct {
    const char *name;
    uintptr_t address;
    int64_t span; /* bytes from the first to the last, inclusive */
    int64_t sizes[RG_AXES];
    int64_t strides[RG_AXES]; /* in elements */
    int element_bytes;
    bool written;
} rg_view;

enum { RG_MOST_VIEWS = 64 };

/* The arguments of a call that are present and not empty. Only operand.c adds to them, and it refuses one too many. */
typedef struct {
    int count;
    rg_view items[RG_MOST_VIEWS];
} rg_views;

typedef enum {
    RG_DISJOINT,
    RG_OVERLAPPING,
    RG_UNDECIDED /* the strides are so irregular that the search gave up */
} rg_overlap;

rg_overlap rg_views_overlap(const rg_view *a, const rg_view *b);

/* Whether two indices name one element. */
rg_overlap rg_view_overlaps_itself(const rg_view *view);

#endif
