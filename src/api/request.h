/* What routing is asked about. */
#ifndef RG_REQUEST_H
#define RG_REQUEST_H

#include "problem/engine.h"

/* A checked call, with all that routing reads. */
typedef struct {
    rg_call call;
    rg_facts facts;
    const rg_engine *pinned; /* or NULL */
    rg_device device;        /* set by rg_find_device */
} rg_request;

#endif
