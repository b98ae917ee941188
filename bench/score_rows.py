"""Changes of the scores: a learned bias, ALiBi, a softcap and dropout."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import attnkit

from .row import OURS, Contender, Row
from .score_peers import ALL_TILES, SMALL_TILES, additive, flex_peers, sdpa_peers


class Shape(NamedTuple):
    samples: int
    length: int
    heads: int
    head_size: int

    def __str__(self) -> str:
        return "B{} N{} H{} D{}".format(*self)


BIASES = {
    "cuda": [
        ("T5", Shape(16, 1024, 12, 64)),
        ("Swin", Shape(4096, 49, 3, 32)),
        ("Swin", Shape(4096, 64, 12, 32)),
        ("triangle", Shape(384, 384, 4, 32)),
    ],
    "cpu": [
        ("T5", Shape(2, 512, 12, 64)),
        ("Swin", Shape(256, 49, 3, 32)),
        ("triangle", Shape(128, 128, 4, 32)),
    ],
}
OPTIONS = {"cuda": Shape(4, 4096, 16, 128), "cpu": Shape(1, 1024, 8, 64)}
SOFTCAP, DROPOUT = 50.0, 0.1


def _passes(pairs: float, shape: Shape) -> dict[str, float]:
    flops = 4 * shape.samples * shape.heads * pairs * shape.head_size
    return {"forward": flops, "training": 3.5 * flops}


def _normal(shapes: list[Any], device: str, dtype: torch.dtype) -> list[Tensor]:
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


# ---- Biases ----


def _plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out: Tensor = (q @ k.mT * q.shape[3] ** -0.5 + bias).softmax(3) @ v
    return out.transpose(1, 2)


def _bias_row(name: str, shape: Shape, device: str, dtype: torch.dtype) -> Row:
    """The batch shares the bias. Triangle attention also has padded keys."""
    samples, length, heads, _ = shape
    padded = name == "triangle"
    used = length - length // 16 if padded else length
    keys = cache(lambda: (torch.arange(length, device=device) < used).repeat(samples, 1))
    mask = cache(lambda: keys()[:, None, None] if padded else None)
    hidden = cache(lambda: additive(keys()[:, None, None], dtype))

    @cache
    def block_mask() -> BlockMask | None:
        if not padded:
            return None
        seen = keys()
        return create_block_mask(lambda b, h, i, j: seen[b, j], samples, 1, length, length, device)

    def adding(bias: Tensor) -> Callable[..., Tensor]:
        return lambda score, b, h, i, j: score + bias[0, h, i, j]

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attnkit.attention(q, k, v, bias=bias, mask=mask())

    found = {OURS: Contender(ours)}
    # With all of its tiles, FlexAttention meets an illegal address at a length of 64.
    found |= flex_peers(device, block_mask, adding, SMALL_TILES if length == 64 else ALL_TILES)
    found |= sdpa_peers(device, lambda bias: bias + hidden() if padded else bias)
    if length <= 64:
        found["compiled"] = Contender(torch.compile(_plain, dynamic=False))
    inputs = partial(_normal, [shape] * 3 + [(1, heads, length, length)], device, dtype)
    return Row("biases", f"{name} {shape}", dtype, inputs, found, _passes(length * used, shape))


def _table_row(shape: Shape, device: str, dtype: torch.dtype) -> Row:
    """T5's bias as a table by distance. SDPA's time includes expanding it."""
    _, length, heads, _ = shape

    def adding(table: Tensor) -> Callable[..., Tensor]:
        return lambda score, b, h, i, j: score + table[h, j - i + length - 1]

    def expanded(table: Tensor) -> Tensor:
        return table.unfold(1, length, 1).flip(1).contiguous()[None]

    def ours(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        return attnkit.attention(q, k, v, bias=table, bias_by_distance=True)

    found = {OURS: Contender(ours)} | flex_peers(device, score_mod=adding)
    found |= sdpa_peers(device, expanded)
    inputs = partial(_normal, [shape] * 3 + [(heads, 2 * length - 1)], device, dtype)
    return Row("biases", f"T5 table {shape}", dtype, inputs, found, _passes(length**2, shape))


# ---- Options ----


@cache
def _hardware_tanh() -> Any:
    """tanh as one instruction, which makes FlexAttention's softcap quicker."""
    from torch._inductor import lowering, virtualized

    schema = "(Tensor x) -> Tensor"
    op = torch.library.custom_op("bench::tanh", lambda x: x.tanh(), mutates_args=(), schema=schema)
    op.register_fake(torch.empty_like)
    ops: Any = virtualized.ops
    lowering.register_lowering(torch.ops.bench.tanh)(
        lowering.make_pointwise(
            lambda x: ops.inline_asm_elementwise(x, asm="tanh.approx.f32 $0, $1;")
        )
    )

    class Tanh(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x: Tensor) -> Any:
            return torch.ops.bench.tanh(x)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Any:
            (y,) = ctx.saved_tensors
            return grad * (1 - y * y)

    return Tanh.apply


def _option_rows(shape: Shape, device: str, dtype: torch.dtype) -> Iterator[Row]:
    _, length, heads, _ = shape
    ours = partial(attnkit.attention, causal=True)
    slopes = cache(lambda: torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads))
    causal = cache(
        lambda: create_block_mask(lambda b, h, i, j: j <= i, 1, 1, length, length, device)
    )

    def row(name: str, run: Callable[..., Any], peers: dict[str, Contender], **more: Any) -> Row:
        inputs, found = partial(_normal, [shape] * 3, device, dtype), {OURS: Contender(run)} | peers
        flops = _passes(length * (length + 1) / 2, shape)
        return Row("options", f"{name} {shape} causal", dtype, inputs, found, flops, **more)

    def sloping() -> Callable[..., Tensor]:
        slope = slopes()
        return lambda score, b, h, i, j: score + slope[h] * (j - i)

    @cache
    def dense_slopes() -> Tensor:
        i = torch.arange(length, device=device)
        bias = (slopes()[:, None, None] * (i - i[:, None])).to(dtype)
        return bias[None] + additive(i <= i[:, None], dtype)

    peers = flex_peers(device, causal, sloping)
    peers |= sdpa_peers(device, dense_slopes, is_causal=device == "cuda")
    yield row("ALiBi", lambda *x: ours(*x, alibi_slopes=slopes()), peers)

    def capping() -> Callable[..., Tensor]:
        tanh = _hardware_tanh() if device == "cuda" else torch.tanh
        return lambda score, b, h, i, j: SOFTCAP * tanh(score * (1 / SOFTCAP))

    peers = flex_peers(device, causal, capping)
    if device == "cuda" and dtype != torch.float32:
        with contextlib.suppress(ModuleNotFoundError):
            from flash_attn_interface import flash_attn_func

            peers["fa3"] = Contender(partial(flash_attn_func, causal=True, softcap=SOFTCAP))
    yield row("softcap", partial(ours, softcap=SOFTCAP), peers)

    names = "cudnn", "fa2", "efficient"
    peers = sdpa_peers(device, names=names, is_causal=True, dropout_p=DROPOUT)
    # Each draws its own weights to drop, so this comparison finds only what is not finite or huge.
    yield row("dropout", partial(ours, dropout=DROPOUT), peers, tolerance=2.0)


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    for name, shape in BIASES[device]:
        yield _bias_row(name, shape, device, dtype)
        if name == "T5":
            yield _table_row(shape, device, dtype)
    yield from _option_rows(OPTIONS[device], device, dtype)
