/* /proc/self/cgroup names the process's group in each hierarchy, and /proc/self/mountinfo says where that is to be
 * seen. The limit of every group above it applies too. */
#include "cpu/quota.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "problem/integers.h"

enum { PATH_BYTES = 4096, NO_QUOTA = INT_MAX };

/* Version 2 has one hierarchy for all controllers. Version 1 has one whose list of them includes "cpu". */
typedef struct {
    bool is_version_2;
    const char *path;
} group;

/* Cuts the next field off `text`. A missing one is empty. */
static char *next_field(char **text, const char *separators) {
    char *field = *text, *end = field + strcspn(field, separators);
    *text = *end ? end + 1 : end;
    *end = '\0';
    return field;
}

static bool lists_cpu(char *controllers) {
    while (*controllers)
        if (strcmp(next_field(&controllers, ","), "cpu") == 0) return true;
    return false;
}

/* mountinfo writes spaces and backslashes in a path as \ooo. */
static char *unescape(char *path) {
    char *to = path;
    for (const char *from = path; *from; to++) {
        bool is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
        *to = (char)(is_escape ? (from[1] - '0') * 64 + (from[2] - '0') * 8 + (from[3] - '0') : from[0]);
        from += is_escape ? 4 : 1;
    }
    *to = '\0';
    return path;
}

/* The number in a column of a file's first line, or 0 if there is none, as for "max". */
static int64_t read_number(const char *folder, const char *name, int column) {
    char path[PATH_BYTES], line[64], *rest = line;
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_BYTES ? fopen(path, "re") : NULL;
    if (!file) return 0;
    if (!fgets(line, sizeof line, file)) line[0] = '\0';
    (void)fclose(file);
    while (column--) next_field(&rest, " ");
    return strtoll(rest, NULL, 10);
}

static int64_t cores_of_folder(const char *folder, bool is_version_2) {
    int64_t quota = read_number(folder, is_version_2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    if (quota <= 0) return NO_QUOTA;
    int64_t period = is_version_2 ? read_number(folder, "cpu.max", 1) : read_number(folder, "cpu.cfs_period_us", 0);
    return period > 0 ? (quota - 1) / period + 1 : NO_QUOTA;
}

/* A mount shows the part of the hierarchy below `root`. A path that starts with /.. is outside the namespace. */
static int64_t cores_below(group own, const char *root, const char *mount_point) {
    size_t shared = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(own.path, root, shared) != 0) return NO_QUOTA;
    const char *rest = own.path + shared;
    if ((*rest && *rest != '/') || strncmp(rest, "/../", 4) == 0 || strcmp(rest, "/..") == 0) return NO_QUOTA;
    char folder[PATH_BYTES];
    if (snprintf(folder, sizeof folder, "%s%s", mount_point, rest) >= PATH_BYTES) return NO_QUOTA;
    int64_t cores = cores_of_folder(folder, own.is_version_2);
    for (char *slash; (slash = strrchr(folder + strlen(mount_point), '/'));) {
        *slash = '\0';
        cores = rg_min(cores, cores_of_folder(folder, own.is_version_2));
    }
    return cores;
}

/* "id parent device root mount-point options [tags] - type source controllers" */
static int64_t cores_of_mount(char *line, const group *own) {
    char *tail = strstr(line, " - ");
    if (!tail) return NO_QUOTA;
    tail += strlen(" - ");
    if (strcmp(next_field(&tail, " "), own->is_version_2 ? "cgroup2" : "cgroup") != 0) return NO_QUOTA;
    next_field(&tail, " ");
    if (!own->is_version_2 && !lists_cpu(next_field(&tail, "\n"))) return NO_QUOTA;
    for (int skipped = 0; skipped < 3; skipped++) next_field(&line, " ");
    const char *root = unescape(next_field(&line, " "));
    return cores_below(*own, root, unescape(next_field(&line, " ")));
}

static int64_t least_of_lines(const char *path, int64_t (*cores_of)(char *line, const group *own), const group *own) {
    int64_t cores = NO_QUOTA;
    FILE *file = fopen(path, "re");
    if (!file) return cores;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, file) > 0;) cores = rg_min(cores, cores_of(line, own));
    free(line);
    (void)fclose(file);
    return cores;
}

/* "hierarchy:controllers:path" */
static int64_t cores_of_group(char *line, const group *unused) {
    (void)unused;
    next_field(&line, ":");
    char *controllers = next_field(&line, ":");
    group own = {!*controllers, next_field(&line, "\n")};
    if (!own.is_version_2 && !lists_cpu(controllers)) return NO_QUOTA;
    return least_of_lines("/proc/self/mountinfo", cores_of_mount, &own);
}

int rg_quota_cores(void) {
    static atomic_int cores;
    if (!cores) cores = (int)least_of_lines("/proc/self/cgroup", cores_of_group, NULL);
    return cores;
}
