/* Programs that were compiled against attnkit 0.1's header, which lies beside this file. Each
 * struct has garbage in its padding, and ends where readable memory does. */
/* clang-format off */
#include "released/attnkit.h" /* first, so that its guard shuts out today's */
/* clang-format on */

#include <sys/mman.h>
#include <unistd.h>

#include "suites.h"
#include "support/runner.h"
#include "support/scratch.h"

/* Enough samples and keys that `deterministic` would change the workspace's size. */
enum { SAMPLES = 256, KEYS = 1024, GRID = 4 };

static const ak_context cpu = {.device = AK_CPU};

static void *place_at_edge(const void *args, const char *field_bytes, size_t size) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = reserve_lazily(2 * page), *placed = pages + page - size;
    EXPECT(mprotect(pages + page, page, PROT_NONE) == 0);
    memcpy(placed, args, size);
    for (size_t i = 0; i < size; i++)
        if (!field_bytes[i]) placed[i] = 1;
    return placed;
}

#if __has_builtin(__builtin_clear_padding)
#define CLEAR_PADDING __builtin_clear_padding
#else
#define CLEAR_PADDING (void)/* so the compiler's own bytes stay there */
#endif

/* Declares `name` as a pointer to such a copy of `args`. */
#define PLACE(type, name, args)                                                                    \
    type name##_fields;                                                                            \
    memset(&name##_fields, 0xff, sizeof(type));                                                    \
    CLEAR_PADDING(&name##_fields);                                                                 \
    const type *name = place_at_edge(&(args), (char *)&name##_fields, sizeof(type))

/* Runs with the workspace that a struct without garbage asks for, which must be the same. */
#define RUN(function, args, placed)                                                                \
    do {                                                                                           \
        ak_context context = cpu;                                                                  \
        size_t bytes = 0;                                                                          \
        EXPECT(function##_workspace(&(args), &cpu, &context.workspace_bytes) == AK_OK);            \
        EXPECT(function##_workspace(placed, &cpu, &bytes) == AK_OK);                               \
        EXPECT(bytes == context.workspace_bytes);                                                  \
        context.workspace = scratch(context.workspace_bytes);                                      \
        EXPECT(function(placed, &context) == AK_OK);                                               \
    } while (0)

static int64_t elements_of(ak_tensor t) { return t.shape[0] * t.strides[0]; }

static ak_tensor filled(float value, int rank, const int64_t *shape) {
    ak_tensor t = ak_contiguous(NULL, AK_F32, rank, shape);
    float *data = t.data = scratch(sizeof(float) * elements_of(t));
    for (int64_t i = 0; i < elements_of(t); i++) data[i] = value;
    return t;
}

#define FILLED(value, ...)                                                                         \
    filled(value, LENGTH(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

static ak_tensor like(ak_tensor t, float value) { return filled(value, t.rank, t.shape); }

static bool is_all(ak_tensor t, double want) {
    for (int64_t i = 0; i < elements_of(t); i++)
        if (!(fabs(((float *)t.data)[i] - want) <= 1e-5 * fabs(want))) return false;
    return true;
}

static void attend(const test *t) {
    (void)t;
    const ak_tensor q = FILLED(0, SAMPLES, 1, 1, 1), k = FILLED(1, SAMPLES, KEYS, 1, 1);
    const ak_attention_args args = {.size = sizeof args,
                                    .q = q,
                                    .k = k,
                                    .v = like(k, 3),
                                    .out = like(q, NAN),
                                    .lse = FILLED(NAN, SAMPLES, 1, 1),
                                    .out_scale = AK_SET(2)};
    PLACE(ak_attention_args, forward, args);
    RUN(ak_attention, args, forward);
    EXPECT(is_all(args.out, 6) && is_all(args.lse, log(KEYS)));

    const ak_attention_backward_args clean = {
        sizeof clean,          &args, like(q, 1), .grad_q = like(q, NAN), .grad_k = like(k, NAN),
        .grad_v = like(k, NAN)};
    ak_attention_backward_args nested = clean;
    nested.forward = forward;
    PLACE(ak_attention_backward_args, backward, nested);
    RUN(ak_attention_backward, clean, backward);
    EXPECT(is_all(clean.grad_v, 2.0 / KEYS) && is_all(clean.grad_k, 0));
}

static void attend_to_cache(const test *t) {
    (void)t;
    const ak_tensor q = FILLED(0, SAMPLES, 1, 1, 1), cache = FILLED(3, SAMPLES, KEYS, 1, 1);
    const ak_decode_args args = {.size = sizeof args,
                                 .q = q,
                                 .out = like(q, NAN),
                                 .lse = FILLED(NAN, SAMPLES, 1, 1),
                                 .k_cache = cache,
                                 .v_cache = cache,
                                 .sinks = FILLED(logf(KEYS), 1)};
    PLACE(ak_decode_args, placed, args);
    RUN(ak_decode, args, placed);
    EXPECT(is_all(args.out, 1.5) && is_all(args.lse, log(2 * KEYS)));
}

static void merge(const test *t) {
    (void)t;
    const ak_tensor out = FILLED(1, 3, 1, 2), lse = FILLED(0, 1, 3);
    const ak_partial parts[] = {{out, lse}, {like(out, 3), lse}};
    const ak_merge_args args = {sizeof args, parts, 2, {like(out, NAN), like(lse, NAN)}};
    PLACE(ak_merge_args, forward, args);
    EXPECT(ak_merge(forward, &cpu) == AK_OK);
    EXPECT(is_all(args.merged.out, 2) && is_all(args.merged.lse, log(2)));

    const ak_partial grads[] = {{like(out, NAN), like(lse, NAN)}, {like(out, NAN), like(lse, NAN)}};
    const ak_merge_backward_args nested = {sizeof nested, forward, {like(out, 1)}, grads};
    PLACE(ak_merge_backward_args, backward, nested);
    EXPECT(ak_merge_backward(backward, &cpu) == AK_OK);
    EXPECT(is_all(grads[0].out, 0.5) && is_all(grads[1].lse, 1));
}

static void attend_in_windows(const test *t) {
    (void)t;
    const ak_tensor q = FILLED(1, 1, GRID * GRID, 1, 1);
    const ak_window_attention_args args = {.size = sizeof args,
                                           .q = q,
                                           .k = q,
                                           .v = like(q, 3),
                                           .out = like(q, NAN),
                                           .lse = FILLED(NAN, 1, 1, GRID * GRID),
                                           .grid = {GRID, GRID},
                                           .window = {GRID, GRID},
                                           .border = AK_SHIFT,
                                           .scale = AK_SET(2)};
    PLACE(ak_window_attention_args, forward, args);
    RUN(ak_window_attention, args, forward);
    EXPECT(is_all(args.out, 3) && is_all(args.lse, 2 + log(GRID * GRID)));

    const ak_window_attention_backward_args nested = {
        sizeof nested,         forward, like(q, 1), .grad_q = like(q, NAN), .grad_k = like(q, NAN),
        .grad_v = like(q, NAN)};
    PLACE(ak_window_attention_backward_args, backward, nested);
    RUN(ak_window_attention_backward, nested, backward);
    EXPECT(is_all(nested.grad_v, 1));
}

static void use_jagged(const test *t) {
    (void)t;
    int32_t lengths[] = {2, 3}, sums[] = {-1, -1, -1};
    const ak_tensor offsets = ak_contiguous(sums, AK_I32, 1, (int64_t[]){3});
    const ak_jagged_offsets_args count = {sizeof count, offsets,
                                          ak_contiguous(lengths, AK_I32, 1, (int64_t[]){2})};
    PLACE(ak_jagged_offsets_args, placed_count, count);
    EXPECT(ak_jagged_offsets(placed_count, &cpu) == AK_OK);
    EXPECT(sums[0] == 0 && sums[1] == 2 && sums[2] == 5);

    const ak_jagged rows = {FILLED(2, 5, 4), offsets}, out = {like(rows.values, NAN), offsets};
    const ak_jagged_product_args product = {sizeof product, out, rows, {FILLED(3, 2, 4, 4)}};
    PLACE(ak_jagged_product_args, placed_product, product);
    RUN(ak_jagged_product, product, placed_product);
    EXPECT(is_all(out.values, 24));

    const ak_jagged_softmax_args softmax = {sizeof softmax, rows, out.values};
    PLACE(ak_jagged_softmax_args, placed_softmax, softmax);
    RUN(ak_jagged_softmax, softmax, placed_softmax);
    EXPECT(is_all(out.values, 0.25));

    const ak_jagged_map_args pad = {sizeof pad, AK_ADD, {FILLED(NAN, 2, 3, 4)}, rows, .fill = 2};
    PLACE(ak_jagged_map_args, placed_pad, pad);
    EXPECT(ak_jagged_map(placed_pad, &cpu) == AK_OK);
    EXPECT(is_all(pad.out.values, 2));
}

void add_released_tests(void) {
    add_test((test){attend, NULL, ON_CPU, IN_FP32}, "released/attention");
    add_test((test){attend_to_cache, NULL, ON_CPU, IN_FP32}, "released/decode");
    add_test((test){merge, NULL, ON_CPU, IN_FP32}, "released/merge");
    add_test((test){attend_in_windows, NULL, ON_CPU, IN_FP32}, "released/window");
    add_test((test){use_jagged, NULL, ON_CPU, IN_FP32}, "released/jagged");
}
