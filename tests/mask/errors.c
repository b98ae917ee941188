/* Bad arguments and values in preparing a mask, and bad prepared masks in attention. */
#include "attention/fixture.h"
#include "mask/reference.h"
#include "suites.h"

/* Each of its 2 x 3 x 4 cells is partial. */
static const attention_case usual = {"",
                                     .b = 2,
                                     .h = 4,
                                     .lq = 140,
                                     .lk = 200,
                                     MASK("s1rc", SCATTERED, FROM_PAIRS),
                                     .block = {48, 100}};
enum { PARTIAL_CELLS = 24, PARTIAL_BLOCKS = 12, ELEMENTS_OF_A_CELL = 256 };

static const ak_tensor absent;
static const ak_optional_int by_default;

static mask_source source_in(const fixture *t, mask_form form) {
    return source_of(t->in.mask, usual.lq, usual.lk, form, usual.block);
}

/* ---- Arguments ---- */

/* `a` is a fresh copy of the arguments. */
#define REFUSE_WITH(status, change, words)                                                         \
    do {                                                                                           \
        __typeof__(good) a = good;                                                                 \
        change;                                                                                    \
        expect_refusal(&s, op, &a, status, words);                                                 \
    } while (0)
#define REFUSE(change, words) REFUSE_WITH(AK_INVALID, (change), words)

/* The same for the mask that is prepared and the mask that is used. */
#define REFUSE_BAD_MASKS(field)                                                                    \
    REFUSE(a.field.storage = absent, #field ".storage is required");                               \
    REFUSE(a.field.storage.dtype = AK_F32, #field ".storage has dtype float32");                   \
    REFUSE(a.field.storage.data = NULL, "its data is NULL");                                       \
    REFUSE(a.field.storage.shape[0] = 8, #field ".storage has 8 elements, but the mask needs");    \
    REFUSE(a.field.storage.strides[0] = 2, "one contiguous axis");                                 \
    REFUSE(a.field.storage.strides[0] = -1, "one contiguous axis");                                \
    REFUSE(a.field.storage.rank = 0, "one contiguous axis");                                       \
    REFUSE(a.field.storage.data = (char *)a.field.storage.data + 8, "aligned to 16 bytes");        \
    REFUSE(a.field.shape[1] = -1, #field ".shape[1] is -1");                                       \
    REFUSE_WITH(AK_UNSUPPORTED, a.field.shape[2] += (int64_t)1 << 32, #field ".shape[2] is");      \
    REFUSE_WITH(AK_UNSUPPORTED, a.field.shape[2] = a.field.shape[3] = 1 << 21, "2^30 cells");      \
    REFUSE_WITH(AK_UNSUPPORTED, a.field.shape[0] = a.field.shape[1] = AK_MAX_LENGTH, "2^30 cells")

static ak_prepare_mask_args stage_preparation(stage *s, const fixture *t, mask_form form) {
    const mask_source source = source_in(t, form);
    ak_prepare_mask_args args = stage_source(s, &source);
    args.prepared.storage = stage_storage(s, storage_elements(&args));
    return args;
}

static void refuse_bad_calls(const fixture *t, const backend *on) {
    const operation op = mask_preparation;
    stage s = new_stage(on);
    ak_prepare_mask_args good = stage_preparation(&s, t, FROM_PAIRS);
    const ak_tensor count = stage_count(&s);
    REFUSE(a.size = 0, "size is 0");
    REFUSE_WITH(AK_UNSUPPORTED, a.size += 8, "later header");
    REFUSE(a.mask = absent, "exactly one source");
    REFUSE(a.key_end = count, "exactly one source");
    REFUSE(a.blocks = a.mask, "exactly one source");
    REFUSE(a.partial_blocks = a.mask, "exactly one source");
    REFUSE(a.block_size[1] = 64, "exactly one source");
    REFUSE(a.mask.dtype = AK_F16, "mask has dtype float16");
    REFUSE(a.mask.shape[3] = 199, "mask has shape (2, 1, 140, 199), but must broadcast");
    REFUSE(a.prepared.shape[0] = 1, "must broadcast to (1, 1, 140, 200)");
    REFUSE_BAD_MASKS(prepared);
    REFUSE(a.prepared.storage.shape[0]--, "but the mask needs");
    REFUSE(a.prepared.storage.data = a.mask.data,
           "prepared.storage is an output, but overlaps mask");
    REFUSE(a.capacity = (ak_optional_int)AK_SET(-1), "capacity is -1");
    REFUSE(a.capacity.value = 3, "capacity has a value but is not set");
    REFUSE(a.partial_cells = count, "only counts");
#define COUNTING (a.prepared.storage = absent, a.partial_cells = count)
    REFUSE((COUNTING, a.capacity.set = true), "only counts");
    REFUSE((COUNTING, a.partial_cells.dtype = AK_I32), "partial_cells has dtype int32");
    REFUSE((COUNTING, a.partial_cells.shape[0] = 2), "partial_cells has shape (2)");
    REFUSE((COUNTING, a.partial_cells.data = a.mask.data),
           "partial_cells is an output, but overlaps");

    int64_t elements = 1;
    EXPECT(ak_prepare_mask(NULL, &s.context) == AK_INVALID);
    EXPECT(ak_prepare_mask_storage(&good, NULL) == AK_INVALID);
    EXPECT(ak_prepare_mask_storage(NULL, &elements) == AK_INVALID && elements == 0);
}

static void refuse_bad_intervals(const fixture *t, const backend *on) {
    const operation op = mask_preparation;
    stage s = new_stage(on);
    ak_prepare_mask_args good = stage_preparation(&s, t, FROM_INTERVALS);
    REFUSE(a.key_begin = absent, "key_begin is required");
    REFUSE(a.key_end = absent, "key_end is required");
    REFUSE(a.key_end.dtype = AK_F32, "key_end has dtype float32");
    REFUSE(a.key_begin.shape[2] = 139, "key_begin has shape");
    REFUSE(a.key_end.shape[3]--, "key_end has shape");
    REFUSE(a.prepared.storage.data = a.key_end.data, "overlaps key_end");
}

static void refuse_bad_blocks(const fixture *t, const backend *on) {
    const operation op = mask_preparation;
    stage s = new_stage(on);
    ak_prepare_mask_args good = stage_preparation(&s, t, FROM_PARTIAL_BLOCKS);
    REFUSE(a.blocks = absent, "blocks is required");
    REFUSE(a.block_size[0] = 0, "block_size[0] is 0");
    REFUSE(a.block_size[1] += (int64_t)1 << 32, "block_size[1] is 4294967396");
    REFUSE(a.block_size[1] = 99,
           "blocks has shape (2, 1, 3, 2), but must broadcast to (2, 1, 3, 3)");
    REFUSE(a.blocks.dtype = AK_BOOL, "blocks has dtype bool");
    REFUSE(a.partial_blocks.dtype = AK_I32, "partial_blocks has dtype int32");
    REFUSE(a.partial_blocks.rank = 2, "must have 3 axes");
    REFUSE(a.partial_blocks.shape[1] = 1, "but must have (12, 48, 100)");
}

static void refuse_bad_uses(const fixture *t, const backend *on) {
    const operation op = attention_forward;
    stage s = new_stage(on);
    ak_attention_args good = stage_forward(&s, t);
    const ak_tensor mask = stage_input(&s, t->in.mask, AK_BOOL, "shrc", DENSE);
    REFUSE_BAD_MASKS(prepared_mask);
    REFUSE(a.mask = mask, "mask and prepared_mask cannot both be given");
    REFUSE(memset(a.prepared_mask.shape, 0, sizeof a.prepared_mask.shape),
           "for shape (0, 0, 0, 0)");
    REFUSE(a.prepared_mask.shape[0] = 3, "for shape (3, 1, 140, 200), but the call has 2 samples");
    REFUSE(a.prepared_mask.shape[1] = 2, "for shape (2, 2, 140, 200)");
    REFUSE(a.prepared_mask.shape[2] = 1, "for shape (2, 1, 1, 200)");
    REFUSE(a.prepared_mask.shape[3] = 201, "for shape (2, 1, 140, 201)");
    REFUSE(a.lse.data = a.prepared_mask.storage.data, "overlaps prepared_mask.storage");
}

static void refuse_bad_arguments(const test *t) {
    const fixture made = draw_fixture(&usual, t);
    FOR_EACH_DEVICE(on) {
        refuse_bad_calls(&made, on);
        refuse_bad_intervals(&made, on);
        refuse_bad_blocks(&made, on);
        refuse_bad_uses(&made, on);
    }
}

/* ---- Values. The CPU refuses them. A GPU reports a fault, and attention gives NaN. ---- */

static void expect_all_nan(const char *name, array got) {
    long numbers = 0;
    FOR_EACH(got, s, h, r, c) numbers += !isnan(*at(&got, s, h, r, c));
    if (numbers) fail("%s has %ld elements that are not NaN", name, numbers);
}

static void expect_unusable(fixture t, array storage, const backend *on) {
    static const char *const rule = "a prepared mask must hold all";
    if (!storage.data) return;
    t.storage = storage;
    stage s = new_stage(on);
    ak_attention_args args = stage_forward(&s, &t);
    stage_clear(&s, args.out);
    stage_clear(&s, args.lse);
    if (expect_bad_value(&s, attention_forward, &args, rule)) {
        const attention_results got = read_forward(&s, &args);
        expect_all_nan("out", got.out);
        expect_all_nan("lse", got.lse);
    }
    if (!t.in.grad_out.data) return;

    s = new_stage(on);
    const attention_results saved = {t.in.grad_out, slice(t.in.grad_out, COLUMNS, 0, 1)};
    const ak_attention_backward_args grads = stage_backward(&s, &t, saved, &args);
    stage_clear(&s, grads.grad_q);
    stage_clear(&s, grads.grad_k);
    stage_clear(&s, grads.grad_v);
    if (!expect_bad_value(&s, attention_backward, &grads, rule)) return;
    const attention_results got = read_backward(&s, &grads);
    expect_all_nan("grad_q", got.grad_q);
    expect_all_nan("grad_k", got.grad_k);
    expect_all_nan("grad_v", got.grad_v);
}

/* Returns what a preparation that must fail has left in its output. */
static array fail_to_prepare(stage *s, const ak_prepare_mask_args *args, const char *words) {
    expect_bad_value(s, mask_preparation, args, words);
    const array left =
        stage_read(s, args->partial_cells.data ? args->partial_cells : args->prepared.storage, "c");
    expect_intact(s);
    return left;
}

static void use_bad_block(const test *t) {
    static const double numbers[] = {-2, PARTIAL_BLOCKS + 1, 0x1p32 + 1};
    const fixture made = draw_fixture(&usual, t);
    FOR_EACH_BACKEND(on) for (int i = 0; i < LENGTH(numbers); i++) {
        mask_source source = source_in(&made, FROM_PARTIAL_BLOCKS);
        source.wide = numbers[i] > INT32_MAX;
        *at(&source.blocks, 1, 0, i, 1) = numbers[i];
        stage s = new_stage(on);
        ak_prepare_mask_args args = stage_source(&s, &source);
        args.partial_cells = stage_count(&s);
        fail_to_prepare(&s, &args, "each entry of blocks");
        args.partial_cells = absent;
        args.prepared.storage = stage_storage(&s, storage_elements(&args));
        expect_unusable(made, fail_to_prepare(&s, &args, "each entry of blocks"), on);
    }
}

/* Each form has its turn at a storage that could have held every cell. */
static void use_small_capacity(const test *t) {
    static const mask_form forms[] = {FROM_PAIRS, FROM_INTERVALS, FROM_PARTIAL_BLOCKS};
    const fixture made = draw_fixture(&usual, t);
    FOR_EACH_BACKEND(on) for (int i = 0; i < 2 * LENGTH(forms); i++) {
        stage s = new_stage(on);
        ak_prepare_mask_args args = stage_preparation(&s, &made, forms[i / 2]);
        args.capacity = (ak_optional_int)AK_SET(i % 3 ? PARTIAL_CELLS - 1 : 0);
        if (i % 2) args.prepared.storage.shape[0] = storage_elements(&args);
        expect_unusable(made, fail_to_prepare(&s, &args, "partial cells"), on);
    }
}

/* Never prepared, and then a copy that lacks its last cell. */
static void use_bad_storage(const test *t) {
    const fixture made = draw_fixture(&usual, t);
    const mask_source source = mask_source_of(&made);
    FOR_EACH_BACKEND(on) {
        const array whole = prepare_mask(new_stage(on), &source, by_default);
        const array blank = zeros_like(whole);
        expect_unusable(made, blank, on);
        fill(blank, -1);
        expect_unusable(made, blank, on);
        expect_unusable(made, slice(whole, COLUMNS, 0, whole.shape[COLUMNS] - ELEMENTS_OF_A_CELL),
                        on);
    }
}

/* A mask of 512 tokens at 300, under its own shape and then under the call's. */
static void use_other_shape(const test *t) {
    static const attention_case longer = {"", .lq = 512, MASK("rc", PREFIX, FROM_INTERVALS)};
    static const attention_case shorter = {"", .lq = 300, MASK("rc", PREFIX, FROM_INTERVALS)};
    const fixture other = draw_fixture(&longer, t), made = draw_fixture(&shorter, t);
    const mask_source source = mask_source_of(&other);
    FOR_EACH_BACKEND(on) {
        const array storage = prepare_mask(new_stage(on), &source, by_default);
        stage s = new_stage(on);
        ak_attention_args args = stage_forward(&s, &made);
        args.prepared_mask = stage_prepared(&s, source.shape, storage);
        expect_refusal(&s, attention_forward, &args, AK_INVALID, "for shape (1, 1, 512, 512)");
        expect_unusable(made, storage, on);
    }
}

void add_mask_error_tests(void) {
    const unsigned both = IN_FP32 | IN_BF16;
    add_test((test){refuse_bad_arguments, .precisions = IN_FP16}, "mask/bad_arguments");
    add_test((test){use_bad_block, .precisions = IN_BF16}, "mask/bad_block");
    add_test((test){use_small_capacity, .precisions = IN_FP16}, "mask/bad_capacity");
    add_test((test){use_bad_storage, .precisions = both}, "mask/bad_storage");
    add_test((test){use_other_shape, .precisions = both}, "mask/bad_shape_hard46");
}
