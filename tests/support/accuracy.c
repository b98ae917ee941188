#include "support/accuracy.h"

#include <stdio.h>

#include "support/runner.h"
#include "support/scratch.h"

/* The plain formula is sometimes exact, as with one key, where a fused kernel is not. On its
 * longest path a kernel rounds four times: the forward's output, the weight, the score's gradient
 * and the result. Roundings are independent, so terms add in squares. */
#define ROUNDINGS 4

/* The relative error of one step. A step in fp32 is a dot product that rounds after each of up to
 * 256 additions, and so drifts 16 times as far as one rounding. */
static double step_error(precision p) { return p == FP32 ? 0x1p-20 : p == BF16 ? 0x1p-8 : 0x1p-11; }

/* The wrong elements of a result. */
typedef struct {
    long count, total;
    int low[AXES], high[AXES], worst[AXES];
    double excess, bound;
} damage;

static void record(damage *d, const int index[AXES], double excess, double bound) {
    for (int axis = 0; axis < AXES; axis++) {
        if (d->count == 0 || index[axis] < d->low[axis]) d->low[axis] = index[axis];
        if (index[axis] > d->high[axis]) d->high[axis] = index[axis];
    }
    if (d->count++ > 0 && excess <= d->excess) return;
    memcpy(d->worst, index, sizeof d->worst);
    d->excess = excess;
    d->bound = bound;
}

static void report(const char *name, const damage *d, array got, array want) {
    if (d->count == 0) return;
    const int *i = d->worst;
    const double x = *at(&got, i[0], i[1], i[2], i[3]), y = *at(&want, i[0], i[1], i[2], i[3]);
    fail("%s: error %.2g > %.2g at [%d,%d,%d,%d] (%.5g for %.5g); %ld of %ld bad, in b%d-%d h%d-%d "
         "r%d-%d c%d-%d",
         name, fabs(x - y), d->bound, i[0], i[1], i[2], i[3], x, y, d->count, d->total, d->low[0],
         d->high[0], d->low[1], d->high[1], d->low[2], d->high[2], d->low[3], d->high[3]);
}

static bool same(double x, double y) { return x == y || (isnan(x) && isnan(y)); }

double largest_error(array got, array exact) {
    double largest = 0;
    FOR_EACH(exact, s, h, r, c) {
        const double error = fabs(*at(&got, s, h, r, c) - *at(&exact, s, h, r, c));
        if (error > largest && isfinite(error)) largest = error;
    }
    return largest;
}

/* ---- Bias ---- */

/* Tensor cores round float32 sums toward zero, and equal rows round their lse alike. */
#define FLOAT32_DRIFT 0x1p-14

/* A slope counts once it is this many times what errors of random sign would give. That takes more
 * rows, and more columns, than its square. */
#define SIGNIFICANT 4

static double norm_of(array a) {
    double sum = 0;
    FOR_EACH(a, s, h, r, c) sum += *at(&a, s, h, r, c) * *at(&a, s, h, r, c);
    return sqrt(sum);
}

static double mean_square(array a) {
    double sum = 0, count = 0;
    FOR_EACH(a, s, h, r, c) {
        const double x = *at(&a, s, h, r, c);
        if (isfinite(x) && x != 0) sum += x * x, count++;
    }
    return sum / fmax(count, 1);
}

/* A least-squares fit, weighted so that a few large rows do not decide it. Errors in one row share
 * its weights, and those in one column its values, so chance is measured over whole rows and whole
 * columns. Rounding explains half a step of the terms, which is less than truncation costs, and a
 * multiple of the plain formula's own slope, since equal weights all round the same way. */
result_bias find_bias(array got, expectation want, result_kind kind, precision computed,
                      ak_dtype stored) {
    const size_t mark = scratch_mark();
    const int *shape = want.exact.shape;
    const array by_row = zeros(shape[SAMPLES], shape[HEADS], shape[ROWS], 1);
    const array by_column = zeros(shape[SAMPLES], shape[HEADS], 1, shape[COLUMNS]);
    const double typical = mean_square(want.exact);
    double total = 0, own = 0, plain = 0, terms = 0;
    FOR_EACH(want.exact, s, h, r, c) {
        const double exact = *at(&want.exact, s, h, r, c), squares = *at(&want.terms, s, h, r, c);
        const double weight = exact / (squares + typical);
        const double share = weight * (*at(&got, s, h, r, c) - exact);
        const double plain_share = weight * (*at(&want.plain, s, h, r, c) - exact);
        if (!isfinite(share + plain_share)) continue;
        total += weight * exact;
        own += share;
        plain += plain_share;
        terms += fabs(weight) * (squares > exact * exact ? sqrt(squares) : fabs(exact));
        *at(&by_row, s, h, r, c) += share;
        *at(&by_column, s, h, r, c) += share;
    }
    const double step = fmax(step_error(computed), step_error(precision_of(stored)));
    const double rounding = (step / 2 + FLOAT32_DRIFT) * terms + kind * fabs(plain);
    const double chance = SIGNIFICANT * fmax(norm_of(by_row), norm_of(by_column));
    scratch_release(mark);
    return total > 0 ? (result_bias){own / total, fmax(rounding, chance) / total}
                     : (result_bias){0};
}

/* ---- Verdicts ---- */

void expect_accurate(const char *name, array got, expectation want, result_kind kind,
                     precision computed, ak_dtype stored) {
    const double inherited = kind * largest_error(want.plain, want.exact);
    const double per_term = ROUNDINGS * step_error(computed);
    const double per_value = ROUNDINGS * step_error(precision_of(stored));
    damage d = {0};
    FOR_EACH(want.exact, s, h, r, c) {
        const double x = *at(&got, s, h, r, c), exact = *at(&want.exact, s, h, r, c);
        const double terms = *at(&want.terms, s, h, r, c), error = fabs(x - exact);
        d.total++;
        const bool sums_nothing = terms == 0 && exact == 0;
        if ((!sums_nothing && error <= inherited) || same(x, exact)) continue;
        const double rounding = per_term * sqrt(terms) + per_value * fabs(exact);
        const double bound = isfinite(exact) && !sums_nothing ? inherited + rounding : 0;
        if (!(error <= bound))
            record(&d, (int[]){s, h, r, c}, isnan(error) ? INFINITY : error - bound, bound);
    }
    report(name, &d, got, want.exact);
    const result_bias bias = find_bias(got, want, kind, computed, stored);
    if (d.count == 0 && is_biased(bias))
        fail("%s: a bias of %+.2g > %.2g", name, bias.slope, bias.bound);
}

void expect_same_bits(const char *name, array got, array want) {
    damage d = {0};
    FOR_EACH(want, s, h, r, c) {
        const double x = *at(&got, s, h, r, c), y = *at(&want, s, h, r, c);
        d.total++;
        if (!same(x, y)) record(&d, (int[]){s, h, r, c}, fabs(x - y), 0);
    }
    report(name, &d, got, want);
}
