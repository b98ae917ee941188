"""Dense attention: the rows and the peers."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnkit

from .row import OURS, Contender, Row


class Shape(NamedTuple):
    samples: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    causal: bool

    def __str__(self) -> str:
        return "B{} N{} H{}/{} D{} ".format(*self) + ("causal" if self.causal else "full")


GROUPS = {
    "cuda": {
        "dense": [
            *(Shape(1, n, 16, 16, 128, True) for n in (2048, 4096, 8192, 16384, 32768)),
            Shape(2, 8192, 16, 16, 128, False),
            Shape(2, 8192, 32, 32, 64, True),
            Shape(2, 8192, 32, 32, 64, False),
            Shape(4, 4096, 32, 8, 128, True),
            Shape(2, 8192, 8, 8, 256, True),
        ],
        "fp32": [Shape(4, 2048, 16, 16, 64, False)],
        "short": [
            Shape(32, 512, 16, 16, 128, True),
            Shape(16, 1024, 12, 12, 64, True),
            Shape(128, 197, 12, 12, 64, False),
            Shape(512, 64, 8, 8, 32, False),
        ],
    },
    "cpu": {
        "causal": [Shape(1, n, 16, 16, d, True) for n in (512, 2048) for d in (64, 128)],
        "full": [Shape(1, 2048, 16, 16, d, False) for d in (64, 128)],
    },
}
TINY = Shape(1, 16, 1, 1, 64, False)
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _sdpa(shape: Shape, backend: SDPBackend | None = None) -> Contender:
    grouped = shape.heads != shape.kv_heads
    run = partial(scaled_dot_product_attention, is_causal=shape.causal, enable_gqa=grouped)

    def forced(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel([backend] if backend else []):
            return run(q, k, v)

    return Contender(run if backend is None else forced, lambda x: x.transpose(1, 2))


def contenders(shape: Shape, device: str, dtype: torch.dtype, eager: bool) -> dict[str, Contender]:
    found = {OURS: Contender(partial(attnkit.attention, causal=shape.causal))}
    if device == "cuda" and dtype != torch.float32:
        with contextlib.suppress(ModuleNotFoundError):
            from flash_attn_interface import flash_attn_func

            found["fa3"] = Contender(partial(flash_attn_func, causal=shape.causal))
    if device == "cpu" or eager:
        return found | {"sdpa": _sdpa(shape)}
    names = ["efficient"] if dtype == torch.float32 else list(BACKENDS)
    return found | {name: _sdpa(shape, BACKENDS[name]) for name in names}


def row(group: str, shape: Shape, device: str, dtype: torch.dtype, eager: bool = False) -> Row:
    samples, length, heads, kv_heads, size, causal = shape
    normal = partial(torch.randn, device=device, dtype=dtype)

    def make_inputs() -> list[Tensor]:
        counts = heads, kv_heads, kv_heads
        if device == "cpu":  # the layout that suits the peer
            return [normal(samples, count, length, size).transpose(1, 2) for count in counts]
        return [normal(samples, length, count, size) for count in counts]

    flops = 4 * samples * heads * length**2 * size / (2 if causal else 1)
    passes = {"forward": flops, "training": 3.5 * flops}
    peers = contenders(shape, device, dtype, eager)
    return Row(group, str(shape), dtype, make_inputs, peers, passes, eager)


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    for group, shapes in GROUPS[device].items():
        for shape in shapes:
            yield row(group, shape, device, torch.float32 if group == "fp32" else dtype)
    tiny = row("call", TINY, device, dtype, eager=True)
    tiny = replace(tiny, flops={"forward": tiny.flops["forward"]})
    yield tiny
    drop_ins = {
        "sdpa": replace(_sdpa(TINY), run=attnkit.scaled_dot_product_attention),
        "flash_attn": Contender(attnkit.flash_attn.flash_attn_func),
    }
    for name, ours in drop_ins.items():
        yield replace(tiny, name=f"{TINY}, as {name}", contenders=tiny.contenders | {OURS: ours})
