#include "gpus/fake_device.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda/attention/backward/params.h"
#include "cuda/attention/decode/params.h"
#include "cuda/runtime/faults.h"
#include "gpus/images.h"
#include "support/coverage.h"
#include "support/gpu.h"
#include "support/runner.h"

enum { KB = 1 << 10, MB = 1 << 20 };

const card cards[CARDS] = {
    [A100] = {"A100", {80, 108, 163 * KB, 40 * MB}},
    [RTX4090] = {"RTX4090", {89, 128, 99 * KB, 72 * MB}},
    [H100] = {"H100", {90, 132, 227 * KB, 50 * MB}},
    [B200] = {"B200", {100, 148, 227 * KB, 126 * MB}},
    [RTX5090] = {"RTX5090", {120, 170, 99 * KB, 96 * MB}},
};

static const card *dry_run_card;
static int launches, largest_cluster;
static launch last_launch;
static uint64_t arithmetic;
static char transcript[512];

static CUresult encode_ones(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                            const cuuint64_t *sizes, const cuuint64_t *strides,
                            const cuuint32_t *box, const cuuint32_t *steps,
                            CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                            CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    (void)type, (void)rank, (void)data, (void)sizes, (void)strides, (void)box;
    (void)steps, (void)interleave, (void)swizzle, (void)promotion, (void)fill;
    memset(map, 0xff, sizeof *map);
    return CUDA_SUCCESS;
}

void dry_run_on(const card *c) {
    static PFN_cuTensorMapEncodeTiled_v12000 real_encode;
    if (!dry_run_card) real_encode = ak_driver.cuTensorMapEncodeTiled;
    ak_driver.cuTensorMapEncodeTiled = c ? encode_ones : real_encode;
    dry_run_card = c;
    largest_cluster = INT32_MAX;
}

int dry_run_launches(void) { return launches; }
launch last_dry_run_launch(void) { return last_launch; }
void limit_clusters(int ctas) { largest_cluster = ctas; }

uint64_t take_arithmetic(void) {
    const uint64_t taken = arithmetic;
    arithmetic = 0;
    return taken;
}

const char *take_transcript(void) {
    static char taken[sizeof transcript];
    memcpy(taken, transcript, sizeof taken);
    transcript[0] = 0;
    return taken;
}

static void transcribe(const launch *l) {
    static const char *const mods[MOD_SETS] = {
        [NO_MODS] = "",           [ALL_MODS] = "(mods)",        [ONLY_BIAS] = "(bias)",
        [ONLY_ALIBI] = "(alibi)", [ONLY_SOFTCAP] = "(softcap)", [ONLY_DROPOUT] = "(dropout)"};
    const char *name = l->kernel->name;
    const size_t used = strlen(transcript);
    (void)snprintf(transcript + used, sizeof transcript - used, "%s%.*s%s%s", used ? " " : "",
                   job_name_length(name), name, mods[l->kernel->score_mods],
                   l->cluster > 1 ? "(clusters)" : "");
}

static void note_arithmetic(const launch *l, const void *params) {
    const kernel_job job = l->kernel->job;
    /* These come and go with the schedule, and with the gradients that samples share. */
    if (job == JOB_LIST_TILES || job == JOB_PREPARE_BACKWARD || job == JOB_SM80_BIAS_GRADIENT ||
        job == JOB_SUM_TERMS)
        return;
    const int pieces = job == JOB_SUM_HEADS ? ((const sum_heads_params *)params)->splits
                       : job == JOB_DECODE_DETERMINISTIC
                           ? ((const decode_params *)params)->max_splits
                           : max_int(l->num_splits, 1);
    arithmetic = (arithmetic * 1000003 + (uintptr_t)l->kernel) * 1009 + (uint64_t)pieces;
}

const card *fake_card(void) {
    const char *name = getenv("AK_TEST_CARD");
    if (!name) return NULL;
    for (const card *c = cards; c < cards + CARDS; c++)
        if (strcmp(name, c->name) == 0) return c;
    printf("AK_TEST_CARD is \"%s\", which tests/gpus/fake_device.c does not list\n", name);
    exit(EXIT_FAILURE);
}

/* ---- The emulators ---- */

#define VARIANT KERNEL_IMAGE
#include "emulators.inc"
#undef VARIANT

static const kernel emulators[] = {
#define VARIANT KERNEL_ROW
#include "emulators.inc"
#undef VARIANT
    {NULL}};

static const kernel *emulator_for(int math, int head_size) {
    const kernel *k = emulators;
    while (k->name && (k->math != math || k->head_size != head_size)) k++;
    return k;
}

char *emulator_control(int math, int head_size) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    PFN_cuKernelGetLibrary_v12050 get_library;
    PFN_cuLibraryGetGlobal_v12000 get_global;
    *(void **)&get_library = dlsym(driver, "cuKernelGetLibrary");
    *(void **)&get_global = dlsym(driver, "cuLibraryGetGlobal");
    CUlibrary library;
    char *address;
    if (get_library(&library, emulator_for(math, head_size)->state->handle) ||
        get_global((CUdeviceptr *)&address, NULL, library, "emulator_control"))
        abort();
    return address;
}

/* ---- Launches ---- */

static ak_status check_launch(const card *c, const launch *l) {
    if (!l->kernel) return FAIL(AK_UNSUPPORTED, "a launch has no kernel");
    const char *name = l->kernel->name, *forced = getenv("AK_KERNEL");
    const long arch = strncmp(name, "sm", 2) == 0 ? strtol(name + 2, NULL, 10) : 0;
    if (arch > 80 && arch != c->properties.arch)
        return FAIL(AK_UNSUPPORTED, "%s does not run on %s", name, c->name);
    if (arch == 100 && (!forced || !*forced))
        return FAIL(AK_UNSUPPORTED, "%s was chosen without AK_KERNEL", name);
    if (l->cluster > 1 && c->properties.arch < 90)
        return FAIL(AK_UNSUPPORTED, "%s asks for a cluster, which %s lacks", name, c->name);
    if (arch == 80 && l->pdl)
        return FAIL(AK_UNSUPPORTED, "%s starts early, but its PTX cannot wait", name);
    if (l->smem_bytes > c->properties.smem_bytes || l->threads > 1024 || l->ctas > INT32_MAX)
        return FAIL(AK_UNSUPPORTED, "%s, with %d bytes and %d threads, does not fit %s", name,
                    l->smem_bytes, l->threads, c->name);
    return AK_OK;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
#define WRAPPED(function) __typeof__(function) __real_##function, __wrap_##function
WRAPPED(ak_check_cluster);
WRAPPED(ak_find_gpu);
WRAPPED(ak_launch);
WRAPPED(ak_on_gpu);
WRAPPED(ak_open_fault_record);
WRAPPED(gpu_major_version);

static ak_status launch_and_note(const ak_context *context, launch l, const void *params) {
    TRY(choose_image(&l));
    TRY(__real_ak_launch(context, &l, params));
    note_launched(l.kernel->name);
    return AK_OK;
}

ak_status __wrap_ak_launch(const ak_context *context, const launch *l, const void *params) {
    const card *c = dry_run_card ? dry_run_card : fake_card();
    if (l->ctas == 0) return __real_ak_launch(context, l, params);
    if (!c) return launch_and_note(context, *l, params);
    TRY(check_launch(c, l));
    if (dry_run_card) {
        launches++;
        last_launch = *l;
        transcribe(l);
        note_arithmetic(l, params);
        return AK_OK;
    }
    launch posed = *l;
    posed.pdl &= c->properties.arch >= 90;
    if (l->kernel->job == JOB_SM100_FORWARD) {
        posed.kernel = emulator_for(l->kernel->math, l->kernel->head_size);
        posed.smem_bytes += EMULATOR_SMEM_BYTES;
        note_launched(l->kernel->name);
    }
    return launch_and_note(context, posed, params);
}

ak_status __wrap_ak_check_cluster(const ak_context *context, const launch *l, bool *fits) {
    if (dry_run_card) {
        *fits = l->cluster <= largest_cluster;
        return AK_OK;
    }
    launch chosen = *l;
    TRY(choose_image(&chosen));
    return __real_ak_check_cluster(context, &chosen, fits);
}

ak_status __wrap_ak_find_gpu(const ak_context *context, const gpu **found) {
    if (!dry_run_card) TRY(__real_ak_find_gpu(context, found));
    const card *c = dry_run_card ? dry_run_card : fake_card();
    if (c) *found = &c->properties;
    return AK_OK;
}

int __wrap_gpu_major_version(void) {
    const card *c = fake_card();
    return c ? c->properties.arch / 10 : __real_gpu_major_version();
}

ak_status __wrap_ak_on_gpu(const ak_context *context, ak_status (*work)(const ak_context *, void *),
                           void *data) {
    return dry_run_card ? work(context, data) : __real_ak_on_gpu(context, work, data);
}

ak_status __wrap_ak_open_fault_record(const ak_context *context, operation source,
                                      fault_record *record) {
    return dry_run_card ? AK_OK : __real_ak_open_fault_record(context, source, record);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
