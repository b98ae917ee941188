"""The least time that a row can take: its products or its bytes, at rates measured on the device.

On the GPU they are a large product's rate and a large copy's. On the CPU they are the cores' peak
rate of float32 FMAs or, where those are quicker, bf16 dot products, and the rate of reading memory.
"""

import ctypes
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch


def _gpu_seconds(run: Callable[[], object]) -> float:
    best = float("inf")
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(4):
            run()
        torch.cuda.synchronize()
        best = min(best, (time.perf_counter() - start) / 4)
    return best


@cache
def _gpu_flop_rate(dtype: torch.dtype) -> float:
    if dtype == torch.float32:
        return _gpu_flop_rate(torch.bfloat16) / 2  # TF32; full accuracy takes three products
    size = 8192
    a, b, product = torch.randn(3, size, size, device="cuda", dtype=dtype)
    return 2.0 * size * size * size / _gpu_seconds(lambda: torch.mm(a, b, out=product))


@cache
def _gpu_byte_rate() -> float:
    source, target = torch.ones(2, 1 << 28, device="cuda")
    return 2 * int(source.nbytes) / _gpu_seconds(lambda: target.copy_(source))


@cache
def cpu_cache_bytes() -> int:
    """The size of all the L3s, or a guess where the system does not tell."""
    sizes = {
        (path.parent / "shared_cpu_list").read_text(): int(path.read_text().strip("K\n")) << 10
        for path in Path("/sys/devices/system/cpu").glob("cpu*/cache/index3/size")
    }
    return sum(sizes.values()) or 32 << 20


def cpu_cold_bytes() -> int:
    """So much that a loop over it comes from memory. An L3 keeps part of a loop twice its size."""
    return 8 * cpu_cache_bytes()


def _compile_loops() -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    if platform.machine() == "x86_64":
        flags.append("-mprefer-vector-width=512")  # or clang splits AVX-512's vectors in two
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        loops = ctypes.CDLL(library)
    loops.multiply_add.restype = loops.read_memory.restype = ctypes.c_int64
    return loops


def _best_rate(run: Callable[[], int]) -> float:
    """The best of many short runs, so that some are undisturbed."""
    best, end = 0.0, time.perf_counter() + 0.5
    while (start := time.perf_counter()) < end:
        work = run()
        best = max(best, work / (time.perf_counter() - start))
    return best


@cache
def cpu_rates(dtype: torch.dtype) -> tuple[float, float]:
    """FLOP/s and bytes/s on torch's threads. Both are infinite without a C compiler."""
    try:
        loops = _compile_loops()
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"the CPU's limits are not measured: {error}", file=sys.stderr)
        return float("inf"), float("inf")
    threads, data = torch.get_num_threads(), torch.ones(cpu_cold_bytes(), dtype=torch.uint8)
    memory = ctypes.c_void_p(data.data_ptr()), ctypes.c_int64(data.nbytes)
    reads = [partial(loops.read_memory, threads, *memory, streams) for streams in (1, 2, 4, 8)]
    multiply = partial(loops.multiply_add, threads, ctypes.c_int64(1 << 19))
    products = [partial(multiply, bf16) for bf16 in {False, dtype == torch.bfloat16}]
    return max(map(_best_rate, products)), max(map(_best_rate, reads))


def floor(flops: float, moved_bytes: float, device: str, dtype: torch.dtype) -> float:
    on_gpu = device == "cuda"
    flop_rate, byte_rate = (_gpu_flop_rate(dtype), _gpu_byte_rate()) if on_gpu else cpu_rates(dtype)
    return max(flops / flop_rate, moved_bytes / byte_rate)
