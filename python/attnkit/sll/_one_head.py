"""Attention on tensors that lack an axis of heads."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _attention
from .._attention import Flat, Options, attend, bind_backward, restore, run_backward
from .._private import plain_apply
from .._schema import Values, bind_direct

_INPUTS = "q", "k", "v", "bias"


class OneHead:
    """`views` has one for out and for each input, as in extension/views.h: it adds the heads'
    axis, and may transpose the last two. A direct call takes them, and makes no autograd nodes."""

    def __init__(self, **views: str) -> None:
        self.places = {
            name: (view.index("+"), "21" in view.replace("+", "")) for name, view in views.items()
        }
        record, names = partial(_record, self), list(Options.__annotations__)
        self.forward = bind_direct(
            "attention", _INPUTS, names, views=views, record=record, leading=4
        )
        self.backward = bind_backward(
            views | {f"grad_{name}": view for name, view in views.items()}
        )

    def directly(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Flat) -> Any:
        return None if is_dynamo_compiling() else self.forward(q, k, v, bias, options)

    def by_operator(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Flat
    ) -> Any:
        q, k, v, bias = map(self.with_head, _INPUTS, (q, k, v, bias))
        return self.without_head("out", attend(q, k, v, False, options | {"bias": bias}))

    def with_head(self, name: str, x: Tensor | None) -> Any:
        if x is None:
            return None
        axis, transposes = self.places[name]
        return (x.mT if transposes else x).unsqueeze(axis)

    def without_head(self, name: str, x: Tensor | None) -> Any:
        if x is None:
            return None
        axis, transposes = self.places[name]
        return x.squeeze(axis).mT if transposes else x.squeeze(axis)


class AttnkitAttention(_attention.AttnkitAttention):
    @staticmethod
    def forward(ctx: Any, form: OneHead, results: Values, others: Values, *inputs: Any) -> Any:  # type: ignore[override]
        ctx.form, (q, k, v, bias) = form, inputs
        others = False, others[0] | {"bias": bias}
        return _attention.AttnkitAttention.forward(ctx, results, others, q, k, v)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Values:  # type: ignore[override]
        qkv, out, lse, options = restore(ctx)
        form, for_bias = ctx.form, ctx.needs_input_grad[-1]
        direct = None if is_dynamo_compiling() else form.backward
        if direct and (grads := direct(*qkv, grad_out, None, out, lse, for_bias, False, options)):
            return None, None, None, *grads[:4]
        q, k, v, bias = map(form.with_head, _INPUTS, (*qkv, options["bias"]))
        results = form.with_head("out", grad_out), None, form.with_head("out", out), lse
        grads = run_backward((q, k, v), results, options | {"bias": bias}, for_bias, False)
        return None, None, None, *map(form.without_head, _INPUTS, grads)


_record = plain_apply(AttnkitAttention)
