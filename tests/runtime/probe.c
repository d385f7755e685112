/* Drives src/cuda with kernel sources that the test chooses.
 *
 *     probe compile|load|system|hash [name=value ...]
 *
 * main, outer, inner and unused set the text of a source; the other settings are in `settings` below. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cuda/cuda.h"
#include "cuda/sha256.h"

enum { TEXT_BYTES = 1 << 16, MAX_THREADS = 16 };

static char texts[4][TEXT_BYTES] = {
    "#include \"parts/outer.h\"\n"
    "extern \"C\" __global__ void kernel(int *out) { *out = INNER + VALUE + TARGET; }\n",
    "#  include \"parts/inner.h\"\n", "#define INNER 1\n", "#define UNUSED 1\n"};

const rg_source rg_sources[] = {{"family/main.cu", texts[0]},
                                {"parts/inner.h", texts[2]},
                                {"parts/outer.h", texts[1]},
                                {"parts/unused.h", texts[3]},
                                {NULL, NULL}};

static struct {
    int target, value, threads, device;
    int distinct; /* each thread gets its own program, under the same name */
    int prefetch; /* so many programs, before the threads start */
    int resets;   /* of the device; it loads and launches again after each */
    int mailbox;  /* how often it asks for it after each launch */
    char *stream;
    bool load;
} settings = {.target = 90, .threads = 1};

static regard_status load_and_launch(const rg_program *program) {
    struct timespec start;
    struct timespec end;
    rg_launch launch = {
        .grid = {4, 3, 2}, .threads = 128, .shared_bytes = 65536, .cluster = 2, .pdl = true, .stream = settings.stream};
    rg_map_shape shape = {texts, 2, 3, {64, 100, 7}, {1, 128, 12800}, {64, 32, 1}, 128};
    _Alignas(64) char map[128];
    const int parameter = 42;
    void *previous = NULL;

    clock_gettime(CLOCK_MONOTONIC, &start);
    regard_status status = rg_cuda_load(program, settings.device, &launch.function);
    clock_gettime(CLOCK_MONOTONIC, &end);
    if (status == REGARD_OK) status = rg_cuda_enter(settings.device, &previous);
    if (status != REGARD_OK) return status;
    status = rg_cuda_launch(&launch, &parameter);
    if (status == REGARD_OK) status = rg_cuda_encode_map(&shape, map);
    rg_cuda_leave(previous);
    printf("loaded in %.2f ms\n",
           (double)(end.tv_sec - start.tv_sec) * 1e3 + (double)(end.tv_nsec - start.tv_nsec) / 1e6);
    return status;
}

/* Leaves a mark in it. */
static regard_status print_mailbox(void) {
    void *address = NULL;
    bool was_made = rg_cuda_mailbox_if_made(settings.device);
    regard_status status = rg_cuda_mailbox(settings.device, &address);
    if (status != REGARD_OK) return status;
    int *words = address;
    printf("mailbox made before %d, same address %d, holds %d\n", was_made,
           address == rg_cuda_mailbox_if_made(settings.device), words[0]);
    words[0] = 7;
    return REGARD_OK;
}

static regard_status launch_between_resets(const rg_program *program) {
    for (int resets = 0;; resets++) {
        regard_status status = load_and_launch(program);
        for (int i = 0; i < settings.mailbox && status == REGARD_OK; i++) status = print_mailbox();
        if (status != REGARD_OK || resets == settings.resets) return status;
        int (*reset)(int) = NULL;
        *(void **)&reset = dlsym(dlopen(getenv("REGARD_CUDA_DRIVER"), RTLD_NOW), "cuDevicePrimaryCtxReset_v2");
        if (!reset || reset(settings.device) != 0) abort();
    }
}

static rg_program program_with(const rg_constant *constant) {
    return (rg_program){"probe.0", "family/main.cu", "kernel", constant, 1, 65536, {NULL, NULL}};
}

static void prefetch(void) {
    rg_constant constants[MAX_THREADS];
    rg_program programs[MAX_THREADS];
    const rg_program *list[MAX_THREADS];
    for (int i = 0; i < settings.prefetch; i++) {
        constants[i] = (rg_constant){"VALUE", settings.value + i};
        programs[i] = program_with(&constants[i]);
        list[i] = &programs[i];
    }
    rg_cuda_prefetch(list, settings.prefetch, settings.target);
}

static void *work(void *argument) {
    int *thread = argument;
    rg_constant constant = {"VALUE", settings.value + settings.distinct * *thread};
    rg_program program = program_with(&constant);
    regard_compilation result = {.size = sizeof result};
    regard_status status =
        settings.load ? launch_between_resets(&program) : rg_cuda_compile(&program, settings.target, &result);
    if (status != REGARD_OK)
        (void)fprintf(stderr, "%s\n", regard_last_error());
    else if (!settings.load)
        printf("entry cached=%d path=%s\n%s\n", result.cached, result.path, result.log);
    *thread = (int)status;
    return NULL;
}

static void set(char *name) {
    static const char *const text_names[] = {"main", "outer", "inner", "unused"};
    char *value = strchr(name, '=');
    *value++ = 0;
    int number = (int)strtol(value, NULL, 10);
    for (int i = 0; i < 4; i++)
        if (strcmp(name, text_names[i]) == 0) (void)snprintf(texts[i], TEXT_BYTES, "%s", value);
    if (strcmp(name, "target") == 0) settings.target = number;
    if (strcmp(name, "value") == 0) settings.value = number;
    if (strcmp(name, "threads") == 0) settings.threads = number < MAX_THREADS ? number : MAX_THREADS;
    if (strcmp(name, "prefetch") == 0) settings.prefetch = number < MAX_THREADS ? number : MAX_THREADS;
    if (strcmp(name, "device") == 0) settings.device = number;
    if (strcmp(name, "distinct") == 0) settings.distinct = number;
    if (strcmp(name, "resets") == 0) settings.resets = number;
    if (strcmp(name, "mailbox") == 0) settings.mailbox = number;
    if (strcmp(name, "stream") == 0) settings.stream = value;
    if (strcmp(name, "folder") == 0) (void)regard_add_nvrtc_folder(value);
}

/* Of the unused source, in two pieces. */
static int print_hash(void) {
    size_t length = strlen(texts[3]);
    rg_sha256 hash = rg_sha256_start();
    rg_sha256_add(&hash, texts[3], length / 3);
    rg_sha256_add(&hash, texts[3] + length / 3, length - length / 3);
    rg_digest digest = rg_sha256_finish(&hash);
    for (size_t i = 0; i < sizeof digest.bytes; i++) printf("%02x", digest.bytes[i]);
    return 0;
}

int main(int argc, char **argv) {
    for (int i = 2; i < argc; i++) set(argv[i]);
    if (strcmp(argv[1], "hash") == 0) return print_hash();
    if (strcmp(argv[1], "system") == 0) {
        char text[4096] = "";
        rg_cuda_describe_system(text, sizeof text);
        return fputs(text, stdout) < 0;
    }
    settings.load = strcmp(argv[1], "load") == 0;
    if (settings.prefetch) prefetch();
    pthread_t threads[MAX_THREADS];
    int results[MAX_THREADS];
    int count = settings.threads;
    int worst = 0;
    for (int i = 0; i < count; i++) {
        results[i] = i;
        if (pthread_create(&threads[i], NULL, work, &results[i]) != 0) abort();
    }
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        if (results[i] > worst) worst = results[i];
    }
    return worst;
}
