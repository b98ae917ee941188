"""Seeded random rows for every operation, to find the shapes that nobody tuned."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnkit

from . import attention_sweep, sll_rows, window_rows
from .attention_sweep import HEAD_SIZES, HEADS, log_uniform
from .row import OURS, Contender, Row


def _dtype(rng: Random, device: str) -> torch.dtype:
    usual, other = (
        (torch.bfloat16, torch.float16) if device == "cuda" else (torch.float32, torch.bfloat16)
    )
    return rng.choice([usual, usual, other])


def _decode(rng: Random, device: str) -> Row:
    """Without an append, which most peers lack. The peers get a cache that is not paged."""
    (heads, kv_heads), size, dtype = rng.choice(HEADS), rng.choice(HEAD_SIZES), _dtype(rng, device)
    tokens = 200_000 if device == "cuda" else 10_000
    capacity = 256 * log_uniform(rng, 1, tokens / 1024)
    samples = log_uniform(rng, 1, tokens / capacity)
    page, skew = rng.choice([capacity, capacity, 1, 16, 256]), rng.choice([0, 1, 3])
    used = [1 + int((capacity - 1) * rng.random() ** skew) for _ in range(samples)]
    lengths = torch.tensor(used, device=device, dtype=torch.int32)
    table = torch.arange(samples * capacity // page, device=device).int().view(samples, -1)
    mask = (torch.arange(capacity, device=device) < lengths[:, None])[:, None, None]

    def make_inputs() -> list[Tensor]:
        normal = partial(torch.randn, device=device, dtype=dtype)
        return [normal(samples, 1, heads, size), *normal(2, samples, capacity, kv_heads, size)]

    def ours(q: Tensor, *caches: Tensor) -> Tensor:
        k, v = (x.view(-1, page, kv_heads, size) for x in caches)
        return attnkit.decode(q, k, v, lengths=lengths, page_table=table)

    def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        groups = q.view(samples, kv_heads, -1, size)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        return scaled_dot_product_attention(groups, k, v, mask if skew else None).reshape(q.shape)

    found = {OURS: Contender(ours), "sdpa": Contender(sdpa)}
    with contextlib.suppress(ModuleNotFoundError):
        from flash_attn_interface import flash_attn_with_kvcache

        found["fa3"] = Contender(partial(flash_attn_with_kvcache, cache_seqlens=lengths))
    name = f"B{samples} H{heads}/{kv_heads} L{capacity} D{size} skew{skew} page{page}"
    flops = {"forward": 4.0 * sum(used) * heads * size}
    return Row(
        "decode", name, dtype, make_inputs, found, flops, fill=sum(used) / (samples * capacity)
    )


def _window(rng: Random, device: str) -> Row:
    side = log_uniform(rng, 14, 160 if device == "cuda" else 64)
    samples = max(1, log_uniform(rng, 4000, 60_000) // side**2) if device == "cuda" else 1
    size, radius = rng.choice([32, 40, 64, 64, 128]), rng.choice([1, 2, 3, 4, 6, 8, 12])
    shape = window_rows.Shape(samples, rng.choice([4, 8, 12]), side, size, radius)
    return window_rows.row(shape, device, _dtype(rng, device))


def _sll(rng: Random, device: str) -> Row:
    longest, skew = log_uniform(rng, 20, 1000), rng.choice([1, 4])
    samples = max(2, log_uniform(rng, 30_000, 300_000) // longest // (1 if device == "cuda" else 8))
    batch = sll_rows.Batch(samples, longest, rng.choice([32, 64, 128]), rng.choice([16, 25, 64]))
    lengths = [1 + int(longest * rng.random() ** skew) for _ in range(samples)]
    row = rng.choice(
        list(sll_rows.rows_of(batch, torch.tensor(lengths, device=device), _dtype(rng, device)))
    )
    return replace(row, name="{} B{} max{} D{} T{} skew{}".format(row.name, *batch, skew))


def rows(seed: int, count: int, device: str) -> Iterator[Row]:
    draws = [attention_sweep.drawn_row, _decode, attention_sweep.drawn_row, _sll, _window]
    for index in range(count):
        yield draws[index % len(draws)](Random(f"{seed} {index}"), device)
