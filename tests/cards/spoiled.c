/* The stand-in proves something only if mistakes show in it. These tests make one at a time. */
#include <stdio.h>

#include "attention/trial.h"
#include "cards/pose.h"
#include "suites.h"
#include "support/accuracy.h"
#include "support/gpu.h"

/* Both parts of a tile, two blocks of keys and two slabs of columns. */
static const attention_case subject = {"", .h = 1, .lq = 256, .d = 128, .forward_only = true};

typedef enum { HARMLESS, WRONG, REFUSED, OUTCOMES } outcome;

static outcome run_spoiled(const trial *t, const backend *on, control spoilt) {
    static void *stream;
    if (!stream) stream = gpu_new_stream();
    char *address = stand_in_control(math_for(dtype_of(t->precision), false), subject.d);
    gpu_upload(address, (char *)&spoilt, sizeof spoilt, stream);
    gpu_wait(stream);
    const array out = run_forward(t, on).out;
    gpu_download((char *)&spoilt, address, sizeof spoilt, stream);
    gpu_upload(address, (char *)&(control){0}, sizeof spoilt, stream);
    gpu_wait(stream);

    /* Far beyond what the accuracy rule allows. */
    const double bound = 20 * largest_error(t->plain.out, t->exact.out);
    bool wrong = false;
    FOR_EACH(out, s, h, i, c)
    wrong |= !(fabs(*at(&out, s, h, i, c) - *at(&t->exact.out, s, h, i, c)) < bound);
    if (spoilt.refusing_line && !wrong)
        fail("stand_in.cu:%d refused, unseen", spoilt.refusing_line);
    return spoilt.refusing_line ? REFUSED : wrong ? WRONG : HARMLESS;
}

static void flip_each_bit(const trial *t, const backend *on) {
    int counts[OUTCOMES] = {0};
    for (product_kind kind = QK; kind < PRODUCTS; kind++)
        for (product_word word = kind == QK ? A_DESCRIPTOR : B_DESCRIPTOR; word < PRODUCT_WORDS;
             word++)
            for (int bit = 0; bit < (word == INSTRUCTION ? 32 : 64); bit++) {
                control spoilt = {0};
                spoilt.flips[kind][word] = 1ULL << bit;
                const outcome got = run_spoiled(t, on, spoilt);
                /* A swizzled K-major operand has no use for its leading offset. */
                const bool unused = kind == QK && word != INSTRUCTION && bit >= 16 && bit < 30;
                if ((got == HARMLESS) != unused)
                    fail("bit %d of word %d of product %d has outcome %d", bit, word, kind, got);
                counts[got]++;
            }
    printf("flipped bits: %d refused, %d with wrong results, %d unused\n", counts[REFUSED],
           counts[WRONG], counts[HARMLESS]);
}

static void spoil(const test *t) {
    const trial made = new_trial(&subject, t);
    FOR_EACH_BACKEND(on) {
        if (strcmp(on->name, "sm100") != 0) continue;
        expect_right(&made, run_forward(&made, on));
        EXPECT(run_spoiled(&made, on, (control){0}) == HARMLESS);
        if (has_failed()) continue;
        for (unsigned step = FENCE_BEFORE; step <= WAIT_ST; step *= 2)
            EXPECT(run_spoiled(&made, on, (control){.skipped = step}) == REFUSED);
        flip_each_bit(&made, on);
    }
}

void add_stand_in_tests(void) {
    if (posed_card() == &cards[B200])
        add_test((test){spoil, NULL, ON_GPU, IN_FP16 | IN_BF16, .alone = true},
                 "cards/spoiled_stand_in");
}
