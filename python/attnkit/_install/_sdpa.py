"""`scaled_dot_product_attention`, eager and compiled."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from .. import _C, _private
from .._attention import Flat, attention
from .._errors import ArgumentError
from .._heads_first import broadcast, is_usual, options_of
from .._operator import has_tangent
from .._schema import Values
from . import _derivatives, _layout
from ._choice import DROPOUT, OURS, REFUSED, TOO_WIDE, counts, why_not
from ._derivatives import direct
from ._kernels import override

# The operator is composite, so it is taken apart at autograd's keys, or in inference mode at the
# device's. With a kernel there torch.export would not decompose it, so this takes the key before.
_KEYS = "AutogradCPU", "AutogradCUDA", "BackendSelect"
# torch.compile's caches on disk must keep apart the programs that need attnkit.
_TAG = f"+attnkit-{_C.version}"
# Past this head size only a GPU is known to be quicker, and a traced call cannot be refused.
_WIDE = 256
_EMPTY = "an empty tensor"
_TRACED_TYPES = "FakeTensor", "FunctionalTensor"

# For each dtype, the devices where attnkit has taken a call that PyTorch would give to flash
# attention, whose layout is attnkit's. Bit 0 is the CPU, and bit i + 1 is GPU i. The extension
# judges the next such call by itself: asking torch from Python would be a tenth of a small one.
_flash_devices: dict[torch.dtype, int] = {}


def _why_not_watched(tensors: list[Tensor], tag: str) -> str | None:
    """Only torch.compile may see attnkit's operator. Others expect PyTorch's."""
    if has_tangent(tensors):
        return "forward-mode differentiation"
    if any(x.numel() == 0 for x in tensors if type(x) is Tensor):  # it has no memory to show
        return _EMPTY
    if not all(type(x).__name__ in _TRACED_TYPES for x in tensors):
        return "a tensor subclass, a dispatch mode or a torch.func transform"
    if torch.compiler.is_exporting() or _private.compile_id() is None:
        return "a trace other than torch.compile's"
    if tag not in torch.compiler.config.cache_key_tag:
        return "compiled in another thread, or under another cache_key_tag"
    return None


def _why_not_these(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool
) -> str | None:
    """What PyTorch takes and attnkit does not. A traced call is not refused until it runs."""
    q, k, v = query.shape, key.shape, value.shape
    if min(len(q), len(k), len(v)) < 2 or (mask is not None and not 2 <= mask.dim() <= len(q)):
        return REFUSED
    if max(q[-1], v[-1]) > _C.AK_MAX_HEAD_SIZE:
        return TOO_WIDE
    if 0 in q or 0 in k or 0 in v:
        return _EMPTY
    return "attn_mask together with is_causal" if causal and mask is not None else None


def _attend(route: int, q: Tensor, k: Tensor, v: Tensor, options: Flat, dropout: float) -> Any:
    if route & _C.RECORDED and not route & _C.WATCHED:
        if not dropout:
            return _derivatives.attend(q, k, v, options)
        options = _derivatives.with_own_mask(options)
    return attention(q, k, v, dropout=dropout, **options)


def _attempt_slowly(
    tag: str, given: Values, dropout: float, causal: bool, scale: float | None, gqa: bool
) -> Any:
    query, key, value, mask = given
    route = _C.route(*given)
    if route & _C.WATCHED and (
        reason := _why_not_watched([x for x in given if x is not None], tag)
    ):
        return reason
    if reason := _why_not_these(query, key, value, mask, causal):
        return reason
    is_wide = max(query.shape[-1], value.shape[-1]) > _WIDE
    trains_slowly = route & _C.RECORDED and (mask is not None or query.itemsize > 2)
    if is_wide and (query.is_cpu or route & _C.WATCHED or trains_slowly):
        return f"a head size over {_WIDE}, where attnkit is not known to be quicker"
    if is_usual(query.shape, key.shape, value.shape, gqa):
        out = _attend(route, query, key, value, options_of(mask, causal, scale), dropout)
        return _layout.of_usual(out, query, key, value, mask, dropout, causal, gqa)
    q, k, v, pairs, leading = broadcast(query, key, value, mask, gqa)
    out = _attend(route, q, k, v, options_of(pairs, causal, scale), dropout)  # type: ignore[arg-type]
    out = _layout.of_broadcast(out, given, (q, k, v), dropout, causal)
    return out.view(*leading, *out.shape[2:])


def _note_device(query: Tensor) -> None:
    if query.itemsize == 2 or query.is_cpu:
        bit = 1 << (query.get_device() + 1)
        _flash_devices[query.dtype] = _flash_devices.get(query.dtype, 0) | bit


def _attempt(
    takes_dropout: bool,
    tag: str,
    given: Values,
    dropout: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Any:
    query, key, value, mask = given
    if reason := why_not(query):
        return reason
    if dropout and not takes_dropout:
        return DROPOUT
    if not (dropout or (causal and mask is not None)):
        out = direct(
            query, key, value, False, not gqa, None, _WIDE, options_of(mask, causal, scale)
        )
        if out is not None:
            if mask is None:
                _note_device(query)
            return _layout.of_usual(out, query, key, value, mask, 0, causal, gqa)
    return _attempt_slowly(tag, given, dropout, causal, scale, gqa)


def _kernel(attempt: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """In place of `override`'s own, since passing `*args` on would slow a small call."""

    @_private.hidden_from_dynamo
    def kernel(
        keys: torch.DispatchKeySet,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        **unknown: object,
    ) -> Any:
        given = query, key, value, attn_mask
        result: Any = REFUSED if unknown else None
        devices = _flash_devices.get(query.dtype) if attn_mask is None else None
        try:
            if devices and not (dropout_p or unknown) and _private.is_flash_enabled():
                options = options_of(None, is_causal, scale)
                result = direct(query, key, value, False, not enable_gqa, devices, _WIDE, options)
            if result is None:
                result = attempt(given, dropout_p, is_causal, scale, enable_gqa)
        except (ArgumentError, NotImplementedError):
            result = REFUSED
        if type(result) is not str:
            counts[OURS] += 1
            return result
        counts[result] += 1
        return original(
            keys, *given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa, **unknown
        )

    return kernel


def _remove_tag(tag: str) -> None:
    torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(tag, "")


def install(undo: ExitStack, dropout: bool) -> None:
    _flash_devices.clear()
    _layout.fuses_broadcasts()  # asks PyTorch, while it still answers
    tag = f"{_TAG}{'-dropout' * dropout};"
    torch.compiler.config.cache_key_tag += tag
    undo.callback(_remove_tag, tag)
    override(
        undo, "aten::scaled_dot_product_attention", _KEYS, partial(_attempt, dropout, tag), _kernel
    )
