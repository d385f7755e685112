#include "cpu/choice.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/trial.h"
#include "problem/error.h"

enum { MAX_PATHS = 5 };

#if defined(__x86_64__)
#include <cpuid.h>

#ifdef RG_EMULATE_AMX
#include "emulated_processor.h" /* the tests supply it */
#endif

static bool has_f16c(void) {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static int list_vector_paths(rg_cpu_paths *paths) {
    int count = 0;
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
#ifdef RG_BF16_PATHS
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24 };
    unsigned a = 0, b = 0, c = 0, d = 0;
    bool bf16 = avx512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bf16");
    bool amx = bf16 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & AMX_BF16) && (d & AMX_TILE);
    if (amx) paths[count++] = (rg_cpu_paths){&rg_path_avx512, &rg_path_amx};
    if (bf16) paths[count++] = (rg_cpu_paths){&rg_path_avx512, &rg_path_avx512bf16};
#endif
    if (avx512) paths[count++] = (rg_cpu_paths){&rg_path_avx512, NULL};
    if (avx2) paths[count++] = (rg_cpu_paths){&rg_path_avx2, NULL};
    return count;
}
#elif defined(__aarch64__)
#ifdef RG_BF16_PATHS
#include <sys/auxv.h>
#endif

static int list_vector_paths(rg_cpu_paths *paths) {
    int count = 0;
#ifdef RG_BF16_PATHS
    enum { HAS_BF16 = 1 << 14 };
    if (getauxval(AT_HWCAP2) & HAS_BF16) paths[count++] = (rg_cpu_paths){&rg_path_neon, &rg_path_neonbf16};
#endif
    paths[count++] = (rg_cpu_paths){&rg_path_neon, NULL};
    return count;
}
#else
static int list_vector_paths(rg_cpu_paths *paths) {
    (void)paths;
    return 0;
}
#endif

/* Best first. They are listed once, since a virtual machine takes microseconds to say what its processor has. */
static rg_cpu_paths present[MAX_PATHS];
static int present_count;

static void list_paths(void) {
    present_count = list_vector_paths(present);
    present[present_count++] = (rg_cpu_paths){&rg_path_plain, NULL};
}

/* Why the bf16 path at this place in the list cannot be used, or "". The answer holds for the life of the process, so
 * that its results keep their bits. */
static const char *obstacle(const rg_bf16_path *path, int place) {
    static _Atomic(const char *) answers[MAX_PATHS];
    const char *known = atomic_load(&answers[place]);
    if (known) return known;
    const char *found = "the operating system refuses to this process";
    if (!path->is_permitted || path->is_permitted())
        found = rg_passes_trial(path) ? "" : "gave a wrong result in a trial product";
    return atomic_compare_exchange_strong(&answers[place], &known, found) ? found : known;
}

static regard_status refuse(const char *wanted, const char *best) {
    static const char *const known[] = {"amx", "avx512bf16", "avx512", "avx2", "neonbf16", "neon", "plain"};
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (strcmp(wanted, known[i]) == 0)
            return rg_fail(REGARD_UNSUPPORTED,
                           "REGARD_CPU_PATH is \"%s\", which this processor lacks, or this build; its best is %s",
                           wanted, best);
    return rg_fail(REGARD_UNSUPPORTED,
                   "REGARD_CPU_PATH is \"%.64s\"; it must be amx, avx512bf16, avx512, avx2, neonbf16, neon or plain",
                   wanted);
}

regard_status rg_choose_paths(bool all_bf16, rg_cpu_paths *paths) {
    static pthread_once_t listed = PTHREAD_ONCE_INIT;
    pthread_once(&listed, list_paths);
    const char *wanted = getenv("REGARD_CPU_PATH");
    bool forced = wanted && *wanted;
    for (int i = 0; i < present_count; i++) {
        if (forced && strcmp(wanted, rg_name_of_paths(present[i])) != 0) continue;
        *paths = (rg_cpu_paths){present[i].floats, all_bf16 ? present[i].bf16 : NULL};
        const char *why_not = paths->bf16 ? obstacle(paths->bf16, i) : "";
        if (!*why_not) return REGARD_OK;
        if (forced) return rg_fail(REGARD_UNSUPPORTED, "REGARD_CPU_PATH is \"%s\", which %s", wanted, why_not);
    }
    return refuse(forced ? wanted : "", rg_name_of_paths(present[0]));
}
