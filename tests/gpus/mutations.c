/* The emulator proves something only if mistakes show in it. These tests make one at a time. */
#include <stdio.h>

#include "attention/fixture.h"
#include "gpus/fake_device.h"
#include "suites.h"
#include "support/accuracy.h"
#include "support/gpu.h"

/* Both parts of a tile, two blocks of keys and two slabs of columns. */
static const attention_case subject = {"", .h = 1, .lq = 256, .d = 128, .forward_only = true};

typedef enum { HARMLESS, WRONG, REFUSED, OUTCOMES } outcome;

static outcome run_mutated(const fixture *t, const backend *on, control fuzzed) {
    static void *stream;
    if (!stream) stream = gpu_new_stream();
    char *address = emulator_control(math_for(dtype_of(t->precision), false), subject.d);
    gpu_upload(address, (char *)&fuzzed, sizeof fuzzed, stream);
    gpu_wait(stream);
    const array out = run_forward(t, on).out;
    gpu_download((char *)&fuzzed, address, sizeof fuzzed, stream);
    gpu_upload(address, (char *)&(control){0}, sizeof fuzzed, stream);
    gpu_wait(stream);

    /* Far beyond what the accuracy rule allows. */
    const double bound = 20 * largest_error(t->plain.out, t->exact.out);
    bool wrong = false;
    FOR_EACH(out, s, h, i, c)
    wrong |= !(fabs(*at(&out, s, h, i, c) - *at(&t->exact.out, s, h, i, c)) < bound);
    if (fuzzed.refusing_line && !wrong)
        fail("emulator.cu:%d refused, unseen", fuzzed.refusing_line);
    return fuzzed.refusing_line ? REFUSED : wrong ? WRONG : HARMLESS;
}

static void flip_each_bit(const fixture *t, const backend *on) {
    int counts[OUTCOMES] = {0};
    for (product_kind kind = QK; kind < PRODUCTS; kind++)
        for (product_word word = kind == QK ? A_DESCRIPTOR : B_DESCRIPTOR; word < PRODUCT_WORDS;
             word++)
            for (int bit = 0; bit < (word == INSTRUCTION ? 32 : 64); bit++) {
                control fuzzed = {0};
                fuzzed.flips[kind][word] = 1ULL << bit;
                const outcome got = run_mutated(t, on, fuzzed);
                /* A swizzled K-major operand has no use for its leading offset. */
                const bool unused = kind == QK && word != INSTRUCTION && bit >= 16 && bit < 30;
                if ((got == HARMLESS) != unused)
                    fail("bit %d of word %d of product %d has outcome %d", bit, word, kind, got);
                counts[got]++;
            }
    printf("flipped bits: %d refused, %d with wrong results, %d unused\n", counts[REFUSED],
           counts[WRONG], counts[HARMLESS]);
}

static void mutate(const test *t) {
    const fixture made = new_fixture(&subject, t);
    FOR_EACH_BACKEND(on) {
        if (strcmp(on->name, "sm100") != 0) continue;
        expect_right(&made, run_forward(&made, on));
        EXPECT(run_mutated(&made, on, (control){0}) == HARMLESS);
        if (has_failed()) continue;
        for (unsigned step = FENCE_BEFORE; step <= WAIT_ST; step *= 2)
            EXPECT(run_mutated(&made, on, (control){.skipped = step}) == REFUSED);
        flip_each_bit(&made, on);
    }
}

void add_emulator_tests(void) {
    if (fake_card() == &cards[B200])
        add_test((test){mutate, NULL, ON_GPU, IN_FP16 | IN_BF16, .alone = true},
                 "gpus/mutated_emulator");
}
