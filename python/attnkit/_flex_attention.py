"""Replaces FlexAttention, for masks."""

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _block_mask
from ._attention import attend, direct_flat, pieces
from ._mask import PreparedMask, from_grid
from ._mask_mod import Trace
from ._names import passes
from ._operator import untraced, without_default_device

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

_ANY_LENGTHS = 1 << 30, 1 << 30  # the BLOCK_SIZE with which torch checks no lengths


class _Converted(NamedTuple):
    mask: PreparedMask
    origin: object  # all that the mask depends on
    held: list[Tensor]  # so that no other tensor gets an id or an address in `origin`


_converted: "weakref.WeakKeyDictionary[BlockMask, _Converted]" = weakref.WeakKeyDictionary()


def _state(x: Tensor) -> object:
    """Differs after a write to x. It equals nothing if x does not count its writes."""
    if x.is_inference() or type(x) not in (Tensor, torch.nn.Parameter):
        return object()
    return id(x), getattr(x, "_version", object()), x.data_ptr(), x.shape, x.stride()


@untraced
def _prepare(block_mask: "BlockMask", query: Tensor, key: Tensor) -> PreparedMask:
    """Converts a BlockMask, unless nothing has changed since it was last converted."""
    (samples, heads, queries, _), keys = query.shape, key.shape[2]
    made_for, device = tuple(block_mask.seq_lengths), block_mask.kv_indices.device
    if made_for != (queries, keys) and tuple(block_mask.BLOCK_SIZE) != _ANY_LENGTHS:
        raise ValueError(
            f"block_mask was made for lengths {made_for}, but the call has {queries} queries and "
            f"{keys} keys"
        )
    if device != query.device:
        raise ValueError(f"block_mask is on {device}, but query is on {query.device}")
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            "a BlockMask cannot be converted within a CUDA graph; pass what "
            "PreparedMask.from_block_mask made of it before the capture"
        )
    names = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
    held = [x for name in names if (x := getattr(block_mask, name)) is not None]
    steps = None
    if samples and heads and queries and keys:
        trace = Trace(block_mask.mask_mod, device)
        held, steps = held + trace.captured, trace.steps
    stream = torch.cuda.current_stream(device).cuda_stream if query.is_cuda else None
    sizes = samples, heads, queries, keys, tuple(block_mask.BLOCK_SIZE)
    origin = sizes, stream, steps, [_state(x) for x in held]
    last = _converted.get(block_mask)
    if last is None or last.origin != origin:
        with torch.inference_mode(False):  # a later call may save it for a backward
            mask = from_grid(_block_mask.evaluate(block_mask, samples, heads, (queries, keys)))
        last = _converted[block_mask] = _Converted(mask, origin, held)
    return last.mask


@without_default_device
def _checked(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor]:
    """The keys and values, with a sample for each of the query's."""
    for name, x in ("query", query), ("key", key), ("value", value):
        if x.is_nested or x.dim() != 4:
            raise NotImplementedError(f"{name} must be a dense tensor of (B, H, L, D)")
    q, k = query.shape, key.shape
    if q[1] != k[1] and not enable_gqa:
        raise ValueError(f"query has {q[1]} heads and key has {k[1]}, which needs enable_gqa")
    if q[0] != 1 == k[0] == value.shape[0]:
        return key.expand(q[0], -1, -1, -1), value.expand(q[0], -1, -1, -1)
    return key, value


@passes(query="q", key="k", value="v", block_mask="prepared_mask_storage")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: "BlockMask | PreparedMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """Replaces `torch.nn.attention.flex_attention.flex_attention`, and compiles nothing.

    A BlockMask is converted when it is first used, and again after it has changed. A PreparedMask
    may stand in its place. `kernel_options` are only hints: attnkit picks its own tiles.
    """
    if score_mod is not None:
        raise NotImplementedError(
            "score_mod needs a compiler; call attnkit.attention with bias, softcap or alibi_slopes"
        )
    if return_aux is not None and return_lse:
        raise ValueError("return_lse and return_aux cannot both be given")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, which attnkit does not keep")
    options: dict[str, Any] = {"scale": scale, "heads_first": True}
    is_prepared = block_mask is None or isinstance(block_mask, PreparedMask)
    mask: Any = block_mask
    if is_prepared and return_aux is None and not is_dynamo_compiling():
        flat = options if mask is None else options | pieces(mask)
        results = direct_flat(query, key, value, return_lse, not enable_gqa, flat)
        if results is not None:
            return results
    key, value = _checked(query, key, value, enable_gqa)
    options["mask"] = mask if is_prepared else _prepare(mask, query, key)
    if return_aux is None:
        return attend(query, key, value, return_lse, options)
    out, lse = attend(query, key, value, True, options)
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse=lse if return_aux.lse else None)
