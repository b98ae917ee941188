"""Replaces ft_attention, the FasterTransformer decode kernel that flash-attn used to ship."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._C import FaultError
from ._decode import decode
from ._names import passes
from ._private import increment_version
from ._schema import bind_direct

_VIEWS = {"q": "0+12", "k": "0+12", "v": "0+12", "k_cache": "03124", "v_cache": "0213"}
_OPTIONS = "ring rotary_size rotary_base rotary_cos rotary_sin rotary_interleaved heads"
_direct = bind_direct(
    "decode", [*_VIEWS, "lengths", "length"], _OPTIONS.split(), views={**_VIEWS, "out": "0+12"}
)


def _for_one_token(table: Tensor | None) -> Tensor | None:
    if table is None:
        return None
    if table.dim() not in (1, 2):
        raise ValueError(f"a rotary table has shape {tuple(table.shape)}, not (R/2) or (B, R/2)")
    return table[None, None] if table.dim() == 1 else table[:, None]


@passes(
    length_per_sample_="lengths",
    rotary_cos_="rotary_cos",
    rotary_sin_="rotary_sin",
    nnz_head_idx_="heads",
)
def single_query_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    length_per_sample_: Tensor | None,
    rotary_cos_: Tensor | None,
    rotary_sin_: Tensor | None,
    nnz_head_idx_: Tensor | None,
    timestep: int,
    rotary_embedding_dim: int = 0,
    rotary_base: float = 10000.0,
    neox_rotary_style: bool = True,
) -> Tensor:
    """q is (B, H, D), and k and v are (B, Hk, D).

    v_cache is (B, Hk, L, D), and k_cache is (B, Hk, D / x, L, x) with x elements in 16 bytes.
    """
    from_base = rotary_cos_ is None and rotary_embedding_dim != 0  # or the base may be anything
    options: dict[str, Any] = {
        "ring": True,
        "rotary_size": rotary_embedding_dim if from_base else None,
        "rotary_base": rotary_base if from_base else None,
        "rotary_cos": _for_one_token(rotary_cos_),
        "rotary_sin": _for_one_token(rotary_sin_),
        "rotary_interleaved": not neox_rotary_style,
        "heads": nnz_head_idx_,
    }
    length = timestep if length_per_sample_ is None else None
    if not is_dynamo_compiling():
        try:
            out: Tensor | None = _direct(
                q, k, v, k_cache, v_cache, length_per_sample_, length, options
            )
        except FaultError:  # an earlier call's: this one has written
            increment_version((k_cache, v_cache))
            raise
        if out is not None:
            increment_version((k_cache, v_cache))
            return out
    if [x.dim() for x in (q, k, v, k_cache, v_cache)] != [3, 3, 3, 5, 4]:
        raise ValueError("q, k and v must have 3 axes, k_cache 5 and v_cache 4")
    return decode(  # type: ignore[no-any-return]
        q.unsqueeze(1),
        k_cache.permute(0, 3, 1, 2, 4),
        v_cache.transpose(1, 2),
        k.unsqueeze(1),
        v.unsqueeze(1),
        lengths=length_per_sample_ if length is None else length,
        **options,
    ).squeeze(1)
