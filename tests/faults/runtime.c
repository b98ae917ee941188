/* Faults on a real GPU, among threads, graphs, forks and device resets. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "decode/fixture.h"
#include "suites.h"
#include "support/gpu.h"

static void fill_up(decode_fixture *t) { t->lengths.data[1] = t->c.slots; }

static const decode_case full = {"", .lengths = LIST(3, 7), .slots = 16, .mutate = fill_up};

typedef struct {
    stage s;
    decode_calls calls;
    ak_status status; /* of what another thread did */
} faulty_step;

/* Begins the calls. */
static faulty_step stage_step(const decode_fixture *made, const backend *on) {
    faulty_step step = {.s = new_stage(on)};
    step.calls = stage_decode(&step.s, made);
    stage_send(&step.s);
    begin_calls(on);
    EXPECT(stage_workspace(&step.s, decode_steps, &step.calls) == AK_OK);
    return step;
}

static void *launch_step(void *data) {
    faulty_step *step = data;
    step->status = decode_steps.run(&step->calls, &step->s.context);
    return NULL;
}

static void *check(void *data) {
    ((faulty_step *)data)->status = ak_check_faults();
    return NULL;
}

static ak_status on_new_thread(void *(*work)(void *), faulty_step *step) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, work, step) == 0 && pthread_join(thread, NULL) == 0);
    return step->status;
}

static void make_fault(faulty_step *step) {
    EXPECT(decode_steps.run(&step->calls, &step->s.context) == AK_OK);
    gpu_wait(step->s.context.stream);
}

static void expect_one_fault(void) {
    EXPECT(ak_check_faults() == AK_INVALID && strstr(ak_last_error(), "sample 1"));
    EXPECT(ak_check_faults() == AK_OK);
}

static void check_from_two_threads(const test *t) {
    const decode_fixture made = new_decode_fixture(&full, t);
    FOR_EACH_BACKEND(on) {
        faulty_step step = stage_step(&made, on);
        make_fault(&step);
        EXPECT(on_new_thread(check, &step) == AK_OK);
        expect_one_fault();

        EXPECT(on_new_thread(launch_step, &step) == AK_OK);
        gpu_wait(step.s.context.stream);
        expect_one_fault();
        end_calls(true);
    }
}

static void check_after_replays(const test *t) {
    const decode_fixture made = new_decode_fixture(&full, t);
    FOR_EACH_BACKEND(on) {
        faulty_step step = stage_step(&made, on);
        void *stream = step.s.context.stream;
        gpu_begin_graph(stream);
        EXPECT(decode_steps.run(&step.calls, &step.s.context) == AK_OK);
        void *graph = gpu_end_graph(stream);
        EXPECT(ak_check_faults() == AK_OK);
        for (int replay = 0; replay < 100; replay++) gpu_replay(graph, stream);
        expect_one_fault();
        gpu_replay(graph, stream);
        EXPECT(on_new_thread(check, &step) == AK_INVALID);
        gpu_free_graph(graph);
        end_calls(true);
    }
}

static void check_across_fork(const test *t) {
    const decode_fixture made = new_decode_fixture(&full, t);
    FOR_EACH_BACKEND(on) {
        faulty_step step = stage_step(&made, on);
        make_fault(&step);
        const pid_t child = fork();
        if (child == 0) _exit(ak_check_faults() != AK_OK);
        int status = -1;
        EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
        expect_one_fault();
        make_fault(&step);
        expect_one_fault();
        end_calls(true);
    }
}

/* The attention kernel needs more shared memory than a kernel gets unasked. */
static void work_across_reset(const test *t) {
    const decode_fixture made = new_decode_fixture(&full, t);
    const attention_case wide = {"", .lq = 300, .d = 128};
    const fixture dense = new_fixture(&wide, t);
    FOR_EACH_BACKEND(on) for (int pass = 0; pass < 2; pass++) {
        expect_right(&dense, run_forward(&dense, on));
        faulty_step step = stage_step(&made, on);
        EXPECT(on_new_thread(launch_step, &step) == AK_OK); /* which has no context of its own */
        gpu_wait(step.s.context.stream);
        end_calls(true);
        if (pass == 0) stage_reset_gpu();
        expect_one_fault();
    }
}

void add_fault_runtime_tests(void) {
    const struct {
        const char *name;
        void (*run)(const test *);
    } tests[] = {{"hard28_threads", check_from_two_threads},
                 {"hard28_graph", check_after_replays},
                 {"fork", check_across_fork},
                 {"hard29_reset", work_across_reset}};
    for (int i = 0; i < LENGTH(tests); i++)
        add_test((test){tests[i].run, NULL, ON_GPU, IN_BF16, .alone = true}, "faults/%s",
                 tests[i].name);
}
