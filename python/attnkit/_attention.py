"""Attention and its backward."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from . import _private
from ._errors import ArgumentError
from ._mask import PreparedMask
from ._operator import Operator, Recorded, cast, cast_qkv, without_default_device
from ._schema import Arguments, OptionList, Schema, Values, bind, bind_direct
from ._sharding import is_sharded, register_if_sharded


class Options(TypedDict, total=False):
    """The options of `attention`. Each is None, False or 0 by default.

    The operators' schemas follow this order, so a new option goes last. `attention` takes them as
    `**options`, since filling in as many keyword defaults would take a tenth of a small call.
    """

    bias: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    mask: Tensor | PreparedMask | None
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
    bias_by_distance: bool
    bias_grid_width: int


# The operators take a PreparedMask in pieces.
_SHAPE_FIELDS = {
    f"prepared_mask_{name}": f"prepared_mask_shape[{axis}]"
    for axis, name in enumerate(("samples", "heads", "queries", "keys"))
}
_PIECES = {"prepared_mask_storage": "Tensor?"} | dict.fromkeys(_SHAPE_FIELDS, "SymInt?")

_OPTIONS = OptionList(Options, heads_first=_PIECES)
FORWARD = Schema(
    f"attention(Tensor q, Tensor? k, Tensor? v, {_OPTIONS.declare(last_required='deterministic')}) "
    "-> (Tensor, Tensor)"
)
# Release 0.1's backward ended with the two flags, and exported programs pass them by position.
_FLAGGED = OptionList(Options, heads_first={"for_bias": "bool", "for_sinks": "bool", **_PIECES})
_FLAGS_AT = FORWARD.positions["heads_first"] + 1
BACKWARD = Schema(
    "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
    f"Tensor q, Tensor? k, Tensor? v, {_FLAGGED.declare(last_required='for_sinks')}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)

_TENSORS = [name for name, kind in _OPTIONS.declared.items() if kind == "Tensor?"]
_TENSOR_SET = frozenset(_TENSORS)
_direct_operator = bind_direct("attention", [*FORWARD.names, "return_lse"], fields=_SHAPE_FIELDS)
_c_forward = bind("attention", ["out", "lse"], FORWARD.names, **_SHAPE_FIELDS)
_c_backward = bind(
    "attention_backward",
    ["grad_q", "grad_k", "grad_v", "grad_bias", "grad_sinks"],
    BACKWARD.names,
    for_bias="",
    for_sinks="",
    **_SHAPE_FIELDS,
)


Flat = dict[str, Any]  # options, with a PreparedMask in its pieces


def bind_backward(views: Mapping[str, str] | None = None) -> Callable[..., Values | None]:
    """A direct form of `run_backward`, with its first two arguments spread out."""
    inputs = ["q", "k", "v", "grad_out", "grad_lse", "out", "lse", "for_bias", "for_sinks"]
    names = list(_OPTIONS.declared)
    return bind_direct("attention_backward", inputs, names, fields=_SHAPE_FIELDS, views=views)


_direct_backward = bind_backward()


def pieces(mask: PreparedMask) -> Flat:
    samples, heads, queries, keys = mask.shape
    return {
        "prepared_mask_storage": mask.storage,
        "prepared_mask_samples": samples,
        "prepared_mask_heads": heads,
        "prepared_mask_queries": queries,
        "prepared_mask_keys": keys,
    }


def _flat(options: Any) -> Flat:
    mask = options.get("mask")
    if not isinstance(mask, PreparedMask):
        return options  # type: ignore[no-any-return]
    return {**options, "mask": None, **pieces(mask)}


def _arrange(q: Tensor, k: Tensor | None, v: Tensor | None, options: Flat) -> Values:
    return FORWARD.arrange(q=q, k=k, v=v, **options)


def unstack(q: Tensor, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, ...]:
    if k is not None and v is not None:
        return q, k, v
    name, stacked, count = ("qkv", q, 3) if k is None else ("kv", k, 2)
    if v is not None:
        raise ArgumentError("k is required when v is given")
    if stacked.dim() < 4 or stacked.shape[-3] != count:
        raise ArgumentError(
            f"{name} has shape {tuple(stacked.shape)}, but must have (..., L, {count}, heads, D)"
        )
    return stacked.unbind(-3) if k is None else (q, *stacked.unbind(-3))


def allocate_results(q: Tensor, v: Tensor, heads_first: bool) -> Values:
    if q.dim() < 3:
        raise ArgumentError(
            f"q has shape {tuple(q.shape)}, but must have 4 axes, or 3 with offsets"
        )
    *batch, length, heads, size = q.shape
    like_q = v.shape[-1] == size and q.stride(-1) == 1
    out = torch.empty_like(q) if like_q else q.new_empty(*batch, length, heads, v.shape[-1])
    if heads_first:
        length, heads = heads, length
    return out, q.new_empty(*batch, heads, length, dtype=torch.float32)


def _unstacked(schema: Schema, args: Arguments) -> Arguments:
    if args.k is not None and args.v is not None:
        return args
    q, k, v = unstack(args.q, args.k, args.v)
    return schema.replace(args, {"q": q, "k": k, "v": v})


def _allocate(args: Arguments) -> Values:
    q, _k, v = unstack(args.q, args.k, args.v)
    return allocate_results(q, v, args.heads_first)


def _launch(outputs: Values, args: Arguments) -> None:
    _c_forward(outputs, _unstacked(FORWARD, args))


def _autocast(dtype: torch.dtype, args: Arguments) -> dict[str, Tensor | None]:
    tensors = cast_qkv(dtype, args)
    if args.bias is not None and args.bias.dtype != dtype:
        # Lowering the bias could turn a finite minimum into -inf.
        tensors["bias"] = cast(args.bias, torch.float32)
    return tensors


def _flagged(args: Values, for_bias: bool, for_sinks: bool) -> Values:
    return *args[:_FLAGS_AT], for_bias, for_sinks, *args[_FLAGS_AT:]


def _derivative(call: Recorded, grad_out: Tensor | None, grad_lse: Tensor | None) -> Values:
    (out, lse), needs = call.outputs, call.needs_grad
    if needs.alibi_slopes:
        raise NotImplementedError("alibi_slopes requires a gradient, which is not offered")
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    args = _flagged(call.args, needs.bias, needs.sinks)
    return tuple(_backward(grad_out, grad_lse, out, lse, *args))


def _allocate_gradients(args: Arguments) -> Values:
    bias, sinks = args.bias if args.for_bias else None, args.sinks if args.for_sinks else None
    wanted = args.q, args.k, args.v, bias, sinks
    return tuple(None if x is None else torch.empty_like(x) for x in wanted)


def _launch_backward(grads: Values, args: Arguments) -> None:
    q, k, v, *others = grads
    _c_backward((*unstack(q, k, v), *others), _unstacked(BACKWARD, args))


_forward = Operator(
    FORWARD,
    _allocate,
    _launch,
    _derivative,
    _autocast,
    direct=lambda *args: _direct_operator(*args, True),
    before_subclass=register_if_sharded,
)
_backward = Operator(
    BACKWARD, _allocate_gradients, _launch_backward, before_subclass=register_if_sharded
)


def run_backward(
    qkv: Values, results: Values, options: Flat, for_bias: bool, for_sinks: bool
) -> Values:
    """The gradients of q, k, v, the bias and the sinks, from grad_out, grad_lse, out and lse."""
    if not is_dynamo_compiling() and (
        grads := _direct_backward(*qkv, *results, for_bias, for_sinks, options)
    ):
        return grads
    q, k, v = qkv
    return tuple(_backward(*results, *_flagged(_arrange(q, k, v, options), for_bias, for_sinks)))


class AttnkitAttention(torch.autograd.Function):
    """Gives a direct call's results their derivative, without the operator's thirty arguments.

    The options' tensors are saved in the operator's order, since checkpointing may take the other
    route the second time.
    """

    @staticmethod
    def forward(ctx: Any, results: Values, others: Values, q: Tensor, k: Any, v: Any) -> Any:
        return_lse, options = others[0], others[-1]
        if _TENSOR_SET.isdisjoint(options):
            ctx.save_for_backward(q, k, v, *results)
        else:
            options = options.copy()
            ctx.names = [name for name in _TENSORS if options.get(name) is not None]
            ctx.save_for_backward(q, k, v, *map(options.pop, ctx.names), *results)
        ctx.options = options
        if not return_lse:
            return results[0]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Values:
        qkv, out, lse, options = restore(ctx)
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        grads = run_backward(qkv, (grad_out, grad_lse, out, lse), options, False, False)
        return None, None, grads[0], grads[1], grads[2]


def restore(ctx: Any) -> tuple[Values, Tensor, Tensor, Flat]:
    q, k, v, *tensors, out, lse = ctx.saved_tensors
    options = ctx.options | dict(zip(ctx.names, tensors, strict=True)) if tensors else ctx.options
    return (q, k, v), out, lse, options


def bind_recorded(
    function: type[AttnkitAttention], names: Iterable[str], *flags: str
) -> Callable[..., Any]:
    """A direct call of (q, k, v, return_lse, ungrouped, *flags, options), with autograd."""
    inputs, record = (
        ["q", "k", "v", "return_lse", "ungrouped", *flags],
        _private.plain_apply(function),
    )
    return bind_direct("attention", inputs, list(names), record=record, fields=_SHAPE_FIELDS)


direct = bind_recorded(AttnkitAttention, _OPTIONS.types)
direct_flat = bind_recorded(AttnkitAttention, _OPTIONS.declared)


def _ragged_axis(x: Any) -> Any:
    if hasattr(x, "_ragged_idx"):
        return x._ragged_idx
    return next(axis for axis, size in enumerate(x.shape) if not isinstance(size, int))


def _unnest(name: str, x: Any, offsets: Tensor | None, axis: int) -> tuple[Tensor, Tensor | None]:
    """A nested tensor's values and offsets. Others pass through."""
    if not x.is_nested:
        return x, offsets
    if x.layout != torch.jagged or _ragged_axis(x) != axis or x.lengths() is not None:
        raise NotImplementedError(
            f"a nested {name} must be jagged along axis {axis}, without holes"
        )
    if offsets is not None:
        raise ArgumentError(f"{name} is nested, and so cannot have other offsets")
    return x.values(), x.offsets()


def _forward_nested(q: Tensor, k: Tensor | None, v: Tensor | None, options: Flat) -> Values:
    given: Any = q
    axis = 2 if options.get("heads_first") else 1
    q_offsets, k_offsets = options.get("q_offsets"), options.get("k_offsets")
    q, q_offsets = _unnest("q", q, q_offsets, axis)
    k, k_offsets = (None, q_offsets) if k is None else _unnest("k", k, k_offsets, axis)
    if v is not None:
        v, v_offsets = _unnest("v", v, None, axis)
        if v_offsets is not k_offsets:
            raise ArgumentError("k and v must be nested alike, with the same tensor of offsets")
    options = {**options, "q_offsets": q_offsets, "k_offsets": k_offsets}
    out, lse = _forward(*_arrange(q, k, v, options))
    if given.is_nested:
        out = torch.nested.nested_tensor_from_jagged(
            out,
            q_offsets,
            jagged_dim=axis,
            min_seqlen=getattr(given, "_maybe_min_seqlen", None),
            max_seqlen=getattr(given, "_maybe_max_seqlen", None),  # the padded length
        )
    return out, lse


def _new_seed(q: Tensor) -> Tensor:
    if is_sharded(q):  # a DTensor mixes only with its like
        return torch.randint_like(q.new_empty(1, dtype=torch.int64), 1 << 62)
    return torch.randint(1 << 62, (1,), device=q.device)


@without_default_device
def _attend_slowly(
    q: Tensor, k: Tensor | None, v: Tensor | None, return_lse: bool, given: Any
) -> Any:
    _OPTIONS.check("attention", given)
    options = _flat(given)
    if not is_dynamo_compiling() and options is not given:
        results = direct_flat(q, k, v, return_lse, None, options)
        if results is not None:
            return results
    if q.is_nested or (k is not None and k.is_nested):
        out, lse = _forward_nested(q, k, v, options)
    else:
        out, lse = _forward(*_arrange(q, k, v, options))
    return (out, lse) if return_lse else out


def attend(q: Tensor, k: Tensor | None, v: Tensor | None, return_lse: bool, options: Any) -> Any:
    """`attention`, for a drop-in: a dict is quicker to pass than its keywords."""
    if options.get("dropout") and options.get("dropout_seed") is None:
        options["dropout_seed"] = _new_seed(q)
    results = None if is_dynamo_compiling() else direct(q, k, v, return_lse, None, options)
    return _attend_slowly(q, k, v, return_lse, options) if results is None else results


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
        bias, mask: broadcast to (B, H, Lq, Lk). False in the mask hides a key. The mask may be a
            `PreparedMask`.
        bias_by_distance: the bias is a table of ([B,] [H,] Lq + Lk - 1), whose entry
            j - i + Lq - 1 is bias_ij.
        bias_grid_width: its distances are in grids of this width W. Its last axis is a flattened
            (Hq + Hk - 1, 2 W - 1), indexed by (y_j - y_i + Hq - 1, x_j - x_i + W - 1).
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
    return attend(q, k, v, return_lse, options)  # type: ignore[no-any-return]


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
    _OPTIONS.check("attention_backward", options)
    wanted = options.get("bias") is not None, options.get("sinks") is not None
    return run_backward((q, k, v), (grad_out, grad_lse, out, lse), _flat(options), *wanted)
