#include "support/coverage.h"

#include <stdio.h>
#include <string.h>
#include <sys/file.h>

enum { MOST_FAMILIES = 16 };

typedef struct {
    const char *name;
    _Atomic bool seen;
} entry;

/* Both lists end at an entry without a name. */
static entry families[MOST_FAMILIES];
static entry variants[] = {
#if BUILT_WITH_CUDA
#define VARIANT(name, ...) {#name},
#include "variants.inc"
#undef VARIANT
#endif
    {NULL}};

static entry *find(entry *list, const char *name) {
    while (list->name && strcmp(list->name, name) != 0) list++;
    return list;
}

static void mark(entry *list, const char *name) {
    entry *e = find(list, name);
    if (e->name) e->seen = true;
}

void note_launched(const char *variant) { mark(variants, variant); }

void note_family(const char *family, bool ran) {
    entry *e = find(families, family);
    e->name = family;
    e->seen = ran;
}

static bool write_seen(FILE *file, const entry *list) {
    for (; list->name; list++)
        if (list->seen && fprintf(file, "%s\n", list->name) < 0) return false;
    return true;
}

bool append_coverage(const char *path) {
    FILE *file = fopen(path, "a");
    if (!file) return false;
    const bool written = flock(fileno(file), LOCK_EX) == 0 && write_seen(file, families) &&
                         write_seen(file, variants);
    return fclose(file) == 0 && written;
}

bool read_coverage(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) return false;
    const bool locked = flock(fileno(file), LOCK_SH) == 0;
    for (char name[128]; locked && fscanf(file, "%127s", name) == 1;) {
        mark(families, name);
        mark(variants, name);
    }
    return fclose(file) == 0 && locked;
}

/* The last that matches, so that sm90_short_forward is short's. */
static const entry *family_of(const entry *variant) {
    const entry *found = find(families, "default");
    for (const entry *f = families; f->name; f++)
        if (strstr(variant->name, f->name)) found = f;
    return found;
}

int report_unlaunched(void) {
    int wanted = 0, missed = 0;
    for (const entry *v = variants; v->name; v++) {
        if (!family_of(v)->seen) continue;
        wanted++;
        if (!v->seen) missed++, printf("never launched: %s\n", v->name);
    }
    printf("%d of %d variants launched, in the families:", wanted - missed, wanted);
    for (const entry *f = families; f->name; f++)
        if (f->seen) printf(" %s", f->name);
    puts("");
    return missed;
}
