"""Turns the masks that models ask for into key ranges, diagonals, windows and offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as stock
from transformers.utils.import_utils import is_tracing

from .._attention import Options

MaskFunction = Callable[..., Any]


class MaskRule:
    """Stands in for a (B, 1, Lq, Lk) mask. It is no tensor, so that no model can misread it."""

    ndim = 4

    def __init__(self, q_length: int, kv_length: int, options: Options) -> None:
        self.q_length, self.kv_length, self.options = q_length, kv_length, options

    def contiguous(self) -> "MaskRule":
        return self


def _is_made_by(factory: str, function: MaskFunction) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code is _CLOSURE_CODE.get(factory)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


# transformers composes a mask from closures, which share their code with any from the same factory.
_CLOSURE_CODE = {
    name: getattr(stock, name)(*args).__code__
    for name, args in {
        "and_masks": (),
        "sliding_window_overlay": (1,),
        "sliding_window_bidirectional_overlay": (1,),
        "packed_sequence_mask_function": (None,),
        "remap_positions_for_packed_sequence": (None, None),
    }.items()
    if hasattr(stock, name)
}


def _read_terms(function: MaskFunction, terms: list[tuple[str, Any]]) -> bool:
    """Appends the conditions that a mask function is made of; False if one is unknown."""
    if function is stock.causal_mask_function:
        terms.append(("causal", True))
    elif _is_made_by("and_masks", function):
        return all([_read_terms(part, terms) for part in _captured(function, "mask_functions")])  # noqa: C419
    elif _is_made_by("sliding_window_overlay", function):
        terms.append(("window_left", _captured(function, "sliding_window") - 1))
    elif _is_made_by("sliding_window_bidirectional_overlay", function):
        terms += [(side, _captured(function, "sliding_window")) for side in _WINDOW_SIDES]
    elif _is_made_by("packed_sequence_mask_function", function):
        terms.append(("sequences", _captured(function, "packed_sequence_mask")))
    elif _is_made_by("remap_positions_for_packed_sequence", function):
        # Within a packed sequence, positions and indices differ by a constant.
        return _read_terms(_captured(function, "mask_function"), terms)
    else:
        return function is stock.bidirectional_mask_function
    return True


_WINDOW_SIDES = "window_left", "window_right"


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
    terms: list[tuple[str, Any]] = []
    known = _read_terms(mask_function, terms)
    options: Any = dict(terms)
    known = known and len(options) == len(terms)
    sequences = options.pop("sequences", None)
    may_skip = kwargs.get("allow_is_causal_skip", True) or kwargs.get("allow_is_bidirectional_skip")
    if sequences is not None:
        known = known and attention_mask is None and q_length == kv_length
    elif not may_skip and q_length > 1:
        known = False  # the model means to work on the tensor
    if not known:
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False, device=device)
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        full: Tensor = stock.sdpa_mask(*sizes, mask_function, attention_mask, **kwargs)
        return full

    diagonal = q_offset - kv_offset  # a copy, since a static cache advances its tensor in place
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
