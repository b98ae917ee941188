"""Where attnkit is known to be quicker, and the count of the calls that went each way."""

import functools
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from .. import _C, _private

OURS = "attnkit"
DTYPES = torch.float32, torch.float16, torch.bfloat16
REFUSED = "arguments that attnkit refuses"
DROPOUT = "dropout, without install(dropout=True)"
TOO_WIDE = f"a head size over {_C.AK_MAX_HEAD_SIZE}"

counts: defaultdict[str, int] = defaultdict(int)


def call_counts() -> dict[str, int]:
    """The calls since `install`: under "attnkit" those that it ran, and the rest by their reason.

    A compiled `scaled_dot_product_attention` counts each time that it is traced, not run.
    """
    return dict(counts)


@functools.cache
def _cpu_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


@functools.cache
def why_not_on(gpu: int, dtype: torch.dtype) -> str | None:
    """`gpu` is a CUDA device's index, or -1 for the CPU."""
    name = str(dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        return name
    if gpu < 0:
        if not {"avx2", "fma"} <= _cpu_flags():
            return "a CPU without AVX2"
        amx = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(dtype)
        return f"{name} on a CPU with AMX" if amx in _cpu_flags() else None
    if not _C.cuda_version:
        return "a build of attnkit without GPU kernels"
    if torch.version.hip or torch.cuda.get_device_capability(gpu) != (9, 0):
        return "a GPU other than Hopper"
    return None


def why_not(query: Tensor) -> str | None:
    """What rules a call out, whichever function it came through."""
    if not _private.is_flash_enabled():
        return "sdpa_kernel turned flash attention off"
    if query.is_cuda:
        return why_not_on(query.get_device(), query.dtype)
    return why_not_on(-1, query.dtype) if query.is_cpu else "another device"
