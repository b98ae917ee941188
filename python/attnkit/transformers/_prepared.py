"""Prepares a mask that has a row for each query, so that layers and passes share the work."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from .._mask import PreparedMask

# A smaller mask has too few cells to skip.
LEAST_QUERIES, LEAST_PAIRS = 128, 1 << 16
# A larger one is evaluated in pieces, which makes the host wait but needs no tensor of all pairs.
MOST_STORED_PAIRS = 1 << 26


def pays(queries: int, keys: int, example: Tensor) -> bool:
    return not is_tracing(example) and queries >= LEAST_QUERIES and queries * keys >= LEAST_PAIRS


def _can_prepare(mask: Any) -> bool:
    is_bools = type(mask) is Tensor and mask.dtype == torch.bool and mask.dim() == 4
    return is_bools and pays(mask.shape[2], mask.shape[3], mask) and not mask.is_meta


def from_function(
    visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    all_pairs: Callable[[], Tensor],
    shape: tuple[int, int, int, int],
    device: Any,
) -> tuple[Tensor | PreparedMask, Callable[[], Tensor] | None]:
    """A model's mask, and if it is prepared, the way to its pairs."""
    example = torch.empty(0, device=device)
    if example.is_meta or not pays(*shape[2:], example):
        return all_pairs(), None
    if math.prod(shape) > MOST_STORED_PAIRS:
        return PreparedMask.from_mask_mod(visible, *shape, device), all_pairs
    pairs = all_pairs()
    return PreparedMask.from_tensor(pairs), lambda: pairs


def for_one_forward(mask: Any) -> Any:
    """A user's own mask, as a new tensor that carries its prepared form."""
    if not _can_prepare(mask):
        return mask
    with torch.inference_mode(False):  # an inference tensor counts no writes
        own = mask.clone() if mask.is_inference() else mask.detach()
    own.prepared = own._version, PreparedMask.from_tensor(own)
    return own


def carried_by(mask: Tensor) -> Tensor | PreparedMask:
    """Its prepared form, unless the model has written to it since."""
    if is_tracing(mask):
        return mask
    version, prepared = getattr(mask, "prepared", (None, None))
    return prepared if prepared is not None and version == mask._version else mask


def for_both_passes(mask: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
    """For a mask that is one layer's own, such as a sparse selection."""
    if not _can_prepare(mask) or mask.shape[2:] != (q.shape[1], k.shape[1]):
        return mask
    has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    return PreparedMask.from_tensor(mask) if has_backward else mask
