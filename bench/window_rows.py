"""2D window attention: the rows and the peers."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from attnkit.natten import na2d

from .row import OURS, Contender, Row


class Shape(NamedTuple):
    samples: int
    heads: int
    side: int
    head_size: int
    radius: int

    def __str__(self) -> str:
        return "B{0} H{1} {2}x{2} D{3} r{4}".format(*self)


SHAPES = {
    "cuda": [
        Shape(8, 8, 64, 64, 4),
        Shape(4, 8, 128, 32, 4),
        Shape(8, 8, 64, 64, 8),
        Shape(2, 8, 128, 128, 12),
    ],
    "cpu": [Shape(1, 8, 64, 64, 4)],
}


def _rule(shape: Shape) -> Callable[..., Tensor]:
    side, radius = shape.side, shape.radius

    def sees(_sample: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        rows, columns = query // side - key // side, query % side - key % side
        return (rows.abs() <= radius) & (columns.abs() <= radius)

    return sees


def _flex(shape: Shape, device: str) -> Contender:
    torch._dynamo.config.recompile_limit = 64  # each row and pass compiles the same function
    compiled = torch.compile(flex_attention, dynamic=False)

    @cache
    def mask() -> BlockMask:
        return create_block_mask(_rule(shape), None, None, shape.side**2, shape.side**2, device)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = compiled(q, k, v, block_mask=mask())
        return out

    return Contender(run)


def _masked_sdpa(shape: Shape) -> Contender:
    @cache
    def mask() -> Tensor:
        tokens = torch.arange(shape.side**2)
        return _rule(shape)(None, None, tokens[:, None], tokens)

    return Contender(lambda q, k, v: scaled_dot_product_attention(q, k, v, mask()))


def row(shape: Shape, device: str, dtype: torch.dtype) -> Row:
    samples, heads, side, size, radius = shape
    dims = torch.full((samples, 4), side, dtype=torch.int32, device=device)
    arguments: dict[str, Any] = {
        "r": radius,
        "dims": dims,
        "max_tiles": (side // 8) * (side // (8 if radius % 8 else 16)),
    }
    found = {OURS: Contender(partial(attnkit.packed_window_attention, **arguments))}
    found["flex"] = _flex(shape, device)
    if device == "cpu":
        found["sdpa"] = _masked_sdpa(shape)
    elif dtype == torch.bfloat16:  # the packed kernel casts the others to it
        with contextlib.suppress(ModuleNotFoundError):
            from window_attention import packed_window_attention

            found["packed"] = Contender(partial(packed_window_attention, **arguments))

    def make_inputs() -> list[Tensor]:
        return [
            torch.randn(samples, heads, side**2, size, device=device, dtype=dtype) for _ in "qkv"
        ]

    pairs = sum(min(i + radius + 1, side) - max(i - radius, 0) for i in range(side)) ** 2
    flops = 4 * samples * heads * pairs * size
    passes = {"forward": flops, "training": 3.5 * flops}
    return Row("window", str(shape), dtype, make_inputs, found, passes)


def natten_row(shape: Shape, dtype: torch.dtype) -> Row:
    """NATTEN's windows shift at the border, so every query sees as many keys."""
    samples, heads, side, size, radius = shape
    width = 2 * radius + 1
    calls: dict[str, Callable[..., Any]] = {OURS: na2d}
    with contextlib.suppress(ModuleNotFoundError):
        import natten

        calls["natten"] = natten.na2d
        # Its older kernels permute no tokens, which can win on small windows.
        calls["cutlass-fna"] = partial(natten.na2d, backend="cutlass-fna")
    found = {name: Contender(partial(call, kernel_size=width)) for name, call in calls.items()}

    def make_inputs() -> list[Tensor]:
        return [
            torch.randn(samples, side, side, heads, size, device="cuda", dtype=dtype) for _ in "qkv"
        ]

    flops = 4 * samples * heads * (side * width) ** 2 * size
    passes = {"forward": flops, "training": 3.5 * flops}
    return Row("natten", str(shape), dtype, make_inputs, found, passes)


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    for shape in SHAPES[device]:
        yield row(shape, device, dtype)
    if device == "cuda":
        for shape in SHAPES[device]:
            yield natten_row(shape, dtype)
