"""Drop-ins whose tensors are (..., heads, length, head size)."""

import math

import torch
from torch import Tensor

from ._attention import attention
from ._mask import PreparedMask
from ._names import passes


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.dim())]


def _with_batch(x: Tensor, batch: torch.Size) -> Tensor:
    return x.expand(*batch, -1, -1, -1).flatten(0, -4)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _broadcast(
    q: Tensor, k: Tensor, v: Tensor, pairs: Tensor | PreparedMask | None, gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | PreparedMask | None, tuple[int, ...]]:
    """Folds any leading axes into one of samples, and gives k and v the same heads.

    Last come the sizes that the result has before its length.
    """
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
    bias, top_left = None, True
    if attn_mask is not None:
        if is_causal:
            raise ValueError("attn_mask and is_causal cannot both be given")
        if hasattr(attn_mask, "variant"):  # a CausalBias, whose module is slow to import
            is_causal, top_left = True, attn_mask.variant.name == "UPPER_LEFT"
            attn_mask = None
    q, k, v = query.shape, key.shape, value.shape
    usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    leading = None
    if not (usual and (enable_gqa or q[1] == k[1])):
        query, key, value, attn_mask, leading = _broadcast(query, key, value, attn_mask, enable_gqa)
    mask = attn_mask
    if mask is not None and not isinstance(mask, PreparedMask) and mask.dtype != torch.bool:
        mask, bias = None, mask
    out = attention(
        query,
        key,
        value,
        bias=bias,
        mask=mask,
        top_left=top_left,
        causal=is_causal,
        scale=scale,
        dropout=dropout_p,
        heads_first=True,
    )
    return out if leading is None else out.view(*leading, *out.shape[2:])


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
