#include "support/runner.h"

#include <getopt.h>
#include <omp.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/coverage.h"
#include "support/gpu.h"
#include "support/scratch.h"

enum { THREADS_TOGETHER = 6 };
enum { SKIPPED = 77, MAX_WORKERS = 16, MAX_TALLIES = 128 };

static const backend known_backends[] = {
    {"portable", AK_CPU, true},  {"portable512", AK_CPU, true}, {"avx2", AK_CPU, true},
    {"avx512", AK_CPU, true},    {"avx512_bf16", AK_CPU, true}, {"neon", AK_CPU, true},
    {"neon_bf16", AK_CPU, true}, {"default", AK_CUDA, false},   {"sm80", AK_CUDA, true},
    {"sm90", AK_CUDA, true, 9},  {"sm100", AK_CUDA, true, 10},  {"short", AK_CUDA, true, 9},
};

/* The selections are lists with commas, or NULL for all. */
static struct {
    const char *names, *excluded, *devices, *families, *dtypes;
    const char *coverage, *unlaunched, *images; /* paths */
    bool forward_only, list, apart;
    long max_lines, patience;
    seed_range seeds;
} options = {.max_lines = 40, .seeds.count = 48};

static backend backends[LENGTH(known_backends)]; /* the selected ones */
static int backend_count;
static const backend *shared_backend; /* while tests run together */
static test *tests;
static int test_count;

/* The runs of one back end that reached one kind of kernel, such as "sm90_forward". */
typedef struct {
    char name[64];
    int runs, failed;
} tally;

static tally tallies[MAX_TALLIES];
static int failed_tests, lines;
static _Atomic int cut_tests;
static pthread_mutex_t calls = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local struct {
    const test *test;
    const backend *on;
    const char *kernel;
    tally *unblamed; /* of the last run, until it fails */
    size_t mark;
    bool failed;
    char label[128];
} current;

/* A test that runs alone may call from other threads, so they all share its flag. */
static bool running_alone;

static _Atomic bool *cut_short(void) {
    static _Atomic bool shared;
    static _Thread_local _Atomic bool own;
    return running_alone ? &shared : &own;
}

static bool lists(const char *list, const char *word, bool in_part) {
    if (!list) return true;
    char item[96];
    for (int length; sscanf(list, " %95[^,]%n", item, &length) == 1;) {
        if (in_part ? strstr(word, item) != NULL : strcmp(word, item) == 0) return true;
        list += length + (list[length] == ',');
    }
    return false;
}

static bool suits(const test *t, const backend *on) {
    if (shared_backend && on != shared_backend) return false;
    const bool ignores_tf32 = on->device == AK_CPU;
    return t->devices >> on->device & 1 && !(t->precision == TF32 && ignores_tf32);
}

seed_range random_seeds(void) { return options.seeds; }

bool tensors_apart(void) { return options.apart; }

const char *image_folder(void) { return options.images; }

void add_test(test t, const char *name_format, ...) {
    va_list values;
    va_start(values, name_format);
    (void)vsnprintf(t.name, sizeof t.name, name_format, values);
    va_end(values);
    if (!lists(options.names, t.name, true)) return;
    if (options.excluded && lists(options.excluded, t.name, true)) return;
    if (!t.devices) t.devices = ANYWHERE;
    t.forward_only = options.forward_only;
    for (t.precision = FP32; t.precision < FP64; t.precision++) {
        bool runs = false;
        for (int i = 0; i < backend_count; i++) runs |= suits(&t, &backends[i]);
        if (!runs || (t.precisions && !(t.precisions >> t.precision & 1))) continue;
        if (!lists(options.dtypes, precision_name(t.precision), false)) continue;
        tests = realloc(tests, (test_count + 1U) * sizeof t); /* NOLINT: a failure ends the run */
        if (!tests) abort();
        tests[test_count++] = t;
    }
}

static void enter(const backend *on) {
    current.on = on;
    current.kernel = "";
    current.unblamed = NULL;
    (void)snprintf(current.label, sizeof current.label, "%s %s%s%s", current.test->name,
                   precision_name(current.test->precision), on ? " " : "", on ? on->name : "");
}

const backend *next_backend(const backend *previous) {
    if (previous) scratch_release(current.mark);
    current.mark = scratch_mark();
    const backend *on = previous ? previous + 1 : backends, *end = backends + backend_count;
    while (on < end && !suits(current.test, on)) on++;
    enter(on < end ? on : NULL);
    return current.on;
}

static void force(const backend *on) {
    const char *variable = on->device == AK_CPU ? "AK_ISA" : "AK_KERNEL";
    if (on->forced)
        setenv(variable, on->name, 1);
    else
        unsetenv(variable);
}

/* A call may have to compile its kernels from PTX. */
static unsigned patience_seconds(void) {
    if (options.patience) return (unsigned)options.patience;
    return gpu_major_version() > 9 || getenv("CUDA_FORCE_PTX_JIT") ? 60 : 5;
}

void begin_calls(const backend *on) {
    pthread_mutex_lock(&calls);
    if (!shared_backend) force(on);
    current.kernel = "";
    current.unblamed = NULL;
    if (on->device == AK_CUDA) gpu_watch(current.label, patience_seconds());
    if (shared_backend) pthread_mutex_unlock(&calls);
}

int call_repeats(void) { return !shared_backend ? 1 : shared_backend->device == AK_CPU ? 3 : 30; }

int job_name_length(const char *kernel) {
    static const char *const dtypes[] = {"_f16", "_bf16", "_f32", "_tf32"};
    const bool has_dtype = strncmp(kernel, "cpu_", 4) != 0; /* there, _bf16 is of the ISA */
    for (int i = 0; has_dtype && i < LENGTH(dtypes); i++)
        if (strstr(kernel, dtypes[i])) return (int)(strstr(kernel, dtypes[i]) - kernel);
    return (int)strlen(kernel);
}

static tally *tally_of(const backend *on, const char *kernel) {
    char name[sizeof tallies->name];
    (void)snprintf(name, sizeof name, "%-12s %.*s", on->name, job_name_length(kernel), kernel);
    tally *t = tallies;
    while (t < tallies + MAX_TALLIES - 1 && t->runs && strcmp(t->name, name) != 0) t++;
    if (!t->runs) memcpy(t->name, name, sizeof name);
    return t;
}

void end_calls(bool ran) {
    if (shared_backend) pthread_mutex_lock(&calls);
    if (current.on->device == AK_CUDA) gpu_watch(NULL, 0);
    if (ran) {
        current.kernel = ak_last_kernel();
        current.unblamed = tally_of(current.on, current.kernel);
        current.unblamed->runs++;
    }
    pthread_mutex_unlock(&calls);
}

void fail(const char *format, ...) {
    char message[640];
    va_list values;
    if (*cut_short()) return;
    va_start(values, format);
    (void)vsnprintf(message, sizeof message, format, values);
    va_end(values);
#pragma omp critical(report)
    {
        if (lines++ < options.max_lines)
            printf("FAIL %s [%s] %s\n", current.label, current.kernel, message);
        if (current.unblamed) current.unblamed->failed++;
        failed_tests += !current.failed;
    }
    current.unblamed = NULL;
    current.failed = true;
}

bool has_failed(void) { return current.failed || *cut_short(); }

void cut_test_short(void) { *cut_short() = true; }

static void run_test(const test *t) {
    const size_t mark = scratch_mark();
    current.test = t;
    current.failed = false;
    *cut_short() = false;
    enter(NULL);
    seed_random(t->name);
    if (options.list)
        puts(current.label);
    else
        t->run(t);
    cut_tests += *cut_short();
    current.test = NULL;
    scratch_release(mark);
}

/* Each thread has its own stream. */
static void run_together(const backend *on) {
    force(on);
    shared_backend = on;
#pragma omp parallel for schedule(dynamic) num_threads(THREADS_TOGETHER)
    for (int i = 0; i < test_count; i++)
        if (tests[i].together && suits(&tests[i], on)) run_test(&tests[i]);
    shared_backend = NULL;
}

bool run_on(const backend *on, test t) {
    backends[0] = *on;
    backend_count = 1;
    t.devices = ANYWHERE;
    run_test(&t);
    return !has_failed();
}

/* The library refuses an ISA that this build or this processor lacks. */
static bool cpu_runs(const backend *on) {
    float values[2] = {0};
    const int64_t shape[] = {1, 1, 1, 1};
    const ak_tensor in = ak_contiguous(values, AK_F32, 4, shape);
    const ak_tensor out = ak_contiguous(values + 1, AK_F32, 4, shape);
    const ak_attention_args args = {.size = sizeof args, .q = in, .k = in, .v = in, .out = out};
    size_t bytes;
    force(on);
    return ak_attention_workspace(&args, &(ak_context){.device = AK_CPU}, &bytes) == AK_OK;
}

/* This does not ask the library, so that a test makes its first use of the GPU. */
static bool gpu_runs(const backend *on) {
    return !on->gpu_major_version || on->gpu_major_version == gpu_major_version();
}

static void note_families(void) {
    for (const backend *on = known_backends; on < known_backends + LENGTH(known_backends); on++)
        if (on->device == AK_CUDA) note_family(on->name, false);
    for (const backend *on = backends; on < backends + backend_count; on++)
        if (on->device == AK_CUDA) note_family(on->name, true);
}

static bool select_backends(void) {
    const bool has_gpu = BUILT_WITH_CUDA && lists(options.devices, "gpu", false) && gpu_open();
    const bool has_cpu = lists(options.devices, "cpu", false);
    for (const backend *on = known_backends; on < known_backends + LENGTH(known_backends); on++)
        if (lists(options.families, on->name, false) &&
            (on->device == AK_CUDA ? has_gpu && gpu_runs(on) : has_cpu && cpu_runs(on)))
            backends[backend_count++] = *on;
    if (has_gpu) puts(gpu_name());
    return backend_count > 0;
}

static bool parse_options(int argc, char **argv) {
    static const struct option known[] = {{"name", required_argument, NULL, 'n'},
                                          {"exclude", required_argument, NULL, 'x'},
                                          {"device", required_argument, NULL, 'd'},
                                          {"family", required_argument, NULL, 'f'},
                                          {"dtype", required_argument, NULL, 't'},
                                          {"max-lines", required_argument, NULL, 'm'},
                                          {"patience", required_argument, NULL, 'p'},
                                          {"random", required_argument, NULL, 'r'},
                                          {"seed", required_argument, NULL, 's'},
                                          {"coverage", required_argument, NULL, 'c'},
                                          {"unlaunched", required_argument, NULL, 'u'},
                                          {"images", required_argument, NULL, 'i'},
                                          {"forward-only", no_argument, NULL, 'o'},
                                          {"list", no_argument, NULL, 'l'},
                                          {"apart", no_argument, NULL, 'a'},
                                          {NULL, 0, NULL, 0}};
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        switch (option) {
        case 'n': options.names = optarg; break;
        case 'x': options.excluded = optarg; break;
        case 'd': options.devices = optarg; break;
        case 'f': options.families = optarg; break;
        case 't': options.dtypes = optarg; break;
        case 'm': options.max_lines = strtol(optarg, NULL, 10); break;
        case 'p': options.patience = strtol(optarg, NULL, 10); break;
        case 'r': options.seeds.count = strtol(optarg, NULL, 10); break;
        case 's': options.seeds.first = strtol(optarg, NULL, 10); break;
        case 'c': options.coverage = optarg; break;
        case 'u': options.unlaunched = optarg; break;
        case 'i': options.images = optarg; break;
        case 'o': options.forward_only = true; break;
        case 'a': options.apart = true; break;
        case 'l': options.list = true; break;
        default: return false;
        }
    }
    return optind == argc;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const tally *)a)->name, ((const tally *)b)->name);
}

/* A part of the suite would list most variants, and so is only recorded. */
static bool finish_coverage(void) {
    const bool is_whole = !options.names && !options.excluded && !options.dtypes &&
                          !options.forward_only && !options.list;
    note_families();
    if (is_whole && backends[backend_count - 1].device == AK_CUDA) report_unlaunched();
    if (!options.coverage || append_coverage(options.coverage)) return true;
    perror(options.coverage);
    return false;
}

static int add_up_coverage(const char *path) {
    note_families();
    if (read_coverage(path)) return report_unlaunched() ? EXIT_FAILURE : EXIT_SUCCESS;
    perror(path);
    return EXIT_FAILURE;
}

static void summarise(double seconds) {
    if (lines > options.max_lines) printf("and %ld more failures\n", lines - options.max_lines);
    qsort(tallies, MAX_TALLIES, sizeof *tallies, by_name);
    for (const tally *t = tallies; t < tallies + MAX_TALLIES; t++)
        if (t->runs) printf("%-40s %5d runs, %d failed\n", t->name, t->runs, t->failed);
    if (cut_tests) printf("%d tests were cut short by a missing image\n", cut_tests);
    printf("%d tests, %d failed, in %.1f s\n", test_count, failed_tests, seconds);
}

int run_tests(int argc, char **argv, void (*add_tests)(void)) {
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    if (!parse_options(argc, argv)) {
        puts("options; each selection takes a list with commas:\n"
             "  --name PART     tests whose name has this part\n"
             "  --exclude PART  and not this one\n"
             "  --device cpu,gpu\n"
             "  --family portable,portable512,avx2,avx512,avx512_bf16,neon,neon_bf16,\n"
             "           default,sm80,sm90,sm100,short\n"
             "  --dtype fp32,tf32,fp16,bf16\n"
             "  --random N      problems for each operation's property tests\n"
             "  --seed N        of the first; a test's name ends in its seed\n"
             "  --forward-only\n"
             "  --apart         each tensor in an allocation that ends with it, for memcheck\n"
             "  --max-lines N   failures to print\n"
             "  --patience N    seconds after which a call on the GPU counts as hung\n"
             "  --list\n"
             "  --coverage FILE    append the GPU families that ran, and the variants launched\n"
             "  --unlaunched FILE  run no test, but list the variants that such a file lacks\n"
             "  --images FOLDER    take each variant from its NAME.fatbin there, as make kernel "
             "does");
        return EXIT_FAILURE;
    }
    if (options.unlaunched) return add_up_coverage(options.unlaunched);
    const double start = omp_get_wtime();
    if (!select_backends()) {
        puts("skipped: this machine or build has none of the selected back ends");
        return SKIPPED;
    }
    add_tests();
    running_alone = true;
    for (int i = 0; i < test_count; i++)
        if (tests[i].alone) run_test(&tests[i]);
    running_alone = false;

    omp_set_max_active_levels(2); /* the library's own threads run inside a worker */
    if (omp_get_max_threads() > MAX_WORKERS) omp_set_num_threads(MAX_WORKERS);
#pragma omp parallel for schedule(dynamic)
    for (int i = 0; i < test_count; i++)
        if (!tests[i].alone && !tests[i].together) run_test(&tests[i]);
    for (int i = 0; i < backend_count; i++) run_together(&backends[i]);
    const bool recorded = finish_coverage();
    summarise(omp_get_wtime() - start);
    return failed_tests || !test_count || !recorded ? EXIT_FAILURE : EXIT_SUCCESS;
}
