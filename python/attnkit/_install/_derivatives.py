"""Attention that can be differentiated again and again.

PyTorch's unfused back end can, and a forward does not know what will be asked of it. So the first
derivative is attnkit's, and a later one is left to PyTorch's operators.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._attention import Flat, attention, bind_recorded, restore, run_backward
from .._heads_first import options_of
from .._private import plain_apply
from .._schema import Values
from ._choice import counts

_SCALARS = "causal", "scale", "top_left", "heads_first"


def with_own_mask(options: Flat) -> Flat:
    """PyTorch saves a bool mask as a new tensor of floats. So a program may change its mask before
    the backward, or use one that was made in inference mode."""
    mask = options.get("mask")
    if mask is None:
        return options
    if 0 not in (strides := mask.stride()):
        return options | {"mask": mask.clone()}
    stored = mask[tuple(slice(None if stride else 1) for stride in strides)]
    return options | {"mask": stored.clone().expand_as(mask)}


class AttnkitAttention(_attention.AttnkitAttention):
    """A bias among the options gets a gradient if it is an input too."""

    @staticmethod
    def forward(
        ctx: Any, results: Values, others: Values, q: Tensor, k: Any, v: Any, bias: Any = None
    ) -> Any:
        others = False, with_own_mask(others[-1])
        return _attention.AttnkitAttention.forward(ctx, results, others, q, k, v)

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: None = None) -> Values:  # type: ignore[override]
        qkv, out, lse, options = restore(ctx)
        needs = ctx.needs_input_grad[2:]
        for_bias = len(needs) > 3 and needs[3]
        if torch.is_grad_enabled():  # by create_graph
            pairs, scalars = options.get("mask", options.get("bias")), ctx.options
            grads = AttnkitGradients.apply(grad_out, *qkv, pairs, out, lse, scalars, for_bias)
        else:
            grads = run_backward(qkv, (grad_out, None, out, lse), options, for_bias, False)
        return None, None, *grads[: len(needs)]


direct = bind_recorded(AttnkitAttention, [*_SCALARS, "mask", "bias"], "flash_devices", "widest")
_record = plain_apply(AttnkitAttention)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Flat) -> Any:
    """For plain tensors that need a gradient, where a direct call will not do."""
    with torch.no_grad():
        results = attention(q, k, v, return_lse=True, **options)
    return _record(results, (options,), q, k, v, options.get("bias"))


class AttnkitGradients(torch.autograd.Function):
    generate_vmap_rule = True  # for a vectorised Jacobian

    @staticmethod
    def forward(*inputs: Any) -> Values:
        grad_out, q, k, v, pairs, out, lse, scalars, for_bias = inputs
        options = options_of(pairs, scalars["causal"], scalars["scale"])
        return run_backward((q, k, v), (grad_out, None, out, lse), options, for_bias, False)[:4]

    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Values) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.options = inputs[7]

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> Values:
        counts["a second derivative"] += 1
        goes_on = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that one tensor in two places has a gradient for each.
            inputs = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            out = _unfused(*inputs[1:], options=ctx.options)
            first = _grad([out], inputs[1:], inputs[:1], create_graph=True)
            second = _grad(first, inputs, weights, create_graph=goes_on)
        return *second, None, None, None, None


def _unfused(*inputs: Any, options: Flat) -> Tensor:
    """Not through `sdpa_kernel`, whose setting would reach other threads."""
    (q, k, v), pairs = (x.float() for x in inputs[:3]), inputs[3]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if options["scale"] is None else options["scale"])
    if options["causal"]:
        pairs = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if pairs is not None:
        scores = scores.where(pairs, -torch.inf) if pairs.dtype is torch.bool else scores + pairs
    is_empty = scores.isneginf().all(3, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0)
    return (weights @ v).to(inputs[0].dtype)  # type: ignore[no-any-return]


def _grad(outputs: Any, inputs: Any, weights: Any, create_graph: bool) -> Values:
    """`torch.autograd.grad`, with None wherever there is no gradient."""

    def is_live(x: Tensor | None) -> bool:
        return x is not None and x.requires_grad

    pairs = [(x, w) for x, w in zip(outputs, weights, strict=True) if is_live(x) and w is not None]
    if not pairs:
        return (None,) * len(inputs)
    ends, given = zip(*pairs, strict=True)
    live = [x for x in inputs if is_live(x)]
    found = iter(
        torch.autograd.grad(ends, live, given, create_graph=create_graph, allow_unused=True)
    )
    return tuple(next(found) if is_live(x) else None for x in inputs)
