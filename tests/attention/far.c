/* Offsets beyond 32 bits. One axis of every tensor gets a stride of gigabytes, and each index along
 * it finds its elements in a copy of the staged block. */
#include <stdio.h>
#include <sys/mman.h>

#include "attention/fixture.h"
#include "suites.h"
#include "support/gpu.h"
#include "support/scratch.h"

/* Not powers of two, so that an offset that wraps does not land on another copy. */
#define WIDE_STEP (((size_t)1 << 32) + (1 << 24))
#define NARROW_STEP (((size_t)1 << 31) - (1 << 24))
enum { SLOTS = 16, SLOT_BYTES = 1 << 20 };
#define SPAN (2 * WIDE_STEP + (size_t)SLOTS * SLOT_BYTES)

typedef struct {
    char *region;
    char axis;
    int copies;
    size_t step;

    stage s;
    int moved;
    int64_t near_steps[SLOTS]; /* the bytes that each moved tensor's axis stepped before */
} spread;

static char *copy_for(const spread *f, int tensor, int index) {
    char *slot = f->region + (size_t)tensor * SLOT_BYTES + SLOT_BYTES / 4;
    return slot + index * (f->step - f->near_steps[tensor]);
}

static void move_far(spread *f, ak_tensor *t, const char *axes) {
    if (!t->data) return;
    int64_t *stride = &t->strides[strchr(axes, f->axis) - axes];
    f->near_steps[f->moved] = *stride * element_bytes(t->dtype);
    *stride = (int64_t)f->step / element_bytes(t->dtype);
    t->data = copy_for(f, f->moved++, 0) + ((char *)t->data - f->s.memory);
}

static ak_attention_args moved_far(spread *f, ak_attention_args args) {
    f->moved = 0;
    ak_tensor *const tokens[] = {&args.q, &args.k, &args.v, &args.out};
    for (int i = 0; i < LENGTH(tokens); i++) move_far(f, tokens[i], "srhc");
    move_far(f, &args.lse, "shr");
    move_far(f, &args.mask, "shrc");
    move_far(f, &args.bias, "shrc");
    return args;
}

/* Leaves what was written to any copy in the received block. */
static bool run_far(spread *f, operation op, const void *args) {
    stage copy = f->s;
    copy.received = scratch(copy.bytes);
    for (int i = 0; i < f->moved * f->copies; i++) {
        copy.memory = copy_for(f, i / f->copies, i % f->copies);
        stage_send(&copy);
    }
    if (!stage_run(&f->s, op, args)) return false;
    for (int i = 0; i < f->moved * f->copies; i++) {
        copy.memory = copy_for(f, i / f->copies, i % f->copies);
        stage_receive(&copy);
        for (size_t at = 0; at < copy.bytes; at++)
            if (copy.received[at] != copy.sent[at]) f->s.received[at] = copy.received[at];
    }
    return true;
}

/* It is copied whole, so no tensor may be apart. */
static stage new_block(const backend *on) {
    stage s = new_stage(on);
    s.apart = false;
    return s;
}

static void run_fixture(spread f, const fixture *t, const backend *on) {
    f.s = new_block(on);
    ak_attention_args near = stage_forward(&f.s, t), far = moved_far(&f, near);
    if (!run_far(&f, attention_forward, &far)) return;
    const attention_results saved = read_forward(&f.s, &near);
    expect_right(t, saved);
    if (!t->in.grad_out.data) return;

    f.s = new_block(on);
    const ak_attention_backward_args near_grads = stage_backward(&f.s, t, saved, &near);
    ak_attention_backward_args grads = near_grads;
    far = moved_far(&f, near);
    grads.forward = &far;
    ak_tensor *const tokens[] = {&grads.grad_out, &grads.grad_q, &grads.grad_k, &grads.grad_v};
    for (int i = 0; i < LENGTH(tokens); i++) move_far(&f, tokens[i], "srhc");
    move_far(&f, &grads.grad_bias, "shrc");
    if (run_far(&f, attention_backward, &grads)) expect_right(t, read_backward(&f.s, &near_grads));
}

static void run_all_axes(const test *t, char *region, const backend *on) {
    for (const char *axis = "shr"; *axis; axis++)
        for (int copies = 3; copies <= 5; copies += 2) {
            attention_case c = *(const attention_case *)t->data;
            *(*axis == 's' ? &c.b : *axis == 'h' ? &c.h : &c.lq) = copies;
            const fixture made = new_fixture(&c, t);
            const size_t step = copies == 3 ? WIDE_STEP : NARROW_STEP;
            run_fixture((spread){region, *axis, copies, step}, &made, on);
        }
}

static void use_far_strides(const test *t) {
    FOR_EACH_BACKEND(on) {
        if (on->device == AK_CPU) {
            char *region = reserve_lazily(SPAN);
            run_all_axes(t, region, on);
            munmap(region, SPAN);
        } else if (gpu_free_bytes() > SPAN + WIDE_STEP / 4) {
            char *region = gpu_allocate(SPAN);
            run_all_axes(t, region, on);
            gpu_free(region);
        } else {
            printf("skipped %s, which needs 9 GiB of GPU memory\n", t->name);
        }
    }
}

void add_attention_far_tests(void) {
    static const attention_case cases[] = {
        {"plain", .b = 2, .lq = 9, .causal = true, .precisions = IN_FP32 | IN_BF16},
        {"general", .b = 2, .lq = 9, .d = 7, .mask = "shrc", .bias = "shrc", .precisions = IN_FP16},
    };
    for (int i = 0; i < LENGTH(cases); i++)
        add_test((test){use_far_strides, &cases[i], ANYWHERE, cases[i].precisions, .alone = true},
                 "attention/far_strides_%s", cases[i].name);
}
