"""Merging attention over disjoint sets of keys."""

from typing import Any

import torch
from torch import Tensor

from . import _C
from ._operator import Operator, Recorded, Values


def _allocate(*tensors: Tensor) -> Values:
    return torch.empty_like(tensors[0]), torch.empty_like(tensors[1], dtype=torch.float32)


def _launch(out: Tensor, lse: Tensor, *tensors: Tensor) -> None:
    _C.merge(out, lse, tensors)


def _derivative(call: Recorded, *grads: Tensor | None) -> Values:
    pairs = zip(grads, call.outputs, strict=True)
    filled = [torch.zeros_like(x) if grad is None else grad for grad, x in pairs]
    return tuple(_backward(*filled, *call.args))


def _allocate_gradients(_grad_out: Tensor, _grad_lse: Tensor, *tensors: Tensor) -> Values:
    return tuple(torch.empty_like(x) for x in tensors)


def _launch_backward(*args: Any) -> None:
    count = len(args) // 2 - 1
    _C.merge_backward(args[:count], args[count], args[count + 1], args[count + 2 :])


# The lists are (out, lse, out, lse, ...); the backward's starts with the merged pair's gradients.
_forward = Operator("merge(Tensor[] parts) -> (Tensor, Tensor)", _allocate, _launch, _derivative)
_backward = Operator(
    "merge_backward(Tensor[] pairs) -> Tensor[]", _allocate_gradients, _launch_backward
)


def merge(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over all keys, from up to 32 such pairs over disjoint keys.

    The result has the first part's dtype. A row whose lse is infinite is empty, and its out is
    not used. Give a sink to one part only.
    """
    if not parts:
        raise ValueError("merge needs at least one (out, lse) pair")
    out, lse = _forward(*[x for out, lse in parts for x in (out, lse)])
    return out, lse
