"""The mask function, which turns a model's request into key ranges, windows and offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as stock
from transformers.utils.import_utils import is_tracing

from .._attention import Options
from . import _prepared
from ._packing import may_restart, offsets_from, reads_text
from ._rule import Rule, carry

MaskFunction = Callable[..., Any]
Terms = list[tuple[str, Any]]


class Labelled:
    """A mask function that remembers how it was made."""

    def __init__(self, function: MaskFunction, factory: str, args: tuple[Any, ...]) -> None:
        self.function, self.factory, self.args = function, factory, args

    def __call__(self, batch_idx: Any, head_idx: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.function(batch_idx, head_idx, q_idx, kv_idx)


# The conditions that each of transformers' factories imposes, from its arguments.
FACTORIES: dict[str, Any] = {
    "and_masks": lambda *parts: [term for part in parts for term in _terms(part)],
    "sliding_window_overlay": lambda size: [("window_left", size - 1)],
    "sliding_window_bidirectional_overlay": lambda r: [("window_left", r), ("window_right", r)],
    "packed_sequence_mask_function": lambda numbers: [("sequences", numbers)],
    # Within a packed sequence, positions and indices differ by a constant.
    "remap_positions_for_packed_sequence": lambda inner, _: [*_terms(inner), ("remapped", True)],
}


def _terms(function: MaskFunction) -> Terms:
    if isinstance(function, Labelled):
        return list(FACTORIES[function.factory](*function.args))
    if function is stock.causal_mask_function:
        return [("causal", True)]
    return [] if function is stock.bidirectional_mask_function else [("unknown", True)]


def _structure(function: MaskFunction, may_pack: bool) -> Options | None:
    """The options that hide what `function` hides, if there are any."""
    terms = _terms(function)
    options: Any = dict(terms)
    if len(options) < len(terms) or "unknown" in options:
        return None
    sequences, remapped = options.pop("sequences", None), options.pop("remapped", False)
    if sequences is not None and may_pack:
        starts = sequences.diff(prepend=sequences[:, :1] - 1) != 0
        options["q_offsets"] = options["k_offsets"] = offsets_from(starts)
    elif sequences is not None or remapped:
        return None
    return options  # type: ignore[no-any-return]


def _padding(keep: Tensor) -> tuple[Options, bool | Tensor]:
    """The options for the (B, Lk) keys in use, and whether any key is not."""
    count = keep.sum(1)
    begin = (keep.cumsum(1) == 0).sum(1)
    end = (keep * torch.arange(1, keep.shape[1] + 1, device=keep.device)).amax(1)
    ranges: Options = {"key_begin": torch.minimum(begin, end), "key_end": end}
    masked: Options = {**ranges, "mask": keep[:, None, None, :]}
    if is_tracing(keep):
        return masked, ~keep.all()
    padded, holes = torch.stack([count < keep.shape[1], count < end - begin]).any(1).tolist()
    return masked if holes else ranges if padded else {}, padded


def _keeps_all(attention_mask: Tensor, first: int | Tensor, count: int) -> bool:
    """Whether the host can tell that it has no zero, and covers `count` keys from `first`."""
    if is_tracing(attention_mask):
        return False
    return bool(attention_mask.all()) and attention_mask.shape[-1] >= int(first) + count


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = stock.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    allow_is_bidirectional_skip: bool = False,
    **kwargs: Any,
) -> Tensor | None:
    """Eager attention's mask, carrying its rule. As there, None hides nothing."""
    shape = batch_size, 1, q_length, kv_length
    # A static cache's empty slots are not padding if causality hides them. Otherwise each step
    # would take a dozen small kernels here, and the one that fills the cache another compilation.
    is_causal = ("causal", True) in _terms(mask_function)
    last_keys = (q_offset, q_length) if is_causal else (kv_offset, kv_length)
    if (
        attention_mask is not None
        and attention_mask.shape[-1] < kv_offset + kv_length
        and _keeps_all(attention_mask, *last_keys)
    ):
        attention_mask = None
    keep = stock.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keep is not None:
        keep = keep[:, kv_offset : kv_offset + kv_length].bool()

    options = _structure(mask_function, keep is None and q_length == kv_length)
    if options is None:
        kwargs.update(allow_is_causal_skip=False, device=device)
        first = q_offset + 0  # a copy, as below

        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            seen: Tensor = mask_function(b, h, i + first, j + kv_offset)
            return seen if keep is None else seen & keep[b, j]

        def all_pairs() -> Any:
            sizes = batch_size, q_length, kv_length, first, kv_offset
            return stock.sdpa_mask(*sizes, mask_function, attention_mask, **kwargs)

        mask, pairs = _prepared.from_function(visible, all_pairs, shape, device)
        rule = Rule(shape, {"mask": mask}, keep is not None and ~keep.all(), pairs)
        return carry(rule, dtype, device)

    diagonal: Any = q_offset - kv_offset  # a copy: a static cache advances its tensor in place
    if options and isinstance(diagonal, Tensor):
        options["diagonal"] = diagonal.reshape(-1)
    elif options and diagonal != kv_length - q_length:
        options["diagonal"] = torch.full((1,), diagonal, device=device)
    padding, padded = ({}, False) if keep is None else _padding(keep)
    options.update(padding)
    may_be_packed = may_restart(shape) and reads_text(kwargs.get("config"))
    if not options and allow_is_bidirectional_skip and not may_be_packed:
        return None
    return carry(Rule(shape, options, padded), dtype, device)
