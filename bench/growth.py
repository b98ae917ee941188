"""How attnkit's time and memory grow at ten times a usual batch, length or cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import attnkit

from . import report
from .method import extra_bytes, measure
from .row import OURS, Contender, Row


class Job(NamedTuple):
    run: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]  # of its inputs
    tokens: int
    work: int


def _dense(samples: int, length: int, _device: str) -> Job:
    shapes = [(samples, length, 8, 128)] * 3
    run = partial(attnkit.attention, causal=True)
    return Job(run, shapes, samples * length, samples * length**2)


def _offsets(samples: int, longest: int, device: str) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(1, longest + 1, (samples,), generator=torch.Generator().manual_seed(0))
    return attnkit.jagged.offsets_from_lengths(lengths.to(device)), lengths


def _packed(samples: int, longest: int, device: str) -> Job:
    offsets, lengths = _offsets(samples, longest, device)
    run = partial(attnkit.attention, q_offsets=offsets, k_offsets=offsets, causal=True)
    tokens = int(lengths.sum())
    return Job(run, [(tokens, 4, 64)] * 3, tokens, int(lengths.square().sum()))


def _decode(samples: int, length: int, device: str) -> Job:
    run = partial(attnkit.decode, lengths=torch.full((samples,), length - 1, device=device))
    cache, new = (samples, length, 8, 128), (samples, 1, 8, 128)
    shapes = [(samples, 1, 32, 128), cache, cache, new, new]
    return Job(run, shapes, samples * length, samples * length)


def _window(samples: int, height: int, _device: str) -> Job:
    run = partial(attnkit.window_attention, window=9)
    tokens = samples * height * 64
    return Job(run, [(samples, height, 64, 4, 64)] * 3, tokens, tokens)


def _product(samples: int, longest: int, device: str) -> Job:
    offsets, lengths = _offsets(samples, longest, device)
    tokens = int(lengths.sum())
    run = partial(attnkit.jagged.bmm, offsets=offsets)
    return Job(run, [(tokens, 128), (samples, 128, 64)], tokens, tokens)


# The name of each one's second size, and both usual sizes on each device.
OPERATIONS = [
    ("dense attention", _dense, "length", {"cuda": (4, 2048), "cpu": (1, 256)}),
    ("packed attention", _packed, "length", {"cuda": (128, 1024), "cpu": (16, 200)}),
    ("decode", _decode, "cache", {"cuda": (8, 2048), "cpu": (2, 2048)}),
    ("window attention", _window, "height", {"cuda": (16, 64), "cpu": (1, 32)}),
    ("jagged bmm", _product, "length", {"cuda": (1024, 256), "cpu": (128, 200)}),
]


def _costs(job: Job, phase: str, device: str, dtype: torch.dtype) -> tuple[float, int]:
    def make_inputs() -> list[Tensor]:
        return [torch.randn(shape, device=device, dtype=dtype) for shape in job.shapes]

    row = Row("growth", "", dtype, make_inputs, {OURS: Contender(job.run)}, {phase: job.work})
    return measure(row, phase).median(OURS), extra_bytes(row, phase) if device == "cuda" else 0


def table(device: str, dtype: torch.dtype, phases: list[str]) -> Iterator[str]:
    """The lines of a markdown table. Its ratios are to the usual size."""
    titles = ["usual size", "ten times the", "pass", "usual time", "work", "time"]
    titles += ["tokens", "extra memory", "its bytes per token"] * (device == "cuda")
    yield report.table_row(titles)
    yield report.table_row(["---"] * 3 + ["--:"] * (len(titles) - 3))
    for name, make, second, sizes in OPERATIONS:
        samples, length = sizes[device]
        usual = make(samples, length, device)
        grown = {"batch": (10 * samples, length), second: (samples, 10 * length)}
        for phase in [x for x in phases if x == "forward" or make is not _decode]:
            seconds, extra = _costs(usual, phase, device, dtype)
            for axis, size in grown.items():
                job = make(*size, device)
                its_seconds, its_extra = _costs(job, phase, device, dtype)
                cells = [f"{name}, B{samples} {second} {length}", axis, phase, report.time(seconds)]
                cells += [f"{job.work / usual.work:.1f}", f"{its_seconds / seconds:.1f}"]
                cells += [f"{job.tokens / usual.tokens:.1f}"]
                cells += [f"{its_extra / extra:.1f}" if extra else "-"]
                cells += [f"{extra / usual.tokens:.1f} to {its_extra / job.tokens:.1f}"]
                yield report.table_row(cells[: len(titles)])
