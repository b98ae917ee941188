"""Decoding with a KV cache."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from . import _C
from ._operator import Operator, cast, cast_qkv
from ._private import increment_version
from ._schedule import Schedule
from ._schema import Arguments, OptionList, Schema, Values, bind, bind_direct


class Options(TypedDict, total=False):
    """The options of `decode`. Each is None, False or 0 by default.

    The operator's schema follows this order, so a new option goes last.
    """

    lengths: Tensor | int | None
    page_table: Tensor | None
    key_begin: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_start: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    heads: Tensor | None
    ring: bool
    rotary_size: int | None
    rotary_base: float | None
    rotary_interleaved: bool
    rotary_same_queries: bool
    causal: bool
    window_left: int | None
    window_right: int | None
    scale: float | None
    softcap: float
    deterministic: bool
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    max_queries: int | None
    lengths_include_new: bool
    slots: Tensor | None
    tree_mask: Tensor | None
    attention_chunk: int
    free_sms: int
    out: Tensor | None
    qv: Tensor | None
    key_slots: Tensor | None


_OPTIONS = OptionList(Options)
# The operator takes an integer `lengths` as `length`, which stands before its other scalars.
_SCHEMA = Schema(
    "decode(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, "
    + _OPTIONS.declare(last_required="deterministic")
    .replace("bool ", "SymInt? length, bool ", 1)
    .replace("Tensor? out", "Tensor(e!)? out")
    + ") -> (Tensor, Tensor)"
)
# A schema cannot say that only some calls write an argument, so those have their own operator.
_WRITING_SCALES = Schema(
    _SCHEMA.text.replace("decode", "decode_writing_scales")
    .replace("Tensor? k_scale", "Tensor(c!)? k_scale")
    .replace("Tensor? v_scale", "Tensor(d!)? v_scale")
)

_direct = bind_direct("decode", _SCHEMA.names)
_scheduled: Callable[..., Tensor | None] = bind_direct(
    "decode", [*_SCHEMA.names, "workspace", "schedule_key"]
)
_direct_by_name = bind_direct(
    "decode", [*_SCHEMA.names[:5], "lengths", "length"], list(_OPTIONS.types)
)
_measure = bind_direct("decode_workspace", _SCHEMA.names)
_INDICES = "q_offsets", "k_offsets", "lengths", "page_table", "key_begin", "rotary_start"
_indices = itemgetter(*map(_SCHEMA.names.index, _INDICES))
_c_decode = bind("decode", ["out", "lse"], _SCHEMA.names)


def _allocate(args: Arguments) -> Values:
    """An operator may not return an argument, so the caller's `out` leaves None in its place."""
    q = args.q
    if q.dim() < 3:
        raise ValueError(f"q has shape {tuple(q.shape)}, but must have 4 axes, or 3 with offsets")
    *batch, length, heads, _size = q.shape
    out = q.new_empty(*q.shape[:-1], args.v_cache.shape[-1]) if args.out is None else None
    return out, q.new_empty(*batch, heads, length, dtype=torch.float32)


def _is_by_slot(scale: Tensor | None) -> bool:
    return isinstance(scale, Tensor) and scale.dim() == 3


def _note_writes(
    out: Tensor | None, k: Tensor | None, k_cache: Tensor, v_cache: Tensor, *scales: Tensor | None
) -> None:
    """For autograd's check of what it has saved."""
    if out is not None:
        increment_version((out,))
    if k is not None:
        increment_version((k_cache, v_cache))
        for scale in scales:
            if scale is not None and _is_by_slot(scale):
                increment_version((scale,))


def _launch(outputs: Values, args: Arguments) -> None:
    written = args.out, args.k, args.k_cache, args.v_cache, args.k_scale, args.v_scale
    try:
        _c_decode(outputs, args)
    except _C.FaultError:  # an earlier call's: this one has written
        _note_writes(*written)
        raise
    _note_writes(*written)


def _autocast(dtype: torch.dtype, args: Arguments) -> dict[str, Tensor | None]:
    """A cache is written in place, so the new tokens take its dtype, unless it has 8 bits."""
    dtype = dtype if args.k_cache.dtype.itemsize == 1 else args.k_cache.dtype
    return {**cast_qkv(dtype, args), "qv": cast(args.qv, dtype)}


def _refuse_gradients(args: Values) -> None:
    """A new result raises when it is differentiated, but the caller's `out` could not."""
    for name, x in zip(_SCHEMA.names, args, strict=True):
        if isinstance(x, Tensor) and x.requires_grad:
            raise NotImplementedError(f"out is given, but {name} requires a gradient")


def _call_scheduled(schedule: Schedule, args: Values) -> Tensor | None:
    k_cache = args[1]
    if not (isinstance(k_cache, Tensor) and _C.is_direct(k_cache)):
        return None
    return _scheduled(*args, *schedule._arguments(k_cache, _indices(args), lambda: _measure(*args)))


_decode = Operator(_SCHEMA, _allocate, _launch, autocast=_autocast)
_decode_writing_scales = Operator(_WRITING_SCALES, _allocate, _launch, autocast=_autocast)

_WRITES = [_SCHEMA.positions[name] for name in ("out", "k", "k_scale", "v_scale")]


def _by_operator(args: Values, return_lse: bool) -> Any:
    out, k, k_scale, v_scale = (args[i] for i in _WRITES)
    if out is not None and torch.is_grad_enabled():
        _refuse_gradients(args)
    if k is not None and (_is_by_slot(k_scale) or _is_by_slot(v_scale)):
        # That operator claims to write both, so it gets a copy of a fixed one.
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        fixed = {name: x.clone() for name, x in scales.items() if x is not None and x.dim() < 3}
        made, lse = _decode_writing_scales(*_SCHEMA.replace(args, fixed))
    else:
        made, lse = _decode(*args)
    result = made if out is None else out
    return (result, lse) if return_lse else result


@overload
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    schedule: Schedule | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    schedule: Schedule | None = None,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    lengths: Tensor | int | None = None,
    page_table: Tensor | None = None,
    key_begin: Tensor | None = None,
    ring: bool = False,
    rotary_size: int | None = None,
    rotary_base: float | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_start: Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_same_queries: bool = False,
    causal: bool = False,
    window_left: int | None = None,
    window_right: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    heads: Tensor | None = None,
    deterministic: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    max_queries: int | None = None,
    lengths_include_new: bool = False,
    slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    attention_chunk: int = 0,
    free_sms: int = 0,
    out: Tensor | None = None,
    qv: Tensor | None = None,
    key_slots: Tensor | None = None,
    schedule: Schedule | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Rotates q and k, appends k and v to the caches in place, and attends to the caches.

    q is (B, Lq, H, D); k and v are (B, Ln, Hk, D or Dv); the caches are N pages of P slots,
    (N, P, Hk, D or Dv). The results and the options not listed here are those of `attention`.
    Several new tokens usually need `causal`. There is no gradient.

    Args:
        lengths: n, the tokens of each sample before this call, which does not advance them.
        page_table: (B, M) or (B) integers. Without it, sample b has page b.
        key_begin: (B) integers. Earlier positions are padding.
        ring: position p is in slot p % (M * P), and a query sees at most that many keys.
        rotary_size, rotary_base: rotate that many columns; the base is 10000 by default.
        rotary_cos, rotary_sin: tables in place of those, (T, R / 2) with a row for each position,
            or (B, tokens, R / 2) with a row for each token of this call.
        rotary_start: (B) integers, the first new token's rotary position in place of n.
        rotary_interleaved: pair neighbouring columns, not the two halves.
        rotary_same_queries: every query turns as the first does.
        heads: integers. Only these query heads run, and the others get 0.
        deterministic: a sample's bits do not depend on the rest of the batch.
        k_scale, v_scale: float32, for float8_e4m3fn or int8 caches. A value is stored * scale. (),
            (1) and (Hk) are fixed; (N, P, Hk) has a scale for each slot, and the call writes those
            of the new tokens. int8 needs both; otherwise 1.
        q_offsets: (B + 1) integers that pack q, k, v and the results, which lose their B axis. A
            sample with no rows is padding. k_offsets packs k and v differently.
        max_queries: no packed sample has more. A tight one spares launches.
        lengths_include_new: `lengths` holds n + Ln, and a sample of length 0 is padding.
        slots: an integer s for each row of k, which goes to slot s % P of page s // P, or nowhere
            if s is negative. Reading still follows the table.
        tree_mask: an integer for each row of q. If bit j is 0, it does not see query j's key.
        attention_chunk: c > 0 hides the keys j with j // c != p // c.
        free_sms: a GPU leaves this many SMs to other streams, where its kernels allow.
        out: is filled and returned in place of a new tensor. It may have any strides.
        qv: shaped like the result, for latent attention. A product is q . k + qv . v, and the
            default scale (D + Dv) ** -0.5.
        key_slots: (B, Lq, K) integers. A query attends to just the slots that it lists, and skips
            negative ones. `lengths` then says how many of each list's first entries count.
        schedule: lets a step's layers share one division of its work.
    """
    # Spelt out, in the schema's order: drop-ins pass many options, which a dict slows by a fifth.
    listed, length = (lengths, None) if isinstance(lengths, Tensor) else (None, lengths)
    args = (
        q, k_cache, v_cache, k, v, listed, page_table, key_begin, rotary_cos, rotary_sin,
        rotary_start, alibi_slopes, sinks, heads, length, ring, rotary_size, rotary_base,
        rotary_interleaved, rotary_same_queries, causal, window_left, window_right, scale, softcap,
        deterministic, k_scale, v_scale, q_offsets, k_offsets, max_queries, lengths_include_new,
        slots, tree_mask, attention_chunk, free_sms, out, qv, key_slots,
    )  # fmt: skip
    if not (return_lse or is_dynamo_compiling()):
        try:
            direct = _direct(*args) if schedule is None else _call_scheduled(schedule, args)
        except _C.FaultError:
            _note_writes(out, k, k_cache, v_cache, k_scale, v_scale)
            raise
        if direct is not None:
            _note_writes(out, k, k_cache, v_cache, k_scale, v_scale)
            return direct
    return _by_operator(args, return_lse)  # type: ignore[no-any-return]


_OPTIONS.check_signature(decode)


def step(
    tensors: Values, lengths: Tensor | int | None, return_lse: bool, options: dict[str, Any]
) -> Any:
    """`decode`, for a drop-in: a dict is quicker to pass than its keywords."""
    q, k_cache, v_cache, k, v = tensors
    listed, length = (lengths, None) if isinstance(lengths, Tensor) else (None, lengths)
    if not (return_lse or is_dynamo_compiling()):
        written = (
            options.get("out"),
            k,
            k_cache,
            v_cache,
            options.get("k_scale"),
            options.get("v_scale"),
        )
        try:
            direct = _direct_by_name(q, k_cache, v_cache, k, v, listed, length, options)
        except _C.FaultError:
            _note_writes(*written)
            raise
        if direct is not None:
            _note_writes(*written)
            return direct
    args = _SCHEMA.arrange(
        q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, lengths=listed, length=length, **options
    )
    return _by_operator(args, return_lse)
