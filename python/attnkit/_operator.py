"""Turns a function of the extension into a PyTorch operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._C import are_plain

Values = tuple[Any, ...]

_library = torch.library.Library("attnkit", "DEF")


def _is_plain(args: Values, grad_enabled: bool = False) -> bool:
    """Whether these are ordinary values, and no mode, transform or tracer is watching."""
    return not (
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ) and are_plain(args, grad_enabled)


def is_direct(args: Values) -> bool:
    """Whether no part of torch needs to see a call, so that it may skip the dispatcher."""
    return not (is_compiling() or _is_any_autocast_enabled()) and _is_plain(args, is_grad_enabled())


def cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Autocast's rule for one tensor."""
    return x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize < 8 else x


class Recorded(NamedTuple):
    """A forward call, as its derivative sees it."""

    args: Values
    outputs: Values
    needs_grad: tuple[bool, ...]


class Operator:
    """Registers `attnkit::<schema>`; calling the instance runs it by the cheapest valid route.

    allocate(*args) makes the outputs, real or fake, with None for one that is not wanted.
    launch(*outputs, *args) fills them.
    derivative(recorded, *grad_outputs) gives the gradients of the leading arguments. A gradient
        that is zero arrives as None. Without a derivative, differentiating raises.
    autocast(dtype, *args) gives the arguments to use under autocast.
    keep(args, outputs) gives both as the derivative is to see them: with None for the tensors that
        it does not need, and any notes after the arguments.

    The schema has no defaults, and its tensors come first. If its only argument is a `Tensor[]`,
    all of these take that list spread out.
    """

    def __init__(
        self,
        schema: str,
        allocate: Callable[..., Values],
        launch: Callable[..., None],
        derivative: Callable[..., Values] | None = None,
        autocast: Callable[..., Values] | None = None,
        keep: Callable[[Values, Values], tuple[Values, Values]] = lambda *both: both,
    ) -> None:
        self.name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.attnkit, self.name).default
        self.takes_list = schema.startswith(f"{self.name}(Tensor[] ")
        self.tensor_count = schema.partition("->")[0].count("Tensor")
        self.allocate, self.launch = allocate, launch
        self.derivative, self.autocast, self.keep = derivative, autocast, keep
        self.function = _autograd_function(self)
        # Function.apply spends tens of microseconds on default arguments and on functorch.
        self.apply_plain = super(torch.autograd.Function, self.function).apply  # type: ignore[misc]

        def kernel(f: Callable[..., Values]) -> Callable[..., Any]:
            return (lambda tensors: f(*tensors)) if self.takes_list else f

        _library.impl(self.name, kernel(self.run), "CPU")
        _library.impl(self.name, kernel(self.run), "CUDA")
        _library.impl(self.name, kernel(self.record), "Autograd")
        torch.library.register_fake(self.op, kernel(allocate), lib=_library)

    def __call__(self, *args: Any) -> Any:
        if is_direct(args):
            return self.run(*args)
        device = "cuda" if args[0].is_cuda else "cpu"
        if self.autocast and torch.is_autocast_enabled(device):
            args = self.autocast(torch.get_autocast_dtype(device), *args)
        if is_compiling() or _is_tracing():
            return self.dispatch(args)
        if _is_plain(args):
            return self.apply_plain(*args)
        return self.function.apply(*args)  # functorch can transform it only outside the dispatcher

    def run(self, *args: Any) -> Values:
        outputs = self.allocate(*args)
        self.launch(*outputs, *args)
        return outputs

    def dispatch(self, args: Values) -> Any:
        return self.op(list(args)) if self.takes_list else self.op(*args)

    def record(self, *args: Any) -> Any:
        if torch._C._any_requires_grad(*args) or forward_ad._current_level >= 0:
            return self.function.apply(*args)
        return self.below_autograd(*args)

    def below_autograd(self, *args: Any) -> Values:
        if _is_plain(args):
            return self.run(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(self.dispatch(args))


def _autograd_function(operator: Operator) -> type[torch.autograd.Function]:
    def forward(*args: Any) -> Values:
        return operator.below_autograd(*args)

    def setup_context(ctx: Any, args: Values, outputs: Values) -> None:
        ctx.set_materialize_grads(False)
        if operator.derivative:
            args, outputs = operator.keep(args, outputs)
            count = len(args) if operator.takes_list else operator.tensor_count
            ctx.save_for_backward(*args[:count], *outputs)
            ctx.scalars = args[count:]

    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Values:
        if not operator.derivative:
            raise NotImplementedError(
                f"attnkit::{operator.name} has no derivative; second derivatives are not offered"
            )
        saved, count = ctx.saved_tensors, len(grad_outputs)
        recorded = Recorded(saved[:-count] + ctx.scalars, saved[-count:], ctx.needs_input_grad)
        grads = tuple(operator.derivative(recorded, *grad_outputs))
        return grads + (None,) * (len(recorded.args) - len(grads))

    methods: list[Callable[..., Any]] = [forward, setup_context, backward]
    members = {f.__name__: staticmethod(f) for f in methods}
    name = "Attnkit" + operator.name.title().replace("_", "")
    return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})
