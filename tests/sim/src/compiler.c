/* Stands in for NVRTC: gcc compiles the kernel as C, against the headers of ../device. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/cuda.h"
#include "cuda/nvrtc_api.h"
#include "host.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator takes no more of them. */
#define DECLARE(name, parameters) SIM_EXPORT int name parameters;
RG_NVRTC_FUNCTIONS(DECLARE)

enum { MAX_ARGUMENTS = 256, NVRTC_OUT_OF_MEMORY = 1, NVRTC_INVALID_PROGRAM = 4 };

/* Most kernels take longer to compile than to run, hence -Og. */
static const char *const fixed_arguments[] = {
    "gcc", "-std=gnu11", "-Og", "-g1", "-pipe", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-nostdinc", "-I.",
    "-fno-strict-aliasing", "-ffp-contract=off", "-fno-stack-protector", "-Wno-psabi",
    /* C++, which NVRTC compiles, refuses these. */
    "-Werror=implicit-function-declaration", "-Werror=incompatible-pointer-types", "-Werror=int-conversion",
    "-Werror=discarded-qualifiers", "-Werror=return-type",
    /* An unfinished wgmma keeps pointers to its registers, so they must outlive their scope. */
    "-fstack-reuse=none",
#if !defined(__clang__) && __GNUC__ >= 12
    "-ftrivial-auto-var-init=pattern",
#endif
    /* Calls to ptx/checks.h. */
    "-fsanitize=kernel-address,bounds,shift-exponent,integer-divide-by-zero",
    "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0",
    "-fno-sanitize-address-use-after-scope", "-c", "-o", "kernel.o"};

static const char *next(const char *text) { return text + strlen(text) + 1; }

static bool write_text(const char *folder, const char *path, const char *text) {
    return write_file(folder, path, text, strlen(text));
}

static bool write_sources(const char *folder, const char *files, Patch *patch) {
    bool written = true;
    for (const char *path = files; *path; path = next(next(path))) {
        if (strncmp(path, "ptx/", strlen("ptx/")) == 0)
            written &= write_text(folder, path, "#include \"ptx/ptx.h\"\n");
        else
            written &= write_text(folder, path, patch ? patch(path, next(path)) : next(path));
    }
    for (const rg_source *source = rg_sources; source->path; source++)
        written &= write_text(folder, source->path, source->text);
    return written;
}

static bool compile(const char *folder, const char *options, const char *path, char **log) {
    const char *arguments[MAX_ARGUMENTS] = {0};
    size_t count = sizeof fixed_arguments / sizeof *fixed_arguments;
    memcpy((void *)arguments, (const void *)fixed_arguments, sizeof fixed_arguments);
#ifdef __x86_64__
    if (__builtin_cpu_supports("fma")) arguments[count++] = "-mfma";
#endif
    for (; *options && count < MAX_ARGUMENTS - 3; options = next(options)) arguments[count++] = options;
    arguments[count++] = "-xc";
    arguments[count] = path;
    return run_tool(folder, arguments, log);
}

/* Without the sanitizer options, which would bring in their own libraries. */
static bool link_object(const char *folder, char **log) {
    Dl_info self;
    char *library = dladdr((const void *)fixed_arguments, &self) ? realpath(self.dli_fname, NULL) : NULL;
    const char *arguments[] = {"gcc", "-shared", "-Wl,--no-undefined", "-okernel.so", "kernel.o", "-lm", library, NULL};
    char *output = NULL;
    bool linked = run_tool(folder, arguments, &output);
    free(linked ? output : *log);
    if (!linked) *log = output;
    free(library);
    return linked;
}

static Image *make_image(const char *folder, const char *recipe, size_t recipe_bytes) {
    size_t object_bytes = 0;
    char *object = read_file(folder, "kernel.so", &object_bytes);
    Image *image = object ? malloc(sizeof *image + object_bytes + recipe_bytes) : NULL;
    if (image) {
        *image = (Image){.object_bytes = object_bytes, .recipe_bytes = recipe_bytes};
        memcpy(image->magic, IMAGE_MAGIC, sizeof image->magic);
        memcpy(mempcpy(image + 1, object, object_bytes), recipe, recipe_bytes);
    }
    free(object);
    return image;
}

Image *compile_recipe(const char *recipe, size_t recipe_bytes, Patch *patch, char **log) {
    const char *files = recipe;
    while (*files) files = next(files);
    files++;

    char folder[PATH_BYTES];
    if (!make_scratch_folder(folder)) {
        *log = strdup("cannot make a temporary folder");
        return NULL;
    }
    Image *image = NULL;
    if (!write_sources(folder, files, patch))
        *log = strdup("cannot write the sources to a temporary folder");
    else if (compile(folder, recipe, files, log) && link_object(folder, log))
        image = make_image(folder, recipe, recipe_bytes);
    remove_folder(folder);
    return image;
}

/* ---- NVRTC's interface ---- */

typedef struct {
    char *files, *log;
    size_t file_bytes;
    Image *image;
} Program;

static void put(FILE *stream, const char *text) { (void)fwrite(text, 1, strlen(text) + 1, stream); }

int nvrtcVersion(int *major, int *minor) {
    *major = 13;
    *minor = 4; /* the first that knows every target */
    return 0;
}

int nvrtcCreateProgram(void **program, const char *source, const char *name, int header_count,
                       const char *const *headers, const char *const *header_names) {
    Program *created = calloc(1, sizeof *created);
    FILE *stream = created ? open_memstream(&created->files, &created->file_bytes) : NULL;
    *program = created;
    if (!stream) return NVRTC_OUT_OF_MEMORY;
    put(stream, name);
    put(stream, source);
    for (int i = 0; i < header_count; i++) {
        if (strcmp(header_names[i], name) == 0) continue;
        put(stream, header_names[i]);
        put(stream, headers[i]);
    }
    put(stream, "");
    return fclose(stream) == 0 ? 0 : NVRTC_OUT_OF_MEMORY;
}

int nvrtcCompileProgram(void *program, int option_count, const char *const *options) {
    Program *compiled = program;
    char *recipe = NULL;
    size_t recipe_bytes = 0;
    FILE *stream = open_memstream(&recipe, &recipe_bytes);
    if (!stream) return NVRTC_OUT_OF_MEMORY;
    for (int i = 0; i < option_count; i++)
        if (strncmp(options[i], "-D", 2) == 0) put(stream, options[i]);
    put(stream, "");
    (void)fwrite(compiled->files, 1, compiled->file_bytes, stream);
    if (fclose(stream) == 0) compiled->image = compile_recipe(recipe, recipe_bytes, NULL, &compiled->log);
    free(recipe);
    return compiled->image ? 0 : RG_NVRTC_ERROR_COMPILATION;
}

static const char *log_of(const Program *program) { return program->log ? program->log : ""; }

int nvrtcGetProgramLogSize(void *program, size_t *bytes) {
    *bytes = strlen(log_of(program)) + 1;
    return 0;
}

int nvrtcGetProgramLog(void *program, char *log) {
    memcpy(log, log_of(program), strlen(log_of(program)) + 1);
    return 0;
}

int nvrtcGetCUBINSize(void *program, size_t *bytes) {
    const Image *image = ((Program *)program)->image;
    if (!image) return NVRTC_INVALID_PROGRAM;
    *bytes = sizeof *image + image->object_bytes + image->recipe_bytes;
    return 0;
}

int nvrtcGetCUBIN(void *program, char *cubin) {
    size_t bytes = 0;
    int error = nvrtcGetCUBINSize(program, &bytes);
    if (!error) memcpy(cubin, ((Program *)program)->image, bytes);
    return error;
}

/* This compiler knows every target, so nothing needs PTX of it. */
int nvrtcGetPTXSize(void *program, size_t *bytes) {
    (void)program;
    *bytes = 0;
    return NVRTC_INVALID_PROGRAM;
}

int nvrtcGetPTX(void *program, char *ptx) {
    (void)program;
    *ptx = 0;
    return NVRTC_INVALID_PROGRAM;
}

int nvrtcDestroyProgram(void **program) {
    Program *destroyed = *program;
    free(destroyed->files);
    free(destroyed->log);
    free(destroyed->image);
    free(destroyed);
    *program = NULL;
    return 0;
}
