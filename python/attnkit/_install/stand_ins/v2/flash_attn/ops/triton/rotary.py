"""Rotary embedding, in PyTorch's own operators. attnkit's kernels rotate only while decoding."""

import torch
from torch import Tensor


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """(B or 1, L), or (L) for packed rows."""
    rows = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return rows + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sample = torch.searchsorted(cu_seqlens[1:-1], rows, right=True)
    return rows - cu_seqlens[sample] + (offsets[sample] if isinstance(offsets, Tensor) else offsets)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """x is (B, L, H, D), or (total, H, D) with cu_seqlens; the tables are (positions, R / 2).

    `max_seqlen` only sizes flash-attn's launch.
    """
    if cu_seqlens is None and isinstance(seqlen_offsets, int):
        rows: slice | Tensor = slice(seqlen_offsets, seqlen_offsets + x.shape[-3])
        if rows.stop > len(cos):  # type: ignore[union-attr]
            raise ValueError(
                f"cos has {len(cos)} rows, too few for {x.shape[-3]} from {seqlen_offsets}"
            )
    else:
        rows = _positions(x, seqlen_offsets, cu_seqlens)
    cos, sin = cos[rows].unsqueeze(-2).float(), sin[rows].unsqueeze(-2).float()
    half, sign = cos.shape[-1], -1 if conjugate else 1
    halves = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    a, b = (x[..., columns] for columns in halves)
    turned = torch.addcmul(a * cos, b, sin, value=-sign), torch.addcmul(b * cos, a, sin, value=sign)
    out = x if inplace else x.clone()
    for columns, values in zip(halves, turned, strict=True):
        out[..., columns] = values
    return out
