"""Drop-ins whose tensors are (..., heads, length, head size)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._attention import attention, direct
from ._errors import ArgumentError
from ._mask import PreparedMask
from ._names import passes
from ._operator import without_default_device


def options_of(pairs: Tensor | None, causal: bool, scale: float | None) -> dict[str, Any]:
    """`attention`'s, for SDPA's arguments."""
    options: dict[str, Any] = {
        "causal": causal,
        "scale": scale,
        "top_left": True,
        "heads_first": True,
    }
    if pairs is not None:
        options["mask" if pairs.dtype is torch.bool else "bias"] = pairs
    return options


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.dim())]


def _with_batch(x: Tensor, batch: torch.Size) -> Tensor:
    return x.expand(*batch, -1, -1, -1).flatten(0, -4)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def broadcast(
    q: Tensor, k: Tensor, v: Tensor, pairs: Tensor | PreparedMask | None, gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | PreparedMask | None, tuple[int, ...]]:
    """Folds any leading axes into one of samples, and gives k and v the same heads.

    Last come the sizes that the result has before its length.
    """
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise ArgumentError("query, key and value must each have at least 2 axes")
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (_with_axes(x, max(rank, 4)) for x in (q, k, v))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (_with_batch(x, batch) for x in (q, k, v))
    counts = q.shape[1], k.shape[1], v.shape[1]
    if not gqa:
        if any(count not in (1, max(counts)) for count in counts):
            raise ArgumentError(f"query, key and value have {counts} heads, which needs enable_gqa")
        q = _with_heads(q, max(counts))
    if counts[1] != counts[2]:
        k, v = (_with_heads(x, math.lcm(*counts[1:])) for x in (k, v))
    if isinstance(pairs, PreparedMask):
        if pairs.shape[0] != 1 and batch[:-1].numel() != 1:
            raise NotImplementedError(
                f"attn_mask is a PreparedMask of {pairs.shape[0]} samples, which cannot be "
                f"broadcast to {tuple(batch)}; flatten those axes"
            )
    elif pairs is not None and pairs.dim() > 3 and len(batch) > 1:
        shared = pairs.shape[:-3].numel() == 1
        pairs = pairs.flatten(0, -4) if shared else _with_batch(pairs, batch)
    return q, k, v, pairs, (*batch, *q.shape[1:])[-rank:-2]


def is_usual(q: torch.Size, k: torch.Size, v: torch.Size, gqa: bool) -> bool:
    """Whether these shapes need no broadcasting."""
    if not len(q) == len(k) == len(v) == 4:
        return False
    return q[0] == k[0] == v[0] and k[1] == v[1] and (gqa or q[1] == k[1])


def _with_a_column(x: Tensor) -> Tensor:
    """Zeros, which change no score, in place of an empty head."""
    return x if x.shape[-1] else torch.nn.functional.pad(x, (0, 1))


@without_default_device
def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, gqa: bool, options: dict[str, Any]
) -> Tensor:
    if attn_mask is not None:
        if options["causal"]:
            raise ArgumentError("attn_mask and is_causal cannot both be given")
        if hasattr(attn_mask, "variant"):  # a CausalBias, whose module is slow to import
            options |= {"causal": True, "top_left": attn_mask.variant.name == "UPPER_LEFT"}
            attn_mask = None
    q, k, v = query.shape, key.shape, value.shape
    leading = None
    if not is_usual(q, k, v, gqa):
        query, key, value, attn_mask, leading = broadcast(query, key, value, attn_mask, gqa)
    if q[-1] == k[-1] == 0 or v[-1] == 0:
        query, key, value = map(_with_a_column, (query, key, value))
    if attn_mask is not None:
        is_mask = isinstance(attn_mask, PreparedMask) or attn_mask.dtype == torch.bool
        options["mask" if is_mask else "bias"] = attn_mask
    out: Tensor = attention(query, key, value, heads_first=True, **options)
    if v[-1] == 0:
        out = out[..., :0]
    return out if leading is None else out.view(*leading, *out.shape[2:])


@passes(query="q", key="k", value="v", attn_mask="mask bias prepared_mask_storage")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replaces `torch.nn.functional.scaled_dot_product_attention`, and takes a PreparedMask."""
    is_simple = attn_mask is None or (type(attn_mask) is Tensor and not is_causal)
    if is_simple and not (dropout_p or is_dynamo_compiling()):
        options = options_of(attn_mask, is_causal, scale)  # type: ignore[arg-type]
        out: Tensor | None = direct(query, key, value, False, not enable_gqa, options)
        if out is not None:
            return out
    options = {"top_left": True, "causal": is_causal, "scale": scale, "dropout": dropout_p}
    return _attend(query, key, value, attn_mask, enable_gqa, options)


@passes(q="query", k="key", v="value")
def flash_attn_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sm_scale: float,
    causal: bool = True,
    BLOCK_M: int = 128,
    BLOCK_N: int = 64,
) -> Tensor:
    """Attention over (B, H, N, D). The block sizes are only hints: attnkit picks its own."""
    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=sm_scale)
