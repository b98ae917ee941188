"""One decode step that fills a cache, through each drop-in.

attnkit, FlashAttention-3 and ft_attention rotate and append. PyTorch's back ends and ggml only
read: they get a rotated query and a cache that already has the new token.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnkit

from . import cache_rows
from .row import OURS, Contender, Row

HEADS, HEAD_SIZE = 32, 128


class Shape(NamedTuple):
    samples: int
    kv_heads: int
    length: int


class Step(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor  # (B, L, Hk, D / x, x), which tells it from v_cache
    v_cache: Tensor
    lengths: Tensor
    cos: Tensor
    sin: Tensor
    rotated_q: Tensor


SHAPES = {
    "cuda": [
        *(Shape(b, 32, n) for b, n in [(1, 512), (1, 4096), (1, 16384), (8, 2048), (64, 1024)]),
        *(Shape(1, 8, n) for n in (1024, 4096, 65536)),
        *(Shape(b, 8, n) for b, n in [(16, 4096), (128, 2048), (256, 128)]),
    ],
    "cpu": [Shape(1, 8, 4096), Shape(1, 32, 4096)],
}


def _make_step(shape: Shape, device: str, dtype: torch.dtype) -> list[Tensor]:
    samples, kv_heads, length = shape
    normal = partial(torch.randn, device=device, dtype=dtype)
    q, k, v = (normal(samples, 1, heads, HEAD_SIZE) for heads in (HEADS, kv_heads, kv_heads))
    k_cache, v_cache = normal(2, samples, length, kv_heads, HEAD_SIZE)
    rates = 10000 ** -(torch.arange(0, HEAD_SIZE, 2, device=device).double() / HEAD_SIZE)
    angles = torch.arange(length, device=device)[:, None] * rates
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def rotated(x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * cos[-1] - b * sin[-1], a * sin[-1] + b * cos[-1]], -1).to(dtype)

    k_cache[:, -1:], v_cache[:, -1:] = rotated(k), v
    k_cache = k_cache.unflatten(3, (-1, 16 // dtype.itemsize))
    lengths = torch.full((samples,), length - 1, device=device, dtype=torch.int32)
    return list(Step(q, k, v, k_cache, v_cache, lengths, cos, sin, rotated(q)))


def _contender(run: Callable[[Step], Tensor], arrange: Callable[[Tensor], Tensor]) -> Contender:
    """`arrange` gives a cache the layout that the contender likes."""

    def arrange_caches(x: Tensor) -> Tensor:
        return arrange(x) if x.dim() >= 4 and x.shape[1] > 1 else x

    return Contender(lambda *tensors: run(Step(*tensors)), arrange_caches)


def _with_kvcache(function: Callable[..., Tensor]) -> Contender:
    def run(s: Step) -> Tensor:
        return function(
            s.q, s.k_cache, s.v_cache, s.k, s.v, rotary_cos=s.cos, rotary_sin=s.sin,
            cache_seqlens=s.lengths, rotary_interleaved=False,
        )  # fmt: skip

    return _contender(run, lambda x: x.flatten(3))


def _single_query(function: Callable[..., Tensor]) -> Contender:
    def run(s: Step) -> Tensor:
        tokens = s.q[:, 0], s.k[:, 0], s.v[:, 0]
        timestep, tables = len(s.cos) - 1, (s.cos[-1], s.sin[-1])
        return function(*tokens, s.k_cache, s.v_cache, s.lengths, *tables, None, timestep)[:, None]

    return _contender(run, lambda x: x.movedim(1, -2).contiguous())


def _cudnn(s: Step) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        q = s.rotated_q.transpose(1, 2)
        out = scaled_dot_product_attention(q, s.k_cache, s.v_cache, enable_gqa=True)
    return out.transpose(1, 2)


def _read_only(peer: Contender) -> Contender:
    def prepare(*tensors: Tensor) -> Sequence[Any]:
        s = Step(*tensors)
        caches = (x.flatten(3).transpose(1, 2).contiguous() for x in (s.k_cache, s.v_cache))
        return peer.prepare(s.rotated_q, *caches)

    return replace(peer, prepare=prepare)


def _peers(shape: Shape, device: str, dtype: torch.dtype) -> dict[str, Contender]:
    if device == "cpu":
        return {name: _read_only(peer) for name, peer in cache_rows.peers(dtype).items()}
    found = {"cudnn": _contender(_cudnn, lambda x: x.flatten(3).transpose(1, 2))}
    with contextlib.suppress(ModuleNotFoundError):
        from flash_attn_interface import flash_attn_with_kvcache

        found["fa3"] = _with_kvcache(flash_attn_with_kvcache)
    with contextlib.suppress(ModuleNotFoundError):
        from ft_attention import single_query_attention

        if shape.kv_heads == HEADS:
            found["ft"] = _single_query(single_query_attention)
    return found


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    drop_ins = {
        "decode": _with_kvcache(attnkit.flash_attn.flash_attn_with_kvcache),
        "decode_ft": _single_query(attnkit.ft_attention.single_query_attention),
    }
    for group, ours in drop_ins.items():
        for shape in SHAPES[device]:
            name = f"B{shape.samples} H{HEADS}/{shape.kv_heads} L{shape.length} D{HEAD_SIZE}"
            flops = 4 * shape.samples * HEADS * shape.length * HEAD_SIZE
            contenders = {OURS: ours, **_peers(shape, device, dtype)}
            make_inputs = partial(_make_step, shape, device, dtype)
            row = Row(group, name, dtype, make_inputs, contenders, {"forward": flops})
            if device == "cpu":
                caches = 2 * shape.samples * shape.kv_heads
                fill = caches / (caches + 1)  # cos and sin are as large as one head, and unread
                row = replace(row, fill=fill, cold=True)
            yield row
