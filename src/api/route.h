/* Which engine, and which of its paths, serves a call. */
#ifndef RG_ROUTE_H
#define RG_ROUTE_H

#include "api/request.h"

/* In order of preference, then NULL. */
extern const rg_engine *const rg_engines[];

regard_status rg_read_request(rg_pass pass, const regard_problem *problem, const void *args, rg_request *request);

/* The engine of this name, or NULL for a NULL name. */
regard_status rg_find_engine(const char *name, const rg_engine **engine);

/* Describes the problem's target if it has one, and otherwise its device. */
regard_status rg_find_device(rg_request *request);

typedef struct {
    const rg_engine *engine;
    const rg_path *path;
} rg_destination;

/* The first of `engines` that accepts, or NULLs. Writes the facts and each engine's verdict into `text`. */
rg_destination rg_route(const rg_engine *const *engines, const rg_request *request, char *text, size_t capacity);

/* Lets the path choose its kernels. Free `state` even after a failure. */
regard_status rg_choose(rg_destination to, const rg_request *request, void **state);
void rg_free_state(const rg_engine *engine, void *state);

/* Fails with REGARD_UNSUPPORTED and the text of rg_route. */
regard_status rg_fail_to_route(const rg_request *request, const char *text);

#endif
