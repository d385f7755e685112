/* Prints the threads that a call takes by default, on a machine of 6 cores whose /proc/self is the current folder.
 * The library finds these definitions of sched_getaffinity and fopen before the C library's. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "regard.h"

enum { CORES = 6, TOKENS = 4096, KEYS = 64, DIM = 32 };

int sched_getaffinity(pid_t pid, size_t cpusetsize, cpu_set_t *cpuset) {
    (void)pid;
    CPU_ZERO_S(cpusetsize, cpuset);
    for (size_t core = 0; core < CORES; core++) CPU_SET_S(core, cpusetsize, cpuset);
    return 0;
}

FILE *fopen(const char *filename, const char *modes) {
    const char *posed = "/proc/self/";
    if (strncmp(filename, posed, strlen(posed)) == 0) filename += strlen(posed);
    int descriptor = open(filename, O_RDONLY);
    return descriptor < 0 ? NULL : fdopen(descriptor, modes);
}

static void count_tasks(void *most, int64_t count, regard_task task, void *context) {
    if (count > *(int64_t *)most) *(int64_t *)most = count;
    task(context, 0, count);
}

int main(void) {
    static float input[TOKENS * DIM], output[TOKENS * DIM];
    regard_tensor x = {.data = input, .dtype = REGARD_F32, .token_stride = DIM, .dim_stride = 1};
    regard_problem problem = {.size = sizeof problem,
                              .batch = 1,
                              .seq_q = TOKENS,
                              .seq_kv = KEYS,
                              .heads_q = 1,
                              .dim_qk = DIM,
                              .q = x,
                              .k = x,
                              .v = x};
    int64_t threads = 1;
    regard_forward_args args = {.size = sizeof args, .run = {.parallel_for = count_tasks, .pool = &threads}, .o = x};
    args.o.data = output;
    regard_plan *plan;
    if (regard_forward_plan(&problem, &args, &plan) || regard_workspace_size(plan, &problem, &args.run.workspace_bytes))
        return EXIT_FAILURE;
    args.run.workspace = malloc(args.run.workspace_bytes);
    regard_status status = regard_forward(plan, &problem, &args);
    free(args.run.workspace);
    regard_plan_destroy(plan);
    printf("%d\n", (int)threads);
    return status == REGARD_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
