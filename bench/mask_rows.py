"""Masks: prepared, beside FlexAttention; and as tensors, conversion included, beside SDPA."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

import attnkit
from attnkit import PreparedMask

from .row import OURS, Contender, Row
from .score_peers import ALL_TILES, SMALL_BLOCK_TILES, additive, flex_peers, sdpa_peers

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of sample, head, query and key
DOCUMENTS = 2931, 410, 1287, 4502, 96, 760, 1833, 305, 2214, 598, 1171, 277
ANSWERS = 1820, 955, 2410, 1302, 640, 1977, 1515, 1765


@dataclass
class Mask:
    """A square mask whose length is a multiple of its block. Its forms are built on first use."""

    name: str
    length: int
    make_rule: Callable[[], Rule]
    device: str
    samples: int = 1
    block: int = 128

    @cached_property
    def rule(self) -> Rule:
        return self.make_rule()

    def _strips(self) -> Iterator[Tensor]:
        keys = torch.arange(self.length, device=self.device)
        samples = torch.arange(self.samples, device=self.device).view(-1, 1, 1, 1)
        for queries in keys.split(1024):
            seen = self.rule(samples, keys[0], queries[:, None], keys)
            yield seen.expand(self.samples, 1, len(queries), self.length)

    @cached_property
    def tensor(self) -> Tensor:
        return torch.cat(list(self._strips()), 2)

    @cached_property
    def counts(self) -> Tensor:
        """The visible pairs of each block, as (B, 1 or H, rows, columns)."""
        blocks = (
            x.unflatten(3, (-1, self.block)).unflatten(2, (-1, self.block)) for x in self._strips()
        )
        return torch.cat([x.sum((3, 5)) for x in blocks], 2)

    @cached_property
    def prepared(self) -> PreparedMask:
        return PreparedMask.from_tensor(self.tensor)

    @cached_property
    def block_mask(self) -> BlockMask:
        """What `create_block_mask` gives, without its 9 bytes for each pair."""
        full = self.counts == self.block**2
        lists = [
            (x.sum(3, dtype=torch.int32), x.byte().argsort(descending=True, stable=True).int())
            for x in ((self.counts > 0) & ~full, full)
        ]
        return BlockMask.from_kv_blocks(*lists[0], *lists[1], self.block, self.rule)


class KeyMask(Mask):
    @cached_property
    def tensor(self) -> Tensor:
        return next(self._strips())[:, :, :1].contiguous()

    @cached_property
    def prepared(self) -> PreparedMask:
        return PreparedMask.from_tensor(self.tensor.expand(-1, -1, self.length, -1))


class RandomBlocks(Mask):
    """Each head's row of blocks has its diagonal one, and others at random."""

    def __init__(self, percent: int, block: int, length: int, heads: int, device: str) -> None:
        name = f"{percent}% of {block}-blocks"
        super().__init__(name, length, lambda: noop_mask, device, block=block)
        self.percent, self.heads = percent, heads

    @cached_property
    def counts(self) -> Tensor:
        side = self.length // self.block
        merit = _uniform(1, self.heads, side, side) + torch.eye(side)
        chosen = merit.topk(round(side * self.percent / 100)).indices
        counts = torch.zeros_like(merit, dtype=torch.int64)
        return counts.scatter(3, chosen, self.block**2).to(self.device)

    @cached_property
    def tensor(self) -> Tensor:
        return (self.counts > 0).repeat_interleave(self.block, 2).repeat_interleave(self.block, 3)

    @cached_property
    def prepared(self) -> PreparedMask:
        return PreparedMask.from_blocks(self.counts > 0, self.block)


def _uniform(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


# ---- The rules ----


def _owners(lengths: tuple[int, ...], device: str) -> Tensor:
    return torch.repeat_interleave(torch.tensor(lengths)).to(device, torch.int32)


def _documents(lengths: tuple[int, ...], device: str) -> Mask:
    def make() -> Rule:
        owner = _owners(lengths, device)
        return lambda b, h, i, j: (j <= i) & (owner[i] == owner[j])

    return Mask(f"{len(lengths)} documents", sum(lengths), make, device)


def _answers(prompt: int, lengths: tuple[int, ...], device: str) -> Mask:
    def make() -> Rule:
        owner = _owners((prompt, *lengths), device)
        return lambda b, h, i, j: (j <= i) & ((j < prompt) | (owner[i] == owner[j]))

    return Mask(f"prompt and {len(lengths)} answers", prompt + sum(lengths), make, device)


def _images(device: str) -> Mask:
    def make() -> Rule:
        last = torch.arange(8192, dtype=torch.int32, device=device)
        for start in 100, 1300, 1900, 3700, 5500, 7000:
            last[start : start + 576] = start + 575
        return lambda b, h, i, j: j <= last[i]

    return Mask("causal and 6 images", 8192, make, device)


def _causal_tensor(length: int, device: str) -> Mask:
    def make() -> Rule:
        seen = torch.ones(length, length, dtype=torch.bool, device=device).tril()
        return lambda b, h, i, j: seen[i, j]

    return Mask("causal as a tensor", length, make, device)


def _holes(samples: int, length: int, device: str) -> Mask:
    """Between half and all of the keys, less a tenth at random."""

    def make() -> Rule:
        draws = _uniform(samples, length + 1)
        ends = length // 2 + (draws[:, :1] * (length // 2)).long() + 1
        keys = ((torch.arange(length) < ends) & (draws[:, 1:] > 0.1)).to(device)
        return lambda b, h, i, j: keys[b, j]

    return KeyMask("keys with holes", length, make, device, samples)


def _chunks(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i // 2048 == j // 2048)


def _prefix(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) | (j < 2000)


def _sinks(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & ((i - j < 1024) | (j < 4))


def _diffusion(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """4096 noisy tokens, then as many clean. Each sees its block of 16, and earlier clean ones."""
    return (i // 16 == j // 16) | ((j >= 4096) & (j % 4096 // 16 < i % 4096 // 16))


# ---- The rows ----


class _Flops(Mapping[str, float]):
    """Counts the visible pairs only for a row that runs."""

    PASSES = (("forward", 1.0), ("training", 3.5))

    def __init__(self, mask: Mask, heads: int, size: int) -> None:
        self.mask, self.heads, self.size = mask, heads, size

    def __getitem__(self, phase: str) -> float:
        pairs = int(self.mask.counts.sum()) * self.heads // self.mask.counts.shape[1]
        return dict(self.PASSES)[phase] * 4 * pairs * self.size

    def __contains__(self, phase: object) -> bool:
        return phase in dict(self.PASSES)

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self.PASSES))

    def __len__(self) -> int:
        return len(self.PASSES)


def _rows(mask: Mask, heads: int, size: int, dtype: torch.dtype) -> dict[str, Row]:
    """By the form in which attnkit gets the mask. SDPA's is already additive."""
    device, shape = mask.device, (mask.samples, mask.length, heads, size)

    def row(
        group: str, ours: Callable[..., Tensor], peers: dict[str, Contender], note: str = ""
    ) -> Row:
        return Row(
            group,
            "{}{} B{} N{} H{} D{}".format(mask.name, note, *shape),
            dtype,
            lambda: [torch.randn(shape, device=device, dtype=dtype) for _ in "qkv"],
            {OURS: Contender(ours)} | peers,
            _Flops(mask, heads, size),
        )

    def attend(q: Tensor, k: Tensor, v: Tensor, form: str) -> Tensor:
        if form == "additive":
            return attnkit.attention(q, k, v, bias=lowest())
        return attnkit.attention(q, k, v, mask=mask.prepared if form == "prepared" else mask.tensor)

    lowest = cache(lambda: additive(mask.tensor, dtype, torch.finfo(dtype).min))
    sdpa = sdpa_peers(device, cache(lambda: additive(mask.tensor, dtype)))
    tiles = ALL_TILES if mask.block == 128 else SMALL_BLOCK_TILES
    flex = flex_peers(device, lambda: mask.block_mask, tiles=tiles)
    return {
        "prepared": row(
            "masks", partial(attend, form="prepared"), flex | (sdpa if device == "cpu" else {})
        ),
        "bool": row("mask_tensors", partial(attend, form="bool"), sdpa),
        "additive": row("mask_tensors", partial(attend, form="additive"), sdpa, ", additive"),
    }


def _cases(device: str) -> Iterator[tuple[Mask, int, int, str]]:
    """Each mask with its heads, its head size and the forms to time."""
    if device == "cpu":
        for percent in 100, 50, 25, 10:
            yield RandomBlocks(percent, 64, 2048, 4, device), 4, 64, "prepared"
        yield _documents((731, 110, 387, 96, 724), device), 4, 64, "prepared bool"
        yield _causal_tensor(2048, device), 4, 64, "prepared bool additive"
        yield _holes(8, 512, device), 4, 64, "prepared bool additive"
        return
    yield _documents(DOCUMENTS, device), 16, 128, "prepared bool"
    yield Mask("chunks of 2048", 16384, lambda: _chunks, device), 16, 128, "prepared"
    yield Mask("prefix 2000", 8192, lambda: _prefix, device), 16, 128, "prepared bool"
    yield _images(device), 16, 128, "prepared"
    yield _answers(4000, ANSWERS, device), 16, 128, "prepared"
    yield Mask("block diffusion", 8192, lambda: _diffusion, device), 16, 128, "prepared bool"
    yield Mask("window 1024 and 4 sinks", 16384, lambda: _sinks, device), 16, 128, "prepared"
    yield _causal_tensor(8192, device), 16, 128, "prepared bool additive"
    for block in 128, 64:
        yield RandomBlocks(10, block, 16384, 16, device), 16, 128, "prepared"
    yield _holes(32, 512, device), 16, 64, "prepared bool additive"


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    found = []
    for mask, heads, size, forms in _cases(device):
        found += [
            row for form, row in _rows(mask, heads, size, dtype).items() if form in forms.split()
        ]
    yield from sorted(found, key=lambda row: row.group != "masks")
