"""DeepSeek's latent attention: one query for each sample, over shuffled pages of 64 rows.

PyTorch gets each sample's rows in one piece, with the heads as its queries. No peer here takes an
e4m3 cache, so in `mla_e4m3` they get it widened. As in serving_rows.py, the schedules are made
outside the timing, except attnkit's in `mla_first`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnkit

from .attention_rows import unfused
from .row import OURS, Contender, Row
from .serving_rows import CPU_SHRINK, E4M3

LATENT, ROTARY, PAGE = 512, 64, 64
SCALE = 192**-0.5


class Shape(NamedTuple):
    heads: int
    samples: int
    length: int

    def __str__(self) -> str:
        return "H{} B{} L{}".format(*self)


def _make_inputs(
    shape: Shape, device: str, dtype: torch.dtype, stored: torch.dtype
) -> list[Tensor]:
    normal = partial(torch.randn, device=device, dtype=dtype)
    pages = shape.samples * shape.length // PAGE
    return [
        normal(shape.samples, 1, shape.heads, LATENT + ROTARY),
        normal(pages, PAGE, 1, LATENT + ROTARY).to(stored),
        torch.randperm(pages, dtype=torch.int32, device=device).view(shape.samples, -1),
    ]


def _as_views(q: Tensor, cache: Tensor) -> list[Tensor]:
    """q, k_cache, v_cache and qv."""
    return [q[..., LATENT:], cache[..., LATENT:], cache[..., :LATENT], q[..., :LATENT]]


def _lengths(table: Tensor) -> Tensor:
    return table.new_full((len(table),), table.shape[1] * PAGE)


def _ours(first: bool) -> Contender:
    def run(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, options: Any) -> Tensor:
        # The schedule itself would take the same caches again for a new step.
        second = options | {"schedule": copy(options.get("schedule"))}
        out: Tensor = attnkit.decode(q, k, v, qv=qv, **second)
        return out

    def prepare(q: Tensor, cache: Tensor, table: Tensor) -> Sequence[Any]:
        options: dict[str, Any] = {"page_table": table, "lengths": _lengths(table), "scale": SCALE}
        if not first:
            options["schedule"] = attnkit.Schedule()
            *views, qv = _as_views(q, cache.clone())
            attnkit.decode(*views, qv=qv, **options)  # a first layer, with another cache
        return *_as_views(q, cache), options

    return Contender(run, prepare=prepare)


def _fa3(shape: Shape) -> Contender:
    from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata

    def prepare(q: Tensor, cache: Tensor, table: Tensor) -> Sequence[Any]:
        lengths = _lengths(table)
        sizes = shape.samples, 1, shape.length, shape.heads, 1, ROTARY
        schedule = get_scheduler_metadata(*sizes, lengths, q.dtype, LATENT, page_size=PAGE)
        options = {"page_table": table, "cache_seqlens": lengths, "scheduler_metadata": schedule}
        return *_as_views(q, cache.to(q.dtype)), options

    def run(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, options: Any) -> Tensor:
        out: Tensor = flash_attn_with_kvcache(q, k, v, qv=qv, softmax_scale=SCALE, **options)
        return out

    return Contender(run, prepare=prepare)


def _gathered(q: Tensor, cache: Tensor, table: Tensor) -> Sequence[Any]:
    rows = cache.to(q.dtype)[table].view(len(q), 1, -1, LATENT + ROTARY)
    return q, rows, rows[..., :LATENT]


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    shrink = CPU_SHRINK if device == "cpu" else 1
    for group in ("mla", "mla_first", "mla_e4m3"):
        stored = E4M3 if group == "mla_e4m3" else dtype
        batches = [(64, 4096)] if stored == E4M3 else [(64, 4096), (1, 32768)]
        for heads, (samples, length) in product((128, 16), batches):
            shape = Shape(heads, samples, length // shrink)
            found = {OURS: _ours(group == "mla_first")}
            for name, run in ("sdpa", scaled_dot_product_attention), ("unfused", unfused):
                found[name] = Contender(partial(run, scale=SCALE), prepare=_gathered)
            if device == "cuda":
                with contextlib.suppress(ModuleNotFoundError):
                    found["fa3"] = _fa3(shape)
            flops = {"forward": 2 * heads * samples * shape.length * (2 * LATENT + ROTARY)}
            make_inputs = partial(_make_inputs, shape, device, dtype, stored)
            yield Row(group, str(shape), dtype, make_inputs, found, flops)
