/* A decode loop with a paged cache, on the CPU. Two sequences take pages from one pool as they
 * grow. With q at zero, each step averages the values so far. */
#include <stdio.h>
#include <stdlib.h>

#include "attnkit.h"

enum { SAMPLES = 2, HEADS = 4, KV_HEADS = 2, HEAD_SIZE = 8 };
enum { PAGE_SIZE = 2, MOST_PAGES = 3, PAGES = SAMPLES * MOST_PAGES };

int main(void) {
    static float q[SAMPLES][HEADS][HEAD_SIZE], out[SAMPLES][HEADS][HEAD_SIZE];
    static float k[SAMPLES][KV_HEADS][HEAD_SIZE], v[SAMPLES][KV_HEADS][HEAD_SIZE];
    static float caches[2][PAGES][PAGE_SIZE][KV_HEADS][HEAD_SIZE];
    static int32_t page_table[SAMPLES][MOST_PAGES], lengths[SAMPLES];

    const int64_t q_shape[] = {SAMPLES, 1, HEADS, HEAD_SIZE};
    const int64_t k_shape[] = {SAMPLES, 1, KV_HEADS, HEAD_SIZE};
    const int64_t cache_shape[] = {PAGES, PAGE_SIZE, KV_HEADS, HEAD_SIZE};
    const ak_decode_args args = {
        .size = sizeof args,
        .q = ak_contiguous(q, AK_F32, 4, q_shape),
        .k = ak_contiguous(k, AK_F32, 4, k_shape),
        .v = ak_contiguous(v, AK_F32, 4, k_shape),
        .out = ak_contiguous(out, AK_F32, 4, q_shape),
        .k_cache = ak_contiguous(caches[0], AK_F32, 4, cache_shape),
        .v_cache = ak_contiguous(caches[1], AK_F32, 4, cache_shape),
        .page_table = ak_contiguous(page_table, AK_I32, 2, (int64_t[]){SAMPLES, MOST_PAGES}),
        .lengths = ak_contiguous(lengths, AK_I32, 1, (int64_t[]){SAMPLES}),
        .rotary_size = AK_SET(HEAD_SIZE),
    };

    /* The workspace does not depend on the lengths, so one serves every step. On a GPU, so does one
     * captured graph. */
    ak_context context = {.device = AK_CPU};
    ak_status status = ak_decode_workspace(&args, &context, &context.workspace_bytes);
    if (context.workspace_bytes) context.workspace = malloc(context.workspace_bytes);

    int next_page = 0;
    for (int step = 0; step < MOST_PAGES * PAGE_SIZE && status == AK_OK; step++) {
        for (int b = 0; b < SAMPLES; b++) {
            if (lengths[b] % PAGE_SIZE == 0) page_table[b][lengths[b] / PAGE_SIZE] = next_page++;
            v[b][0][0] = (float)(step * (b + 1));
        }
        status = ak_decode(&args, &context);
        for (int b = 0; b < SAMPLES; b++) lengths[b]++;
        printf("%g ", out[1][0][0]); /* 0 1 2 3 4 5 */
    }
    free(context.workspace);
    puts(status == AK_OK ? ak_last_kernel() : ak_last_error());
    return status == AK_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
