"""Attention and its backward."""

from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from . import _C
from ._operator import Operator, Recorded, Values, cast

_ARGUMENTS = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? bias, Tensor? sinks, Tensor? alibi_slopes, "
    "Tensor? mask, Tensor? q_offsets, Tensor? k_offsets, Tensor? key_begin, Tensor? key_end, "
    "Tensor? diagonal, Tensor? dropout_seed, bool top_left, bool causal, SymInt? window_left, "
    "SymInt? window_right, float? scale, float softcap, float dropout, SymInt? length_limit, "
    "bool upper_triangle, float? out_scale, bool allow_tf32, bool deterministic"
)


def _unstack(q: Tensor, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, ...]:
    if k is not None and v is not None:
        return q, k, v
    name, stacked, count = ("qkv", q, 3) if k is None else ("kv", k, 2)
    if v is not None:
        raise ValueError("k is required when v is given")
    if stacked.dim() < 4 or stacked.shape[-3] != count:
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}, but must have (..., L, {count}, heads, D)"
        )
    return stacked.unbind(-3) if k is None else (q, *stacked.unbind(-3))


def allocate_results(q: Tensor, v: Tensor, heads_first: bool) -> Values:
    if q.dim() < 3:
        raise ValueError(f"q has shape {tuple(q.shape)}, but must have 4 axes, or 3 with offsets")
    *batch, length, heads, size = q.shape
    like_q = v.shape[-1] == size and q.stride(-1) == 1
    out = torch.empty_like(q) if like_q else q.new_empty(*batch, length, heads, v.shape[-1])
    if heads_first:
        length, heads = heads, length
    return out, q.new_empty(*batch, heads, length, dtype=torch.float32)


def _allocate(*args: Any) -> Values:
    q, _k, v = _unstack(*args[:3])
    return allocate_results(q, v, args[-1])


def _launch(out: Tensor, lse: Tensor, *args: Any) -> None:
    _C.attention(out, lse, *_unstack(*args[:3]), *args[3:])


def _autocast(dtype: torch.dtype, *args: Any) -> Values:
    q, k, v, bias, *rest = args
    if bias is not None and bias.dtype != dtype:
        bias = cast(bias, torch.float32)  # lowering could turn a finite minimum into -inf
    return cast(q, dtype), cast(k, dtype), cast(v, dtype), bias, *rest


def _derivative(call: Recorded, grad_out: Tensor | None, grad_lse: Tensor | None) -> Values:
    out, lse = call.outputs
    for_bias, for_sinks, for_slopes = call.needs_grad[3:6]
    if for_slopes:
        raise NotImplementedError("alibi_slopes requires a gradient, which is not offered")
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    return tuple(_backward(grad_out, grad_lse, out, lse, *call.args, for_bias, for_sinks))


def _allocate_gradients(*args: Any) -> Values:
    q, k, v, bias, sinks = args[4:9]
    for_bias, for_sinks = args[-2:]
    wanted = q, k, v, bias if for_bias else None, sinks if for_sinks else None
    return tuple(None if x is None else torch.empty_like(x) for x in wanted)


def _launch_backward(*args: Any) -> None:
    grads, middle, inputs, options = args[:3], args[3:9], args[9:12], args[12:-2]
    _C.attention_backward(*_unstack(*grads), *middle, *_unstack(*inputs), *options)


_forward = Operator(
    f"attention({_ARGUMENTS}, bool heads_first=False) -> (Tensor, Tensor)",
    _allocate,
    _launch,
    _derivative,
    _autocast,
)
_backward = Operator(
    "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
    f"{_ARGUMENTS}, bool heads_first, bool for_bias, bool for_sinks) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
    _launch_backward,
)


def _unnest(name: str, x: Any, offsets: Tensor | None, axis: int) -> tuple[Tensor, Tensor | None]:
    """A nested tensor's values and offsets. Others pass through."""
    if not x.is_nested:
        return x, offsets
    if x.layout != torch.jagged or x._ragged_idx != axis or x.lengths() is not None:
        raise NotImplementedError(
            f"a nested {name} must be jagged along axis {axis}, without holes"
        )
    if offsets is not None:
        raise ValueError(f"{name} is nested, and so cannot have other offsets")
    return x.values(), x.offsets()


def _forward_nested(q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Any) -> Values:
    given: Any = q
    axis = 2 if rest[-1] else 1
    q_offsets, k_offsets = rest[4:6]
    q, q_offsets = _unnest("q", q, q_offsets, axis)
    k, k_offsets = (None, q_offsets) if k is None else _unnest("k", k, k_offsets, axis)
    if v is not None:
        v, v_offsets = _unnest("v", v, None, axis)
        if v_offsets is not k_offsets:
            raise ValueError("k and v must be nested alike, with the same tensor of offsets")
    out, lse = _forward(q, k, v, *rest[:4], q_offsets, k_offsets, *rest[6:])
    if given.is_nested:
        out = torch.nested.nested_tensor_from_jagged(
            out,
            q_offsets,
            jagged_dim=axis,
            min_seqlen=given._maybe_min_seqlen,
            max_seqlen=given._maybe_max_seqlen,  # which to_padded_tensor pads to
        )
    return out, lse


class Options(TypedDict, total=False):
    """The options of `attention`. Each is None, False or 0 by default."""

    bias: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    mask: Tensor | None
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    key_begin: Tensor | None
    key_end: Tensor | None
    diagonal: Tensor | None
    dropout_seed: Tensor | None
    top_left: bool
    causal: bool
    window_left: int | None
    window_right: int | None
    scale: float | None
    softcap: float
    dropout: float
    length_limit: int | None
    upper_triangle: bool
    out_scale: float | None
    allow_tf32: bool
    deterministic: bool
    heads_first: bool


# Filling in as many keyword defaults would take a tenth of a small call.
_DEFAULTS = {
    name: False if kind is bool else 0.0 if kind is float else None
    for name, kind in Options.__annotations__.items()
}


def _in_order(function: str, options: Options) -> Values:
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    return tuple({**_DEFAULTS, **options}.values())


@overload
def attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention: out (B, Lq, H, Dv), and with `return_lse` also lse (B, H, Lq) in float32.

    q is (B, Lq, H, D), k is (B, Lk, Hk, D) and v is (B, Lk, Hk, Dv), with any strides. Without v,
    k is both stacked as (B, Lk, 2, Hk, D); without k too, q is all three as (B, L, 3, H, D).
    Jagged nested tensors stand for their values and offsets, and a nested q gives a nested out.
    For query i at key position p = i + Lk - Lq, and key j:

        s   = softcap(scale * q_i . k_j) + bias_ij - slope * |p - j|,  or -inf if j is hidden
        lse = ln(e^sink + sum_j e^s)
        out = out_scale * sum_j dropout(e^(s - lse)) * v_j

    Args:
        bias, mask: broadcast to (B, H, Lq, Lk). False in the mask hides a key.
        sinks: (H). alibi_slopes: (H) or (B, H).
        q_offsets, k_offsets: (B + 1) integers that pack a side's samples end to end. Its tensors
            lose their B axis.
        length_limit: a packed sample ends after this many rows. The rest are never read, and get 0.
        key_begin, key_end: (B) integers. Keys outside this range are never read.
        diagonal, top_left: make p = i + diagonal[b], or p = i.
        causal, window_left, window_right: hide j > p, j < p - window_left, j > p + window_right.
        scale: 1 / sqrt(D) by default. softcap: c > 0 turns x into c * tanh(x / c).
        dropout_seed: one int64 element; by default drawn from torch's generator.
        upper_triangle: drops the weights of j < p after the softmax. out_scale: 1 by default.
        allow_tf32: float32 products on a GPU may keep only 11 significant bits.
        deterministic: a sample's bits, and its gradients', depend on neither the run nor its batch.
        heads_first: q, k, v and out have their L and H axes exchanged, as in (B, H, L, D).
    """
    if options.get("dropout") and options.get("dropout_seed") is None:
        options["dropout_seed"] = torch.randint(1 << 62, (1,), device=q.device)
    if v is not None and not (return_lse or is_dynamo_compiling()):
        direct = _C.attention_direct(q, k, v, options)
        if direct is not None:
            return direct
    args: Values = (q, k, v, *_in_order("attention", options))
    nested = q.is_nested or (k is not None and k.is_nested)
    out, lse = _forward_nested(*args) if nested else _forward(*args)
    return (out, lse) if return_lse else out


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    grad_lse: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of q, k, v, the bias and the sinks, for `attention` with the same options.

    out and lse may be merged results over more keys, which gives these keys' share of the
    gradients. Dropout needs the forward's `dropout_seed`.
    """
    values = _in_order("attention_backward", options)
    grads: Values = _backward(grad_out, grad_lse, out, lse, q, k, v, *values, True, True)
    return tuple(grads)
