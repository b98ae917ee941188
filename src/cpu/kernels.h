/* Every kernel. Each file isa/NAME.c compiles this text over its own vector header. */
#pragma once

#include "cpu/backward.h"
#include "cpu/decode.h"
#include "cpu/dispatch.h"
#include "cpu/forward.h"
#include "cpu/jagged/run.h"
#include "cpu/merge.h"
#include "cpu/window.h"

#define KERNELS                                                                                    \
    {                                                                                              \
        .isa = ISA, .attention = attention, .attention_backward = attention_backward,              \
        .decode = decode, .jagged = run_jagged, .merge = merge, .window = window_attention         \
    }
