#include "attention/values.h"

#include "support/random.h"

/* In a marked key's column. A query then chooses what the mark adds to its score. */
#define MARK 8

const char *value_kind_name(value_kind kind) {
    static const char *const names[VALUE_KINDS] = {
        "noise", "dominant_keys", "early_sink", "outlier_channels", "rising_scores", "huge_scores"};
    return names[kind];
}

value_kind random_value_kind(int head_size) {
    return head_size >= 8 && one_in(3) ? (value_kind)between(NOISE + 1, VALUE_KINDS - 1) : NOISE;
}

static double uniform(double low, double high) { return low + (high - low) * random_uniform(); }

static void clear_alternate_columns(array row, int first) {
    for (int c = first; c < row.shape[COLUMNS]; c += 2) *cell(&row, 0, c) = 0;
}

/* A huge score is a single product of two 8-bit numbers, so it is exact in float32 and ties are
 * true ties. The row's other columns meet only zeros, and are there to give the gradients terms. In
 * fp16 the scores stop near 1e5, since the gradients would overflow. */
static void make_query_huge(array row, int turn, precision p) {
    if (turn % 5 == 0) return;
    const int exponent = p == FP16 ? between(5, 7) : between(-4, 21);
    *cell(&row, 0, turn % 5 > 2) = ldexp(between(128, 255), exponent - 7) * (turn % 5 % 2 ? 1 : -1);
    clear_alternate_columns(row, PATTERN_COLUMNS + 1);
}

/* In column 0 a few keys tie for the most, and the rest for the least. In column 1 one key has the
 * most, and one the least. */
static void make_key_huge(array row, int place, int period, precision p) {
    const double unit = p == FP16 ? 23 * 0x1p6 : 23 * 0x1p15;
    *cell(&row, 0, 0) = unit * (place % (period / 4 + 2) == 1 ? 3 : 2);
    *cell(&row, 0, 1) = unit * (place == period * 3 / 5 ? 3 : place == period / 3 ? 1 : 2);
    clear_alternate_columns(row, PATTERN_COLUMNS);
}

static array row_at(array a, int sample, int head, int row) {
    return slice(matrix_of(a, sample, head), ROWS, row, row + 1);
}

/* A float32 sum of large products has errors that depend on its order. If a forward and its
 * backward differ in that, grad_q multiplies the difference by the keys' common part, where the
 * plain formula cancels it. On this grid every order is exact. */
static void keep_products_exact(value_kind kind, array a, precision p) {
    if (p != FP32 || kind == HUGE_SCORES) return;
    FOR_EACH(a, s, h, r, c) * at(&a, s, h, r, c) = rint(*at(&a, s, h, r, c) * 32) / 32;
}

void shape_queries(value_kind kind, array q, precision p) {
    if (kind == NOISE) return;
    const double per_score = sqrt(q.shape[COLUMNS]) / MARK;
    const array rows = slice(q, COLUMNS, 0, 1);
    FOR_EACH(rows, s, h, i, unused) {
        double *first = at(&q, s, h, i, 0), *second = at(&q, s, h, i, 1);
        const int turn = 1 + s + h + i; /* so that even a row's nearest neighbours differ */
        *first = *second = 0;
        switch (kind) {
        case DOMINANT_KEYS:
            if (turn % 4 == 1 || turn % 4 == 2) *first = per_score * uniform(4, 48);
            if (turn % 4 == 3) *second = per_score * uniform(4, 16);
            break;
        case EARLY_SINK: *first = per_score * uniform(4, 14); break;
        case OUTLIER_CHANNELS:
            *first = per_score * (12 + 3 * random_normal());
            *second = per_score * 10 * random_normal();
            break;
        case RISING_SCORES: *first = per_score * pow(2, uniform(0, 7)); break;
        default: make_query_huge(row_at(q, s, h, i), turn, p);
        }
    }
    keep_products_exact(kind, q, p);
}

void shape_keys(value_kind kind, array k, array v, int period, precision p) {
    if (kind == NOISE) return;
    if (kind == OUTLIER_CHANNELS) scale_array(slice(v, COLUMNS, 0, 1), 8);
    period = (int)fmax(period, 1);
    const array rows = slice(k, COLUMNS, 0, 1);
    FOR_EACH(rows, s, h, j, unused) {
        double *first = at(&k, s, h, j, 0), *second = at(&k, s, h, j, 1);
        const int place = j % period;
        switch (kind) {
        case DOMINANT_KEYS:
            *first = MARK * (place == period * 3 / 5);
            *second = MARK * (place == period / 4 || place == period - 3);
            break;
        case EARLY_SINK:
            *first = MARK * (place == 0);
            if (place == 0) scale_array(row_at(v, s, h, j), 0.05);
            break;
        case OUTLIER_CHANNELS:
            *first = 20 + 2 * *first;
            *second = -30 + *second / 2;
            break;
        case RISING_SCORES: *first = MARK * (double)place / period; break;
        default: make_key_huge(row_at(k, s, h, j), place, period, p);
        }
    }
    keep_products_exact(kind, k, p);
}
