"""The inference path of `nn.MultiheadAttention` and `nn.TransformerEncoder`.

It is one operator with the projections. Their other path calls `scaled_dot_product_attention`.
"""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import _C, _private
from .._attention import attention
from .._errors import ArgumentError
from ._choice import REFUSED, TOO_WIDE, why_not
from ._kernels import override

_KEYS = "CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA"
_PADDING = 1  # the mask_type of a mask of (B, L)


def _attend(
    rows: Tensor, heads: int, weight: Tensor, bias: Tensor, **options: Tensor | None
) -> Tensor:
    qkv = linear(rows, weight, bias).view(*rows.shape[:-1], 3, heads, -1)
    return attention(qkv, **options).flatten(-2)  # type: ignore[call-overload, no-any-return]


def _offsets(nested: Tensor) -> Tensor:
    sums = _private.nested_sizes(nested)[:, 0].cumsum(0)
    return torch.constant_pad_nd(sums, (1, 0)).to(nested.device, non_blocking=True)


def _attempt(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
    *unknown: object,
) -> tuple[Tensor, None] | str:
    if need_weights:
        return "need_weights"
    if reason := why_not(query):
        return reason
    if embed_dim > num_head * _C.AK_MAX_HEAD_SIZE:
        return TOO_WIDE
    if unknown or query is not key or key is not value or query.dim() != 3 or not query.numel():
        return REFUSED
    try:
        if not query.is_nested:
            if mask is not None:  # any value but 0 hides, even in floats
                mask = (mask[:, None, None] if mask_type == _PADDING else mask).logical_not()
            rows = _attend(query, num_head, qkv_weight, qkv_bias, mask=mask)
            return linear(rows, proj_weight, proj_bias), None
        if mask is not None or not query.is_contiguous() or _private.nested_sizes is None:
            return REFUSED
        rows, offsets = query.values()[: query.numel()].view(-1, embed_dim), _offsets(query)
        rows = _attend(rows, num_head, qkv_weight, qkv_bias, q_offsets=offsets, k_offsets=offsets)
    except (ArgumentError, NotImplementedError):
        return REFUSED
    out = torch.empty_like(query)
    packed = out.values()[: rows.numel()].view_as(rows)
    torch.addmm(proj_bias, rows, proj_weight.T, out=packed)
    return out, None


def install(undo: ExitStack) -> None:
    override(undo, "aten::_native_multi_head_attention", _KEYS, _attempt)
