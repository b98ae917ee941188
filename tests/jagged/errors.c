/* Bad arguments and bad offsets, and offsets from lengths. */
#include "jagged/fixture.h"
#include "suites.h"

#define BATCH .samples = 6, .longest = 40, .outlier = 9

static const jagged_case bmm = {"bmm", PRODUCT, {N, 8}, {N, 16}, {16, 8}, BATCH};
static const jagged_case plain = {"plain", PRODUCT, {N, 8},          {N, 16},
                                  {16, 8}, BATCH,   .one_list = true};
static const jagged_case dots = {
    "dots", PRODUCT, {N, N, .sides = true}, {N, 16}, {N, 16, .transposed = true}, BATCH};
static const jagged_case outer = {"outer", PRODUCT, {16, 8}, {N, 16, .transposed = true},
                                  {N, 8},  BATCH};
static const jagged_case plain_outer = {
    "plain_outer", PRODUCT, {16, 8}, {N, 16, .transposed = true}, {N, 8}, BATCH, .one_list = true};
static const jagged_case softmax = {"softmax", SOFTMAX, .a = {N, N}, BATCH};
static const jagged_case pad = {"pad", MAP, {5, 8}, {N, 8}, BATCH};
static const jagged_case prepend = {"prepend", MAP, {N, 8}, {1, 8}, {N, 8}, AK_PREPEND, BATCH};

static const jagged_case cat = {"cat", MAP, {N, 1}, {1, 1}, {N, 1}, AK_PREPEND, BATCH};

static void refuse_bad_arguments(const test *t) {
#define REFUSE(c, kind, change, words)                                                             \
    do {                                                                                           \
        const jagged_fixture made = new_jagged_fixture(&(c), t->precision);                        \
        stage s = new_stage(on);                                                                   \
        const jagged_call call = stage_jagged(&s, &made);                                          \
        ak_jagged_##kind##_args args = call.args.kind;                                             \
        change;                                                                                    \
        expect_refusal(&s, call.op, &args, AK_INVALID, words);                                     \
    } while (0)
    FOR_EACH_BACKEND(on) {
        REFUSE(bmm, product, args.size = 8, "size is 8");
        REFUSE(bmm, product, args.a.values = (ak_tensor){0}, "a.values is required");
        REFUSE(bmm, product, args.b.values.dtype = AK_BF16, "b.values has dtype bfloat16");
        REFUSE(bmm, product, args.b.values.shape[0] = 5, "b.values has shape (5, 16, 8)");
        REFUSE(bmm, product, args.b.transposed = true, "n x 16 times 8 x 16 do not give n x 8");
        REFUSE(bmm, product, args.a.offsets.dtype = AK_F32, "a.offsets has dtype float32");
        REFUSE(bmm, product, args.a.offsets.shape[0] = 0, "a.offsets is empty");
        REFUSE(bmm, product, args.out.offsets.shape[0] = 6, "out.offsets has shape (6)");
        REFUSE(bmm, product, args.a.column_offsets = args.a.offsets, "a.column_offsets needs");
        REFUSE(bmm, product, args.out.transposed = true, "out is an output");
        REFUSE(bmm, product, args.b.skip = 1, "b.skip is 1");
        REFUSE(bmm, product, args.max_length.value = 3, "AK_SET");
        REFUSE(bmm, product, args.max_length = (ak_optional_int)AK_SET(-1), "max_length is -1");
        REFUSE(bmm, product, args.out.values.data = args.a.values.data, "overlaps a.values");
        REFUSE(softmax, softmax, args.out.shape[0]--, "out has shape");
        REFUSE(softmax, softmax, args.x.values.rank = 2, "x.values has shape");
        REFUSE(softmax, softmax, args.grad_out = args.out, "overlaps grad_out");
        REFUSE(pad, map, args.map = (ak_map)9, "map is 9");
        REFUSE(pad, map, args.map = AK_MULTIPLY, "b.values is required");
        REFUSE(prepend, map, args.a = args.b, "AK_PREPEND takes");
        REFUSE(prepend, map, args.out.values.shape[0]--, "out has shape");
        REFUSE(prepend, map, args.out.offsets = args.b.offsets, "overlaps b.offsets");
        static const jagged_case integers = {
            "", MAP, {5, 1, .dtype = AK_I32}, {N, 1, .dtype = AK_I32}, BATCH};
        REFUSE(integers, map, args.fill = 0.5, "fill is 0.5");
    }
}

/* The CPU refuses. A GPU leaves a record, and writes nothing but its outputs. */
static void expect_fault(const jagged_fixture *made, const backend *on, const char *words) {
    stage s = new_stage(on);
    const jagged_call call = stage_jagged(&s, made);
    EXPECT(stage_try(&s, call.op, &call.args) == AK_INVALID && strstr(ak_last_error(), words));
    if (on->device == AK_CUDA) read_jagged(&s, call.out.values);
    if (on->device == AK_CUDA && made->c->map == AK_PREPEND) stage_read(&s, call.out.offsets, "s");
    expect_intact(&s);
}

/* Mutates each list of offsets in turn, in each way. */
static void refuse_bad_offsets(const test *t) {
    const jagged_fixture made = new_jagged_fixture(t->data, t->precision);
    const bool reads_out =
        made.c->primitive != SOFTMAX && made.c->map != AK_PREPEND && !made.c->one_list;
    const array lists[] = {made.a.offsets, made.a.block_offsets, made.b.offsets,
                           reads_out ? made.out.offsets : (array){0},
                           reads_out ? made.out.block_offsets : (array){0}};
    const struct {
        int index;
        double value;
    } mutations[] = {{0, -1}, {2, 0.5}, {3, -0x1p62}, {3, 0x1p62}, {4, 1e6}, {6, 1e6}};
    for (int i = 0; i < LENGTH(lists) * LENGTH(mutations); i++) {
        const array list = lists[i / LENGTH(mutations)];
        if (!list.data) continue;
        double *offset = &list.data[mutations[i % LENGTH(mutations)].index];
        const double good = *offset, bad = mutations[i % LENGTH(mutations)].value;
        *offset = bad == 0.5 ? offset[-1] - 1 : bad;
        FOR_EACH_BACKEND(on) expect_fault(&made, on, "sample");
        *offset = good;
    }
}

/* Offsets that are sound one by one, but do not fit together. */
static void refuse_misfits(const test *t) {
    const jagged_fixture unequal = new_jagged_fixture(&outer, t->precision);
    const jagged_fixture oblong = new_jagged_fixture(&softmax, t->precision);
    unequal.b.offsets.data[2]--;
    for (int b = 2; b <= softmax.samples; b++) oblong.a.block_offsets.data[b]--;
    FOR_EACH_BACKEND(on) {
        expect_fault(&unequal, on, "must agree");
        expect_fault(&oblong, on, "must be square");
        if (on->device != AK_CUDA) continue;
        stage s = new_stage(on);
        const jagged_call call = stage_jagged(&s, &unequal);
        stage_try(&s, call.op, &call.args);
        const array out = read_jagged(&s, call.out.values);
        EXPECT(isfinite(*at(&out, 0, 0, 0, 0)) && isnan(*at(&out, 1, 0, 0, 0)));
    }
}

static void fuzz_one_sample(const test *t) {
    const jagged_fixture made = new_jagged_fixture(t->data, t->precision);
    made.a.offsets.data[2] = made.a.offsets.data[1] - 1;
    FOR_EACH_BACKEND(on) {
        expect_fault(&made, on, "sample");
        if (on->device != AK_CUDA) continue;
        stage s = new_stage(on);
        const jagged_call call = stage_jagged(&s, &made);
        stage_write(&s, call.out.values, "src", zeros(1, 1, 1, 1)); /* the poison is NaN too */
        stage_try(&s, call.op, &call.args);
        const array out = read_jagged(&s, call.out.values), bad = slice(out, SAMPLES, 1, 2);
        EXPECT(isfinite(*at(&out, 0, 0, 0, 0)));
        FOR_EACH(bad, b, h, r, c) EXPECT(isnan(*at(&bad, b, h, r, c)));
    }
}

static ak_status call_offsets(const void *args, const ak_context *context) {
    return ak_jagged_offsets(args, context);
}

static ak_status sum_on(const backend *on, array lengths, array widths, ak_dtype dtype,
                        array *offsets) {
    stage s = new_stage(on);
    ak_jagged_offsets_args args = {sizeof args};
    args.lengths = stage_input(&s, lengths, dtype, "s", STEPPED);
    args.widths = stage_input(&s, widths, AK_I32, "s", DENSE);
    args.offsets =
        stage_output(&s, zeros(lengths.shape[SAMPLES] + 1, 1, 1, 1), dtype, "s", MIRRORED);
    const ak_status status = stage_try(&s, (operation){call_offsets}, &args);
    if (status == AK_OK || on->device == AK_CUDA) *offsets = stage_read(&s, args.offsets, "s");
    expect_intact(&s);
    return status;
}

static void sum_lengths(const test *t) {
    const int samples = *(const int *)t->data;
    const array lengths = zeros(samples, 1, 1, 1), sums = zeros(samples + 1, 1, 1, 1);
    const array squares = zeros_like(sums), none = {0};
    for (int b = 0; b < samples; b++) {
        lengths.data[b] = floor(1000 * random_uniform());
        sums.data[b + 1] = sums.data[b] + lengths.data[b];
        squares.data[b + 1] = squares.data[b] + lengths.data[b] * lengths.data[b];
    }
    FOR_EACH_BACKEND(on) {
        array got = sums;
        EXPECT(sum_on(on, lengths, none, AK_I32, &got) == AK_OK);
        expect_same_bits("offsets", got, sums);
        EXPECT(sum_on(on, lengths, lengths, AK_I64, &got) == AK_OK);
        expect_same_bits("block offsets", got, squares);
        const bool fits = squares.data[samples] <= INT32_MAX;
        EXPECT(sum_on(on, lengths, lengths, AK_I32, &got) == (fits ? AK_OK : AK_INVALID));
        if (samples == 0) continue;
        const array negative = copy_of(lengths);
        negative.data[samples - 1] = -1;
        EXPECT(sum_on(on, negative, none, AK_I64, &got) == AK_INVALID);
    }
}

void add_jagged_error_tests(void) {
    static const jagged_case *const fuzzed[] = {&bmm,     &plain, &dots,    &outer,
                                                &softmax, &pad,   &prepend, &cat};
    static const jagged_case *const dense[] = {&outer, &plain_outer, &pad};
    static const int counts[] = {0, 1, 4097, 70000};
    add_test((test){refuse_bad_arguments, .precisions = IN_FP16}, "jagged/bad_arguments");
    add_test((test){refuse_misfits, .precisions = IN_FP16}, "jagged/bad_lengths");
    for (int i = 0; i < LENGTH(fuzzed); i++)
        add_test((test){refuse_bad_offsets, fuzzed[i], .precisions = IN_BF16},
                 "jagged/bad_offsets/%s", fuzzed[i]->name);
    for (int i = 0; i < LENGTH(dense); i++)
        add_test((test){fuzz_one_sample, dense[i], .precisions = IN_FP32 | IN_BF16},
                 "jagged/bad_sample/%s", dense[i]->name);
    for (int i = 0; i < LENGTH(counts); i++)
        add_test((test){sum_lengths, &counts[i], .precisions = IN_FP32}, "jagged/offsets/%d",
                 counts[i]);
}
