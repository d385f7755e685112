#include "cuda/key.h"

#include <stdlib.h>
#include <string.h>

#include "cuda/targets.h"
#include "problem/error.h"

const rg_source *rg_find_source(const char *path, size_t length) {
    for (const rg_source *source = rg_sources; source->path; source++)
        if (strncmp(source->path, path, length) == 0 && source->path[length] == 0) return source;
    return NULL;
}

static const char *skip_blanks(const char *text) { return text + strspn(text, " \t"); }

/* Marks the files that `source` includes, under any #if. False if one of them is not named by its path. */
static bool mark_includes(const rg_source *source, bool *used) {
    for (const char *hash = strchr(source->text, '#'); hash; hash = strchr(hash + 1, '#')) {
        const char *word = skip_blanks(hash + 1);
        if (strncmp(word, "include", strlen("include")) != 0) continue;
        const char *quote = skip_blanks(word + strlen("include"));
        const rg_source *included = *quote == '"' ? rg_find_source(quote + 1, strcspn(quote + 1, "\"")) : NULL;
        if (!included) return false;
        used[included - rg_sources] = true;
    }
    return true;
}

/* With the closing zero, so that neighbours cannot run together. */
static void add_text(rg_sha256 *hash, const char *text) { rg_sha256_add(hash, text, strlen(text) + 1); }

static void add_number(rg_sha256 *hash, int64_t number) { rg_sha256_add(hash, &number, sizeof number); }

/* An include that cannot be followed might be any file, so then all of them count. */
static regard_status add_sources(rg_sha256 *hash, const rg_source *root) {
    size_t count = 0;
    while (rg_sources[count].path) count++;
    bool *used = calloc(2 * count + 1, sizeof *used);
    if (!used) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory to hash %s", root->path);
    bool *added = used + count;
    bool use_all = false;
    used[root - rg_sources] = true;
    for (size_t i = 0; i < count;) {
        if (added[i] || !(used[i] || use_all)) {
            i++;
            continue;
        }
        added[i] = true;
        add_text(hash, rg_sources[i].path);
        add_text(hash, rg_sources[i].text);
        if (!mark_includes(&rg_sources[i], used)) use_all = true;
        i = 0;
    }
    free(used);
    return REGARD_OK;
}

/* All that a program gives the compiler beside embedded files. Both hashes below have it. */
static void add_settings(rg_sha256 *hash, const rg_program *program, int target) {
    add_number(hash, target);
    add_text(hash, rg_target_suffix(target));
    add_number(hash, program->constant_count);
    for (int i = 0; i < program->constant_count; i++) {
        add_text(hash, program->constants[i].macro);
        add_number(hash, program->constants[i].value);
    }
    if (!program->printed.text) return;
    add_text(hash, program->printed.path);
    add_text(hash, program->printed.text);
}

rg_digest rg_program_identity(const rg_program *program, int target) {
    rg_sha256 hash = rg_sha256_start();
    add_settings(&hash, program, target);
    add_text(&hash, program->path);
    add_text(&hash, program->entry);
    return rg_sha256_finish(&hash);
}

regard_status rg_program_key(const rg_program *program, const rg_source *source, int target, rg_digest *key) {
    const rg_nvrtc_file *compiler = NULL;
    RG_TRY(rg_nvrtc_find(&compiler));
    rg_sha256 hash = rg_sha256_start();
    rg_sha256_add(&hash, &compiler->identity, sizeof compiler->identity);
    for (const char *const *option = rg_nvrtc_options; *option; option++) add_text(&hash, *option);
    add_settings(&hash, program, target);
    RG_TRY(add_sources(&hash, source));
    *key = rg_sha256_finish(&hash);
    return REGARD_OK;
}
