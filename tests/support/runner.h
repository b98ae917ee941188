/* Selects tests, runs them side by side, and reports. */
#pragma once

#include "support/number.h"

#define LENGTH(list) ((int)(sizeof(list) / sizeof((list)[0])))

/* An ISA of the CPU, a family of GPU kernels, or the GPU planner's own choice. */
typedef struct {
    const char *name;
    ak_device device;
    bool forced;
    int gpu_major_version; /* if it runs on no other */
} backend;

enum { ON_CPU = 1 << AK_CPU, ON_GPU = 1 << AK_CUDA, ANYWHERE = ON_CPU | ON_GPU };
enum { IN_FP32 = 1 << FP32, IN_TF32 = 1 << TF32, IN_FP16 = 1 << FP16, IN_BF16 = 1 << BF16 };
enum { IN_16_BITS = IN_FP16 | IN_BF16 };

typedef struct test {
    void (*run)(const struct test *t);
    const void *data;
    unsigned devices;    /* 0 is ANYWHERE */
    unsigned precisions; /* it runs once in each; 0 is all */
    bool alone;          /* runs on the main thread, in order, before all that are not alone */
    bool together; /* calls at the same time as the others of its kind, on one back end at a time */

    /* Set by the runner. */
    char name[96];
    precision precision;
    bool forward_only;
} test;

__attribute__((format(printf, 2, 3))) void add_test(test t, const char *name_format, ...);

/* Of the property tests, from the command line. */
typedef struct {
    long first, count;
} seed_range;

seed_range random_seeds(void);

/* Whether the command line asks for each tensor to have its own allocation. */
bool tensors_apart(void);

/* Where the command line says to find the kernels' images, or NULL for the library's own. */
const char *image_folder(void);

/* Returns the program's exit status. */
int run_tests(int argc, char **argv, void (*add_tests)(void));

/* Runs one test, in its own precision, without the command line. Returns whether it passed. */
bool run_on(const backend *on, test t);

/* The selected back end after `previous`, or NULL. Scratch memory from its turn is released. */
const backend *next_backend(const backend *previous);
#define FOR_EACH_BACKEND(on) for (const backend *on = NULL; ((on) = next_backend(on));)

/* Calls of the library go between these. The environment selects the back end, so threads take
 * turns, which also tells whose kernel hung. `end_calls` counts a run of the last kernel. */
void begin_calls(const backend *on);
void end_calls(bool ran);

/* The characters of a variant's name before its dtype, as in "sm90_forward". */
int job_name_length(const char *kernel);

/* Tests that run together take no turns, and repeat each call so that they overlap. */
int call_repeats(void);

/* Prints one line. The test goes on. */
__attribute__((format(printf, 1, 2))) void fail(const char *format, ...);

bool has_failed(void);

/* For a test that needs a kernel which image_folder lacks. Its later failures do not count, and
 * has_failed tells it to stop. */
void cut_test_short(void);

#define EXPECT(condition) ((condition) ? (void)0 : fail("line %d: %s", __LINE__, #condition))
