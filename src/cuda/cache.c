/* An entry is a cubin, then the compiler's log, then a trailer, so that nvdisasm and cuobjdump read it as it is. */
#include "cuda/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "cuda/paths.h"

enum { MAX_ENTRY_BYTES = 1 << 28, LOCK_POLL_MS = 20, LOCK_PATIENCE_MS = 60000 };

typedef struct {
    uint64_t cubin_bytes, log_bytes;
    rg_digest checksum; /* of the key, the two sizes, the cubin and the log; so a renamed entry counts as damaged */
} entry_trailer;

/* ---- The folder ---- */

static bool is_trusted(uid_t owner) { return owner == geteuid() || owner == 0; }

/* What root compiles, as while an image is built, is there for every user to read. */
static mode_t with_readers(mode_t own) { return geteuid() == 0 ? own | (own >> 3 & 050) | (own >> 6 & 05) : own; }

static bool name_folder(char folder[PATH_MAX]) {
    const char *own = rg_environment("REGARD_CACHE_DIR");
    if (own) return rg_join(folder, own, "");
    const char *caches = rg_environment("XDG_CACHE_HOME");
    if (caches && caches[0] == '/') return rg_join(folder, caches, "/regard");
    const char *home = rg_environment("HOME");
    char storage[4096];
    struct passwd account;
    struct passwd *found = NULL;
    if (!home && getpwuid_r(geteuid(), &account, storage, sizeof storage, &found) == 0 && found) home = found->pw_dir;
    return home && rg_join(folder, home, "/.cache/regard");
}

static void make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        (void)mkdir(path, with_readers(0700));
        *slash = '/';
    }
    (void)mkdir(path, with_readers(0700));
}

const char *rg_cache_folder(char folder[PATH_MAX]) {
    folder[0] = 0;
    if (!name_folder(folder)) return "it has no usable path";
    struct stat status;
    if (stat(folder, &status) != 0) {
        make_folders(folder);
        if (stat(folder, &status) != 0) return "it cannot be made";
    }
    if (!S_ISDIR(status.st_mode)) return "it is not a folder";
    if (!is_trusted(status.st_uid)) return "it belongs to another user";
    mode_t others = status.st_uid == geteuid() ? S_IWOTH : S_IWOTH | S_IWGRP;
    if (status.st_mode & others) return "other users may write to it";
    if (faccessat(AT_FDCWD, folder, X_OK, AT_EACCESS) != 0) return "this user may not read it";
    return NULL;
}

void rg_cache_locate(rg_cache_entry *entry, const char *name, int target) {
    char folder[PATH_MAX];
    char digits[33];
    char file[NAME_MAX];
    for (size_t i = 0; i < 16; i++) (void)snprintf(digits + 2 * i, 3, "%02x", entry->key.bytes[i]);
    (void)snprintf(file, sizeof file, "/%.160s.sm_%d.%s.cubin", name, target, digits);
    if (rg_cache_folder(folder) != NULL || !rg_join(entry->path, folder, file)) entry->path[0] = 0;
}

/* ---- Entries ---- */

static entry_trailer make_trailer(const rg_cache_entry *entry, const rg_binary *binary) {
    entry_trailer trailer = {.cubin_bytes = binary->cubin_bytes, .log_bytes = binary->log_bytes};
    rg_sha256 hash = rg_sha256_start();
    rg_sha256_add(&hash, &entry->key, sizeof entry->key);
    rg_sha256_add(&hash, &trailer, offsetof(entry_trailer, checksum));
    rg_sha256_add(&hash, binary->data, binary->cubin_bytes + binary->log_bytes);
    trailer.checksum = rg_sha256_finish(&hash);
    return trailer;
}

/* A file's size if only this user or root can have written it, else 0. */
static size_t trusted_size(int descriptor) {
    struct stat status;
    bool trusted = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && is_trusted(status.st_uid) &&
                   !(status.st_mode & (S_IWGRP | S_IWOTH)) && status.st_size <= MAX_ENTRY_BYTES;
    return trusted ? (size_t)status.st_size : 0;
}

static bool read_all(int descriptor, char *data, size_t bytes) {
    while (bytes) {
        ssize_t count = TEMP_FAILURE_RETRY(read(descriptor, data, bytes));
        if (count <= 0) return false;
        data += count;
        bytes -= (size_t)count;
    }
    return true;
}

static bool is_intact(const rg_cache_entry *entry, rg_binary *binary, size_t file_bytes) {
    entry_trailer stored;
    size_t body_bytes = file_bytes - sizeof stored;
    memcpy(&stored, binary->data + body_bytes, sizeof stored);
    if (stored.cubin_bytes > body_bytes) return false;
    binary->cubin_bytes = stored.cubin_bytes;
    binary->log_bytes = body_bytes - stored.cubin_bytes;
    entry_trailer expected = make_trailer(entry, binary);
    return memcmp(&stored, &expected, sizeof stored) == 0;
}

bool rg_cache_read(const rg_cache_entry *entry, rg_binary *binary) {
    int descriptor = open(entry->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return false;
    size_t bytes = trusted_size(descriptor);
    rg_binary found = {.data = bytes > sizeof(entry_trailer) ? malloc(bytes) : NULL};
    bool good = found.data && read_all(descriptor, found.data, bytes) && is_intact(entry, &found, bytes);
    close(descriptor);
    if (good)
        *binary = found;
    else
        free(found.data);
    return good;
}

static bool write_and_close(int descriptor, const rg_binary *binary, const entry_trailer *trailer) {
    FILE *file = fdopen(descriptor, "wb");
    if (!file) {
        close(descriptor);
        return false;
    }
    bool written = fwrite(binary->data, binary->cubin_bytes + binary->log_bytes, 1, file) == 1 &&
                   fwrite(trailer, sizeof *trailer, 1, file) == 1;
    return fclose(file) == 0 && written;
}

/* There is no fsync: the checksum catches what a crash leaves behind. */
bool rg_cache_write(const rg_cache_entry *entry, const rg_binary *binary) {
    char temporary[PATH_MAX];
    if (!entry->path[0] || !rg_join(temporary, entry->path, ".XXXXXX")) return false;
    int descriptor = mkostemp(temporary, O_CLOEXEC);
    if (descriptor < 0) return false;
    (void)fchmod(descriptor, with_readers(0600));
    entry_trailer trailer = make_trailer(entry, binary);
    if (write_and_close(descriptor, binary, &trailer) && rename(temporary, entry->path) == 0) return true;
    (void)unlink(temporary);
    return false;
}

/* ---- Locks ---- */

/* A dead holder's lock is released by the kernel. Polling bounds the wait for one that is only stopped. */
int rg_cache_lock(const rg_cache_entry *entry) {
    char path[PATH_MAX];
    if (!entry->path[0] || !rg_join(path, entry->path, ".lock")) return -1;
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    for (int waited = 0; lock >= 0 && waited < LOCK_PATIENCE_MS; waited += LOCK_POLL_MS) {
        if (flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) break;
        (void)nanosleep(&(struct timespec){.tv_nsec = LOCK_POLL_MS * 1000000L}, NULL);
    }
    return lock;
}

void rg_cache_unlock(const rg_cache_entry *entry, int lock) {
    char path[PATH_MAX];
    if (lock < 0) return;
    if (rg_join(path, entry->path, ".lock")) (void)unlink(path);
    (void)flock(lock, LOCK_UN); /* closing is not enough if a forked child shares the descriptor */
    close(lock);
}
