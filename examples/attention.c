/* Causal attention on the CPU. With q and k at zero, each query averages the values it sees. */
#include <stdio.h>
#include <stdlib.h>

#include "attnkit.h"

enum { SAMPLES = 1, TOKENS = 4, HEADS = 2, HEAD_SIZE = 8 };
typedef float tokens[SAMPLES][TOKENS][HEADS][HEAD_SIZE];

int main(void) {
    static tokens q, k, v, out;
    for (int token = 0; token < TOKENS; token++) v[0][token][0][0] = (float)token;

    const int64_t shape[] = {SAMPLES, TOKENS, HEADS, HEAD_SIZE};
    const ak_attention_args args = {
        .size = sizeof args,
        .q = ak_contiguous(q, AK_F32, 4, shape),
        .k = ak_contiguous(k, AK_F32, 4, shape),
        .v = ak_contiguous(v, AK_F32, 4, shape),
        .out = ak_contiguous(out, AK_F32, 4, shape),
        .causal = true,
    };

    /* On a GPU, give AK_CUDA and a stream, and allocate the tensors and the workspace there. */
    ak_context context = {.device = AK_CPU};
    ak_status status = ak_attention_workspace(&args, &context, &context.workspace_bytes);
    context.workspace = malloc(context.workspace_bytes);
    if (status == AK_OK) status = ak_attention(&args, &context);
    free(context.workspace);
    if (status != AK_OK) {
        (void)fprintf(stderr, "%s\n", ak_last_error());
        return EXIT_FAILURE;
    }

    printf("%s:", ak_last_kernel());
    for (int token = 0; token < TOKENS; token++) printf(" %g", out[0][token][0][0]);
    putchar('\n'); /* 0 0.5 1 1.5 */
    return EXIT_SUCCESS;
}
