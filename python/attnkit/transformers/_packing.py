"""Finds the documents of a packed batch, by the rules of transformers' flash back end."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers.utils.import_utils import is_tracing

from ._rule import Rule, hide, same_sequence

_MEDIA_FIELDS = "image_size", "num_mel_bins", "conv_dim"  # some towers have a vocabulary

# The classes of towers' attention layers that pass the offsets of their own images or windows.
PACKING_LAYERS: list[type] = []


def reads_text(config: Any) -> bool:
    """Whether a layer's tokens are the text's. Models pass its keywords on to their towers too."""
    return hasattr(config, "vocab_size") and not any(hasattr(config, x) for x in _MEDIA_FIELDS)


def offsets_from(starts: Tensor) -> Tensor:
    """From the tokens that start a sequence, for the rows laid end to end."""
    numbers = starts.flatten().cumsum(0)
    # A trace cannot read the count, so there every token may start a sequence; the rest are empty.
    count = numbers.numel() if is_tracing(numbers) else int(numbers[-1])
    return torch.searchsorted(numbers, torch.arange(1, count + 2, device=numbers.device))


def may_restart(shape: tuple[int, ...]) -> bool:
    """Whether position_ids can pack a batch with a mask of this shape: one row, and no history."""
    return shape[0] == 1 and shape[2] == shape[3] and shape[2] > 1


def _restarts(rule: Rule, position_ids: Tensor, training: bool) -> Tensor | None:
    """The offsets of documents that each start at the least position, if there are several."""
    if rule.restarts is not None and rule.restarts[0] is position_ids:
        return rule.restarts[1]
    starts = position_ids[0] == position_ids.min()
    starts[:1] = True
    offsets = offsets_from(starts)
    found = offsets if len(offsets) > 2 else None
    # A compiled, checkpointed layer may have no side effects. The compiler merges the repeats.
    if not (training and is_dynamo_compiling()):
        rule.restarts = position_ids, found
    return found


def _in_each_row(offsets: Tensor, batch: int, length: int) -> Tensor:
    """A tower's offsets divide every row alike."""
    if batch == 1:
        return offsets
    return torch.cat([offsets[:1], *(offsets[1:] + row * length for row in range(batch))])


def find_documents(
    layer: nn.Module,
    rule: Rule | None,
    q: Tensor,
    k: Tensor,
    position_ids: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
) -> Tensor | None:
    """The documents' offsets: the caller's, else the mask's, else those of position_ids."""
    if q_offsets is not None and isinstance(layer, tuple(PACKING_LAYERS)):
        return _in_each_row(q_offsets.to(q.device), *q.shape[:2])
    if rule is not None and rule.padded is True:  # padding overrides packing
        return None
    if q_offsets is not None and reads_text(getattr(layer, "config", None)):
        if q.shape[1] != k.shape[1] or k_offsets is None or k_offsets.shape != q_offsets.shape:
            raise NotImplementedError(
                f"it has {q.shape[1]} queries and {k.shape[1]} keys, "
                "but cu_seq_lens_q and cu_seq_lens_k must describe the same tokens"
            )
        return q_offsets.to(q.device)
    if rule is None:
        return None
    if "q_offsets" in rule.options:
        return rule.options["q_offsets"]
    if position_ids is None or not may_restart(rule.shape) or position_ids.shape != q.shape[:2]:
        return None
    is_text = reads_text(getattr(layer, "config", None))
    return _restarts(rule, position_ids, layer.training) if is_text else None


def separate(options: Any, offsets: Tensor, padded: bool | Tensor, batch: int, length: int) -> None:
    """Changes the options so that they keep documents apart."""
    options.pop("q_offsets", None)
    options.pop("k_offsets", None)
    if isinstance(padded, Tensor):  # the device decides: one document, if there is padding
        offsets = torch.where(padded, (offsets > 0) * (batch * length), offsets)
    # A packed sequence counts a mask's columns from its own start. That suits only the padding
    # mask of one row, which is all ones if the row has several documents.
    mask = options.get("mask")
    row_padding = isinstance(padded, Tensor) and mask is not None and mask.shape[:3] == (1, 1, 1)
    if "bias" in options or (mask is not None and not row_padding):
        hide(options, same_sequence(offsets, batch, length))
        return
    for name in ("key_begin", "key_end", "diagonal"):
        options.pop(name, None)
    options["q_offsets"] = options["k_offsets"] = offsets
