"""Random attention problems of the kinds that models have, and the peers that can run each."""

import contextlib
import math
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnkit

from .attention_rows import BACKENDS
from .row import OURS, Contender, Row

HEAD_SIZES = [32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 256]
HEADS = [(8, 8), (12, 12), (16, 16), (32, 32), (16, 4), (28, 4), (32, 8), (8, 1)]
KINDS = [
    "full",
    "full",
    "causal",
    "causal",
    "cross",
    "packed",
    "window",
    "padded",
    "bias",
    "dropout",
]
DROPOUT = 0.1


def log_uniform(rng: Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


@dataclass(frozen=True)
class Problem:
    kind: str
    lengths: list[int]  # of each sample's keys in use
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    window: int
    heads_first: bool

    @property
    def causal(self) -> bool:
        return self.kind in ("causal", "packed", "window", "dropout")

    def pairs(self) -> float:
        if self.kind == "packed":
            return sum(n * n / 2 for n in self.lengths)
        if self.kind == "window":
            return len(self.lengths) * self.window * (self.keys - self.window / 2)
        return self.queries * sum(self.lengths) / (2 if self.causal else 1)

    def __str__(self) -> str:
        lengths = f"{self.queries}/{self.keys}" if self.kind == "cross" else self.keys
        return (
            f"B{len(self.lengths)} N{lengths} H{self.heads}/{self.kv_heads} D{self.head_size} "
            f"{self.kind}{self.window or ''}{' BHND' * self.heads_first}"
        )


def _draw_problem(rng: Random, on_gpu: bool) -> Problem:
    kind = rng.choice(KINDS)
    heads, kv_heads = rng.choice(HEADS)
    if kind in ("bias", "padded"):  # as in encoders
        kv_heads = heads
    longest, tokens = (12000, 40000) if on_gpu else (1200, 1500)
    keys = log_uniform(
        rng, *{"window": (longest / 8, longest), "bias": (40, longest / 6)}.get(kind, (20, longest))
    )
    queries = log_uniform(rng, 16, longest / 3) if kind == "cross" else keys
    samples = max(1, log_uniform(rng, tokens / 20, tokens) // max(keys, queries))
    lengths = [keys] * samples
    if kind in ("packed", "padded"):
        skew = rng.choice([1, 3])
        lengths = [keys] + [1 + int((keys - 1) * rng.random() ** skew) for _ in range(samples)]
    window = log_uniform(rng, 32, keys / 2) if kind == "window" else 0
    heads_first = kind not in ("packed", "window") and rng.random() < 0.5
    size = rng.choice(HEAD_SIZES)
    return Problem(kind, lengths, queries, keys, heads, kv_heads, size, window, heads_first)


def _sdpa(backend: SDPBackend | None, **options: Any) -> Contender:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel([backend]) if backend else contextlib.nullcontext():
            return scaled_dot_product_attention(
                q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
            )

    return Contender(run, lambda x: x.transpose(1, 2))


def _flash(p: Problem, offsets: Tensor | None) -> Contender:
    """torch's FlashAttention-2, with the options that SDPA does not pass on."""
    window = {"window_size_left": p.window, "window_size_right": 0} if p.window else {}
    arguments = offsets, offsets, p.keys, p.keys, 0.0, True, False
    return Contender(
        lambda *x: torch.ops.aten._flash_attention_forward(*x, *arguments, **window)[0]
    )


def _loop(p: Problem) -> Contender:
    one = _sdpa(None, is_causal=True).run

    def run(*packed: Tensor) -> Tensor:
        samples = zip(*(x.transpose(0, 1)[None].split(p.lengths, 2) for x in packed), strict=True)
        return torch.cat([one(*sample)[0].transpose(0, 1) for sample in samples])

    return Contender(run)


def _contenders(p: Problem, device: str, dtype: torch.dtype) -> dict[str, Contender]:
    ours: dict[str, Any] = {"causal": p.causal}
    theirs: dict[str, Any] = {"is_causal": p.causal}
    lengths, index = torch.tensor(p.lengths, device=device), torch.arange(p.keys, device=device)
    offsets = None
    if p.kind == "packed":
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        ours |= {"q_offsets": offsets, "k_offsets": offsets}
    elif p.kind == "window":
        ours["window_left"] = p.window
        distance = index[:, None] - index
        theirs = {"attn_mask": (distance >= 0) & (distance <= p.window)}
    elif p.kind == "padded":
        ours["mask"] = theirs["attn_mask"] = (index < lengths[:, None])[:, None, None]
    elif p.kind == "bias":
        shape = 1, p.heads, p.queries, p.keys
        ours["bias"] = theirs["attn_mask"] = torch.randn(shape, device=device, dtype=dtype)
    elif p.kind == "dropout":
        ours["dropout"] = theirs["dropout_p"] = DROPOUT

    found = {OURS: Contender(partial(attnkit.attention, **ours))}
    if device == "cpu" or dtype == torch.float32:
        return found | (
            {"loop": _loop(p)} if p.kind == "packed" else {"sdpa": _sdpa(None, **theirs)}
        )
    with contextlib.suppress(ModuleNotFoundError):
        import flash_attn_interface as fa3

        if p.kind in ("full", "causal", "cross"):
            found["fa3"] = Contender(partial(fa3.flash_attn_func, causal=p.causal))
        elif p.kind == "packed":
            sizes = offsets, offsets, p.keys, p.keys
            found["fa3"] = Contender(lambda *x: fa3.flash_attn_varlen_func(*x, *sizes, causal=True))
    if p.kind in ("packed", "window"):
        return found | {"fa2": _flash(p, offsets)}
    second = "efficient" if "attn_mask" in theirs else "fa2"
    return found | {name: _sdpa(BACKENDS[name], **theirs) for name in ("cudnn", second)}


def drawn_row(rng: Random, device: str) -> Row:
    p = _draw_problem(rng, device == "cuda")
    usual = torch.bfloat16 if device == "cuda" else torch.float32
    dtype = rng.choice(
        [usual] * 4 + [torch.float16 if device == "cuda" else torch.bfloat16, torch.float32]
    )
    if p.kind in ("packed", "window"):  # the peers take these in fewer dtypes
        dtype = usual

    def tokens(rows: int, heads: int) -> Tensor:
        normal = partial(torch.randn, device=device, dtype=dtype)
        if p.kind == "packed":
            return normal(sum(p.lengths), heads, p.head_size)
        if p.heads_first:
            return normal(len(p.lengths), heads, rows, p.head_size).transpose(1, 2)
        return normal(len(p.lengths), rows, heads, p.head_size)

    def make_inputs() -> list[Tensor]:
        return [tokens(p.queries, p.heads), tokens(p.keys, p.kv_heads), tokens(p.keys, p.kv_heads)]

    flops = 4 * p.pairs() * p.heads * p.head_size
    passes = {"forward": flops, "training": 3.5 * flops}
    tolerance = math.inf if p.kind == "dropout" else 0  # each contender draws its own mask
    return Row(
        "attention",
        str(p),
        dtype,
        make_inputs,
        _contenders(p, device, dtype),
        passes,
        tolerance=tolerance,
    )
