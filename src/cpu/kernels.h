/* Every kernel. Each file isa/NAME.c compiles this text over its own vector header. */
#pragma once

#include "cpu/attention/backward.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/merge.h"
#include "cpu/decode/decode.h"
#include "cpu/dispatch.h"
#include "cpu/jagged/jagged.h"
#include "cpu/window/window.h"

#define KERNELS                                                                                    \
    {                                                                                              \
        .isa = ISA, .attention = attention, .attention_backward = attention_backward,              \
        .decode = decode, .jagged = run_jagged, .merge = merge, .window = window_attention         \
    }
