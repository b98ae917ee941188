"""llama.cpp's attention for one query, through ggml's CPU back end on the loader's path."""

import ctypes
import ctypes.util
import weakref
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .row import Contender

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}  # enum ggml_type


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# Each function's result, then its arguments.
SIGNATURES: dict[str, list[Any]] = {
    "init": [c_void_p, _InitParams],
    "free": [None, c_void_p],
    "new_tensor_4d": [c_void_p, c_void_p, c_int, *[c_int64] * 4],
    "get_data": [c_void_p, c_void_p],
    "flash_attn_ext": [c_void_p, *[c_void_p] * 5, *[c_float] * 3],
    "mul_mat": [c_void_p, *[c_void_p] * 3],
    "soft_max_ext": [c_void_p, *[c_void_p] * 3, c_float, c_float],
    "new_graph": [c_void_p, c_void_p],
    "build_forward_expand": [None, c_void_p, c_void_p],
    "backend_cpu_init": [c_void_p],
    "backend_cpu_set_n_threads": [None, c_void_p, c_int],
    "backend_alloc_ctx_tensors": [c_void_p, c_void_p, c_void_p],
    "backend_graph_compute": [c_int, c_void_p, c_void_p],
    "backend_buffer_free": [None, c_void_p],
}


@cache
def _installed() -> str | None:
    return ctypes.util.find_library("ggml-cpu")


@cache
def _load() -> tuple[ctypes.CDLL, int]:
    """The library and its back end."""
    lib = ctypes.CDLL(_installed())
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(lib, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and not lib.ggml_cpu_has_avx2():
        raise RuntimeError("this ggml is built without AVX2, so its time would be unfair")
    return lib, lib.ggml_backend_cpu_init()


class _Graph:
    """Attention over copies of the inputs, in ggml's own memory."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, flash: bool, dtype: torch.dtype) -> None:
        lib, backend = _load()
        lib.ggml_backend_cpu_set_n_threads(backend, torch.get_num_threads())
        context = lib.ggml_init(_InitParams(1 << 20, None, True))
        weakref.finalize(self, lib.ggml_free, context)
        samples, kv_heads, _length, size = k.shape
        if flash:
            inputs = [q.transpose(1, 2).float(), k.to(dtype), v.to(dtype)]
        else:  # llama.cpp keeps v transposed for this path. Groups are folded, as for sdpa.
            inputs = [q.view(samples, kv_heads, -1, size).float(), k.to(dtype), v.mT.to(dtype)]
        nodes = [lib.ggml_new_tensor_4d(context, TYPES[x.dtype], *x.shape[::-1]) for x in inputs]
        if flash:
            out = lib.ggml_flash_attn_ext(context, *nodes, None, size**-0.5, 0, 0)
        else:
            scores = lib.ggml_mul_mat(context, nodes[1], nodes[0])
            weights = lib.ggml_soft_max_ext(context, scores, None, size**-0.5, 0)
            out = lib.ggml_mul_mat(context, nodes[2], weights)
        graph = lib.ggml_new_graph(context)
        lib.ggml_build_forward_expand(graph, out)
        buffer = lib.ggml_backend_alloc_ctx_tensors(context, backend)
        if not buffer:
            raise MemoryError("ggml could not allocate the caches")
        weakref.finalize(self, lib.ggml_backend_buffer_free, buffer)

        def view(node: int, like: Tensor) -> Tensor:
            memory = (ctypes.c_char * like.nbytes).from_address(lib.ggml_get_data(node))
            return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)

        for node, x in zip(nodes, inputs, strict=True):
            view(node, x).copy_(x)
        self._out = view(out, q.float())
        self._compute = partial(lib.ggml_backend_graph_compute, backend, graph)

    def run(self) -> Tensor:
        if status := self._compute():
            raise RuntimeError(f"ggml's status is {status}")
        return self._out.clone()  # the view must not outlive the graph


def _contender(flash: bool, dtype: torch.dtype) -> Contender:
    return Contender(_Graph.run, prepare=lambda q, k, v: [_Graph(q, k, v, flash, dtype)])


def contenders(dtype: torch.dtype) -> dict[str, Contender]:
    """With and without flash attention, on caches of `dtype`. q and the result are float32."""
    if not _installed():
        return {}
    found = {"ggml": _contender(True, dtype), "ggml_unfused": _contender(False, dtype)}
    if dtype == torch.bfloat16:  # llama.cpp's default cache is as large, and has other kernels
        found["ggml_f16"] = _contender(True, torch.float16)
        found["ggml_f16_unfused"] = _contender(False, torch.float16)
    return found
