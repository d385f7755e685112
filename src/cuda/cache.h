/* The folder of compiled kernels. A cache that cannot be used only costs time, so little here is an error. */
#ifndef RG_CACHE_H
#define RG_CACHE_H

#include "cuda/nvrtc.h"
#include "cuda/sha256.h"

typedef struct {
    rg_digest key;
    char path[PATH_MAX]; /* empty if there is no cache */
} rg_cache_entry;

/* Writes the folder's path, and makes it if needed. Returns NULL, or why the folder cannot be used. */
const char *rg_cache_folder(char folder[PATH_MAX]);

/* Sets entry->path from entry->key. The name and the target are in it for people to read. */
void rg_cache_locate(rg_cache_entry *entry, const char *name, int target);

/* False if the entry is missing, damaged, or could have been written by another user than root. */
bool rg_cache_read(const rg_cache_entry *entry, rg_binary *binary);

/* Readers see the whole entry or none of it. */
bool rg_cache_write(const rg_cache_entry *entry, const rg_binary *binary);

/* Waits, for a bounded time, while another thread or process builds the entry. The lock only saves work: nothing goes
 * wrong without it. Give the result to rg_cache_unlock. */
int rg_cache_lock(const rg_cache_entry *entry);
void rg_cache_unlock(const rg_cache_entry *entry, int lock);

#endif
