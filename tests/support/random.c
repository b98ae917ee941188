#include "support/random.h"

#include <stdio.h>

bool one_in(int cases) { return random_uniform() * cases < 1; }
int between(int low, int high) { return low + (int)(random_uniform() * (high - low + 1)); }

int random_length(int low, int high) {
    const int by_octave = low + (int)pow(high - low + 2, random_uniform()) - 1;
    const int by_tile = 16 * between(0, high / 16) + between(-1, 1);
    return one_in(2) && by_tile >= low && by_tile <= high ? by_tile : by_octave;
}

int random_head_size(int largest) {
    static const int usual[] = {32, 64, 64, 96, 128, 128, 192, 256}, wide[] = {320, 384, 512, 512};
    if (largest > 256 && one_in(8)) return one_in(2) ? ONE_OF(wide) : random_length(257, largest);
    return one_in(2) ? ONE_OF(usual) : one_in(2) ? 8 * between(1, 32) : random_length(1, 256);
}

layout random_layout(void) { return (layout)between(DENSE, one_in(2) ? PADDED : LAYOUTS - 1); }

ak_optional_int random_window(int length) {
    static const int64_t huge[] = {AK_MAX_LENGTH, INT32_MAX, (int64_t)1 << 32, INT64_MAX};
    if (!one_in(4)) return (ak_optional_int){0};
    return (ak_optional_int)AK_SET(one_in(8) ? ONE_OF(huge) : random_length(0, length));
}

ak_optional_float random_scale(void) {
    static const float scales[] = {0, -0.1F, 0.01F, 0.2F, 0.5F};
    return one_in(5) ? (ak_optional_float)AK_SET(ONE_OF(scales)) : (ak_optional_float){0};
}

void add_random_tests(const char *name, void (*valid)(const test *), void (*fuzzed)(const test *),
                      unsigned precisions) {
    const seed_range seeds = random_seeds();
    for (long seed = seeds.first; seed < seeds.first + seeds.count; seed++) {
        char text[32];
        (void)snprintf(text, sizeof text, "%ld as a seed", seed);
        seed_random(text);
        unsigned one = 0;
        while (!(one & precisions)) one = 1U << between(FP32, BF16);
        add_test((test){valid, NULL, ANYWHERE, one}, "%s/random_%ld", name, seed);
        add_test((test){fuzzed, NULL, ANYWHERE, one}, "%s/fuzz_%ld", name, seed);
        if (seed % 8 == 0)
            add_test((test){valid, NULL, ANYWHERE, one, .together = true}, "%s/together_%ld", name,
                     seed);
    }
}
