"""One layer of a server's step over shuffled pages, which already hold the new tokens.

It is not the step's first layer: FlashAttention-3's schedule and attnkit's are made outside the
timing, and so are the former's e4m3 queries. In the `_first` groups attnkit's is timed. PyTorch has
no kernel for small pages, so `gather` copies the keys out first, as transformers does.
"""

import contextlib
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnkit

from .row import OURS, Contender, Row

E4M3 = torch.float8_e4m3fn
E4M3_TOLERANCE = 0.1  # FlashAttention-3 also rounds its weights to e4m3
CPU_SHRINK = 16  # of every length


@dataclass(frozen=True)
class Batch:
    """Request b has keys[b] tokens, of which the last queries[b] ask."""

    name: str
    queries: list[int]
    keys: list[int]
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    page: int = 16
    left: int | None = None  # a window. Pages wholly behind it are not allocated.
    shared: int = 0  # leading tokens, whose pages all requests share
    joined: bool = False  # K and V in one row, as vLLM has them
    e4m3: bool = False

    @cached_property
    def first_keys(self) -> list[int]:
        pairs = zip(self.queries, self.keys, strict=True)
        return [0 if self.left is None else max(0, n - m - self.left) for m, n in pairs]

    @cached_property
    def table(self) -> Tensor:
        common, columns = self.shared // self.page, -(-max(self.keys) // self.page)
        spans = [
            (max(common, first // self.page), -(-n // self.page))
            for first, n in zip(self.first_keys, self.keys, strict=True)
        ]
        count = common + sum(end - begin for begin, end in spans)
        free = iter(torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist())
        table = torch.zeros(len(spans), columns, dtype=torch.int32)
        table[:, :common] = torch.tensor(list(islice(free, common)))
        for row, (begin, end) in zip(table, spans, strict=True):
            row[begin:end] = torch.tensor(list(islice(free, end - begin)))
        return table

    @property
    def window(self) -> tuple[int, int]:
        return (-1, -1) if self.left is None else (self.left, 0)

    def flops(self) -> int:
        sizes = zip(self.queries, self.keys, self.first_keys, strict=True)
        pairs = sum(m * (n - first) - m * (m - 1) // 2 for m, n, first in sizes)
        return 4 * pairs * self.heads * self.head_size


def _integers(values: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def _offsets(lengths: Sequence[int], like: Tensor) -> Tensor:
    return _integers(list(accumulate(lengths, initial=0)), like)


def _make_inputs(b: Batch, device: str, dtype: torch.dtype) -> list[Tensor]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype).to(E4M3 if b.e4m3 else dtype)

    q = normal(sum(b.queries), b.heads, b.head_size).to(dtype)  # exact in the cache's dtype
    slots = int(b.table.max()) + 1, b.page, b.kv_heads
    if b.joined:
        return [q, *normal(*slots, 2 * b.head_size).chunk(2, -1)]
    return [q, *normal(2, *slots, b.head_size)]


def _ours(b: Batch, form: str) -> Contender:
    def prepare(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Any]:
        options: dict[str, Any] = {"causal": True, "window_left": b.left}
        options |= {"lengths": _integers(b.keys, q), "page_table": b.table.to(q.device)}
        if form == "_dense":
            return q.unflatten(0, (len(b.keys), -1)), k, v, options
        options |= {"q_offsets": _offsets(b.queries, q), "max_queries": max(b.queries)}
        if form != "_first":
            options["schedule"] = attnkit.Schedule()
            attnkit.decode(q, v, k, **options)  # a first layer, with other caches
        return q, k, v, options

    def run(q: Tensor, k: Tensor, v: Tensor, options: Any) -> Tensor:
        # The schedule itself would take the same caches again for a new step.
        second = options | {"schedule": copy(options.get("schedule"))}
        out: Tensor = attnkit.decode(q, k, v, **second)
        return out.flatten(0, -3)

    return Contender(run, prepare=prepare)


def _fa3(b: Batch) -> Contender:
    from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata

    def prepare(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Any]:
        samples, longest = len(b.keys), max(b.queries)
        options = {"cache_seqlens": _integers(b.keys, q), "cu_seqlens_q": _offsets(b.queries, q)}
        options |= {"causal": True, "window_size": b.window}  # type: ignore[dict-item]
        sizes = samples, longest, b.table.shape[1] * b.page, b.heads, b.kv_heads, b.head_size
        schedule = get_scheduler_metadata(*sizes, qkv_dtype=k.dtype, page_size=b.page, **options)
        more = {"page_table": b.table.to(q.device), "max_seqlen_q": longest}
        return q.to(k.dtype), k, v, {**options, **more, "scheduler_metadata": schedule}

    return Contender(lambda q, k, v, x: flash_attn_with_kvcache(q, k, v, **x), prepare=prepare)


def _sdpa_each(b: Batch, q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
    """Without the keys behind it, a single query's window hides nothing."""
    outs = []
    for request in zip(q.split(b.queries), k.split(lengths), v.split(lengths), strict=True):
        m, n = len(request[0]), len(request[1])
        mask = torch.ones(m, n, dtype=torch.bool).tril(n - m)
        tensors = (x.transpose(0, 1)[None] for x in request)
        outs.append(scaled_dot_product_attention(*tensors, mask, enable_gqa=True)[0])
    return torch.cat(outs, 1).transpose(0, 1)


def _gather(b: Batch) -> Contender:
    lengths = [n - first for first, n in zip(b.first_keys, b.keys, strict=True)]

    def prepare(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Any]:
        slots = (b.table[:, :, None] * b.page + torch.arange(b.page)).flatten(1)
        used = [row[first:n] for row, first, n in zip(slots, b.first_keys, b.keys, strict=True)]
        offsets = _offsets(b.queries, q), _offsets(lengths, q)
        return q, k.flatten(0, 1), v.flatten(0, 1), torch.cat(used).to(q.device), offsets

    def run(q: Tensor, k: Tensor, v: Tensor, slots: Tensor, offsets: Sequence[Tensor]) -> Tensor:
        k, v = (x.view(torch.int64)[slots].view(x.dtype).to(q.dtype) for x in (k, v))
        if not q.is_cuda:
            return _sdpa_each(b, q, k, v, lengths)
        # What varlen_attn calls, whose own signature changes between releases.
        out: Tensor = torch.ops.aten._flash_attention_forward(
            q, k, v, *offsets, max(b.queries), max(lengths), 0.0, True, False
        )[0]
        return out

    return Contender(run, prepare=prepare)


def _groups(shrink: int) -> dict[str, list[Batch]]:
    draw = torch.Generator().manual_seed(0)

    def even(label: str, samples: int, length: int, queries: int = 1, **options: Any) -> Batch:
        name = f"B{samples} Q{queries} L{length // shrink} {label}".strip()
        return Batch(name, [queries] * samples, [length // shrink] * samples, **options)

    def log_normal() -> Batch:
        weights = torch.randn(64, generator=draw).mul(1.1).exp()[1:]
        others = (weights / weights.sum() * (64 * 2048 - 32768)).long().clamp(min=16)
        keys = torch.cat([torch.tensor([32768]), others])[torch.randperm(64, generator=draw)]
        return Batch("B64 Q1 log-normal", [1] * 64, (keys // shrink).tolist())

    def mixed(decodes: int, length: int, chunk: int, ends: list[int]) -> Batch:
        about = torch.randint(length * 3 // 4, length * 5 // 4, (decodes,), generator=draw)
        name = f"{decodes} at L{length // shrink} + {len(ends)} x Q{chunk // shrink}"
        queries = [1] * decodes + [chunk // shrink] * len(ends)
        return Batch(name, queries, [n // shrink for n in about.tolist() + ends])

    decodes = [
        *(even("", b, n) for b, n in [(1, 4096), (1, 65536), (16, 4096), (128, 2048)]),
        log_normal(),
        even("page1", 16, 4096, page=1),
        even("KV", 16, 4096, joined=True),
        even("H8/1", 32, 4096, heads=8, kv_heads=1),
        *(even("", 16, 4096, drafts) for drafts in (4, 8)),
    ]
    window = even("window128 H64/8 D64", 64, 4100, heads=64, head_size=64, left=127)
    mixes = [mixed(63, 4096, 2048, [8192]), mixed(200, 2048, 512, [512, 2048, 4096])]
    chunks = {n: even(f"page{n}", 8, 5120, 1024 // shrink, page=n) for n in (1, 16, 64)}
    return {
        "paged_decode": [*decodes, window],
        "chunks": list(chunks.values()),
        "mixed": mixes,
        "shared_prefix": [even(f"sharing {8192 // shrink}", 64, 8448, shared=8192 // shrink)],
        "decode_e4m3": [replace(b, e4m3=True) for b in decodes],
        "chunks_e4m3": [replace(b, e4m3=True) for b in (chunks[16], *mixes)],
    }


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    for group, batches in _groups(CPU_SHRINK if device == "cpu" else 1).items():
        for b in batches:
            peers = {"gather": _gather(b)}
            if device == "cuda":
                with contextlib.suppress(ModuleNotFoundError):
                    peers["fa3"] = _fa3(b)
            make_inputs, flops = partial(_make_inputs, b, device, dtype), {"forward": b.flops()}
            row = Row(group, b.name, dtype, make_inputs, {OURS: _ours(b, ""), **peers}, flops)
            row = replace(row, tolerance=E4M3_TOLERANCE if b.e4m3 and "fa3" in peers else 0.0)
            yield row
            for form in ["_first", "_dense"][: 1 + (len(set(b.queries)) == 1)]:
                yield replace(row, group=group + form, contenders={OURS: _ours(b, form), **peers})
