"""Runs a FlexAttention mask_mod: on blocks of pairs, or on one pair to see what it depends on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.types import Device

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

CELL = 64
WHOLE, HIDDEN, UNKNOWN = -1, 0, 1
# Pairs to evaluate at once. Each of a mask_mod's intermediate values may take 8 bytes for each.
_CPU_PAIRS, _GPU_PAIRS = 1 << 20, 1 << 24


class Grid(NamedTuple):
    """The arguments of `PreparedMask.from_blocks`."""

    blocks: Tensor
    block_size: tuple[int, int]
    lengths: tuple[int, int]
    partial_blocks: Tensor | None = None


class _IndexByTensors(TorchFunctionMode):
    """`x[i]` would read a tensor of no axes as an int, which vmap cannot do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(index, Tensor | int) for index in indices):
                table = args[0]
                full = [
                    i if isinstance(i, Tensor) else table.new_full((), i, dtype=torch.int64)
                    for i in indices
                ]
                return torch.ops.aten.index(table, full)
        return func(*args, **kwargs or {})


def _call(mask_mod: MaskMod, b: Tensor, h: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Bools of (N, rows, columns), for b and h of (N), queries (N, rows) and keys (N, columns)."""
    over_keys = torch.vmap(mask_mod, in_dims=(None, None, None, 0))
    with _IndexByTensors(), torch.no_grad():
        seen: Tensor = torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))(b, h, queries, keys)
    if seen.dtype != torch.bool or seen.dim() != 3:
        raise ValueError(
            f"mask_mod returns {seen.dtype} of shape {tuple(seen.shape[3:])}, "
            "but must return one bool"
        )
    return seen


def settle(mask_mod: MaskMod, grid: Grid) -> Grid:
    """Evaluates the UNKNOWN blocks, in place, and keeps the pairs of those that are partial."""
    blocks, block_size, lengths, _ = grid
    rows, columns = (min(size, length) for size, length in zip(block_size, lengths, strict=True))
    at_once = (_CPU_PAIRS if blocks.is_cpu else _GPU_PAIRS) // max(rows * columns, 1)
    _, heads, down, across = blocks.shape

    def indices(block: Tensor, axis: int, count: int) -> Tensor:
        """Past the end they repeat the last, which makes no block partial."""
        within = torch.arange(count, device=blocks.device)
        return (block[:, None] * block_size[axis] + within).clamp(max=lengths[axis] - 1)

    flat, kept, count = blocks.view(-1), [], 0
    unknown = (flat == UNKNOWN).nonzero()[:, 0]
    for places in unknown.split(max(at_once, 1)) if len(unknown) else ():
        plane = places // (down * across)
        queries, keys = (
            indices(places // across % down, 0, rows),
            indices(places % across, 1, columns),
        )
        seen = _call(mask_mod, plane // heads, plane % heads, queries, keys)
        pairs = seen.flatten(1).view(torch.uint8)
        least, most = pairs.amin(1), pairs.amax(1)
        partial = least != most
        flat[places] = torch.where(partial, count + partial.cumsum(0), most.long() * WHOLE).int()
        kept.append(seen[partial])
        count += len(kept[-1])
    return grid._replace(partial_blocks=torch.cat(kept)) if count else grid


def _index(x: Tensor, index: Any) -> Any:
    """x[index], without the wait for a GPU that an index of no axes would cause."""
    indices = index if isinstance(index, tuple) else (index,)
    if indices and all(isinstance(i, Tensor) and i.dtype != torch.bool for i in indices):
        return torch.ops.aten.index.Tensor(x, indices)
    return x[index]


class Trace(TorchFunctionMode):
    """What a mask_mod does for one pair, which is what it does for all if vmap can run it.

    `steps` lists its calls with their arguments. A tensor stands there as its place in `tensors`,
    and `captured` has those that came from outside.
    """

    def __init__(self, mask_mod: MaskMod, device: Device) -> None:
        super().__init__()
        self.steps: list[object] = []
        self.tensors: dict[int, tuple[int, Tensor]] = {}  # by id, which holding them keeps unique
        self.captured: list[Tensor] = []
        self.read: set[int] = set()
        indices = torch.zeros(4, dtype=torch.int64, device=device).unbind()
        for index in indices:
            self._number(index)
        with torch.no_grad(), self:  # vmap would take several times as long
            seen = mask_mod(*indices)
        self.steps.append(self._describe(seen, reads=True))
        self.reads_b, self.reads_h = 0 in self.read, 1 in self.read

    def _number(self, x: Tensor) -> int:
        return self.tensors.setdefault(id(x), (len(self.tensors), x))[0]

    def _describe(self, x: Any, reads: bool) -> object:
        if isinstance(x, Tensor):
            if id(x) not in self.tensors:
                self.captured.append(x)
            number = self._number(x)
            if reads:
                self.read.add(number)
            return Tensor, number
        if isinstance(x, slice):
            return slice, self._describe((x.start, x.stop, x.step), reads)
        if isinstance(x, tuple | list):
            return type(x), [self._describe(item, reads) for item in x]
        if x is None or x is ... or isinstance(x, int | float | str | torch.dtype | torch.device):
            return type(x), x
        return object()  # it may change unseen, and so equals nothing

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _index(*args) if func is Tensor.__getitem__ else func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        # As in and_masks, which starts from b.new_ones(()).
        borrows_type = (
            name.startswith("new_")
            or name in ("ones_like", "zeros_like", "full_like")
            or isinstance(result, torch.dtype | torch.device | torch.Size)
        )
        first = self._describe(args[:1], reads=not borrows_type)
        self.steps.append((func, first, self._describe((args[1:], *kwargs.items()), reads=True)))
        for x in result if isinstance(result, tuple | list) else (result,):
            if isinstance(x, Tensor):
                self._number(x)
        return result


def planes(trace: Trace, B: int | None, H: int | None) -> tuple[int, int]:
    """The samples and the heads that a mask_mod tells apart."""
    for name, count, reads in ("B", B, trace.reads_b), ("H", H, trace.reads_h):
        if reads and count is None:
            raise ValueError(f"mask_mod reads {name.lower()}, so {name} must be given")
    samples = B if trace.reads_b and B is not None else 1
    return samples, H if trace.reads_h and H is not None else 1


def evaluate(
    mask_mod: MaskMod, B: int | None, H: int | None, lengths: tuple[int, int], device: Device
) -> Grid:
    for name, size in zip(("B", "H", "Q_LEN", "KV_LEN"), (B, H, *lengths), strict=True):
        if size is not None and size < 0:
            raise ValueError(f"{name} is {size}, but must not be negative")
    has_pairs = 0 not in (B, H, *lengths)
    leading = planes(Trace(mask_mod, device), B, H) if has_pairs else (1, 1)
    shape = *leading, *(-(-length // CELL) for length in lengths)
    blocks = torch.full(shape, UNKNOWN if has_pairs else HIDDEN, dtype=torch.int32, device=device)
    return settle(mask_mod, Grid(blocks, (CELL, CELL), lengths))
