"""Attention within a window on a grid of tokens."""

from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._attention import allocate_results
from ._names import passes
from ._operator import Operator, Recorded, cast_qkv
from ._schema import Arguments, Schema, Values, bind

Pair = int | tuple[int, int]

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? grids, SymInt height, SymInt width, SymInt window_y, "
    "SymInt window_x, SymInt dilation_y, SymInt dilation_x, bool shift, float? scale"
)
_FORWARD = Schema(f"window_attention({_ARGUMENTS}, bool heads_first=False) -> (Tensor, Tensor)")
_BACKWARD = Schema(
    "window_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
    f"{_ARGUMENTS}, bool heads_first) -> (Tensor, Tensor, Tensor)"
)
_FIELDS = {
    "height": "grid[0]",
    "width": "grid[1]",
    "window_y": "window[0]",
    "window_x": "window[1]",
    "dilation_y": "dilation[0]",
    "dilation_x": "dilation[1]",
}


def _derivative(call: Recorded, grad_out: Tensor | None, grad_lse: Tensor | None) -> Values:
    out, lse = call.outputs
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    return tuple(_backward(grad_out, grad_lse, out, lse, *call.args))


def _allocate_gradients(args: Arguments) -> Values:
    return torch.empty_like(args.q), torch.empty_like(args.k), torch.empty_like(args.v)


_forward = Operator(
    _FORWARD,
    lambda args: allocate_results(args.q, args.v, args.heads_first),
    bind("window_attention", ["out", "lse"], _FORWARD.names, **_FIELDS),
    _derivative,
    cast_qkv,
)
_backward = Operator(
    _BACKWARD,
    _allocate_gradients,
    bind("window_attention_backward", ["grad_q", "grad_k", "grad_v"], _BACKWARD.names, **_FIELDS),
)


def per_axis(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} is {value}, but must be one value or (vertical, horizontal)")
    return value[0], value[1]


class Options(TypedDict, total=False):
    """The options of `window_attention`."""

    grid: tuple[int, int] | Tensor | None
    dilation: Pair
    border: Literal["clip", "shift"]
    scale: float | None


@overload
def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Pair,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Pair,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@passes(grid="grids")
def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Pair,
    grid: tuple[int, int] | Tensor | None = None,
    dilation: Pair = 1,
    border: Literal["clip", "shift"] = "clip",
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token of a grid attends to those in a window around it.

    Without `grid`, q is (B, Y, X, H, D), out is (B, Y, X, H, Dv) and lse is (B, H, Y, X). With it,
    each sample is a row-major grid in N tokens, and N takes the place of Y and X. Tokens outside
    the grid are never read, and get 0. k and v may have fewer heads, as in `attention`.

    Args:
        window: keys along each axis, such as 2 * radius + 1. An even size has one more before the
            query than after.
        grid: (height, width), or integers on q's device: (B, 2) sizes, or (B, 4) as (padded height,
            padded width, height, width).
        dilation: the distance between a window's keys.
        border: at the grid's edge a window is clipped, or shifts inward to keep its size.
        scale: 1 / sqrt(D) by default.
    """
    if border not in ("clip", "shift"):
        raise ValueError(f"border is {border!r}, but must be 'clip' or 'shift'")
    dilation_y, dilation_x = per_axis("dilation", dilation)
    if dilation_y < 1 or dilation_x < 1:
        raise ValueError(f"dilation is {dilation}, but must be at least 1")
    window_y, window_x = per_axis("window", window)
    grids, height, width, shift = None, 0, 0, border == "shift"
    if isinstance(grid, Tensor):
        grids = grid
    elif grid is not None:
        height, width = per_axis("grid", grid)
    else:
        size = q.shape[1:3]
        for name, x in ("q", q), ("k", k), ("v", v):
            if x.dim() != 5 or x.shape[1:3] != size:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, but without `grid` it must have "
                    "(B, Y, X, heads, D), with q's Y and X"
                )
        height, width = size
        q, k, v = q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2)
    rule = window_y, window_x, dilation_y, dilation_x, shift, scale
    out, lse = _forward(q, k, v, grids, height, width, *rule, False)
    if grid is None:
        # Under a default device, torch 2.11 cannot compile the method of this name.
        out, lse = torch.unflatten(out, 1, size), torch.unflatten(lse, 2, size)
    return (out, lse) if return_lse else out


@passes(dims="grids")
def packed_window_attention(
    q: Tensor, k: Tensor, v: Tensor, r: int, dims: Tensor, max_tiles: int | None = None
) -> Tensor:
    """Clipped windows of radius r, for q, k and v of shape (B, H, N, D).

    Row b of `dims`, on any device, is sample b's (padded height, padded width, height, width).
    `max_tiles` is not needed: any value gives the right result.
    """
    if r < 0:
        raise ValueError(f"r is {r}, but must not be negative")
    if q.dim() != 4 or k.shape != q.shape or v.shape != q.shape or dims.shape != (q.shape[0], 4):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v, dims))
        raise ValueError(f"q, k, v and dims have shapes {shapes}, but need (B, H, N, D) and (B, 4)")
    rule = 2 * r + 1, 2 * r + 1, 1, 1, False, None
    out: Tensor = _forward(q, k, v, dims.to(q.device), 0, 0, *rule, True)[0]
    return out
