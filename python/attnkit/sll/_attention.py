"""FBGEMM's three fused attention operators. None of them divides its scores by sqrt(D)."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._attention import attend, direct
from .._jagged import check_rank
from .._names import passes
from .._operator import without_default_device
from ._one_head import OneHead

_packed = OneHead(q="0+1", k="0+1", v="0+1", out="0+1")
_dense_queries = OneHead(q="02+1", k="0+1", v="0+1", bias="0+21", out="01+2")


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
    options: dict[str, Any] = {
        "k_offsets": offsets,
        "length_limit": max_seq_len,
        "scale": 1.0,
        "allow_tf32": allow_tf32,
    }
    args = k_weights, q_weights, v_weights, attn_bias, options
    if (out := _dense_queries.directly(*args)) is None:
        check_rank(2, q_weights=q_weights, v_weights=v_weights)
        out = _dense_queries.by_operator(*args)
    return out  # type: ignore[no-any-return]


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
    args = q_weights, k_weights, v_weights, None, options
    if (out := _packed.directly(*args)) is None:
        check_rank(2, q_weights=q_weights, k_weights=k_weights, v_weights=v_weights)
        out = _packed.by_operator(*args)
    return out  # type: ignore[no-any-return]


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
    args = q_weights, k_weights, v_weights, False
    # With offsets, the library refuses any other rank.
    if is_dynamo_compiling() or (out := direct(*args, None, options)) is None:
        check_rank(3, q_weights=q_weights, k_weights=k_weights, v_weights=v_weights)
        out = attend(*args, options)
    return out  # type: ignore[no-any-return]
