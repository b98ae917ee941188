"""FBGEMM's three fused attention operators. None of them divides its scores by sqrt(D)."""

from torch import Tensor

from .._attention import attention
from .._jagged import check_rank
from .._names import passes


def _self_attention(
    qkv: list[Tensor], offsets: Tensor, max_seq_len: int, use_mask: bool, allow_tf32: bool
) -> Tensor:
    q, k, v = qkv
    return attention(
        q,
        k,
        v,
        q_offsets=offsets,
        k_offsets=offsets,
        length_limit=max_seq_len,
        scale=1.0,
        upper_triangle=use_mask,
        out_scale=1 / max(max_seq_len, 1),
        allow_tf32=allow_tf32,
    )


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
    check_rank(2, q_weights=q_weights, v_weights=v_weights)
    check_rank(3, k_weights=k_weights, attn_bias=attn_bias)
    return attention(
        k_weights.mT.unsqueeze(2),
        q_weights.unsqueeze(1),
        v_weights.unsqueeze(1),
        bias=attn_bias.mT.unsqueeze(1),
        k_offsets=offsets,
        length_limit=max_seq_len,
        scale=1.0,
        allow_tf32=allow_tf32,
    ).squeeze(2)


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
    check_rank(2, q_weights=q_weights, k_weights=k_weights, v_weights=v_weights)
    qkv = [x.unsqueeze(1) for x in (q_weights, k_weights, v_weights)]
    return _self_attention(qkv, offsets, max_seq_len, use_mask, allow_tf32).squeeze(1)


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
    check_rank(3, q_weights=q_weights, k_weights=k_weights, v_weights=v_weights)
    qkv = [x.transpose(0, 1) for x in (q_weights, k_weights, v_weights)]
    return _self_attention(qkv, offsets, max_seq_len, False, allow_tf32).transpose(0, 1)
