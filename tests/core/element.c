/* The 16-bit conversions, for every value and on both sides of every boundary between two. */
#include "core/element.h"

#include "suites.h"
#include "support/runner.h"

/* Has room for any dtype. */
typedef union {
    uint16_t bits;
    float wide;
} element;

/* By IEEE 754's definition, but with infinity as the next power of two. */
static double value_of(unsigned magnitude, ak_dtype dtype) {
    const int fraction_bits = dtype == AK_F16 ? 10 : 7, bias = dtype == AK_F16 ? 15 : 127;
    const int exponent = (int)magnitude >> fraction_bits, one = 1 << fraction_bits;
    return ldexp(magnitude % one + (exponent ? one : 0),
                 (exponent ? exponent : 1) - bias - fraction_bits);
}

/* The tests' own conversions are held to the same definition. */
static void expect_stored(float x, unsigned bits, ak_dtype dtype) {
    for (unsigned negative = 0; negative < 2; negative++) {
        element library = {0}, own = {0};
        store_float(&library, dtype, negative ? -x : x);
        encode((char *)&own, dtype, negative ? -x : x);
        if (library.bits != (bits | negative << 15) || own.bits != library.bits)
            fail("%a became %#x, and %#x in the tests, not %#x", x, library.bits, own.bits, bits);
    }
}

static void expect_loaded(unsigned bits, float x, ak_dtype dtype) {
    for (unsigned negative = 0; negative < 2; negative++) {
        const element e = {(uint16_t)(bits | negative << 15)};
        const float got[] = {load_float(&e, dtype), (float)decode((const char *)&e, dtype)};
        for (int i = 0; i < LENGTH(got); i++)
            if (isnan(x) ? !isnan(got[i])
                         : bits_of_float(got[i]) != bits_of_float(negative ? -x : x))
                fail("%#x became %a, not %a", e.bits, got[i], x);
    }
}

static void test_conversions(const test *t) {
    const ak_dtype dtype = dtype_of(t->precision);
    const unsigned infinity = dtype == AK_F16 ? 0x7c00 : 0x7f80;
    for (unsigned bits = 0; bits < infinity; bits++) {
        const float middle = (float)((value_of(bits, dtype) + value_of(bits + 1, dtype)) / 2);
        expect_loaded(bits, (float)value_of(bits, dtype), dtype);
        expect_stored((float)value_of(bits, dtype), bits, dtype);
        expect_stored(nextafterf(middle, 0), bits, dtype);
        expect_stored(middle, bits + bits % 2, dtype);
        expect_stored(nextafterf(middle, INFINITY), bits + 1, dtype);
    }
    expect_stored(0x1p-149F, 0, dtype);
    expect_stored(0x1.fffffep127F, infinity, dtype);
    expect_stored(INFINITY, infinity, dtype);
    for (unsigned bits = infinity; bits < 0x8000; bits++)
        expect_loaded(bits, bits == infinity ? INFINITY : NAN, dtype);
    for (uint32_t payload = 1; payload < 1 << 23; payload++) {
        element stored = {0};
        store_float(&stored, dtype, float_of_bits(payload << 31 | 0x7f800000 | payload));
        EXPECT((stored.bits & 0x7fffU) > infinity);
    }
}

void add_element_tests(void) {
    add_test((test){test_conversions, NULL, ON_CPU, IN_FP16 | IN_BF16}, "core/conversions");
}
