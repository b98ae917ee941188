"""Turns the masks that models ask for into key ranges, diagonals, windows and offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as stock
from transformers.utils.import_utils import is_tracing

from .._attention import Options

MaskFunction = Callable[..., Any]
Terms = list[tuple[str, Any]]


class MaskRule:
    """Stands in for a (B, 1, Lq, Lk) mask. It is no tensor, so that no model can misread it."""

    ndim = 4

    def __init__(self, q_length: int, kv_length: int, options: Options) -> None:
        self.q_length, self.kv_length, self.options = q_length, kv_length, options

    def contiguous(self) -> "MaskRule":
        return self


class _Labelled:
    """A mask function that remembers how it was made."""

    def __init__(self, function: MaskFunction, factory: str, args: tuple[Any, ...]) -> None:
        self.function, self.factory, self.args = function, factory, args

    def __call__(self, batch_idx: Any, head_idx: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.function(batch_idx, head_idx, q_idx, kv_idx)


# The conditions that each of transformers' factories imposes, from its arguments.
_FACTORIES: dict[str, Any] = {
    "and_masks": lambda *parts: [term for part in parts for term in _terms(part)],
    "sliding_window_overlay": lambda size: [("window_left", size - 1)],
    "sliding_window_bidirectional_overlay": lambda r: [("window_left", r), ("window_right", r)],
    "packed_sequence_mask_function": lambda numbers: [("sequences", numbers)],
    # Within a packed sequence, positions and indices differ by a constant.
    "remap_positions_for_packed_sequence": lambda inner, _: [*_terms(inner), ("remapped", True)],
}


def _terms(function: MaskFunction) -> Terms:
    if isinstance(function, _Labelled):
        return list(_FACTORIES[function.factory](*function.args))
    if function is stock.causal_mask_function:
        return [("causal", True)]
    return [] if function is stock.bidirectional_mask_function else [("unknown", True)]


def label_mask_functions() -> None:
    """transformers builds masks from closures, which torch.compile does not let us look into."""

    def labelling(name: str, factory: Callable[..., MaskFunction]) -> Callable[..., MaskFunction]:
        def make(*args: Any, **kwargs: Any) -> MaskFunction:
            function = factory(*args, **kwargs)
            return function if kwargs else _Labelled(function, name, args)

        return make

    for name in _FACTORIES.keys() & vars(stock):
        setattr(stock, name, labelling(name, getattr(stock, name)))


def _offsets(sequences: Tensor) -> Tensor:
    """From each token's sequence number within its row, for the rows laid end to end."""
    starts = sequences.diff(prepend=sequences[:, :1] - 1) != 0
    numbers = starts.flatten().cumsum(0)
    # A trace cannot read the count, so there every token may start a sequence; the rest are empty.
    count = numbers.numel() if is_tracing(numbers) else int(numbers[-1])
    return torch.searchsorted(numbers, torch.arange(1, count + 2, device=numbers.device))


def _padding(keep: Tensor) -> Options:
    """From the (B, Lk) keys in use."""
    count = keep.sum(1)
    begin = (keep.cumsum(1) == 0).sum(1)
    end = (keep * torch.arange(1, keep.shape[1] + 1, device=keep.device)).amax(1)
    begin = torch.minimum(begin, end)
    padded, holes = True, True
    if not is_tracing(keep):
        padded, holes = torch.stack([count < keep.shape[1], count < end - begin]).any(1).tolist()
    options: Options = {"key_begin": begin, "key_end": end} if padded else {}
    if holes:
        options["mask"] = keep[:, None, None, :]
    return options


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = stock.causal_mask_function,
    attention_mask: Tensor | MaskRule | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> MaskRule | Tensor | None:
    """A rule if there is one, else the full boolean mask. None leaves it to the layer's flag."""
    if isinstance(attention_mask, MaskRule):  # generate() made it ahead of the forward
        return attention_mask
    terms = _terms(mask_function)
    options: Any = dict(terms)
    known = len(options) == len(terms) and "unknown" not in options
    sequences, remapped = options.pop("sequences", None), options.pop("remapped", False)
    may_skip = kwargs.get("allow_is_causal_skip", True) or kwargs.get("allow_is_bidirectional_skip")
    if sequences is not None:
        known = known and attention_mask is None and q_length == kv_length
    elif remapped or (q_length > 1 and not may_skip):  # the model means to work on the tensor
        known = False
    if not known:
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False, device=device)
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        full: Tensor = stock.sdpa_mask(*sizes, mask_function, attention_mask, **kwargs)
        return full

    diagonal: Any = q_offset - kv_offset  # a copy: a static cache advances its tensor in place
    if options and isinstance(diagonal, Tensor):
        options["diagonal"] = diagonal.reshape(-1)
    elif options and diagonal != kv_length - q_length:
        options["diagonal"] = torch.full((1,), diagonal, device=device)
    if sequences is not None:
        options["q_offsets"] = options["k_offsets"] = _offsets(sequences)
    if attention_mask is not None:
        keep = stock.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        options.update(_padding(keep[:, kv_offset : kv_offset + kv_length].bool()))
    flag_is_enough = not options or (list(options) == ["causal"] and q_length in (1, kv_length))
    return None if may_skip and flag_is_enough else MaskRule(q_length, kv_length, options)
