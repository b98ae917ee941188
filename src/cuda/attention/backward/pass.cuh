// What the passes of sm80.cu and sm90.cu share. The build defines PASS as a backward_pass, and
// sm80_fused.cu builds on PASS_KV.
//
// The pass for dQ keeps a tile of (Q, dO) resident and streams blocks of (K, V). The passes for dK
// and dV keep (K, V) and stream (Q, dO), so their scores come out transposed. One text serves both,
// with resident[0], resident[1], streamed[0] and streamed[1] for the four matrices:
//
//     S = resident[0] streamed[0]^T     P = exp(scale S - lse)    dV += P streamed[1]
//     dP = resident[1] streamed[1]^T    dS = P * (dP - delta)     dQ or dK += dS streamed[0]
//
// A tile's gradients stay in registers and have one writer, so the result is deterministic. Every
// pass recomputes S, which makes seven GEMMs in all, or eight if dK and dV have a pass each.
#pragma once

#include "cuda/attention/backward/softmax_backward.cuh"
#include "cuda/attention/backward/tile.cuh"

CONSTEXPR bool uses_ds(backward_pass pass) { return pass != PASS_V; }
CONSTEXPR bool makes_dv(backward_pass pass) { return pass == PASS_KV || pass == PASS_V; }
CONSTEXPR Wanted wanted_by(backward_pass pass) {
    return uses_ds(pass) ? PRODUCT_GRADIENTS : WEIGHTS_ONLY;
}

constexpr bool OVER_KEYS = PASS != PASS_Q; // keys are resident
constexpr bool USES_DS = uses_ds(PASS), MAKES_DV = makes_dv(PASS);
