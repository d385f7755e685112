/* Chooses the NVRTC file. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "cuda/nvrtc_api.h"
#include "cuda/paths.h"
#include "problem/error.h"

#define INSTALL_NVRTC                                                                                                  \
    "install it with `pip install nvidia-cuda-nvrtc` (for a CUDA 12 driver, nvidia-cuda-nvrtc-cu12), or install the "  \
    "CUDA toolkit and set CUDA_HOME; outside Python, set " RG_NVRTC_VARIABLE " to pip's libnvrtc.so.13 or .12"

typedef struct added_folder {
    struct added_folder *next;
    char path[];
} added_folder;

enum { WHOLE_FILE_BYTES = 4 << 20, END_BYTES = 16 << 10, PIECE_BYTES = 4096 };

static const char *const file_names[] = {"/libnvrtc.so.13", "/libnvrtc.so.12", NULL};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static added_folder *added_folders;
static rg_nvrtc_file chosen;
static bool is_chosen;

static regard_status append_folder(const char *folder) {
    added_folder **link = &added_folders;
    for (; *link; link = &(*link)->next)
        if (strcmp((*link)->path, folder) == 0) return REGARD_OK;
    size_t bytes = strlen(folder) + 1;
    *link = calloc(1, sizeof **link + bytes);
    if (!*link) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory to remember the folder %s", folder);
    memcpy((*link)->path, folder, bytes);
    return REGARD_OK;
}

regard_status regard_add_nvrtc_folder(const char *folder) {
    if (!folder || !*folder)
        return rg_fail(REGARD_INVALID, "folder is %s, but must be a path", folder ? "empty" : "NULL");
    pthread_mutex_lock(&mutex);
    regard_status status = append_folder(folder);
    pthread_mutex_unlock(&mutex);
    return status;
}

static bool hash_range(rg_sha256 *hash, int descriptor, off_t start, off_t end) {
    char piece[PIECE_BYTES];
    while (start < end) {
        size_t wanted = end - start < PIECE_BYTES ? (size_t)(end - start) : PIECE_BYTES;
        ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor, piece, wanted, start));
        if (count <= 0) return false;
        rg_sha256_add(hash, piece, (size_t)count);
        start += count;
    }
    return true;
}

/* A path or a time would change when the file is copied or unpacked, and to hash 100 MB takes longer than to compile.
 * The ends of a large library tell its builds apart: they hold its build id, and where each part and symbol lies. */
static bool identify(int descriptor, rg_digest *identity) {
    struct stat file;
    if (fstat(descriptor, &file) != 0) return false;
    int64_t bytes = file.st_size;
    off_t each = bytes <= WHOLE_FILE_BYTES ? (bytes + 1) / 2 : END_BYTES;
    rg_sha256 hash = rg_sha256_start();
    rg_sha256_add(&hash, &bytes, sizeof bytes);
    if (!hash_range(&hash, descriptor, 0, each) || !hash_range(&hash, descriptor, bytes - each, bytes)) return false;
    *identity = rg_sha256_finish(&hash);
    return true;
}

static bool try_file(const char *path) {
    int descriptor = realpath(path, chosen.path) ? open(chosen.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (descriptor < 0) return false;
    bool is_read = identify(descriptor, &chosen.identity);
    close(descriptor);
    return is_read;
}

/* The functions below look for `names`, which is a tail of file_names. */

static bool try_folder(const char *folder, const char *const *names) {
    char path[PATH_MAX];
    for (const char *const *name = names; *name; name++)
        if (rg_join(path, folder, *name) && try_file(path)) return true;
    return false;
}

static bool try_toolkit(const char *root, const char *const *names) {
    char folder[PATH_MAX];
    if (!root) return false;
    return (rg_join(folder, root, "/lib64") && try_folder(folder, names)) ||
           (rg_join(folder, root, "/lib") && try_folder(folder, names));
}

/* The loader would search these folders too, but only by opening the library. */
static bool try_folder_list(const char *list, const char *const *names) {
    char folder[PATH_MAX];
    while (list && *list) {
        size_t length = strcspn(list, ":");
        (void)snprintf(folder, sizeof folder, "%.*s", (int)length, list);
        if (length && try_folder(folder, names)) return true;
        list += length + (list[length] == ':');
    }
    return false;
}

static bool try_loader(const char *const *names) {
    for (const char *const *name = names; *name; name++) {
        void *library = dlopen(*name + 1, RTLD_LAZY | RTLD_LOCAL);
        struct link_map *map = NULL;
        if (library && dlinfo(library, RTLD_DI_LINKMAP, (void *)&map) == 0 && try_file(map->l_name)) return true;
    }
    return false;
}

static bool search(const char *const *names) {
    for (const added_folder *folder = added_folders; folder; folder = folder->next)
        if (try_folder(folder->path, names)) return true;
    return try_folder_list(rg_environment("REGARD_NVRTC_FOLDERS"), names) ||
           try_toolkit(rg_environment("CUDA_HOME"), names) || try_toolkit(rg_environment("CUDA_PATH"), names) ||
           try_folder_list(rg_environment("LD_LIBRARY_PATH"), names) || try_loader(names) ||
           try_toolkit("/usr/local/cuda", names);
}

static regard_status choose(void) {
    const char *named = rg_environment(RG_NVRTC_VARIABLE);
    if (named) {
        if (try_file(named)) return REGARD_OK;
        return rg_fail(REGARD_DEVICE_ERROR, RG_NVRTC_VARIABLE " is %s (%s), but must be NVRTC's file: " INSTALL_NVRTC,
                       named, strerror(errno));
    }
    /* A CUDA 12 driver cannot load what NVRTC 13 compiles. If there is no other, that still fills a cache. */
    if ((rg_driver_version() / 1000 == 12 && search(file_names + 1)) || search(file_names)) return REGARD_OK;
    return rg_fail(REGARD_DEVICE_ERROR, "cannot find NVRTC, which compiles the GPU kernels: " INSTALL_NVRTC);
}

regard_status rg_nvrtc_find(const rg_nvrtc_file **file) {
    pthread_mutex_lock(&mutex);
    regard_status status = is_chosen ? REGARD_OK : choose();
    is_chosen = status == REGARD_OK;
    pthread_mutex_unlock(&mutex);
    *file = &chosen;
    return status;
}
