/* Which of an engine's paths takes a call, and if none does, why. */
#ifndef RG_DECLINE_H
#define RG_DECLINE_H

#include "api/request.h"

enum { RG_REASON_BYTES = 512 };

/* NULL if the engine declines, with the reason in `reason`, which has RG_REASON_BYTES. If the engine takes two options
 * apart but not together, that names both. */
const rg_path *rg_ask_engine(const rg_engine *engine, const rg_request *request, char *reason);

#endif
