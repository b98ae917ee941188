"""What an operation's module gives the benchmark."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

OURS = "attnkit"


@dataclass(frozen=True)
class Contender:
    run: Callable[..., Tensor]
    # A view from the row's layout to this contender's, and back. It is not timed.
    arrange: Callable[[Tensor], Tensor] = lambda x: x
    factor: float = 1.0  # that attnkit applies and this contender leaves out. It is not timed.
    # From the arranged inputs to `run`'s arguments, where a view is not enough. It is not timed.
    prepare: Callable[..., Sequence[Any]] = lambda *inputs: inputs

    def arguments(self, inputs: list[Tensor]) -> Sequence[Any]:
        return self.prepare(*(self.arrange(x).detach() for x in inputs))


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    dtype: torch.dtype
    make_inputs: Callable[[], list[Tensor]]
    contenders: dict[str, Contender]
    flops: Mapping[str, float]  # useful work of each pass: "forward", "training" (with backward)
    eager: bool = False  # time the call from Python, not the device
    tolerance: float = 0.0  # between contenders, if more than the dtype's roundings
    counts_bytes: bool = False  # `flops` holds the bytes that must move
    fill: float = 1.0  # the share of the inputs that is in use
    cold: bool = False  # on the CPU too, rotate through more copies than the caches hold
