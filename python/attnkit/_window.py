"""Attention within a window on a grid of tokens."""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from ._attention import allocate_results
from ._names import passes
from ._operator import Operator, Recorded, cast_qkv, without_default_device
from ._private import plain_apply
from ._schema import Arguments, Schema, Values, bind, bind_direct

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


def _flattened(*tensors: Tensor) -> Values:
    return tuple(x.flatten(1, 2) for x in tensors)


class AttnkitWindowAttention(torch.autograd.Function):
    """Gives a direct call's result its derivative, with no nodes for views of a grid."""

    @staticmethod
    def forward(ctx: Any, results: Values, rule: Values, q: Tensor, k: Tensor, v: Tensor) -> Any:
        ctx.save_for_backward(q, k, v, rule[0], *results)  # in the operator's order
        ctx.scalars = rule[1:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Values:
        q, k, v, grids, out, lse = ctx.saved_tensors
        rule, in_grid = (grids, *ctx.scalars), q.dim() == 5
        direct = None if is_dynamo_compiling() else _direct_backwards[in_grid]
        if direct and (grads := direct(grad_out, None, out, lse, q, k, v, *rule)):
            return None, None, *grads
        tensors = grad_out, out, q, k, v
        grad_out, out, *qkv = _flattened(*tensors) if in_grid else tensors
        grads = _backward(grad_out, None, out, lse, *qkv, *rule)
        return None, None, grads[0].view(q.shape), grads[1].view(k.shape), grads[2].view(v.shape)


def _bind_both(schema: Schema, tokens: str, **others: Any) -> list[Callable[..., Any]]:
    """Direct forms for tokens in a line, and for tokens in a grid."""
    return [
        bind_direct(schema.name, schema.names, fields=_FIELDS, views=views, **others)
        for views in (None, dict.fromkeys(tokens.split(), "01*234"))
    ]


_direct, _direct_in_grid = _bind_both(
    _FORWARD, "q k v out", record=plain_apply(AttnkitWindowAttention)
)
_direct_backwards = _bind_both(_BACKWARD, "q k v out grad_q grad_k grad_v grad_out")


def per_axis(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} is {value}, but must be one value or (vertical, horizontal)")
    return value[0], value[1]


def checked_dilation(dilation: Pair) -> tuple[int, int]:
    steps = per_axis("dilation", dilation)
    if steps[0] < 1 or steps[1] < 1:
        raise ValueError(f"dilation is {dilation}, but must be at least 1")
    return steps


def _grid_of(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int]:
    first = q.shape
    for name, shape in ("q", first), ("k", k.shape), ("v", v.shape):
        if len(shape) != 5 or shape[1] != first[1] or shape[2] != first[2]:
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but without `grid` it must have "
                "(B, Y, X, heads, D), with q's Y and X"
            )
    return first[1], first[2]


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
@without_default_device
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
    steps, sizes = checked_dilation(dilation), per_axis("window", window)
    return attend(q, k, v, grid, sizes, steps, border == "shift", scale, return_lse)  # type: ignore[no-any-return]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Any,
    window: Values,
    dilation: Values,
    shift: bool,
    scale: float | None,
    return_lse: bool,
) -> Any:
    """`window_attention`, with pairs for the window and the dilation."""
    (window_y, window_x), (dilation_y, dilation_x) = window, dilation
    grids, height, width = None, 0, 0
    if isinstance(grid, Tensor):
        grids = grid
    elif grid is not None:
        height, width = per_axis("grid", grid)
    else:
        height, width = _grid_of(q, k, v)
    rule = grids, height, width, window_y, window_x, dilation_y, dilation_x, shift, scale, False
    if not (return_lse or is_dynamo_compiling()):
        direct: Tensor | None = (_direct_in_grid if grid is None else _direct)(q, k, v, *rule)
        if direct is not None:
            return direct
    if grid is None:
        q, k, v = _flattened(q, k, v)
    out, lse = _forward(q, k, v, *rule)
    if grid is None:
        # Under a default device, torch 2.11 cannot compile the method of this name.
        out = torch.unflatten(out, 1, (height, width))
        lse = torch.unflatten(lse, 2, (height, width)) if return_lse else lse
    return (out, lse) if return_lse else out


@without_default_device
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
    shape = q.shape
    if len(shape) != 4 or k.shape != shape or v.shape != shape or dims.shape != (shape[0], 4):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v, dims))
        raise ValueError(f"q, k, v and dims have shapes {shapes}, but need (B, H, N, D) and (B, 4)")
    if dims.device != q.device:
        dims = dims.to(q.device)
    args = q, k, v, dims, 0, 0, 2 * r + 1, 2 * r + 1, 1, 1, False, None, True
    out: Tensor | None = None if is_dynamo_compiling() else _direct(*args)
    return _forward(*args)[0] if out is None else out
