#include "gpus/images.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/runner.h"

typedef struct replacement {
    const kernel *original;
    kernel with_image; /* which is NULL if the folder has none */
    struct replacement *next;
} replacement;

static const char *map_image(const char *name) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s.fatbin", image_folder(), name);
    const int file = open(path, O_RDONLY);
    if (file < 0) return NULL;
    const char *image = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    return image == MAP_FAILED ? NULL : image;
}

static const kernel *replace(const kernel *k) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static replacement *known;
    pthread_mutex_lock(&lock);
    replacement *r = known;
    while (r && r->original != k) r = r->next;
    if (!r) {
        r = malloc(sizeof *r);
        if (!r) abort();
        *r = (replacement){k, *k, known};
        r->with_image.image = map_image(k->name);
        known = r;
    }
    pthread_mutex_unlock(&lock);
    return &r->with_image;
}

ak_status choose_image(launch *l) {
    if (!image_folder()) return AK_OK;
    l->kernel = replace(l->kernel);
    if (l->kernel->image) return AK_OK;
    cut_test_short();
    return FAIL(AK_UNSUPPORTED, "%s has no image of %s", image_folder(), l->kernel->name);
}
