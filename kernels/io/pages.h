/* A paged cache, and how it reaches a prefill kernel. The host includes this too. */
#ifndef IO_PAGES_H
#define IO_PAGES_H

#include "mask/parameter.h"
#include "math/divisor.h"

/* A dense cache has no table, a page for each sequence, and a size of all zeros. */
typedef struct {
    const int *table;
    i64 table_stride;
    int count;
    Divisor size;
} Pages;

/* A PAGED kernel's walks start at multiples of this, and it looks pages up for so many keys at a time. */
#define PAGED_KEYS 16

/* As with a mask, only the host and PAGED variants declare these parameters. They lie behind the mask's, so a PAGED
 * variant declares that too. */
#if !defined(TARGET) || PAGED
#include "mask/cells.h"
#define WITH_PAGES(...) __VA_ARGS__
#define WITH_MASK_OR_PAGES(...) __VA_ARGS__
#else
#define WITH_PAGES(...)
#define WITH_MASK_OR_PAGES(...) WITH_MASK(__VA_ARGS__)
#endif

#endif
