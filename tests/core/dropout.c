/* The dropout mask behaves like independent coins. Each bound is five standard deviations. */
#include "core/dropout.h"

#include "suites.h"
#include "support/runner.h"

enum { SIDE = 512 };
#define SIGMAS 5

typedef struct {
    int seed, sample, head, query, key;
} position;

/* Has mean 0 and variance 1. */
static double coin(position at, int query, int key_index, double rate) {
    const dropout_stream stream = dropout_stream_of(at.seed, at.sample, at.head);
    const bool kept = dropout_keeps(dropout_stream_at(stream, at.query + query, at.key + key_index),
                                    (uint32_t)(rate * 0x1p32));
    return (kept - (1 - rate)) / sqrt(rate * (1 - rate));
}

/* The product of the coins at these positions has mean 0. */
static void expect_independent(const position *all, int count, double rate) {
    double sum = 0;
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++) {
            double product = 1;
            for (int n = 0; n < count; n++) product *= coin(all[n], i, j, rate);
            sum += product;
        }
    const position last = all[count - 1];
    if (!(fabs(sum / SIDE) < SIGMAS))
        fail("at rate %g, %d coins up to seed %d, [%d,%d,%d,%d] are %.1f deviations off", rate,
             count, last.seed, last.sample, last.head, last.query, last.key, sum / SIDE);
}

static void test_rate(const test *t) {
    const double rates[] = {0.001, 0.1, 0.5, 0.9};
    (void)t;
    for (int i = 0; i < LENGTH(rates); i++)
        for (int seed = -2; seed < 3; seed++) expect_independent(&(position){seed}, 1, rates[i]);
}

static void test_pairs(const test *t) {
    (void)t;
    for (int n = 1; n <= 1 << 16; n *= n < 8 ? 2 : 8) {
        const position others[] = {{.seed = n},  {.sample = n}, {.head = n},
                                   {.query = n}, {.key = n},    {.query = n, .key = n}};
        for (int i = 0; i < LENGTH(others); i++) {
            expect_independent((position[]){{0}, others[i]}, 2, 0.1);
            expect_independent((position[]){{0}, others[i]}, 2, 0.5);
        }
        expect_independent((position[]){{.sample = n}, {.head = n}}, 2, 0.5);
        expect_independent((position[]){{.seed = n}, {.head = n}}, 2, 0.5);
        /* A mask that is a sum over rows and columns would show in the corners of rectangles. */
        expect_independent((position[]){{0}, others[3], others[4], others[5]}, 4, 0.5);
    }
}

/* The numbers dropped from rows, and from columns, vary as a binomial's do. */
static void test_counts(const test *t) {
    (void)t;
    for (int by_column = 0; by_column < 2; by_column++) {
        double chi_square = 0;
        for (int i = 0; i < SIDE; i++) {
            double sum = 0;
            for (int j = 0; j < SIDE; j++)
                sum += coin((position){7}, by_column ? j : i, by_column ? i : j, 0.2);
            chi_square += sum * sum / SIDE;
        }
        EXPECT(fabs(chi_square - SIDE) < SIGMAS * sqrt(2 * SIDE));
    }
}

void add_dropout_tests(void) {
    add_test((test){test_rate, NULL, ON_CPU, IN_FP32}, "core/dropout_rate");
    add_test((test){test_pairs, NULL, ON_CPU, IN_FP32}, "core/dropout_independence");
    add_test((test){test_counts, NULL, ON_CPU, IN_FP32}, "core/dropout_counts");
}
