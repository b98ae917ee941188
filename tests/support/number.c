#include "support/number.h"

static const char *const names[] = {"fp32", "tf32", "fp16", "bf16", "fp64"};

const char *precision_name(precision p) { return names[p]; }

bool parse_precision(const char *name, precision *p) {
    for (*p = FP32; *p < FP64; (*p)++)
        if (strcmp(name, names[*p]) == 0) return true;
    return false;
}

ak_dtype dtype_of(precision p) { return p == FP16 ? AK_F16 : p == BF16 ? AK_BF16 : AK_F32; }

precision precision_of(ak_dtype dtype) {
    return dtype == AK_F16 ? FP16 : dtype == AK_BF16 ? BF16 : FP32;
}

int element_bytes(ak_dtype dtype) {
    static const int bytes[] = {[AK_F32] = 4, [AK_F16] = 2, [AK_BF16] = 2, [AK_BOOL] = 1,
                                [AK_I32] = 4, [AK_I64] = 8, [AK_E4M3] = 1, [AK_I8] = 1};
    return bytes[dtype];
}

typedef union {
    float value;
    uint32_t bits;
} single;

/* Times 2^-112, a half has its own exponent field, and is subnormal if the half is. */
#define HALF_TO_SINGLE 0x1p-112

static uint16_t half_bits(double x) {
    const single s = {(float)(rounded(x, FP16) * HALF_TO_SINGLE)};
    return (uint16_t)((s.bits >> 16 & 0x8000) | (s.bits >> 13 & 0x7fff));
}

static double half_value(uint32_t bits) {
    const uint32_t special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    const single s = {.bits = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | special};
    return s.value / HALF_TO_SINGLE;
}

/* e4m3's eight mantissas: as subnormals, and with the least exponent. */
static const double e4m3_table[] = {0,        0x1p-9,   0x2p-9,   0x3p-9,   0x4p-9,   0x5p-9,
                                    0x6p-9,   0x7p-9,   0x1p-6,   0x1.2p-6, 0x1.4p-6, 0x1.6p-6,
                                    0x1.8p-6, 0x1.ap-6, 0x1.cp-6, 0x1.ep-6};

static double e4m3_value(unsigned bits) {
    const unsigned rest = bits & 0x7f, exponent = rest / 8;
    const double size =
        exponent ? e4m3_table[8 + rest % 8] * (1 << (exponent - 1)) : e4m3_table[rest];
    return rest == 0x7f ? NAN : bits & 0x80 ? -size : size;
}

double largest_code(ak_dtype dtype) { return dtype == AK_I8 ? 127 : 448; }

double quantised(double x, ak_dtype dtype) {
    if (fabs(x) > largest_code(dtype)) return copysign(largest_code(dtype), x);
    if (dtype == AK_I8) return rint(x);
    return fabs(x) < 0x1p-6 ? rint(x * 0x1p9) * 0x1p-9 : round_to_bits(x, 4);
}

static uint8_t e4m3_bits(double x) {
    const double size = fabs(quantised(x, AK_E4M3));
    unsigned bits = 0;
    for (unsigned bit = 0x40; bit; bit /= 2)
        if (isnan(x) || e4m3_value(bits | bit) <= size) bits |= bit;
    return (uint8_t)(signbit(x) ? bits | 0x80 : bits);
}

void encode(char *to, ak_dtype dtype, double x) {
    switch (dtype) {
    case AK_F32: *(float *)to = (float)x; break;
    case AK_F16: *(uint16_t *)to = half_bits(x); break;
    case AK_BF16: *(uint16_t *)to = (single){(float)rounded(x, BF16)}.bits >> 16; break;
    case AK_I32: *(int32_t *)to = (int32_t)x; break;
    case AK_I64: *(int64_t *)to = (int64_t)x; break;
    case AK_E4M3: *(uint8_t *)to = e4m3_bits(x); break;
    case AK_I8:
        *(int8_t *)to = (int8_t)(isnan(x) || x == INT8_MIN ? INT8_MIN : quantised(x, dtype));
        break;
    default: *to = (char)(x != 0);
    }
}

double decode(const char *from, ak_dtype dtype) {
    if (dtype == AK_F32) return *(const float *)from;
    if (dtype == AK_I32) return *(const int32_t *)from;
    if (dtype == AK_I64) return (double)*(const int64_t *)from;
    if (dtype == AK_E4M3) return e4m3_value(*(const uint8_t *)from);
    if (dtype == AK_I8) return *(const int8_t *)from;
    const uint32_t bits = *(const uint16_t *)from;
    return dtype == AK_F16 ? half_value(bits) : (single){.bits = bits << 16}.value;
}

static _Thread_local uint64_t state;

void seed_random(const char *text) {
    state = 1;
    for (; *text; text++) state = state * 0x100000001b3 + (unsigned char)*text;
}

/* Knuth's 64-bit congruential generator, whose high bits are good. */
double random_uniform(void) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (double)(int64_t)(state >> 11) * 0x1p-53;
}

/* Marsaglia's polar method. */
double random_normal(void) {
    for (;;) {
        const double x = 2 * random_uniform() - 1, y = 2 * random_uniform() - 1;
        const double square = x * x + y * y;
        if (square > 0 && square < 1) return x * sqrt(-2 * logf((float)square) / square);
    }
}
