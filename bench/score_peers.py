"""PyTorch's ways to apply a mask or change the scores, on (B, N, H, D) tensors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from .attention_rows import BACKENDS
from .row import Contender

Tiles = dict[str, dict[str, Any]]  # FlexAttention's kernel_options, by the contender's name


def _tiles(forward: tuple[int, ...], backward: tuple[int, ...] = (), **more: Any) -> dict[str, Any]:
    names: tuple[str, ...] = "BLOCK_M", "BLOCK_N", "num_stages", "num_warps"
    options = {f"fwd_{name}": x for name, x in zip(names, forward, strict=True)}
    names = "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps"
    return options | {f"bwd_{name}": x for name, x in zip(names, backward, strict=False)} | more


DEFAULT_TILES: Tiles = {"flex": {}}
SMALL_TILES: Tiles = {"flex_64": _tiles((64, 64, 3, 4), (64, 64, 64, 64, 3, 4), BACKEND="TRITON")}
ALL_TILES = DEFAULT_TILES | {"flex_tma": _tiles((128, 128, 3, 8), fwd_USE_TMA=True)} | SMALL_TILES
SMALL_BLOCK_TILES = SMALL_TILES | {
    "flex_64tma": _tiles((64, 64, 3, 4), (32, 64, 64, 32, 3, 4), fwd_USE_TMA=True)
}


@cache
def _compiled_flex() -> Any:
    torch._dynamo.config.recompile_limit = 256  # each row, pass and tile compiles this function
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


@cache
def _inductor_choices() -> tuple[Any, Any]:
    """The class, and its own choice of the backward's tiles."""
    from torch._inductor.choices import InductorChoices

    return InductorChoices, InductorChoices.get_flex_attention_bwd_configs


def _allow_small_blocks(small: bool) -> None:
    """torch 2.11 refuses a backward over blocks of 64 by its default tile, whichever is asked for.

    The backward is compiled after the forward returns, so this holds until the next forward.
    """
    choices, usual = _inductor_choices()

    def of_64(*args: Any, **kwargs: Any) -> list[Any]:
        return [type(usual(*args, **kwargs)[0])(64, 64, 64, 64, 3, 4)]

    choices.get_flex_attention_bwd_configs = of_64 if small else usual


def flex_peers(
    device: str,
    block_mask: Callable[[], BlockMask | None] = lambda: None,
    score_mod: Callable[..., Any] = lambda: None,
    tiles: Tiles = ALL_TILES,
) -> dict[str, Contender]:
    """`score_mod` makes the function from the row's bias, if it has one."""

    def peer(options: dict[str, Any]) -> Contender:
        def run(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
            if device == "cuda":
                _allow_small_blocks(tiles is SMALL_BLOCK_TILES)
            qkv = (x.transpose(1, 2) for x in (q, k, v))
            out: Tensor = _compiled_flex()(
                *qkv, score_mod(*bias), block_mask(), kernel_options=options
            )
            return out.transpose(1, 2)

        return Contender(run)

    return {name: peer(x) for name, x in (tiles if device == "cuda" else DEFAULT_TILES).items()}


def sdpa_peers(
    device: str,
    attn_mask: Callable[..., Tensor | None] = lambda: None,
    names: tuple[str, ...] = ("cudnn", "efficient"),
    **options: Any,
) -> dict[str, Contender]:
    """`attn_mask` makes the tensor from the row's bias, if it has one."""

    def peer(*backends: SDPBackend) -> Contender:
        def run(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            with sdpa_kernel(list(backends)):
                out = scaled_dot_product_attention(q, k, v, attn_mask(*bias), **options)
            return out.transpose(1, 2)

        return Contender(run)

    if device == "cpu":
        return {"sdpa": peer(SDPBackend.FLASH_ATTENTION, SDPBackend.MATH)}
    return {name: peer(BACKENDS[name]) for name in names}


def additive(mask: Tensor, dtype: torch.dtype, hidden: float = -3e4) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, hidden)
