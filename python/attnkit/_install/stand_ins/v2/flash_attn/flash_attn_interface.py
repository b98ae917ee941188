"""flash-attn's functions, and the private passes from which ring attention is built.

Those have no autograd. The forward's `rng_state` holds the dropout seed, for the backward.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit import attention, attention_backward
from attnkit.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _options(
    dropout: float,
    scale: float | None,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    return {
        "dropout": dropout,
        "scale": scale,
        "causal": causal,
        "window_left": left if left >= 0 else None,
        "window_right": right if right >= 0 else None,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
    }


def _forward(
    q: Tensor, k: Tensor, v: Tensor, return_softmax: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if return_softmax:
        raise NotImplementedError("return_softmax: S_dmask is never stored")
    rng_state = q.new_empty(2, dtype=torch.int64)
    if options["dropout"]:
        options["dropout_seed"] = rng_state.random_(1 << 62)[:1]
    with torch.no_grad():
        out, lse = attention(q, k, v, return_lse=True, **options)
    return out, lse, q.new_empty(0), rng_state


def _backward(
    tensors: tuple[Tensor, ...],
    targets: tuple[Tensor | None, ...],
    deterministic: bool,
    rng_state: Tensor | None,
    options: dict[str, Any],
) -> None:
    if options["dropout"] and rng_state is not None:
        options["dropout_seed"] = rng_state[:1]
    with torch.no_grad():
        grads = attention_backward(*tensors, deterministic=deterministic, **options)
        for target, grad in zip(targets, grads, strict=False):
            if target is not None and grad is not None:
                target.copy_(grad)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives out, lse, an empty S_dmask and rng_state."""
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes)
    return _forward(q, k, v, return_softmax, options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every element is written, whatever `zero_tensors` says."""
    for name, x in ("block_table", block_table), ("leftpad_k", leftpad_k), ("seqused_k", seqused_k):
        if x is not None:
            raise NotImplementedError(f"{name} is not offered by _flash_attn_varlen_forward")
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes)
    options |= {"q_offsets": cu_seqlens_q, "k_offsets": cu_seqlens_k}
    return _forward(q, k, v, return_softmax, options)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Fills dq, dk and dv."""
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes)
    _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), deterministic, rng_state, options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, *window, softcap, alibi_slopes)
    options |= {"q_offsets": cu_seqlens_q, "k_offsets": cu_seqlens_k}
    _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), deterministic, rng_state, options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
