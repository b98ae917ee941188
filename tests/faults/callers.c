/* Who gets a fault. A mock driver serves a device that no machine has, and the test writes the
 * records that its kernels would. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/faults.h"
#include "suites.h"
#include "support/runner.h"

enum { MANY = 10000 }; /* more callers than there are words */

static char streams[MANY];

static struct {
    unsigned long long context_id;
    int registrations;
    bool registered, capturing;
} mock;

static CUresult get_context_id(CUcontext context, unsigned long long *id) {
    (void)context;
    *id = mock.context_id;
    return CUDA_SUCCESS;
}

static CUresult get_device(CUdevice *device) {
    *device = 0;
    return CUDA_SUCCESS;
}

static CUresult register_memory(void *memory, size_t bytes, unsigned flags) {
    (void)memory, (void)bytes, (void)flags;
    EXPECT(!mock.registered);
    mock.registered = true;
    mock.registrations++;
    return CUDA_SUCCESS;
}

static CUresult get_address(CUdeviceptr *address, void *memory, unsigned flags) {
    (void)flags;
    *address = (CUdeviceptr)memory;
    return mock.registered ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult is_capturing(CUstream stream, CUstreamCaptureStatus *status) {
    (void)stream;
    *status = mock.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

static CUresult exchange_mode(CUstreamCaptureMode *mode) {
    (void)mode;
    return CUDA_SUCCESS;
}

static ak_context on_stream(int index) {
    return (ak_context){AK_CUDA, MAX_DEVICES - 1, &streams[index]};
}

static fault_record launch_on(int stream) {
    const ak_context context = on_stream(stream);
    fault_record record = {0};
    EXPECT(ak_open_fault_record(&context, OP_DECODE, &record) == AK_OK);
    return record;
}

static void fail_at(fault_record record, int sample) { record_fault(&record, BAD_LENGTH, sample); }

/* What a later call from Python does. */
static ak_status collect_on(int stream) {
    const ak_context context = on_stream(stream);
    const uint64_t found = ak_peek_fault(&context);
    return found ? ak_collect_fault(&context, found) : AK_OK;
}

static bool reports(ak_status status, const char *words) {
    return status == AK_INVALID && strstr(ak_last_error(), words);
}

static void on_new_thread(void *(*work)(void *), void *data) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, work, data) == 0 && pthread_join(thread, NULL) == 0);
}

static void *launch_and_end(void *record) {
    *(fault_record *)record = launch_on(0);
    return NULL;
}

static void *look_for_faults(void *found) {
    launch_on(0);
    *(bool *)found = collect_on(0) != AK_OK || ak_check_faults() != AK_OK;
    return NULL;
}

static bool another_thread_finds_one(void) {
    bool found = false;
    on_new_thread(look_for_faults, &found);
    return found;
}

static void own_thread_and_stream(void) {
    fail_at(launch_on(0), 7);
    launch_on(1);
    EXPECT(collect_on(1) == AK_OK);
    EXPECT(!another_thread_finds_one());
    EXPECT(reports(collect_on(0), "decode call on a GPU failed at sample 7"));
    EXPECT(collect_on(0) == AK_OK);
}

static void all_own_streams(void) {
    for (int stream = 0; stream < 3; stream++) fail_at(launch_on(stream), stream);
    EXPECT(reports(ak_check_faults(), "2 more"));
}

static void graph(void) {
    fail_at(launch_on(0), 1);
    mock.capturing = true;
    const fault_record captured = launch_on(0);
    EXPECT(collect_on(0) == AK_OK);
    mock.capturing = false;
    EXPECT(reports(collect_on(0), "sample 1"));
    fail_at(captured, 2);
    EXPECT(collect_on(0) == AK_OK);
    EXPECT(another_thread_finds_one());
}

/* The ended thread's kernel runs only when its word has another holder. */
static void ended_thread(void) {
    fault_record late;
    on_new_thread(launch_and_end, &late);
    int stream = 0;
    while (stream < MANY && launch_on(stream).word != late.word) stream++;
    EXPECT(stream < MANY);
    fail_at(late, 3);
    EXPECT(collect_on(stream % MANY) == AK_OK);
    EXPECT(another_thread_finds_one());
}

static void many_threads_and_streams(void) {
    fault_record record;
    for (int i = 0; i < MANY / 2; i++) on_new_thread(launch_and_end, &record);
    for (int stream = 0; stream < MANY; stream++) launch_on(stream);
    own_thread_and_stream();
}

static void reset(void) {
    fail_at(launch_on(0), 4);
    const int before = mock.registrations;
    mock.context_id++; /* a second context, while the first lives */
    launch_on(0);
    EXPECT(mock.registrations == before);
    mock.registered = false;
    mock.context_id++;
    EXPECT(reports(ak_check_faults(), "sample 4"));
    fail_at(launch_on(0), 5);
    EXPECT(mock.registrations == before + 1);
    EXPECT(reports(collect_on(0), "sample 5"));
}

static void forked_child(void) {
    fail_at(launch_on(0), 6);
    const pid_t child = fork();
    if (child == 0) _exit(collect_on(0) != AK_OK || ak_check_faults() != AK_OK);
    int status = -1;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    EXPECT(reports(ak_check_faults(), "sample 6"));
}

typedef struct {
    const char *name;
    void (*run)(void);
} scene;

static void run_with_mock(const test *t) {
    const struct cuda_driver real = ak_driver;
    ak_driver = (struct cuda_driver){.cuCtxGetDevice = get_device,
                                     .cuCtxGetId = get_context_id,
                                     .cuMemHostGetDevicePointer = get_address,
                                     .cuMemHostRegister = register_memory,
                                     .cuStreamIsCapturing = is_capturing,
                                     .cuThreadExchangeStreamCaptureMode = exchange_mode};
    ((const scene *)t->data)->run();
    EXPECT(ak_check_faults() == AK_OK);
    ak_driver = real;
}

void add_fault_caller_tests(void) {
    static const scene scenes[] = {
        {"own_thread_and_stream", own_thread_and_stream},
        {"all_own_streams", all_own_streams},
        {"graph", graph},
        {"ended_thread", ended_thread},
        {"many_threads_and_streams", many_threads_and_streams},
        {"reset", reset},
        {"forked_child", forked_child},
    };
    for (int i = 0; i < LENGTH(scenes); i++)
        add_test((test){run_with_mock, &scenes[i], ON_CPU, IN_FP32, .alone = true},
                 "faults/mock_%s", scenes[i].name);
}
