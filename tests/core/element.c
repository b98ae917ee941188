/* The 16- and 8-bit conversions, for every value and on both sides of every boundary between two.
 */
#include "core/element.h"

#include "core/cache_scales.h"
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

/* ---- 8 bits ---- */

/* Of the codes from 0 to last_code, by the formats' definitions. */
static double value_of_8_bits(int code, ak_dtype dtype) {
    return dtype == AK_I8 ? code
                          : ldexp(code % 8 + (code < 8 ? 0 : 8), (code < 8 ? 1 : code / 8) - 10);
}

static int last_code(ak_dtype dtype) { return dtype == AK_I8 ? 127 : 126; }

/* Tries every code, and takes the even one of a tie. */
static int nearest_code(double x, ak_dtype dtype) {
    int best = 0;
    x = fmin(x, 1000);
    for (int code = 1; code <= last_code(dtype); code++) {
        const double gain =
            fabs(value_of_8_bits(best, dtype) - x) - fabs(value_of_8_bits(code, dtype) - x);
        if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
    }
    return best;
}

static void expect_nearest(float x, ak_dtype dtype) {
    const int code = nearest_code(x, dtype);
    for (int sign = 1; sign >= -1; sign -= 2) {
        const float y = (float)sign * x;
        const uint8_t want = dtype == AK_I8 ? sign * code : sign < 0 ? code | 0x80 : code;
        const uint8_t library = dtype == AK_I8 ? (uint8_t)i8_of_float(y) : e4m3_of_float(y);
        uint8_t own;
        encode((char *)&own, dtype, quantised(y, dtype));
        if (library != want || own != want)
            fail("%a became %#x, and %#x in the tests, not %#x", y, library, own, want);
    }
}

static void test_8_bit_rounding(const test *t) {
    const ak_dtype dtype = *(const ak_dtype *)t->data;
    for (int code = 0; code <= last_code(dtype); code++) {
        const double value = value_of_8_bits(code, dtype);
        const float middle = (float)((value + value_of_8_bits(code + 1, dtype)) / 2);
        const float near[] = {(float)value, middle, nextafterf(middle, 0), nextafterf(middle, 999)};
        for (int i = 0; i < LENGTH(near); i++) expect_nearest(near[i], dtype);
    }
    for (uint32_t bits = 1; bits < 0x7f800000; bits += 0x1ffff)
        expect_nearest(float_of_bits(bits), dtype);
    expect_nearest(INFINITY, dtype);
    for (uint32_t payload = 1; payload < 1 << 23; payload += 1021) {
        const float nan = float_of_bits(payload << 31 | 0x7f800000 | payload);
        EXPECT(dtype == AK_I8 ? i8_of_float(nan) == 0 : (e4m3_of_float(nan) & 0x7f) == 0x7f);
    }
}

static void test_e4m3_values(const test *t) {
    (void)t;
    EXPECT(value_of_8_bits(0x7e, AK_E4M3) == 448);
    for (int code = 0; code < 256; code++) {
        const float want =
            (float)value_of_8_bits(code % 128, AK_E4M3) * (code < 128 ? 1.0F : -1.0F);
        const float got = (float)decode(&(char){(char)code}, AK_E4M3);
        if (code % 128 == 127 ? !isnan(got) : bits_of_float(got) != bits_of_float(want))
            fail("%#x became %a, not %a", (unsigned)code, got, want);
    }
}

void add_element_tests(void) {
    static const ak_dtype e4m3 = AK_E4M3, int8 = AK_I8;
    add_test((test){test_8_bit_rounding, &e4m3, ON_CPU, IN_FP32}, "core/e4m3_rounding");
    add_test((test){test_8_bit_rounding, &int8, ON_CPU, IN_FP32}, "core/int8_rounding");
    add_test((test){test_e4m3_values, NULL, ON_CPU, IN_FP32}, "core/e4m3_values");
    add_test((test){test_conversions, NULL, ON_CPU, IN_FP16 | IN_BF16}, "core/conversions");
}
