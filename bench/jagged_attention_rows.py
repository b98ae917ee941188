"""Jagged attention, as FBGEMM's `jagged_flash_attention_basic`: the rows and the peers."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from attnkit.sll._attention import jagged_flash_attention_basic

from .row import OURS, Contender, Row

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    samples: int
    longest: int
    head_size: int
    skewed: bool = False
    fp32: bool = False

    def __str__(self) -> str:
        return f"B{self.samples} max{self.longest}{' skewed' * self.skewed} D{self.head_size}"

    def lengths(self) -> Tensor:
        u = torch.rand(self.samples, generator=torch.Generator().manual_seed(0))
        return 1 + (self.longest * u ** (4 if self.skewed else 1)).long()


SHAPES = {
    "cuda": [
        Shape(4096, 64, 64),
        Shape(1024, 256, 64),
        Shape(1024, 256, 128),
        Shape(1024, 1024, 64, skewed=True),
        Shape(256, 1024, 128),
        Shape(1024, 256, 64, fp32=True),
        Shape(256, 1024, 128, fp32=True),
    ],
    "cpu": [Shape(256, 200, 64)],
}
BUCKET_ROWS = 16
TOLERANCE = 0.05  # FBGEMM keeps its log-sum-exp in the inputs' dtype, and truncates to TF32


def _gpu_peers(offsets: Tensor, longest: int, dtype: torch.dtype) -> dict[str, Attend]:
    """These take (L, 1, D)."""
    layout = offsets.int(), offsets.int(), longest, longest

    def efficient(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs: list[Tensor] = torch.ops.aten._efficient_attention_forward(
            q[None], k[None], v[None], None, *layout, 0.0, 0, q.requires_grad, scale=1.0
        )
        return outputs[0].squeeze(0)

    def fa2(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs: list[Tensor] = torch.ops.aten._flash_attention_forward(
            q, k, v, *layout, 0.0, False, False, scale=1.0
        )
        return outputs[0]

    if dtype == torch.float32:
        return {"efficient": efficient}
    found: dict[str, Attend] = {"efficient": efficient, "fa2": fa2}
    with contextlib.suppress(ModuleNotFoundError):
        from flash_attn_interface import flash_attn_varlen_func

        found["fa3"] = lambda *qkv: flash_attn_varlen_func(*qkv, *layout, softmax_scale=1.0)
    return found


def _cpu_peers(lengths: Tensor, offsets: Tensor) -> dict[str, Attend]:
    """What a torch user would write. The buckets are made once, and that is not timed."""
    sdpa, sizes = partial(scaled_dot_product_attention, scale=1.0), lengths.tolist()
    widths = (lengths + BUCKET_ROWS - 1) // BUCKET_ROWS * BUCKET_ROWS
    sources, masks = [], []
    for width in widths.unique():
        members, place = widths == width, torch.arange(int(width))
        masks.append(place < lengths[members, None])
        sources.append((offsets[:-1][members, None] + place).where(masks[-1], 0).flatten())
    source, used = torch.cat(sources), torch.cat([mask.flatten() for mask in masks])
    back = used.nonzero().flatten()[source[used].argsort()]

    def masked(mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(q, k, v, attn_mask=mask[:, None, None])

    def bucketed(*qkv: Tensor) -> Tensor:
        parts = [x.index_select(0, source).split([len(s) for s in sources]) for x in qkv]
        outs = [
            masked(m, *(x.view(len(m), 1, m.shape[1], -1) for x in part))
            for m, *part in zip(masks, *parts, strict=True)
        ]
        return torch.cat([out.flatten(0, 2) for out in outs]).index_select(0, back)

    def loop(*qkv: Tensor) -> Tensor:
        parts = zip(*(x[None, None].split(sizes, 2) for x in qkv), strict=True)
        return torch.cat([sdpa(*part) for part in parts], 2).flatten(0, 2)

    return {"bucketed": bucketed, "loop": loop}


def _with_one_head(attend: Attend) -> Attend:
    return lambda *qkv: attend(*(x.unsqueeze(1) for x in qkv)).squeeze(1)


def contenders(shape: Shape, device: str, dtype: torch.dtype) -> dict[str, Contender]:
    lengths = shape.lengths()
    offsets = pad(lengths.cumsum(0), (1, 0)).to(device)

    def on_offsets(operator: Callable[..., Tensor]) -> Contender:
        return Contender(lambda *qkv: operator(*qkv, offsets, shape.longest))

    found = {OURS: on_offsets(jagged_flash_attention_basic)}
    with contextlib.suppress(ModuleNotFoundError):
        import fbgemm_gpu.sll  # noqa: F401

        found["fbgemm"] = on_offsets(torch.ops.fbgemm.sll_jagged_flash_attention_basic)
    if device == "cpu":
        plain = _cpu_peers(lengths, offsets)
    else:
        plain = {k: _with_one_head(f) for k, f in _gpu_peers(offsets, shape.longest, dtype).items()}
    return found | {name: Contender(run, factor=1 / shape.longest) for name, run in plain.items()}


def row(shape: Shape, device: str, dtype: torch.dtype) -> Row:
    lengths, size = shape.lengths(), shape.head_size

    def make_inputs() -> list[Tensor]:
        q, k, v = (torch.randn(int(lengths.sum()), size, device=device, dtype=dtype) for _ in "qkv")
        return [q * size**-0.5, k, v]  # the operator has no scale of its own

    flops = 4.0 * size * int(lengths.square().sum())
    passes = {"forward": flops, "training": 3.5 * flops}
    name = f"{shape} tf32" if shape.fp32 else str(shape)
    peers = contenders(shape, device, dtype)
    return Row("jagged", name, dtype, make_inputs, peers, passes, tolerance=TOLERANCE)


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    for shape in SHAPES[device]:
        yield row(shape, device, torch.float32 if shape.fp32 else dtype)
