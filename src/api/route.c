#include "api/route.h"

#include <stdlib.h>
#include <string.h>

#include "api/decline.h"
#include "cuda/cuda.h"
#include "problem/error.h"
#include "problem/validate.h"
#include "problem/words.h"

regard_status rg_find_engine(const char *name, const rg_engine **engine) {
    *engine = NULL;
    if (!name) return REGARD_OK;
    for (const rg_engine *const *each = rg_engines; *each; each++) {
        if (strcmp((*each)->name, name) != 0) continue;
        *engine = *each;
        return REGARD_OK;
    }
    char names[256] = "";
    for (int i = 0; rg_engines[i]; i++)
        rg_append_format(names, sizeof names, "%s%s", i ? ", " : "", rg_engines[i]->name);
    return rg_fail(REGARD_INVALID, "engine is \"%.64s\"; it must be one of: %s", name, names);
}

regard_status rg_read_request(rg_pass pass, const regard_problem *problem, const void *args, rg_request *request) {
    rg_views views;
    RG_TRY(rg_read_call(pass, problem, args, &request->call, &views));
    request->facts = rg_call_facts(&request->call);
    return rg_find_engine(request->call.problem.engine, &request->pinned);
}

regard_status rg_find_device(rg_request *request) {
    const regard_problem *p = &request->call.problem;
    request->device = (rg_device){0};
    if (p->device_type == REGARD_CPU) return REGARD_OK;
    RG_TRY(p->target ? rg_cuda_describe_target(p->target, &request->device)
                     : rg_cuda_describe_device(p->device_index, &request->device));
    int margin = request->facts.sm_margin, present = request->device.multiprocessors;
    if (margin >= present)
        return rg_fail(REGARD_INVALID, "sm_margin is %d; it must be less than the device's %d SMs", margin, present);
    request->device.multiprocessors -= margin;
    return REGARD_OK;
}

rg_destination rg_route(const rg_engine *const *engines, const rg_request *request, char *text, size_t capacity) {
    text[0] = '\0';
    rg_append_format(text, capacity, "%s on %s", rg_pass_name(request->facts.pass),
                     rg_device_type_name(request->facts.device_type));
    if (request->device.target) rg_append_format(text, capacity, ", sm_%d", request->device.target);
    rg_append_format(text, capacity, "\n");
    rg_append_facts(text, capacity, &request->facts);

    rg_destination chosen = {0};
    for (; *engines; engines++) {
        const rg_engine *engine = *engines;
        char reason[RG_REASON_BYTES] = "";
        rg_append_format(text, capacity, "%s: ", engine->name);
        if (request->pinned && engine != request->pinned) {
            rg_append_format(text, capacity, "not asked, since %s is pinned\n", request->pinned->name);
            continue;
        }
        const rg_path *path = rg_ask_engine(engine, request, reason);
        if (!path) {
            rg_append_format(text, capacity, "declines: %s\n", reason);
        } else if (chosen.engine) {
            rg_append_format(text, capacity, "accepts, but %s comes first\n", chosen.engine->name);
        } else {
            rg_append_format(text, capacity, "chosen%s%s\n", engine->caveat ? ", though " : "",
                             engine->caveat ? engine->caveat : "");
            chosen = (rg_destination){engine, path};
        }
    }
    return chosen;
}

regard_status rg_choose(rg_destination to, const rg_request *request, void **state) {
    *state = NULL;
    if (!to.path->choose) return REGARD_OK;
    *state = calloc(1, to.engine->state_bytes);
    if (!*state) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory is left for a plan");
    if (to.engine->prepare) RG_TRY(to.engine->prepare(&request->call, &request->facts, *state));
    return to.path->choose(&request->facts, &request->device, *state);
}

void rg_free_state(const rg_engine *engine, void *state) {
    if (state && engine->release) engine->release(state);
    free(state);
}

regard_status rg_fail_to_route(const rg_request *request, const char *text) {
    int length = (int)strlen(text) - 1; /* without the last newline */
    if (request->pinned)
        return rg_fail(REGARD_UNSUPPORTED, "the pinned engine %s declines this %.*s", request->pinned->name, length,
                       text);
    return rg_fail(REGARD_UNSUPPORTED, "no engine serves this %.*s", length, text);
}
