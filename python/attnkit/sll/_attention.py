"""FBGEMM's three fused attention operators. None of them divides its scores by sqrt(D)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._attention import attention, bind_viewed, direct
from .._jagged import check_rank
from .._names import passes
from .._operator import without_default_device

_one_head = bind_viewed(q="0+1", k="0+1", v="0+1")
_dense_queries = bind_viewed(q="01+2", k="0+1", v="0+1", bias="0+21")


def _directly(run: Callable[..., Tensor | None], *args: object) -> Tensor | None:
    return None if is_dynamo_compiling() else run(*args)


def _self_attention(
    offsets: Tensor, max_seq_len: int, use_mask: bool, allow_tf32: bool
) -> dict[str, Any]:
    return {
        "q_offsets": offsets,
        "k_offsets": offsets,
        "length_limit": max_seq_len,
        "scale": 1.0,
        "upper_triangle": use_mask,
        "out_scale": 1 / max(max_seq_len, 1),
        "allow_tf32": allow_tf32,
    }


@without_default_device
@passes(q_weights="k", k_weights="q", v_weights="v", attn_bias="bias", offsets="k_offsets")
def jagged_dense_flash_attention(
    q_weights: Tensor,
    k_weights: Tensor,
    v_weights: Tensor,
    attn_bias: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool = True,
) -> Tensor:
    """q, v (L, D), k (B, D, T) and bias (B, N, T) -> (B, T, D).

    The names mislead: the T columns of k are the queries, and the rows of q are the keys.
    """
    check_rank(3, k_weights=k_weights, attn_bias=attn_bias)
    queries = k_weights.mT
    options: dict[str, Any] = {
        "k_offsets": offsets,
        "length_limit": max_seq_len,
        "scale": 1.0,
        "allow_tf32": allow_tf32,
    }
    if (
        out := _directly(_dense_queries, queries, q_weights, v_weights, attn_bias, options)
    ) is not None:
        return out
    check_rank(2, q_weights=q_weights, v_weights=v_weights)
    k, v, bias = q_weights.unsqueeze(1), v_weights.unsqueeze(1), attn_bias.mT.unsqueeze(1)
    return attention(queries.unsqueeze(2), k, v, bias=bias, **options).squeeze(2)  # type: ignore[no-any-return]


@without_default_device
@passes(q_weights="q", k_weights="k", v_weights="v", offsets="q_offsets k_offsets")
def jagged_flash_attention_basic(
    q_weights: Tensor,
    k_weights: Tensor,
    v_weights: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    use_mask: bool = False,
    allow_tf32: bool = True,
) -> Tensor:
    """All (L, D): softmax(q k') v / max_seq_len within each sequence.

    The mask keeps the upper triangle of the weights, after they are normalised.
    """
    options = _self_attention(offsets, max_seq_len, use_mask, allow_tf32)
    if (out := _directly(_one_head, q_weights, k_weights, v_weights, options)) is not None:
        return out
    check_rank(2, q_weights=q_weights, k_weights=k_weights, v_weights=v_weights)
    q, k, v = (x.unsqueeze(1) for x in (q_weights, k_weights, v_weights))
    return attention(q, k, v, **options).squeeze(1)  # type: ignore[no-any-return]


@without_default_device
@passes(q_weights="q", k_weights="k", v_weights="v", offsets="q_offsets k_offsets")
def multi_head_jagged_flash_attention(
    q_weights: Tensor,
    k_weights: Tensor,
    v_weights: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool = True,
) -> Tensor:
    """All (H, L, D): `jagged_flash_attention_basic` on each head. The result has q's layout."""
    options = _self_attention(offsets, max_seq_len, False, allow_tf32)
    options["heads_first"] = True
    # With offsets, the library refuses any other rank.
    if (
        out := _directly(direct, q_weights, k_weights, v_weights, False, None, options)
    ) is not None:
        return out
    check_rank(3, q_weights=q_weights, k_weights=k_weights, v_weights=v_weights)
    return attention(q_weights, k_weights, v_weights, **options)  # type: ignore[no-any-return]
