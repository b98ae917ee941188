"""The least time that a row can take: its products at a large product's rate, or its bytes at a
large copy's. Both rates are measured on the device."""

import time
from collections.abc import Callable
from functools import cache

import torch


def _seconds(run: Callable[[], object], device: str) -> float:
    best = float("inf")
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(4):
            run()
        if device == "cuda":
            torch.cuda.synchronize()
        best = min(best, (time.perf_counter() - start) / 4)
    return best


@cache
def flop_rate(device: str, dtype: torch.dtype) -> float:
    if device == "cuda" and dtype == torch.float32:
        return flop_rate(device, torch.bfloat16) / 2  # TF32; full accuracy takes three products
    size, dtype = (8192, dtype) if device == "cuda" else (1024, torch.float32)
    a, b, product = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2.0 * size * size * size / _seconds(lambda: torch.mm(a, b, out=product), device)


@cache
def byte_rate(device: str) -> float:
    source, target = torch.ones(2, 1 << (28 if device == "cuda" else 25), device=device)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device)


def floor(flops: float, moved_bytes: float, device: str, dtype: torch.dtype) -> float:
    return max(flops / flop_rate(device, dtype), moved_bytes / byte_rate(device))
