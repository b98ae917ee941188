/* The command line of the benchmark. */
#include <stdio.h>
#include <stdlib.h>

#include "support/gpu.h"
#include "support/runner.h"
#include "timing.h"

static const char usage[] =
    "usage: attnkit_bench [FLAG | SHAPE]...\n"
    "\n"
    "A shape is BxNxHxD, where N may be Lq/Lk, H may be H/Hk and D may be D/Dv. A flag holds for\n"
    "the shapes after it; --FLAG=0 turns a switch off, and --reset restores every default.\n"
    "\n"
    "  attnkit_bench --causal 1x4096x16x128 --pass=both 4x4096x32/8x128\n"
    "\n"
    "  --op=attention|decode|jagged|merge|window\n"
    "  --device=gpu|cpu              the GPU if there is one\n"
    "  --dtype=bf16|fp16|fp32|tf32   bf16\n"
    "  --pass=forward|backward|both\n"
    "  --kernel=FAMILY --isa=ISA     set AK_KERNEL and AK_ISA\n"
    "  --spread=X                    the scores' standard deviation; 1\n"
    "  --ragged=P                    packed lengths of 1 + floor(N u^P), for uniform u\n"
    "  --outlier=N                   and one of length N\n"
    "  --limit                       tell the library that none is longer than N\n"
    "  --heads-first                 (B,H,N,D) in memory\n"
    "  --causal --left=N --right=N --mask --bias --alibi --sinks --softcap=X --dropout=P\n"
    "  --triangle --deterministic\n"
    "  --page=N --capacity=N --packed-k   of decode's cache, which holds Lk keys with the new\n"
    "  --cache=e4m3|int8|0           an 8-bit cache for decode, on the CPU, with one scale\n"
    "  --token-scales                or with one for each slot and head\n"
    "  --sll=NUMBER --transpose      the operator of docs/jagged.md, at BxNx1xD/T\n"
    "  --parts=N                     of a merge; 2\n"
    "  --radius=N --dilation=N --shift   of a window, whose shape has height/width for N; 4, 1\n";

static const workload *const workloads[] = {&attention_workload, &decode_workload, &jagged_workload,
                                            &merge_workload, &window_workload};
static const char *const passes[] = {"forward", "backward", "both"};

static const workload *chosen;
static settings s;
static bool on_cpu;

static bool reset(void) {
    chosen = workloads[0];
    s = default_settings;
    on_cpu = false;
    return true;
}

static bool read_number(const char *name, const char *value) {
    const struct {
        const char *name;
        bool *flag;
        int *integer;
        float *real;
    } known[] = {
        {"causal", &s.causal},
        {"heads-first", &s.heads_first},
        {"limit", &s.limit},
        {"triangle", &s.triangle},
        {"mask", &s.mask},
        {"bias", &s.bias},
        {"alibi", &s.alibi},
        {"sinks", &s.sinks},
        {"deterministic", &s.deterministic},
        {"packed-k", &s.packed_k},
        {"token-scales", &s.token_scales},
        {"page", .integer = &s.page_size},
        {"capacity", .integer = &s.capacity},
        {"shift", &s.shift},
        {"radius", .integer = &s.radius},
        {"dilation", .integer = &s.dilation},
        {"left", .integer = &s.left},
        {"right", .integer = &s.right},
        {"ragged", .integer = &s.ragged},
        {"outlier", .integer = &s.outlier},
        {"sll", .integer = &s.sll},
        {"transpose", &s.transpose},
        {"parts", .integer = &s.parts},
        {"spread", .real = &s.spread},
        {"softcap", .real = &s.softcap},
        {"dropout", .real = &s.dropout},
    };
    char *end;
    const double x = strtod(value, &end);
    for (int i = 0; i < LENGTH(known) && !*end && fabs(x) <= AK_MAX_LENGTH; i++) {
        if (strcmp(name, known[i].name) != 0) continue;
        if (known[i].flag) *known[i].flag = x != 0;
        if (known[i].integer) *known[i].integer = (int)x;
        if (known[i].real) *known[i].real = (float)x;
        return true;
    }
    return false;
}

static bool read_flag(const char *text) {
    char name[32], value[32] = "1";
    if (sscanf(text, "--%31[^=]=%31s", name, value) < 1) return false;
    if (strcmp(name, "reset") == 0) return reset();
    if (strcmp(name, "dtype") == 0) return parse_precision(value, &s.precision);
    if (strcmp(name, "kernel") == 0) return setenv("AK_KERNEL", value, 1) == 0;
    if (strcmp(name, "isa") == 0) return setenv("AK_ISA", value, 1) == 0;
    if (strcmp(name, "cache") == 0) {
        s.cache = strcmp(value, "e4m3") == 0   ? AK_E4M3
                  : strcmp(value, "int8") == 0 ? AK_I8
                                               : AK_ABSENT;
        return s.cache != AK_ABSENT || strcmp(value, "0") == 0;
    }
    if (strcmp(name, "device") == 0) {
        on_cpu = strcmp(value, "cpu") == 0;
        return on_cpu || (strcmp(value, "gpu") == 0 && gpu_open());
    }
    for (pass p = FORWARD; p <= BOTH && strcmp(name, "pass") == 0; p++) {
        s.pass = p;
        if (strcmp(value, passes[p]) == 0) return true;
    }
    for (int i = 0; i < LENGTH(workloads) && strcmp(name, "op") == 0; i++)
        if (strcmp(value, (chosen = workloads[i])->name) == 0) return true;
    return read_number(name, value);
}

/* "A" or "A/B", then the separator. */
static bool read_sizes(char **text, int *a, int *b, char separator) {
    const long first = strtol(*text, text, 10);
    const long second = **text == '/' ? strtol(*text + 1, text, 10) : first;
    *b = (int)second;
    *a = (int)first;
    return first > 0 && first == *a && second > 0 && second == *b && *(*text)++ == separator;
}

static bool read_shape(char *text) {
    return read_sizes(&text, &s.samples, &s.samples, 'x') &&
           read_sizes(&text, &s.queries, &s.keys, 'x') &&
           read_sizes(&text, &s.heads, &s.kv_heads, 'x') &&
           read_sizes(&text, &s.head_size, &s.v_head_size, '\0');
}

int main(int argc, char **argv) {
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    bool ok = reset(), timed = false;
    for (int i = 1; i < argc; i++) {
        if (read_flag(argv[i])) {
            printf("%s%s", argv[i], i + 1 < argc && argv[i + 1][0] == '-' ? " " : "\n");
        } else if (read_shape(argv[i])) {
            s.device = !on_cpu && ak_cuda_device_count() > 0 && gpu_open() ? AK_CUDA : AK_CPU;
            printf("  %-24s ", argv[i]);
            ok &= report_time(chosen, &s);
            putchar('\n');
            timed = true;
        } else {
            printf("cannot use %s\n%s", argv[i], usage);
            return EXIT_FAILURE;
        }
    }
    if (!timed) printf("%s", usage);
    return ok && timed ? EXIT_SUCCESS : EXIT_FAILURE;
}
