"""One query over a long cache on the CPU, with no rotation or append.

The peers always get their best layout, (B, Hk, L, D). So does attnkit in `grouped_decode`, since
it is transformers' layout, while `decode_layouts` gives attnkit the others. In `decode_8_bit` the
peers get the dequantised caches.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnkit

from . import ggml_peers
from .row import OURS, Contender, Row

PAGE = 16

Arguments = tuple[Tensor, Tensor, Tensor, dict[str, Any]]  # q, both caches, and decode's options


class Shape(NamedTuple):
    samples: int
    heads: int
    kv_heads: int
    length: int
    head_size: int

    def __str__(self) -> str:
        return "B{} H{}/{} L{} D{}".format(*self)


SHAPES = [
    Shape(1, 32, 8, 16384, 128),  # Llama 3 8B
    Shape(1, 9, 3, 32768, 64),  # SmolLM2 135M
    Shape(1, 28, 4, 32768, 128),  # Qwen2.5 7B
    Shape(1, 14, 2, 32768, 64),  # Qwen2.5 0.5B
    Shape(1, 40, 8, 16384, 128),  # Qwen3 14B
    Shape(8, 12, 2, 8192, 128),  # Qwen2.5 1.5B
]


def _make_inputs(shape: Shape, dtype: torch.dtype) -> list[Tensor]:
    samples, heads, kv_heads, length, size = shape
    q = torch.randn(samples, 1, heads, size, dtype=dtype)
    return [q, *torch.randn(2, samples, kv_heads, length, size, dtype=dtype)]


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> Arguments:
    return q, k.transpose(1, 2), v.transpose(1, 2), {"lengths": k.shape[2]}


def _tokens_first(q: Tensor, k: Tensor, v: Tensor) -> Arguments:
    q, k, v, options = _heads_first(q, k, v)
    return q, k.contiguous(), v.contiguous(), options


def _paged(q: Tensor, k: Tensor, v: Tensor) -> Arguments:
    q, k, v, options = _tokens_first(q, k, v)
    table = torch.randperm(len(k) * k.shape[1] // PAGE)
    k, v = (x.view(-1, PAGE, *x.shape[2:])[table.argsort()] for x in (k, v))
    return q, k, v, options | {"page_table": table.int().view(len(q), -1)}


def _paged_in_one_row(q: Tensor, k: Tensor, v: Tensor) -> Arguments:
    """vLLM's (N, P, Hk, 2 * D)."""
    q, k, v, options = _paged(q, k, v)
    k, v = torch.cat([k, v], -1).chunk(2, -1)
    return q, k, v, options


LAYOUTS = {"BLHD": _tokens_first, f"page{PAGE}": _paged, f"page{PAGE} KV": _paged_in_one_row}


def _ours(layout: Callable[..., Arguments]) -> Contender:
    return Contender(lambda q, k, v, options: attnkit.decode(q, k, v, **options), prepare=layout)


def _sdpa_folded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A group's heads become queries, which is several times faster than enable_gqa."""
    groups = q.view(len(q), k.shape[1], -1, q.shape[-1])
    return scaled_dot_product_attention(groups, k, v).reshape(q.shape)


def peers(dtype: torch.dtype) -> dict[str, Contender]:
    """Each takes q as (B, 1, H, D), and contiguous caches as (B, Hk, L, D)."""
    return {"sdpa": Contender(_sdpa_folded), **ggml_peers.contenders(dtype)}


def _row(group: str, name: str, shape: Shape, dtype: torch.dtype, ours: Contender) -> Row:
    flops = {"forward": 4 * shape.samples * shape.heads * shape.length * shape.head_size}
    make_inputs, found = partial(_make_inputs, shape, dtype), {OURS: ours, **peers(dtype)}
    return Row(group, name, dtype, make_inputs, found, flops, cold=True)


def _e4m3(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return (x / scale).to(torch.float8_e4m3fn), scale


def _int8_by_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).round().to(torch.int8), scale


FORMATS = {"e4m3": _e4m3, "int8 by token": _int8_by_token}


def _with_scales(q: Tensor, k: Tensor, k_scale: Tensor, v: Tensor, v_scale: Tensor) -> Arguments:
    q, k, v, options = _heads_first(q, k, v)
    k_scale, v_scale = (x.transpose(1, 2) if x.dim() else x for x in (k_scale, v_scale))
    return q, k, v, options | {"k_scale": k_scale, "v_scale": v_scale}


def _dequantised(peer: Contender) -> Contender:
    def prepare(q: Tensor, k: Tensor, k_scale: Tensor, v: Tensor, v_scale: Tensor) -> Sequence[Any]:
        caches = (x.float() * scale[..., None] for x, scale in [(k, k_scale), (v, v_scale)])
        return peer.prepare(q, *(x.to(q.dtype) for x in caches))

    return replace(peer, prepare=prepare)


def _8_bit_row(shape: Shape, form: str, dtype: torch.dtype) -> Row:
    def make_inputs() -> list[Tensor]:
        q, k, v = _make_inputs(shape, torch.float32)
        return [q.to(dtype), *FORMATS[form](k), *FORMATS[form](v)]

    row = _row("decode_8_bit", f"{shape} {form}", shape, dtype, _ours(_with_scales))
    found = row.contenders | {name: _dequantised(peer) for name, peer in peers(dtype).items()}
    return replace(row, make_inputs=make_inputs, contenders=found)


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    if device != "cpu":
        return
    for shape in SHAPES:
        yield _row("grouped_decode", str(shape), shape, dtype, _ours(_heads_first))
    for shape in SHAPES[:2]:
        for name, layout in LAYOUTS.items():
            yield _row("decode_layouts", f"{shape} {name}", shape, dtype, _ours(layout))
        for form in FORMATS:
            yield _8_bit_row(shape, form, dtype)
