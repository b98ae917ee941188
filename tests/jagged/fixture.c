#include "jagged/fixture.h"

#include "support/scratch.h"

static int smaller(int a, int b) { return a < b ? a : b; }

static bool is_blocks(form f) { return f.columns < 0; }
static bool is_dense(form f) { return f.rows >= 0; }
static bool is_absent(form f) { return f.rows == 0 && f.columns == 0; }

typedef struct {
    const jagged_case *c;
    int *first, *second;
} lengths;

static int *draw_lengths(const jagged_case *c) {
    int *list = scratch((c->samples + 1U) * sizeof *list);
    for (int b = 0; b < c->samples; b++)
        list[b] = random_uniform() < 0.25 ? 0 : (int)ceil(c->longest * random_uniform());
    if (c->outlier) list[1] = c->outlier;
    return list;
}

static int extent(const lengths *l, int code, int b) {
    if (code == LESS) return l->first[b] ? l->first[b] - 1 : 0;
    return code == N ? l->first[b] : code == M ? l->second[b] : code;
}

static int limited(const lengths *l, int code, int size) {
    return code < 0 && l->c->max_length ? smaller(size, l->c->max_length) : size;
}

static int stored(const lengths *l, form f, int code, int b) {
    return f.clipped ? limited(l, code, extent(l, code, b)) : extent(l, code, b);
}

/* Running sums of the product of two extents. */
static array offsets_for(const lengths *l, form f, int rows, int columns) {
    const array offsets = zeros(l->c->samples + 1, 1, 1, 1);
    offsets.data[0] = l->c->spare;
    for (int b = 0; b < l->c->samples; b++)
        offsets.data[b + 1] = offsets.data[b] + stored(l, f, rows, b) * stored(l, f, columns, b);
    return offsets;
}

static operand new_operand(const lengths *l, form f) {
    const int samples = l->c->samples;
    operand o = {f};
    if (is_absent(f)) return o;
    if (is_dense(f)) {
        o.values = zeros(f.shared ? 1 : samples, 1, f.rows, f.columns);
        return o;
    }
    if (is_blocks(f)) o.block_offsets = offsets_for(l, f, f.rows, f.columns);
    if (!is_blocks(f) || f.sides) o.offsets = offsets_for(l, (form){0}, f.rows, 1);
    if (f.sides && f.columns != f.rows) o.column_offsets = offsets_for(l, (form){0}, f.columns, 1);
    const int total = (int)(is_blocks(f) ? o.block_offsets : o.offsets).data[samples] + l->c->spare;
    o.values = zeros(1, 1, total, is_blocks(f) || f.repeated ? 1 : f.columns);
    if (f.repeated) o.values.shape[COLUMNS] = f.columns;
    return o;
}

/* Sample b's window, in `values`, which has the shape of the operand's own. */
static array window(const lengths *l, const operand *o, array values, int b) {
    const form f = o->form;
    array m = {values.data, {1, 1, 0, 0}, {0, 0, values.steps[ROWS], values.steps[COLUMNS]}};
    const int rows = extent(l, f.rows, b) - smaller(f.skip, extent(l, f.rows, b));
    m.shape[ROWS] = limited(l, f.rows, rows);
    m.shape[COLUMNS] = limited(l, f.columns, extent(l, f.columns, b));
    if (is_blocks(f)) {
        m.data += (ptrdiff_t)o->block_offsets.data[b];
        m.steps[ROWS] = stored(l, f, f.columns, b);
        m.steps[COLUMNS] = 1;
    } else if (!is_absent(f)) {
        m.data = is_dense(f) ? at(&values, b, 0, 0, 0)
                             : cell(&values, (int)o->offsets.data[b] + f.skip, 0);
    }
    return f.transposed ? transposed(m) : m;
}

static bool is_integer(ak_dtype dtype) { return dtype == AK_I32 || dtype == AK_I64; }

static ak_dtype stored_dtype(form f, precision p) { return f.dtype ? f.dtype : dtype_of(p); }

static double draw_value(ak_dtype dtype, double spread, bool special) {
    const double x = random_normal(), u = special ? random_uniform() : 1;
    if (dtype == AK_BOOL) return x > 0;
    if (is_integer(dtype)) return floor(x * (dtype == AK_I64 ? 1e14 : 1e8));
    return u < 0.002 ? NAN : u < 0.3 ? -INFINITY : rounded(x * spread, precision_of(dtype));
}

/* All but the windows is NaN, or an unlikely integer. */
static operand new_input(const lengths *l, form f, precision p, double spread, bool special) {
    const operand o = new_operand(l, f);
    const ak_dtype dtype = stored_dtype(f, p);
    if (!o.values.data) return o;
    fill(o.values, is_integer(dtype) ? 123456789 : NAN);
    for (int b = 0; b < l->c->samples; b++) {
        const array m = window(l, &o, o.values, b);
        FOR_EACH_CELL(m, i, j) * cell(&m, i, j) = draw_value(dtype, spread, special);
    }
    return o;
}

/* ---- One sample's result in precision p, or with `squares` the sums of its terms' squares ---- */

static void define_product(array out, array a, array b, precision p, bool squares) {
    const size_t mark = scratch_mark();
    accumulate(out, squares ? product(squared(a), squared(b), FP64) : product(a, b, p));
    scratch_release(mark);
}

static void define_softmax(array out, array x, precision p, bool squares) {
    for (int i = 0; i < x.shape[ROWS]; i++) {
        double top = -INFINITY, sum = 0;
        for (int j = 0; j < x.shape[COLUMNS]; j++) top = fmax(top, *cell(&x, i, j));
        if (top == -INFINITY) top = 0;
        for (int j = 0; j < x.shape[COLUMNS]; j++) sum += exp(*cell(&x, i, j) - top);
        for (int j = 0; j < x.shape[COLUMNS]; j++) {
            const double y = sum == 0 ? 0 : exp(*cell(&x, i, j) - top) / sum;
            *cell(&out, i, j) = squares ? y * y : rounded(y, p);
        }
    }
}

static void define_softmax_gradient(array out, array y, array grad, precision p, bool squares) {
    for (int i = 0; i < y.shape[ROWS]; i++) {
        double dot = 0;
        for (int j = 0; j < y.shape[COLUMNS]; j++) {
            const double term = *cell(&y, i, j) * *cell(&grad, i, j);
            dot = squares ? dot + term * term : rounded(dot + term, p == FP64 ? FP64 : FP32);
        }
        for (int j = 0; j < y.shape[COLUMNS]; j++) {
            const double w = *cell(&y, i, j), g = *cell(&grad, i, j);
            *cell(&out, i, j) = squares ? w * w * (g * g + dot) : rounded(w * (g - dot), p);
        }
    }
}

static const double *element(const array *m, int i, int j) {
    return i >= 0 && i < m->shape[ROWS] && j < m->shape[COLUMNS] ? cell(m, i, j) : NULL;
}

/* A map rounds once, so every back end must give the same bits. */
static void define_map(const jagged_case *c, array out, array a, array b, precision p) {
    FOR_EACH_CELL(out, i, j) {
        const double *x = element(&a, i, j);
        const double *y = element(&b, c->map == AK_PREPEND ? i - a.shape[ROWS] : i, j);
        double z = c->fill;
        if (x && y) z = c->map == AK_ADD ? *x + *y : c->map == AK_SUBTRACT ? *x - *y : *x * *y;
        if (!x != !y && (c->map == AK_ADD || c->map == AK_PREPEND)) z = x ? *x : *y;
        *cell(&out, i, j) = is_integer(c->a.dtype) ? z : rounded(rounded(z, FP32), p);
    }
}

static array define(const lengths *l, const jagged_fixture *t, precision p, bool squares) {
    const jagged_case *c = t->c;
    const array result = zeros_like(t->out.values);
    fill(result, c->fill);
    for (int s = 0; s < c->samples; s++) {
        const array a = window(l, &t->a, t->a.values, s), b = window(l, &t->b, t->b.values, s);
        array out = window(l, &t->out, result, s);
        if (c->map == AK_PREPEND) { /* out was made like b, and then given more rows */
            out.data += (ptrdiff_t)s * c->a.rows * result.steps[ROWS];
            out.shape[ROWS] += c->a.rows;
        }
        if (c->primitive == PRODUCT) define_product(out, a, b, p, squares);
        if (c->primitive == SOFTMAX && !t->b.values.data) define_softmax(out, a, p, squares);
        if (c->primitive == SOFTMAX && t->b.values.data)
            define_softmax_gradient(out, a, b, p, squares);
        if (c->primitive == MAP) define_map(c, out, a, b, p);
    }
    return result;
}

jagged_fixture new_jagged_fixture(const jagged_case *c, precision p) {
    lengths l = {c, draw_lengths(c)};
    l.second = draw_lengths(c);
    jagged_fixture t = {c, p, new_operand(&l, c->primitive == SOFTMAX ? c->a : c->out)};
    t.a = new_input(&l, c->a, p, c->spread ? c->spread : 1, c->special);
    t.b = new_input(&l, c->b, p, 1, false);
    if (c->map == AK_PREPEND)
        t.out.values = zeros(1, 1, t.b.values.shape[ROWS] + c->samples * c->a.rows, c->out.columns);
    t.want.plain = define(&l, &t, p, false);
    if (c->primitive == MAP) return t;
    t.want.exact = define(&l, &t, FP64, false);
    t.want.terms = define(&l, &t, FP64, true);
    return t;
}

/* ---- The call ---- */

#define CALLER(name)                                                                               \
    static ak_status call_##name(const void *args, const ak_context *context) {                    \
        return ak_jagged_##name(args, context);                                                    \
    }
#define MEASURER(name)                                                                             \
    static ak_status measure_##name(const void *args, const ak_context *context, size_t *bytes) {  \
        return ak_jagged_##name##_workspace(args, context, bytes);                                 \
    }
CALLER(product)
CALLER(softmax)
CALLER(map)
MEASURER(product)
MEASURER(softmax)

static const char *const axes_by_rank[] = {"", "r", "rc", "src"};

static ak_jagged stage_operand(stage *s, const jagged_fixture *t, const operand *o) {
    const form f = o->form;
    const ak_dtype integers = t->c->narrow_offsets ? AK_I32 : AK_I64;
    const layout order = t->c->layout;
    const char *axes = axes_by_rank[is_blocks(f) ? 1 : is_dense(f) && !f.shared ? 3 : 2];
    const bool is_out = o == &t->out;
    ak_jagged staged = {.skip = f.skip, .transposed = f.transposed};
    staged.values = (is_out ? stage_output : stage_input)(
        s, o->values, stored_dtype(f, t->precision), axes, order);
    staged.offsets = (is_out && t->c->map == AK_PREPEND ? stage_output : stage_input)(
        s, o->offsets, integers, "s", order);
    staged.column_offsets = stage_input(s, o->column_offsets, integers, "s", order);
    staged.block_offsets = stage_input(s, o->block_offsets, AK_I64, "s", order);
    return staged;
}

static void share_offsets(const jagged_case *c, ak_jagged *x, form own, const ak_jagged *y,
                          form other) {
    if (c->one_list && !is_blocks(own) && !is_blocks(other) && own.rows < 0 &&
        own.rows == other.rows)
        x->offsets = y->offsets;
}

jagged_call stage_jagged(stage *s, const jagged_fixture *t) {
    const jagged_case *c = t->c;
    const ak_jagged a = stage_operand(s, t, &t->a);
    ak_jagged b = stage_operand(s, t, &t->b);
    const ak_optional_int limit = {c->max_length, c->max_length != 0};
    jagged_call call = {.out = stage_operand(s, t, &t->out)};
    share_offsets(c, &b, c->b, &a, c->a);
    if (c->map != AK_PREPEND) share_offsets(c, &call.out, c->out, &a, c->a);
    if (c->primitive == PRODUCT) {
        call.op = (operation){call_product, measure_product};
        call.args.product = (ak_jagged_product_args){
            sizeof call.args.product, call.out, a, b, limit, t->precision == TF32};
    } else if (c->primitive == SOFTMAX) {
        call.op = (operation){call_softmax, measure_softmax};
        call.args.softmax =
            (ak_jagged_softmax_args){sizeof call.args.softmax, a, call.out.values, b.values, limit};
    } else {
        call.op = (operation){call_map};
        call.args.map =
            (ak_jagged_map_args){sizeof call.args.map, c->map, call.out, a, b, limit, c->fill};
    }
    return call;
}

array read_jagged(stage *s, ak_tensor values) {
    return stage_read(s, values, axes_by_rank[values.rank]);
}

array expect_jagged(const jagged_fixture *t, const backend *on) {
    const jagged_case *c = t->c;
    stage s = new_stage(on);
    const jagged_call call = stage_jagged(&s, t);
    if (!stage_run(&s, call.op, &call.args)) return (array){0};
    const array got = read_jagged(&s, call.out.values);
    if (c->primitive == MAP)
        expect_same_bits("out", got, t->want.plain);
    else
        expect_accurate("out", got, t->want, RESULT, t->precision, call.out.values.dtype);
    if (c->map == AK_PREPEND) {
        const array offsets = stage_read(&s, call.out.offsets, "s");
        for (int b = 0; b <= c->samples; b++)
            EXPECT(offsets.data[b] == t->b.offsets.data[b] + b * c->a.rows);
    }
    expect_intact(&s);
    return got;
}
