#include "api/route.h"
#include "cuda/cuda.h"
#include "problem/error.h"
#include "problem/sized.h"
#include "problem/words.h"

#define QUOTE(text) #text
#define VERSION(major, minor, patch) QUOTE(major) "." QUOTE(minor) "." QUOTE(patch)

static regard_status name_choice(rg_destination to, const rg_request *request, regard_route *route) {
    void *state;
    regard_status status = rg_choose(to, request, &state);
    rg_append_format(route->engine, sizeof route->engine, "%s", to.engine->name);
    if (status == REGARD_OK && to.engine->name_variants)
        to.engine->name_variants(state, route->variants, sizeof route->variants);
    rg_free_state(to.engine, state);
    return status;
}

static regard_status explain(rg_pass pass, const regard_problem *problem, const void *args, regard_route *route) {
    regard_route result = {.size = sizeof result};
    rg_request request;
    RG_TRY(rg_check_sized("route", route, RG_SIZE_THROUGH(regard_route, text), sizeof result));
    regard_status status = rg_read_request(pass, problem, args, &request);
    if (status == REGARD_UNSUPPORTED) { /* a combination that every engine lacks */
        rg_append_format(result.text, sizeof result.text, "%s\n", regard_last_error());
        rg_write_sized(route, &result, sizeof result);
    }
    RG_TRY(status);
    RG_TRY(rg_find_device(&request));

    rg_destination to = rg_route(rg_engines, &request, result.text, sizeof result.text);
    if (to.engine) status = name_choice(to, &request, &result);
    if (status == REGARD_UNSUPPORTED) { /* a limit that only the choice of kernels finds */
        rg_append_format(result.text, sizeof result.text, "but %s then declines: %s\n", result.engine,
                         regard_last_error());
        result.engine[0] = '\0';
    } else {
        RG_TRY(status);
    }
    rg_write_sized(route, &result, sizeof result);
    return to.engine ? status : rg_fail_to_route(&request, result.text);
}

regard_status regard_forward_explain(const regard_problem *problem, const regard_forward_args *args,
                                     regard_route *route) {
    return explain(RG_FORWARD, problem, args, route);
}

regard_status regard_backward_explain(const regard_problem *problem, const regard_backward_args *args,
                                      regard_route *route) {
    return explain(RG_BACKWARD, problem, args, route);
}

const char *regard_version(void) { return VERSION(REGARD_VERSION_MAJOR, REGARD_VERSION_MINOR, REGARD_VERSION_PATCH); }

regard_status regard_describe_system(char *text, size_t capacity) {
    if (!text) return rg_fail(REGARD_INVALID, "text is NULL; it must point to `capacity` bytes");
    if (!capacity) return rg_fail(REGARD_INVALID, "capacity is 0; it must be at least 1");
    text[0] = '\0';
    rg_append_format(text, capacity, "regard %s\nengines:", regard_version());
    for (int i = 0; rg_engines[i]; i++) rg_append_format(text, capacity, "%s %s", i ? "," : "", rg_engines[i]->name);
    rg_append_format(text, capacity, "\n");
    rg_cuda_describe_system(text, capacity);
    return REGARD_OK;
}
