"""Replaces FlashMLA, whose signatures these are, with what vLLM's copy adds.

A row holds a token's latent, which is also its value, and then any rotary columns. The scheduler's
metadata and `num_splits` only tune FlashMLA's kernels.
"""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from ._decode import decode
from ._merge import merge
from ._names import passes


class FlashMLASchedMeta:
    """Holds nothing, since each of attnkit's calls divides its own work."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    return cache_seqlens.new_empty(0), cache_seqlens.new_empty(0)


def _check_format(name: str, cache: Tensor, q: Tensor, is_packed: bool) -> None:
    width, wanted = cache.shape[-1], q.shape[-1]
    if is_packed or (cache.dtype.itemsize == 1 and width != wanted):
        raise NotImplementedError(
            f"{name} has FlashMLA's quantised format of {width * cache.dtype.itemsize} bytes a "
            f"token, which is not offered; give rows of q's {wanted} columns, without "
            "is_fp8_kvcache"
        )
    if width != wanted:
        raise ValueError(f"{name} has {width} columns, but must have q's {wanted}")


def _check_factors(name: str, x: Tensor, count: int, device: torch.device) -> None:
    """For those that the library does not see."""
    if x.dtype != torch.float32:
        raise ValueError(f"{name} has dtype {x.dtype}, but must be float32")
    if x.device != device:
        first = f"q is on {device}" if device.type == "meta" else f"{name} is on {x.device}"
        raise ValueError(f"{first}, but q and {name} must be on one device")
    if x.dim() > 1 or x.numel() != count:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have ({count})")


@passes(q="qv", cache="k_cache v_cache")
def _attend(q: Tensor, cache: Tensor, latent: int, **options: Any) -> tuple[Tensor, Tensor]:
    if not 0 < latent <= q.shape[-1]:
        raise ValueError(f"the values have {latent} columns, but must have 1 to q's {q.shape[-1]}")
    values = cache[..., :latent]
    if latent < q.shape[-1]:
        options["qv"], q, cache = q[..., :latent], q[..., latent:], cache[..., latent:]
    results: tuple[Tensor, Tensor] = decode(q, cache, values, return_lse=True, **options)
    return results


def _finish(out: Tensor, lse: Tensor, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """FlashMLA's sink stays out of lse, and its lse of a row without keys is +inf."""
    if sink is not None:
        _check_factors("attn_sink", sink, lse.shape[1], lse.device)
        out *= (lse.mT - sink).sigmoid().masked_fill(lse.mT == -inf, 0)[..., None]
    return out, lse.nan_to_num(nan, inf, inf)


@passes(extra_k_cache="cache", extra_indices_in_kvcache="key_slots", extra_topk_length="lengths")
def _attend_to_extra(
    q: Tensor,
    extra_k_cache: Tensor | None,
    extra_indices_in_kvcache: Tensor | None,
    extra_topk_length: Tensor | None,
    latent: int,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    if extra_k_cache is None or extra_indices_in_kvcache is None:
        raise ValueError("a second cache needs both extra_k_cache and extra_indices_in_kvcache")
    _check_format("extra_k_cache", extra_k_cache, q, False)
    options |= {"key_slots": extra_indices_in_kvcache, "lengths": extra_topk_length}
    return _attend(q, extra_k_cache, latent, **options)


@passes(
    k_cache="cache",
    block_table="page_table",
    indices="key_slots",
    topk_length="lengths",
    cache_seqlens="lengths",
)
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """q is (B, Lq, H, D) and k_cache (pages, P, Hk, D); gives out and lse (B, H, Lq).

    `indices` (B, Lq, topk) lists each query's slots, in place of block_table and cache_seqlens.
    """
    _check_format("k_cache", k_cache, q, is_fp8_kvcache)
    options: dict[str, Any] = {"scale": softmax_scale, "causal": causal}
    options["deterministic"] = enable_batch_invariant
    extra = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
    has_extra = any(x is not None for x in extra)
    if indices is not None:
        where = {"key_slots": indices, "lengths": topk_length}
    elif block_table is None or cache_seqlens is None:
        raise ValueError("block_table and cache_seqlens are required without indices")
    elif has_extra or topk_length is not None:
        raise ValueError("topk_length and a second cache need indices")
    else:
        where = {"page_table": block_table, "lengths": cache_seqlens}
    out, lse = _attend(q, k_cache, head_dim_v, out=out, **where, **options)
    if has_extra:
        both, lse = merge((out, lse), _attend_to_extra(q, *extra, head_dim_v, **options))
        out.copy_(both)
    return _finish(out, lse, attn_sink)


@passes(
    k_cache="cache", block_table="page_table", cache_seqlens="lengths", descale_k="k_scale v_scale"
)
def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """q and k_cache are e4m3, each with one scale. The products and the result are bfloat16."""
    if q.dtype != torch.float8_e4m3fn:
        raise ValueError(f"q has dtype {q.dtype}, but must be float8_e4m3fn")
    _check_format("k_cache", k_cache, q, False)
    if descale_q is not None:
        _check_factors("descale_q", descale_q, 1, q.device)
        q = q.float() * descale_q
    results = _attend(
        q.bfloat16(), k_cache, head_dim_v, page_table=block_table, lengths=cache_seqlens,
        scale=softmax_scale, causal=causal, k_scale=descale_k, v_scale=descale_k,
    )  # fmt: skip
    return _finish(*results)


@passes(kv="cache", indices="key_slots", topk_length="lengths")
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """q is (T, H, D), kv is (S, 1, D) and indices are (T, 1, topk), of which those outside kv are
    skipped. Gives out, None in place of the largest scores, and lse (T, H)."""
    _check_format("kv", kv, q, False)
    result, lse = _attend(
        q[:, None], kv[None], d_v, key_slots=indices.masked_fill(indices >= len(kv), -1),
        lengths=topk_length, scale=sm_scale, out=None if out is None else out[:, None],
    )  # fmt: skip
    result, lse = _finish(result, lse, attn_sink)
    return result[:, 0] if out is None else out, None, lse[..., 0]
