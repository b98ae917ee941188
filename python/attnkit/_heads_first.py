"""Drop-ins whose tensors are (..., heads, length, head size)."""

import math

import torch
from torch import Tensor

from ._attention import Options, attention


def mask_or_bias(x: Tensor) -> Options:
    return {"mask": x} if x.dtype == torch.bool else {"bias": x}


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    out = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    return out.transpose(1, 2)


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.dim())]


def _with_batch(x: Tensor, batch: torch.Size) -> Tensor:
    return x.expand(*batch, -1, -1, -1).flatten(0, -4)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _attend_broadcast(q: Tensor, k: Tensor, v: Tensor, gqa: bool, options: Options) -> Tensor:
    """Folds any leading axes into one of samples, and gives k and v the same heads."""
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise ValueError("query, key and value must each have at least 2 axes")
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (_with_axes(x, max(rank, 4)) for x in (q, k, v))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (_with_batch(x, batch) for x in (q, k, v))
    counts = q.shape[1], k.shape[1], v.shape[1]
    if not gqa:
        if any(count not in (1, max(counts)) for count in counts):
            raise ValueError(f"query, key and value have {counts} heads, which needs enable_gqa")
        q = _with_heads(q, max(counts))
    if counts[1] != counts[2]:
        k, v = (_with_heads(x, math.lcm(*counts[1:])) for x in (k, v))
    pairs = options.get("mask", options.get("bias"))
    if pairs is not None and pairs.dim() > 3 and len(batch) > 1:
        shared = pairs.shape[:-3].numel() == 1
        options.update(mask_or_bias(pairs.flatten(0, -4) if shared else _with_batch(pairs, batch)))
    out = _attend(q, k, v, options)
    return out.view((*batch, *out.shape[1:])[-rank:])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replaces `torch.nn.functional.scaled_dot_product_attention`."""
    options: Options = {"causal": is_causal, "top_left": True, "scale": scale, "dropout": dropout_p}
    if attn_mask is not None:
        if is_causal:
            raise ValueError("attn_mask and is_causal cannot both be given")
        if hasattr(attn_mask, "variant"):  # a CausalBias, whose module is slow to import
            options["causal"] = True
            options["top_left"] = attn_mask.variant.name == "UPPER_LEFT"
        else:
            options.update(mask_or_bias(attn_mask))
    q, k, v = query.shape, key.shape, value.shape
    usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if usual and (enable_gqa or q[1] == k[1]):
        return _attend(query, key, value, options)
    return _attend_broadcast(query, key, value, enable_gqa, options)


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
