/* A hash table of lists that grow only at their heads. It takes no lock, so a fork cannot leave one held. */
#include "common/plans.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "problem/error.h"

enum { BUCKET_BITS = 10 };

typedef struct entry {
    regard_key key;
    regard_plan *plan;
    struct entry *next;
} entry;

typedef _Atomic(entry *) bucket;

static bucket buckets[1 << BUCKET_BITS];

static regard_status make_key(const regard_problem *problem, rg_pass_args args, regard_key *key) {
    return args.forward ? regard_forward_key(problem, args.forward, key)
                        : regard_backward_key(problem, args.backward, key);
}

static bucket *bucket_of(const regard_key *key) {
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof key->words / sizeof *key->words; i++) hash = (hash + key->words[i]) * golden_ratio;
    return &buckets[hash >> (64 - BUCKET_BITS)];
}

static const regard_plan *search(const entry *list, const regard_key *key) {
    for (; list; list = list->next)
        if (memcmp(&list->key, key, sizeof *key) == 0) return list->plan;
    return NULL;
}

/* Takes over the entry. Another thread may have finished an equal plan first, which is then the one returned. */
static const regard_plan *insert(entry *fresh) {
    bucket *list = bucket_of(&fresh->key);
    fresh->next = atomic_load(list);
    for (;;) {
        const regard_plan *earlier = search(fresh->next, &fresh->key);
        if (earlier) {
            regard_plan_destroy(fresh->plan);
            free(fresh);
            return earlier;
        }
        if (atomic_compare_exchange_weak(list, &fresh->next, fresh)) return fresh->plan;
    }
}

regard_status rg_look_up_plan(const regard_problem *problem, rg_pass_args args, const regard_plan **plan) {
    regard_key key;
    RG_TRY(make_key(problem, args, &key));
    *plan = search(atomic_load(bucket_of(&key)), &key);
    return REGARD_OK;
}

regard_status rg_obtain_plan(const regard_problem *problem, rg_pass_args args, const regard_plan **plan) {
    regard_key key;
    RG_TRY(make_key(problem, args, &key));
    *plan = search(atomic_load(bucket_of(&key)), &key);
    if (*plan) return REGARD_OK;

    regard_plan *made = NULL;
    RG_TRY(args.forward ? regard_forward_plan(problem, args.forward, &made)
                        : regard_backward_plan(problem, args.backward, &made));
    entry *fresh = malloc(sizeof *fresh);
    if (!fresh) {
        regard_plan_destroy(made);
        return rg_fail(REGARD_OUT_OF_MEMORY, "no memory is left to keep a plan");
    }
    *fresh = (entry){.key = key, .plan = made};
    *plan = insert(fresh);
    return REGARD_OK;
}

typedef struct {
    const regard_problem *problem;
    const regard_backward_args *args;
} coming_backward;

/* Kernels outlive their plan. This one is not kept, so that the real one loads them into the backward's own context. */
static void *compile_backward(void *context) {
    const coming_backward *backward = context;
    regard_plan *plan = NULL;
    if (regard_backward_plan(backward->problem, backward->args, &plan) == REGARD_OK) regard_plan_destroy(plan);
    return NULL;
}

regard_status rg_obtain_training_plan(const regard_problem *problem, regard_forward_args *forward,
                                      const regard_backward_args *backward, const regard_plan **plan) {
    rg_pass_args args = {.forward = forward};
    RG_TRY(rg_look_up_plan(problem, args, plan));
    if (*plan) return REGARD_OK;

    pthread_t thread;
    coming_backward coming = {problem, backward};
    bool started = problem->device_type == REGARD_CUDA && pthread_create(&thread, NULL, compile_backward, &coming) == 0;
    regard_status status = rg_obtain_plan(problem, args, plan);
    if (started) pthread_join(thread, NULL);
    return status;
}
