/* Whether one engine takes a call, and if not, why. */
#ifndef RG_DECLINE_H
#define RG_DECLINE_H

#include "api/route.h"

enum { RG_REASON_BYTES = 512 };

/* `reason` has RG_REASON_BYTES. If the engine takes two options apart but not together, it names both. */
bool rg_declines(const rg_engine *engine, const rg_request *request, char *reason);

#endif
