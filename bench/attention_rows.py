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
    v_head_size: int | None = None

    def __str__(self) -> str:
        values = f"/{self.v_head_size}" if self.v_head_size else ""
        return "B{} N{} H{}/{} D{}".format(*self) + values + (" causal" if self.causal else " full")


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
        # For AK_KERNEL=sm80, or any GPU but Hopper.
        "portable": [
            Shape(1, 8192, 16, 16, 128, True),
            Shape(1, 4608, 24, 24, 128, False),
            Shape(4, 4096, 16, 16, 64, False),
            Shape(16, 1024, 12, 12, 64, True),
            Shape(2, 4096, 8, 8, 256, True),
            Shape(128, 197, 12, 12, 64, False),
        ],
        "wide": [Shape(1, 4096, 32, 32, 192, True, 128), Shape(2, 8192, 8, 8, 256, True)],
        "wider": [
            Shape(1, 16384, 1, 1, 512, False),  # an image VAE
            Shape(8, 6240, 1, 1, 384, False),  # a video VAE
            Shape(2, 4096, 16, 16, 512, True),  # Gemma 4's global layers
        ],
    },
    "cpu": {
        "causal": [Shape(1, n, 16, 16, d, True) for n in (512, 2048) for d in (64, 128)],
        "full": [Shape(1, 2048, 16, 16, d, False) for d in (64, 128)],
        "wide": [Shape(1, 1024, 8, 8, 192, True, 128), Shape(1, 1024, 8, 8, 256, True)],
        "wider": [
            Shape(1, 4096, 1, 1, 512, False),
            Shape(2, 1560, 1, 1, 384, False),
            Shape(1, 1024, 4, 4, 512, True),
        ],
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


def unfused(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False) -> Tensor:
    """Two products and a softmax, in the inputs' dtype."""
    scores = (q * scale) @ k.mT
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill_(hidden, -torch.inf)
    return scores.softmax(-1) @ v


def contenders(shape: Shape, device: str, dtype: torch.dtype, eager: bool) -> dict[str, Contender]:
    found = {OURS: Contender(partial(attnkit.attention, causal=shape.causal))}
    if device == "cuda" and dtype != torch.float32:
        with contextlib.suppress(ModuleNotFoundError):
            from flash_attn_interface import flash_attn_func

            found["fa3"] = Contender(partial(flash_attn_func, causal=shape.causal))
    if shape.head_size > 256:
        run = partial(unfused, scale=shape.head_size**-0.5, causal=shape.causal)
        found["unfused"] = Contender(run, lambda x: x.transpose(1, 2))
    if device == "cpu" or eager:
        return found | {"sdpa": _sdpa(shape)}
    names = ["efficient"] if dtype == torch.float32 else list(BACKENDS)
    return found | {name: _sdpa(shape, BACKENDS[name]) for name in names}


def row(group: str, shape: Shape, device: str, dtype: torch.dtype, eager: bool = False) -> Row:
    samples, length, heads, kv_heads, size, causal, v_size = shape
    v_size = v_size or size
    normal = partial(torch.randn, device=device, dtype=dtype)

    def make_inputs() -> list[Tensor]:
        sizes = (heads, size), (kv_heads, size), (kv_heads, v_size)
        if device == "cpu":  # the layout that suits the peer
            return [normal(samples, h, length, d).transpose(1, 2) for h, d in sizes]
        return [normal(samples, length, h, d) for h, d in sizes]

    pairs = samples * heads * length**2 / (2 if causal else 1)
    passes = {
        "forward": 2 * pairs * (size + v_size),
        "training": 2 * pairs * (4 * size + 3 * v_size),
    }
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
