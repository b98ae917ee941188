"""Merging attention over disjoint sets of keys."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _C
from ._operator import Operator, Recorded
from ._schema import Arguments, Schema, Values, bind, bind_direct

# The lists are (out, lse, out, lse, ...); the backward's starts with the merged pair's gradients.
_FORWARD = Schema("merge(Tensor[] parts) -> (Tensor, Tensor)")
_BACKWARD = Schema("merge_backward(Tensor[] pairs) -> Tensor[]")

_c_forward = bind("merge", ["merged_out", "merged_lse"], _FORWARD.names)
_direct = bind_direct("merge", _FORWARD.names)
_c_backward = bind(
    "merge_backward", ["grad_parts"], ["grad_merged_out", "grad_merged_lse", "parts"]
)


def _allocate(args: Arguments) -> Values:
    out, lse = args.parts[0], args.parts[1]
    return torch.empty_like(out), torch.empty_like(lse, dtype=torch.float32)


def _derivative(call: Recorded, *grads: Tensor | None) -> Values:
    pairs = *grads, *call.args.parts
    if grads[0] is not None and not is_compiling() and _C.is_direct(*pairs):
        return _backward.run(pairs)  # C needs no zeros for lse, but the operator's list does
    given = zip(grads, call.outputs, strict=True)
    filled = [torch.zeros_like(x) if grad is None else grad for grad, x in given]
    return tuple(_backward(*filled, *call.args.parts))


def _allocate_gradients(args: Arguments) -> Values:
    _grad_out, _grad_lse, *parts = args.pairs
    return tuple(torch.empty_like(x) for x in parts)


def _launch_backward(grads: Values, args: Arguments) -> None:
    grad_out, grad_lse, *parts = args.pairs
    _c_backward((grads,), (grad_out, grad_lse, tuple(parts)))


_forward = Operator(
    _FORWARD, _allocate, _c_forward, _derivative, direct=lambda *parts: _direct(parts)
)
_backward = Operator(_BACKWARD, _allocate_gradients, _launch_backward)


def merge(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over all keys, from up to 32 such pairs over disjoint keys.

    The result has the first part's dtype. A row whose lse is infinite is empty, and its out is
    not used. Give a sink to one part only.
    """
    if not parts:
        raise ValueError("merge needs at least one (out, lse) pair")
    out, lse = _forward(*[x for out, lse in parts for x in (out, lse)])
    return out, lse
