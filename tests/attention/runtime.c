/* Attention among streams, graphs, threads and processes. */
#include <omp.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "attention/fixture.h"
#include "suites.h"
#include "support/gpu.h"

/* The forward or the backward of a fixture, staged. */
typedef struct {
    stage s;
    bool is_backward;
    ak_attention_args forward;
    ak_attention_backward_args backward;
} staged_call;

static void stage_call(staged_call *call, const fixture *t, const backend *on) {
    call->s = new_stage(on);
    if (call->is_backward)
        call->backward = stage_backward(&call->s, t, t->exact, &call->forward);
    else
        call->forward = stage_forward(&call->s, t);
}

/* A thread's message and kernel are its own, so this one hands them over. */
typedef struct {
    const staged_call *call;
    char error[256];
    bool left_a_context;
} thread_report;

static void *call_without_context(void *data) {
    thread_report *report = data;
    const staged_call *call = report->call;
    const ak_status status = call->is_backward
                                 ? ak_attention_backward(&call->backward, &call->s.context)
                                 : ak_attention(&call->forward, &call->s.context);
    if (status != AK_OK) strncat(report->error, ak_last_error(), sizeof report->error - 1);
    report->left_a_context = gpu_is_attached();
    return NULL;
}

static void *capture_from_new_thread(staged_call *call) {
    thread_report report = {.call = call};
    pthread_t thread;
    begin_calls(call->s.on);
    if (call->is_backward)
        stage_workspace(&call->s, attention_backward, &call->backward);
    else
        stage_workspace(&call->s, attention_forward, &call->forward);
    gpu_begin_graph(call->s.context.stream);
    EXPECT(pthread_create(&thread, NULL, call_without_context, &report) == 0 &&
           pthread_join(thread, NULL) == 0);
    if (report.error[0]) fail("during capture: %s", report.error);
    void *graph = gpu_end_graph(call->s.context.stream);
    end_calls(false);
    EXPECT(!report.left_a_context);
    return graph;
}

/* The two cases have the same shapes, and so the same addresses, but other values. */
static void replay_with_new_values(const test *t) {
    const attention_case *cases = t->data;
    const fixture fixtures[] = {new_fixture(&cases[0], t), new_fixture(&cases[1], t)};
    FOR_EACH_BACKEND(on) for (int pass = 0; pass < (t->forward_only ? 1 : 2); pass++) {
        staged_call call = {.is_backward = pass};
        stage_call(&call, &fixtures[0], on);
        void *graph = capture_from_new_thread(&call);
        const ak_context captured = call.s.context;
        for (int replay = 0; replay < 3; replay++) {
            const fixture *now = &fixtures[replay % 2];
            stage_call(&call, now, on);
            call.s.context = captured;
            stage_send(&call.s);
            begin_calls(on);
            gpu_replay(graph, captured.stream);
            end_calls(false);
            stage_receive(&call.s);
            expect_right(now, call.is_backward ? read_backward(&call.s, &call.backward)
                                               : read_forward(&call.s, &call.forward));
        }
        gpu_free_graph(graph);
    }
}

/* Every other test uses a side stream. */
static void use_default_stream(const test *t) {
    const fixture made = new_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        stage s = new_stage(on);
        s.context.stream = NULL;
        const ak_attention_args args = stage_forward(&s, &made);
        if (stage_run(&s, attention_forward, &args)) expect_right(&made, read_forward(&s, &args));
    }
}

/* No kernel may wait for a CTA that has no SM to start on. */
static void attend_on_few_sms(const test *t) {
    const fixture made = new_fixture(t->data, t);
    FOR_EACH_BACKEND(on) for (int pass = 0; pass < (t->forward_only ? 1 : 2); pass++) {
        staged_call call = {.is_backward = pass};
        stage_call(&call, &made, on);
        call.s.context.stream = gpu_enter_green_context();
        if (pass == 0 && stage_run(&call.s, attention_forward, &call.forward))
            expect_right(&made, read_forward(&call.s, &call.forward));
        if (pass == 1 && stage_run(&call.s, attention_backward, &call.backward))
            expect_right(&made, read_backward(&call.s, &call.backward));
        gpu_free_green_context();
    }
}

static void vary_thread_count(const test *t) {
    const int usual = omp_get_max_threads(), counts[] = {2, 3, 8};
    const fixture made = new_fixture(t->data, t);
    FOR_EACH_BACKEND(on) {
        omp_set_num_threads(1);
        const attention_results results = run_forward(&made, on);
        const attention_results gradients = run_backward(&made, results, on);
        expect_right(&made, results);
        expect_right(&made, gradients);
        for (int i = 0; i < LENGTH(counts); i++) {
            omp_set_num_threads(counts[i]);
            expect_same_results(run_forward(&made, on), results);
            expect_same_results(run_backward(&made, results, on), gradients);
        }
    }
    omp_set_num_threads(usual);
}

static void call_after_fork(const test *t) {
    const int usual = omp_get_max_threads();
    const fixture made = new_fixture(t->data, t);
    omp_set_num_threads(4);
    FOR_EACH_BACKEND(on) {
        const attention_results parents = run_forward(&made, on);
        const pid_t child = fork();
        if (child == 0) {
            alarm(60); /* ends a child that hangs */
            expect_same_results(run_forward(&made, on), parents);
            _exit(has_failed());
        }
        int status = -1;
        EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    }
    omp_set_num_threads(usual);
}

/* clang-format off */
static const attention_case replays[][2] = {
    {{"packed", PACKED(0, 64, 200, 330), .lq = 330, .lk = 330, .causal = true},
     {"", PACKED(5, 300, 300, 310), .lq = 330, .lk = 330, .causal = true}},
    {{"dense", .b = 2, .lq = 64, .key_end = LIST(64, 9)},
     {"", .b = 2, .lq = 64, .key_end = LIST(0, 50)}},
    {{"dropout", .lq = 64, .dropout = 0.3F, .layout = SHIFTED},
     {"", .lq = 64, .dropout = 0.3F, .layout = SHIFTED}},
};

static const attention_case threaded[] = {
    {"one_head", .h = 1, .lq = 600, .lk = 700, .d = 32, .causal = true},
    /* One thread takes several slabs in a task, and more threads one each. */
    {"slabs", .h = 4, .hk = 2, .lq = 1100, .lk = 301, .d = 16, .left = AK_SET(777), .right = AK_SET(600)},
    /* Rows of no sample, and those past the limit, outnumber the longest sample's. */
    {"mostly_padding", .h = 8, PACKED(0, 20, 40), .lq = 3000, .lk = 3000, .d = 8, .limit = AK_SET(32)},
    {"padding_narrow_v", .h = 1, PACKED(0, 4), .lq = 400, .lk = 400, .dv = 16, .limit = AK_SET(4)},
    {"padding_two_slabs", .h = 1, PACKED(0, 200), .lq = 9000, .lk = 400, .dv = 8, .limit = AK_SET(200)},
    {"short", .b = 4, .h = 3, .lq = 300, .lk = 70, .d = 16},
    {"one_query", .h = 4, .hk = 1, .lq = 1, .lk = 3000},
    {"packed", .h = 4, .hk = 2, PACKED(1, 200, 200, 290), .d = 32, .left = AK_SET(90)},
    {"general", .b = 3, .h = 4, .hk = 1, .lq = 100, .d = 32, .bias = "1c", .sinks = true,
     .wide = true, .dropout = 0.1F},
};

static const attention_case on_few_sms[] = {
    {"dense", .b = 2, .h = 4, .lq = 520, .d = 32, .causal = true},
    {"packed", .h = 4, .hk = 2, PACKED(0, 700, 720, 1000), .d = 32},
    {"one_query", .h = 4, .hk = 1, .lq = 1, .lk = 3000},
};
/* clang-format on */

static const attention_case forked = {"", .b = 4, .lq = 256, .forward_only = true};

void add_attention_runtime_tests(void) {
    /* The first of these is the process's first launch. */
    for (int i = 0; i < LENGTH(replays); i++)
        add_test((test){replay_with_new_values, replays[i], ON_GPU, IN_BF16, .alone = true},
                 "attention/hard17_graph_%s", replays[i]->name);
    add_test((test){use_default_stream, replays[0], ON_GPU, IN_FP16}, "attention/default_stream");
    for (int i = 0; i < LENGTH(on_few_sms); i++)
        add_test((test){attend_on_few_sms, &on_few_sms[i], ON_GPU, IN_BF16, .alone = true},
                 "attention/hard29_green_%s", on_few_sms[i].name);
    add_test((test){call_after_fork, &forked, ON_CPU, IN_FP32, .alone = true},
             "attention/hard22_fork");
    for (int i = 0; i < LENGTH(threaded); i++)
        add_test((test){vary_thread_count, &threaded[i], ON_CPU, IN_FP32 | IN_BF16, .alone = true},
                 "attention/threads_%s", threaded[i].name);
}
