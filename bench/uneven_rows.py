"""Causal varlen batches whose mean length says little about their sequences."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import attnkit

from .row import OURS, Contender, Row

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
BATCHES = {  # each sequence's queries and keys
    "4 x 8192 and 508 empty": [(8192, 8192)] * 4 + [(0, 0)] * 508,
    "16384 and 200 x 40": [(16384, 16384)] + [(40, 40)] * 200,
    "64 x (1 over 4096)": [(1, 4096)] * 64,
    "48 x (1 over 2048) and 1024": [(1, 2048)] * 48 + [(1024, 1024)],
}


def _make_inputs(queries: int, keys: int, dtype: torch.dtype) -> list[Tensor]:
    sizes = (queries, HEADS), (keys, KV_HEADS), (keys, KV_HEADS)
    return [torch.randn(*size, HEAD_SIZE, device="cuda", dtype=dtype) for size in sizes]


def _contenders(queries: tuple[int, ...], keys: tuple[int, ...]) -> dict[str, Contender]:
    offsets = [torch.tensor([0, *accumulate(x)], device="cuda").int() for x in (queries, keys)]
    layout = *offsets, max(queries), max(keys)

    def fa2(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *layout, 0.0, True, False)[0]
        return out

    def causal(function: Callable[..., Tensor]) -> Contender:
        return Contender(lambda *qkv: function(*qkv, *layout, causal=True))

    found = {OURS: causal(attnkit.flash_attn.flash_attn_varlen_func), "fa2": Contender(fa2)}
    with contextlib.suppress(ModuleNotFoundError):
        from flash_attn_interface import flash_attn_varlen_func

        found["fa3"] = causal(flash_attn_varlen_func)
    return found


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    if device == "cpu" or dtype == torch.float32:
        return
    for name, sequences in BATCHES.items():
        queries, keys = zip(*sequences, strict=True)
        flops = 4 * HEADS * HEAD_SIZE * sum(m * n - m * (m - 1) // 2 for m, n in sequences)
        passes = {"forward": flops} | ({"training": 3.5 * flops} if queries == keys else {})
        make_inputs = partial(_make_inputs, sum(queries), sum(keys), dtype)
        yield Row("uneven", name, dtype, make_inputs, _contenders(queries, keys), passes)
