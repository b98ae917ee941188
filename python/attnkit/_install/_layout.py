"""The order in memory that PyTorch gives attention's result. Programs take views that need it."""

import functools

import torch
from torch import Tensor
from torch.backends import cuda

from .._schema import Values


def _is_fused_on_cpu(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    if dropout or q.size(3) != v.size(3) or not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        return False
    return mask is None or (mask.dim() != 3 and not mask.requires_grad)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.size(3) == v.size(3) <= 256 and k.stride(3) == v.stride(3) == 1


def _as_if_unfused(out: Tensor) -> Tensor:
    """That back end's derivative does not read its result, so a program may write to it."""
    return (
        out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    )


def of_usual(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    gqa: bool,
) -> Tensor:
    """For inputs of four axes that need no broadcasting. It seldom has to copy.

    `out` is in q's order, as with the flash and cuDNN back ends. The efficient one always puts the
    length before the heads, and the unfused one after.
    """
    if not q.is_cuda:
        is_same = not out.requires_grad and out.is_contiguous()
        return out if is_same or _is_fused_on_cpu(q, k, v, mask, dropout) else _as_if_unfused(out)
    if mask is None and q.itemsize == 2 and _suits_flash(q, k, v):  # spares the questions below
        return out
    call = cuda.SDPAParams(q, k, v, mask, dropout, causal, gqa)
    if cuda.can_use_flash_attention(call):
        return out
    if cuda.can_use_cudnn_attention(call):
        is_kept = q.shape[3] == v.shape[3] or q.is_contiguous()
    else:
        is_kept = False
        if not cuda.can_use_efficient_attention(call):
            return _as_if_unfused(out)
    return out if is_kept else out.transpose(1, 2).contiguous().transpose(1, 2)


@functools.cache
def fuses_broadcasts() -> bool:
    """Whether this torch gives three axes, or one head of keys, to its fused back ends."""
    x = torch.zeros(2, 2, 8, dtype=torch.float32, device="cpu").transpose(0, 1)
    return not torch.nn.functional.scaled_dot_product_attention(x, x, x).is_contiguous()


def of_broadcast(out: Tensor, given: Values, qkv: Values, dropout: float, causal: bool) -> Tensor:
    """`qkv` is the first three of `given` with four axes each."""
    (query, key, value, mask), (q, k, v) = given, qkv
    is_alike = (
        query.dim() == key.dim() == value.dim() in (3, 4)
        and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
    )
    if not (
        fuses_broadcasts() and is_alike and key.shape[-3] == value.shape[-3] <= query.shape[-3]
    ):
        return _as_if_unfused(out)
    if mask is not None and mask.dim() == query.dim() == 3:
        mask = mask[None]
    return of_usual(out, q, k, v, mask, dropout, causal, True)
