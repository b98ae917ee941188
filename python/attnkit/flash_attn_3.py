"""Replaces FlashAttention-3's `flash_attn_interface`, whose signatures these are.

What vLLM's and SGLang's forks add is keyword-only. As in FlashAttention-3, a descale applies only
to an e4m3 tensor. `pack_gqa`, `scheduler_metadata` and `max_seqlen_k` only tune its kernels, as do
`num_splits` and `sm_margin` without a cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._attention import attend
from ._decode import decode, step
from ._merge import merge
from ._names import passes
from ._operator import without_default_device

_MOST_PARTS = 32  # of one merge
_VERSION_KEYWORDS = "fa_version", "ver"  # they choose among a fork's kernels
# The arguments that attnkit does not offer, each with the value that asks for nothing.
_NOT_OFFERED: dict[str, object] = {
    **dict.fromkeys(["output_scale", "cp_tot_seqused_k", "dynamic_causal"]),
    **dict.fromkeys(["mask_mod", "score_mod", "aux_tensors", "aux_tensor_leading_dims"]),
    **dict.fromkeys(["block_sparse_tensors", "gather_kv_indices", "gather_kv_valid_length"]),
    **dict.fromkeys(["sfq", "sfk", "sfv", "rel_bias", "rel_bias_prep_cache"]),
    **{"rel_bias_presheared": False, "cp_world_size": 1, "cp_rank": 0},
}


def _check(q: Tensor, others: dict[str, Any]) -> None:
    if q.dtype == torch.float8_e4m3fn:
        raise NotImplementedError("q is float8_e4m3fn, which only a cache may be")
    for name, value in others.items():
        if name in _VERSION_KEYWORDS:
            continue
        if name not in _NOT_OFFERED:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if isinstance(value, Tensor) or value != _NOT_OFFERED[name]:
            raise NotImplementedError(f"{name} is not offered, and must be {_NOT_OFFERED[name]}")


def _either(names: str, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is not None and second is not None:
        raise ValueError(f"give {names}, not both")
    return second if first is None else first


def _operands(
    q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None, only_qv: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """q, k and qv. Without q's term, the values are the keys, and q and k are not read."""
    if only_qv:
        if qv is None:
            raise ValueError("only_qv needs qv")
        return qv, v, None
    if q is None or k is None:
        raise ValueError("q and the keys may be None only with only_qv")
    return q, k, qv


def _scores(
    scale: float | None, causal: bool, window_size: Sequence[int] | None, softcap: float
) -> dict[str, Any]:
    left, right = window_size or (-1, -1)
    options = {"scale": scale, "causal": causal, "softcap": softcap}
    if left >= 0:
        options["window_left"] = left
    if right >= 0:
        options["window_right"] = right
    return options


def _scale_of(cache: Tensor, name: str, descale: Tensor | None) -> Tensor | None:
    """From (B, Hk) to (Hk). The host cannot see whether the rows are equal, only their stride."""
    if descale is None or cache.dtype.itemsize > 1:
        return None
    if descale.dim() == 2 and len(descale) > 1 and descale.stride(0) != 0:
        raise NotImplementedError(f"{name} has a row for each sample; expand one row instead")
    return descale[0] if descale.dim() == 2 else descale


def _descales(
    k: Tensor, v: Tensor, k_descale: Tensor | None, v_descale: Tensor | None
) -> dict[str, Any]:
    k_scale, v_scale = _scale_of(k, "k_descale", k_descale), _scale_of(v, "v_descale", v_descale)
    return {"k_scale": k_scale, "v_scale": v_scale}


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError(
            f"out has dtype {out.dtype} and shape {tuple(out.shape)}, "
            f"but must have {result.dtype} and {tuple(result.shape)}"
        )
    return out.copy_(result)


@without_default_device
@passes(k="k_cache", v="v_cache", k_descale="k_scale", v_descale="v_scale")
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, Lq, H, D); k and v are (B, Lk, Hk, D). Chunks, qv and e4m3 have no gradient."""
    _check(q, {})
    options = _scores(softmax_scale, causal, window_size, softcap)
    options["deterministic"] = deterministic
    if not attention_chunk and qv is None and k.dtype != torch.float8_e4m3fn:
        return attend(q, k, v, return_attn_probs, options)
    options |= _descales(k, v, k_descale, v_descale)
    options["return_lse"] = return_attn_probs
    return decode(q, k, v, qv=qv, attention_chunk=attention_chunk, free_sms=sm_margin, **options)


@without_default_device
@passes(qkv="q k v")
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (B, L, 3, H, D), or with num_heads_q (B, L, H + 2 Hk, D)."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.dim() == 4 and num_heads_q is not None:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].tensor_split(2, 2)
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)}, but must have (B, L, 3, H, D), "
            "or 4 axes with num_heads_q"
        )
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, 1, None, deterministic, sm_margin, return_attn_probs,
    )  # fmt: skip


def _packing(
    q_offsets: Tensor, k_offsets: Tensor, q_used: Tensor | None, k_used: Tensor | None
) -> dict[str, Any]:
    """A sample's unused rows become a sample of their own, which may use no key."""
    if q_used is None and k_used is None:
        return {"q_offsets": q_offsets, "k_offsets": k_offsets}

    def cut(offsets: Tensor, used: Tensor | None) -> Tensor:
        ends = offsets[1:] if used is None else offsets[:-1] + used
        return torch.cat([offsets[:1], torch.stack([ends, offsets[1:]], 1).flatten()])

    q_offsets, k_offsets = cut(q_offsets, q_used), cut(k_offsets, k_used)
    key_end = k_offsets.diff()
    key_end[1::2] = 0
    return {"q_offsets": q_offsets, "k_offsets": k_offsets, "key_end": key_end}


@without_default_device
@passes(
    k="k_cache",
    v="v_cache",
    cu_seqlens_q="q_offsets",
    cu_seqlens_k="k_offsets",
    seqused_k="lengths",
    block_table="page_table",
    s_aux="sinks",
    q_v="qv",
    k_descale="k_scale",
    v_descale="v_scale",
)
def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,  # vLLM's default, since only over pages does 1 mean anything
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    return_softmax_lse: bool = False,
    q_v: Tensor | None = None,
    only_qv: bool = False,
    **others: Any,
) -> Any:
    """q is (total_q, H, D); k and v are (total_k, Hk, D), or with a table (pages, P, Hk, D)."""
    q, k, qv = _operands(q, k, v, _either("qv or q_v", qv, q_v), only_qv)
    _check(q, others)
    if q_v is not None and softmax_scale is None:
        softmax_scale = q.shape[-1] ** -0.5  # vLLM's default leaves Dv out
    table = _either("block_table or page_table", block_table, page_table)
    return_lse = return_attn_probs or return_softmax_lse
    options = _scores(softmax_scale, causal, window_size, softcap)
    if alibi_slopes is not None or s_aux is not None or sinks is not None:
        options |= {"alibi_slopes": alibi_slopes, "sinks": _either("s_aux or sinks", s_aux, sinks)}
    if table is not None:
        if seqused_k is None or cu_seqlens_k is not None:
            raise ValueError("a table of pages needs seqused_k, and no cu_seqlens_k")
        if seqused_q is not None or dropout_p:
            name = "dropout_p" if dropout_p else "seqused_q"
            raise NotImplementedError(f"{name} is not offered with a table of pages")
        options |= _descales(k, v, v_descale if only_qv else k_descale, v_descale)
        options["return_lse"] = return_lse
        return decode(
            q, k, v, q_offsets=cu_seqlens_q, max_queries=max_seqlen_q, lengths=seqused_k,
            page_table=table, attention_chunk=attention_chunk, free_sms=sm_margin,
            deterministic=deterministic or num_splits == 1, out=out, qv=qv, **options,
        )  # fmt: skip
    if cu_seqlens_k is None:
        raise ValueError("cu_seqlens_k is required without a table of pages")
    if attention_chunk or qv is not None:
        name = "attention_chunk" if attention_chunk else "qv"
        raise NotImplementedError(f"{name} needs a table of pages")
    if k.dtype == torch.float8_e4m3fn:
        raise NotImplementedError("a float8_e4m3fn k needs a table of pages")
    options |= _packing(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    options["dropout"], options["deterministic"] = dropout_p, deterministic
    results = attend(q, k, v, return_lse, options)
    return (_into(out, results[0]), results[1]) if return_lse else _into(out, results)


@without_default_device
@passes(
    cache_seqlens="lengths",
    cache_leftpad="key_begin",
    cache_batch_idx="page_table",
    cu_seqlens_q="q_offsets",
    cu_seqlens_k_new="k_offsets",
    rotary_seqlens="rotary_start",
    k_descale="k_scale",
    v_descale="v_scale",
)
def flash_attn_with_kvcache(
    q: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    max_seqlen_k: int | None = None,
    only_qv: bool = False,
    **others: Any,
) -> Any:
    """q is (B, Lq, H, D), or (total_q, H, D) with cu_seqlens_q; the caches are (B, L, Hk, D), or
    with page_table (pages, P, Hk, D). After lse come two Nones, in place of the splits' results."""
    q, k_cache, qv = _operands(q, k_cache, v_cache, qv, only_qv)
    _check(q, others)
    if only_qv and (k is not None or v is not None):
        raise NotImplementedError("only_qv is not offered with new keys or values")
    left, right = window_size
    options = {
        "page_table": _either("page_table or cache_batch_idx", page_table, cache_batch_idx),
        "key_begin": cache_leftpad,
        # SGLang passes offsets for new keys where it has none.
        "k_offsets": None if k is None else cu_seqlens_k_new,
        "attention_chunk": attention_chunk or 0,
        "sinks": sinks,
        "deterministic": num_splits == 1,  # which is how engines ask for the same bits in any batch
        "free_sms": sm_margin,
        "out": out,
        "qv": qv,
        "scale": softmax_scale,
        "causal": causal,
        "window_left": left if left >= 0 else None,
        "window_right": right if right >= 0 else None,
        "softcap": softcap,
    }
    # Python is slow to make a longer dict, so the rest come only where they are used.
    if cu_seqlens_q is not None:
        options["q_offsets"], options["max_queries"] = cu_seqlens_q, max_seqlen_q
    if rotary_cos is not None or rotary_sin is not None or rotary_seqlens is not None:
        options["rotary_cos"], options["rotary_sin"] = rotary_cos, rotary_sin
        options["rotary_start"], options["rotary_interleaved"] = rotary_seqlens, rotary_interleaved
        options["rotary_same_queries"] = not (causal or attention_chunk or left >= 0 or right >= 0)
    if k_descale is not None or v_descale is not None:
        options |= _descales(k_cache, v_cache, v_descale if only_qv else k_descale, v_descale)
    results = step((q, k_cache, v_cache, k, v), cache_seqlens, return_softmax_lse, options)
    return (*results, None, None) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """From (splits, B, L, H, D) and (splits, B, L, H) to the same without the first axis."""
    parts = list(zip(out_partial.unbind(), lse_partial.mT.unbind(), strict=True))
    while len(parts) > _MOST_PARTS:
        parts = [*parts[_MOST_PARTS:], merge(*parts[:_MOST_PARTS])]
    result, lse = merge(*parts)
    return _into(out, result.to(out_dtype or result.dtype)), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor, since each of attnkit's calls divides its own work."""
    return cache_seqlens.new_empty(0)
