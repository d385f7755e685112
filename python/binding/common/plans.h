/* The plans of the whole process, for every framework and thread. None is ever removed, so a plan outlives its runs,
 * and since lengths are no part of a key, a program makes few. */
#ifndef RG_PLANS_H
#define RG_PLANS_H

#include "regard.h"

/* One of the two is set. */
typedef struct {
    regard_forward_args *forward;
    regard_backward_args *backward;
} rg_pass_args;

/* Validates the call, and is quick. `*plan` is NULL if none has been made for it. */
regard_status rg_look_up_plan(const regard_problem *problem, rg_pass_args args, const regard_plan **plan);

/* The same, but makes a missing plan, which may take seconds. */
regard_status rg_obtain_plan(const regard_problem *problem, rg_pass_args args, const regard_plan **plan);

/* The same for a forward that `backward` will follow. While a GPU's missing plan is made, a second thread compiles the
 * backward's kernels. That thread has ended on return, and what it could not do fails when the backward is planned. */
regard_status rg_obtain_training_plan(const regard_problem *problem, regard_forward_args *forward,
                                      const regard_backward_args *backward, const regard_plan **plan);

static inline regard_resources *rg_resources_of(rg_pass_args args) {
    return args.forward ? &args.forward->run : &args.backward->run;
}

static inline regard_status rg_run_plan(const regard_plan *plan, const regard_problem *problem, rg_pass_args args) {
    return args.forward ? regard_forward(plan, problem, args.forward) : regard_backward(plan, problem, args.backward);
}

#endif
