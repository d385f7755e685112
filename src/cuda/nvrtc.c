/* Opens NVRTC and runs it. Any number of threads may compile at once. */
#include "cuda/nvrtc.h"

#include <pthread.h>
#include <string.h>

#include "cuda/nvrtc_api.h"
#include "cuda/paths.h"
#include "cuda/symbols.h"
#include "cuda/targets.h"
#include "problem/error.h"

enum { MAX_CONSTANTS = 96, MAX_OPTIONS = MAX_CONSTANTS + 16, OPTION_BYTES = 96 };

enum { OLDEST_ARCHITECTURE = 80, EVERY_INSTRUCTION_VERSION = 12040 }; /* the last to come was mma with FP8 */

typedef struct {
    RG_NVRTC_FUNCTIONS(RG_FUNCTION_POINTER)
    const char *path;
    int major, minor, version;
} nvrtc_table;

typedef struct {
    const char *list[MAX_OPTIONS];
    char texts[MAX_OPTIONS][OPTION_BYTES];
    int count;
} option_list;

/* What NVRTC compiles for. The kernel's TARGET is always the chip itself. */
typedef struct {
    int number;
    const char *suffix;
    bool is_ptx;
} architecture;

/* C++20 has C's designated initialisers. Without the source's folder in the include path, no file on disk is read. */
const char *const rg_nvrtc_options[] = {"--std=c++20", "--no-source-include", "--ptxas-options=-v", NULL};

static pthread_mutex_t open_mutex = PTHREAD_MUTEX_INITIALIZER;
static nvrtc_table nvrtc;

/* NVRTC asks the loader for this library by name, which fails in pip's folders unless it is already open. If it is
 * not beside NVRTC, the loader may still find it, and NVRTC's log says so if not. */
static void open_builtins(const nvrtc_table *table) {
    char path[PATH_MAX];
    int folder_length = (int)(strrchr(table->path, '/') - table->path);
    (void)snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d", folder_length, table->path, table->major,
                   table->minor);
    (void)dlopen(path, RTLD_LAZY | RTLD_LOCAL);
}

static regard_status open_nvrtc(nvrtc_table *table) {
    const rg_nvrtc_file *file = NULL;
    RG_TRY(rg_nvrtc_find(&file));
    table->path = file->path;
    void *library = dlopen(file->path, RTLD_LAZY | RTLD_LOCAL);
    if (!library) return rg_fail(REGARD_DEVICE_ERROR, "cannot open NVRTC (%s): install it again", dlerror());

    const char *missing = NULL;
    RG_NVRTC_FUNCTIONS(RG_FIND_FUNCTION)
    if (missing) return rg_fail(REGARD_DEVICE_ERROR, "%s lacks %s: install NVRTC 12 or 13", file->path, missing);
    if (table->nvrtcVersion(&table->major, &table->minor) != 0 || table->major < 12)
        return rg_fail(REGARD_DEVICE_ERROR, "%s is NVRTC %d.%d: install NVRTC 12 or 13", file->path, table->major,
                       table->minor);
    open_builtins(table);
    table->version = 1000 * table->major + 10 * table->minor;
    return REGARD_OK;
}

regard_status rg_nvrtc_version(int *version) {
    pthread_mutex_lock(&open_mutex);
    regard_status status = nvrtc.version ? REGARD_OK : open_nvrtc(&nvrtc);
    *version = nvrtc.version;
    pthread_mutex_unlock(&open_mutex);
    return status;
}

static char *next_option(option_list *options) {
    char *text = options->texts[options->count];
    options->list[options->count++] = text;
    return text;
}

static void list_options(const rg_program *program, int target, architecture form, option_list *options) {
    options->count = 0;
    (void)snprintf(next_option(options), OPTION_BYTES, "--gpu-architecture=%s_%d%s", form.is_ptx ? "compute" : "sm",
                   form.number, form.suffix);
    (void)snprintf(next_option(options), OPTION_BYTES, "-DTARGET=%d", target);
    for (int i = 0; i < program->constant_count; i++)
        (void)snprintf(next_option(options), OPTION_BYTES, "-D%s=%d", program->constants[i].macro,
                       program->constants[i].value);
    for (const char *const *option = rg_nvrtc_options; *option; option++) options->list[options->count++] = *option;

    /* Leaves the CUDA runtime's declarations out of the built-in header, which saves time. */
    if (nvrtc.version >= 12040) options->list[options->count++] = "--minimal";
    /* NVRTC's own cache would start the driver, and on a hit it gives no report from ptxas. */
    if (nvrtc.version >= 12090) options->list[options->count++] = "--no-cache";
}

static regard_status create_program(const rg_program *program, const char *source, void **handle) {
    int count = 0;
    while (rg_sources[count].path) count++;
    const char **texts = (const char **)calloc(2 * (size_t)count + 1, sizeof *texts);
    if (!texts) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory to compile %s", program->name);
    const char **paths = texts + count;
    for (int i = 0; i < count; i++) {
        bool is_printed = program->printed.text && strcmp(rg_sources[i].path, program->printed.path) == 0;
        texts[i] = is_printed ? program->printed.text : rg_sources[i].text;
        paths[i] = rg_sources[i].path;
    }
    int error = nvrtc.nvrtcCreateProgram(handle, source, program->path, count, texts, paths);
    free((void *)texts);
    return error ? rg_fail(REGARD_DEVICE_ERROR, "nvrtcCreateProgram failed with error %d", error) : REGARD_OK;
}

static regard_status ask_for_nvrtc_that_knows(const rg_program *program, int target) {
    const char *needed = rg_target_first_nvrtc(target);
    return rg_fail(REGARD_DEVICE_ERROR, "NVRTC %d.%d (%s) does not know sm_%d, as it must for %s: install NVRTC %s%s",
                   nvrtc.major, nvrtc.minor, nvrtc.path, target, program->name,
                   needed ? needed : "from a CUDA release that supports this GPU", needed ? " or later" : "");
}

static regard_status explain_failure(const rg_program *program, int target, bool is_known, int error, const char *log) {
    bool lacks_instruction = strstr(log, "ptxas application ptx input") != NULL;
    if (lacks_instruction && !is_known) return ask_for_nvrtc_that_knows(program, target);
    if (lacks_instruction && nvrtc.version < EVERY_INSTRUCTION_VERSION)
        return rg_fail(REGARD_DEVICE_ERROR,
                       "NVRTC %d.%d (%s) lacks an instruction that %s needs on sm_%d: install NVRTC 12.4 or later",
                       nvrtc.major, nvrtc.minor, nvrtc.path, program->name, target);
    return rg_fail(REGARD_DEVICE_ERROR, "NVRTC %d.%d failed with error %d on %s for sm_%d:\n%s", nvrtc.major,
                   nvrtc.minor, error, program->name, target, log);
}

/* `error` is that of the compilation, which leaves a log either way. Returns it, or a later one. */
static int collect(void *handle, bool is_ptx, int error, rg_binary *binary) {
    size_t code_bytes = 0;
    size_t log_capacity = 0;
    if (!error) error = (is_ptx ? nvrtc.nvrtcGetPTXSize : nvrtc.nvrtcGetCUBINSize)(handle, &code_bytes);
    if (nvrtc.nvrtcGetProgramLogSize(handle, &log_capacity) != 0) log_capacity = 0;
    char *data = calloc(code_bytes + log_capacity + 1, 1);
    if (!data) return error;
    char *log = data + code_bytes;
    if (!error) error = (is_ptx ? nvrtc.nvrtcGetPTX : nvrtc.nvrtcGetCUBIN)(handle, data);
    if (log_capacity) (void)nvrtc.nvrtcGetProgramLog(handle, log);
    *binary = (rg_binary){data, code_bytes, strlen(log)};
    return error;
}

/* Succeeds with no data if NVRTC does not know the architecture. */
static regard_status compile_as(const rg_program *program, const char *source, int target, architecture form,
                                rg_binary *binary) {
    void *handle = NULL;
    option_list options;
    rg_binary result = {0};
    RG_TRY(create_program(program, source, &handle));
    list_options(program, target, form, &options);
    int error = collect(handle, form.is_ptx, nvrtc.nvrtcCompileProgram(handle, options.count, options.list), &result);
    (void)nvrtc.nvrtcDestroyProgram(&handle);
    if (!result.data) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory for the cubin of %s", program->name);
    if (!error) {
        *binary = result;
        return REGARD_OK;
    }
    const char *log = result.data + result.cubin_bytes;
    regard_status status = error == RG_NVRTC_ERROR_INVALID_OPTION && strstr(log, "architecture")
                               ? REGARD_OK
                               : explain_failure(program, target, form.number == target, error, log);
    free(result.data);
    return status;
}

regard_status rg_nvrtc_compile(const rg_program *program, const char *source, int target, rg_binary *binary) {
    if (program->constant_count > MAX_CONSTANTS)
        return rg_fail(REGARD_INVALID, "%s has %d constants, but may have at most %d", program->name,
                       program->constant_count, MAX_CONSTANTS);
    int version = 0;
    RG_TRY(rg_nvrtc_version(&version));
    *binary = (rg_binary){0};
    RG_TRY(compile_as(program, source, target, (architecture){target, rg_target_suffix(target), false}, binary));

    /* A chip runs the cubins of the first chip of its major version, and its driver compiles any earlier PTX. */
    for (int number = (target - 1) / 10 * 10; !binary->data && number >= OLDEST_ARCHITECTURE; number -= 10)
        RG_TRY(compile_as(program, source, target, (architecture){number, "", number / 10 < target / 10}, binary));
    return binary->data ? REGARD_OK : ask_for_nvrtc_that_knows(program, target);
}
