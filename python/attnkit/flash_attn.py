"""Replaces the functions of flash-attn 2.8, whose signatures these are.

The maximum lengths are only hints there, and attnkit needs none, except over pages.
"""

from typing import Any

from torch import Tensor

from . import flash_attn_3
from ._attention import attend
from ._decode import step
from ._errors import ArgumentError
from ._names import passes
from ._operator import without_default_device


def _attend(
    tensors: tuple[Tensor, Tensor | None, Tensor | None],
    offsets: tuple[Tensor | None, Tensor | None],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if return_attn_probs and dropout_p:
        raise NotImplementedError("return_attn_probs with dropout: S_dmask is never stored")
    (q, k, v), (left, right) = tensors, window_size
    options = {
        "q_offsets": offsets[0],
        "k_offsets": offsets[1],
        "dropout": dropout_p,
        "scale": softmax_scale,
        "causal": causal,
        "window_left": left if left >= 0 else None,
        "window_right": right if right >= 0 else None,
        "softcap": softcap,
        "alibi_slopes": None if alibi_slopes is None else alibi_slopes.detach(),
        "deterministic": deterministic,
    }
    results = attend(q, k, v, return_attn_probs, options)
    return (*results, None) if return_attn_probs else results


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, Lq, H, D); k and v are (B, Lk, Hk, D)."""
    return _attend(
        (q, k, v), (None, None),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


@passes(kv="k v")
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (B, Lk, 2, Hk, D)."""
    return _attend(
        (q, kv, None), (None, None),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


@passes(qkv="q k v")
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (B, L, 3, H, D)."""
    return _attend(
        (qkv, None, None), (None, None),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def _refuse_8_bits(name: str, cache: Tensor) -> None:
    if cache.dtype.itemsize == 1:  # there is no way to give its scales
        raise ArgumentError(f"{name} has dtype {cache.dtype}; 8-bit caches need attnkit.decode")


@passes(cu_seqlens_q="q_offsets", cu_seqlens_k="k_offsets seqused_k")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is (total_q, H, D); k and v are (total_k, Hk, D), or with block_table (pages, P, Hk, D)."""
    if block_table is not None:
        _refuse_8_bits("k", k)
        results = flash_attn_3.flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, None, max_seqlen_q, seqused_k=cu_seqlens_k.diff(),
            block_table=block_table, dropout_p=dropout_p, softmax_scale=softmax_scale,
            causal=causal, window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
            deterministic=deterministic, return_attn_probs=return_attn_probs,
        )  # fmt: skip
        return (*results, None) if return_attn_probs else results
    return _attend(
        (q, k, v), (cu_seqlens_q, cu_seqlens_k),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


@passes(kv="k v", cu_seqlens_q="q_offsets", cu_seqlens_k="k_offsets")
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (total_k, 2, Hk, D)."""
    return _attend(
        (q, kv, None), (cu_seqlens_q, cu_seqlens_k),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


@passes(qkv="q k v", cu_seqlens="q_offsets k_offsets")
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (total, 3, H, D)."""
    return _attend(
        (qkv, None, None), (cu_seqlens, cu_seqlens),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


@without_default_device
@passes(
    cache_seqlens="lengths",
    cache_leftpad="key_begin",
    cache_batch_idx="page_table",
    block_table="page_table",
)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """q is (B, Lq, H, D); the caches are (B, L, Hk, D), or with block_table (pages, P, Hk, D)."""
    if block_table is not None and cache_batch_idx is not None:
        raise ArgumentError("give block_table or cache_batch_idx, not both")
    _refuse_8_bits("k_cache", k_cache)
    left, right = window_size
    options = {
        "page_table": cache_batch_idx if block_table is None else block_table,
        "key_begin": cache_leftpad,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "rotary_interleaved": rotary_interleaved,
        "rotary_same_queries": not causal and left < 0 and right < 0,
        "causal": causal,
        "window_left": left if left >= 0 else None,
        "window_right": right if right >= 0 else None,
        "scale": softmax_scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "deterministic": num_splits > 0,  # a fixed split is how its callers ask for the same bits
    }
    return step((q, k_cache, v_cache, k, v), cache_seqlens, return_softmax_lse, options)
