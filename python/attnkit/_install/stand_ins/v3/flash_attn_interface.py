"""attnkit, standing in for FlashAttention-3, with the private passes that ring attention calls."""

from torch import Tensor

from attnkit import attention_backward
from attnkit.flash_attn_3 import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _refuse(**tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            raise NotImplementedError(f"{name} is not offered by the private functions")


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, None, None]:
    """Gives out and lse for dense or packed keys. For a cache, call `flash_attn_with_kvcache`."""
    _refuse(
        k_new=k_new, v_new=v_new, cu_seqlens_k_new=cu_seqlens_k_new, seqused_q=seqused_q,
        seqused_k=seqused_k, page_table=page_table, kv_batch_idx=kv_batch_idx, leftpad_k=leftpad_k,
        rotary_cos=rotary_cos, rotary_sin=rotary_sin, seqlens_rotary=seqlens_rotary,
    )  # fmt: skip
    window = window_size_left, window_size_right
    rule = (
        softmax_scale,
        causal,
        qv,
        q_descale,
        k_descale,
        v_descale,
        window,
        attention_chunk,
        softcap,
    )
    q, k, v = q.detach(), k.detach(), v.detach()
    if cu_seqlens_q is None:
        _refuse(cu_seqlens_k=cu_seqlens_k)
        out, lse = flash_attn_func(q, k, v, *rule, return_attn_probs=True)
    else:
        packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, None
        out, lse = flash_attn_varlen_func(q, k, v, *(packing + rule), return_attn_probs=True)
    return out if out_ is None else out_.copy_(out), lse, None, None


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> None:
    """Fills dq, dk and dv."""
    _refuse(sequed_q=sequed_q, sequed_k=sequed_k)
    tensors = [x.detach() for x in (dout, q, k, v, out, softmax_lse)]
    grads = attention_backward(
        *tensors, q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k,
        scale=softmax_scale, causal=is_causal, softcap=softcap, deterministic=deterministic,
        window_left=window_size_left if window_size_left >= 0 else None,
        window_right=window_size_right if window_size_right >= 0 else None,
    )  # fmt: skip
    for target, grad in zip((dq, dk, dv), grads[:3], strict=True):
        if target is not None:
            target.copy_(grad)
