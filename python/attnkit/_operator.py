"""Turns a function of the extension into a PyTorch operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _C
from ._names import renamed

Values = tuple[Any, ...]

_library = torch.library.Library("attnkit", "DEF")


def is_direct(args: Values) -> bool:
    """Whether no part of torch needs to see a call, so that it may skip the dispatcher."""
    return not is_compiling() and _C.is_direct(*args)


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

    All of these get every argument, and so must a call. The schema's tensors come first. If its
    only argument is a `Tensor[]`, they take that list spread out.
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
        self.function, plain = _autograd_functions(self)
        # Function.apply would spend microseconds on looking for functorch's wrappers.
        self.apply_plain = super(torch.autograd.Function, plain).apply  # type: ignore[misc]

        self.argument_names = [argument.name for argument in self.op._schema.arguments]
        defaults = [argument.default_value for argument in self.op._schema.arguments]

        def kernel(f: Callable[..., Values]) -> Callable[..., Any]:
            if self.takes_list:
                return lambda tensors: f(*tensors)
            return lambda *args: f(*args, *defaults[len(args) :])  # the dispatcher drops those

        _library.impl(self.name, kernel(self.run), "CPU")
        _library.impl(self.name, kernel(self.run), "CUDA")
        _library.impl(self.name, kernel(self.record), "Autograd")
        torch.library.register_fake(self.op, kernel(self.fake), lib=_library)

    def __call__(self, *args: Any) -> Any:
        if is_direct(args):
            return self.run(*args)
        device = "cuda" if args[0].is_cuda else "cpu"
        if self.autocast and torch.is_autocast_enabled(device):
            args = self.autocast(torch.get_autocast_dtype(device), *args)
        if is_compiling() or _is_tracing():
            return self.dispatch(args)
        if _C.is_plain(*args):
            return self.apply_plain(*args)
        return self.function.apply(*args)  # functorch can transform it only outside the dispatcher

    def run(self, *args: Any) -> Values:
        outputs = self.allocate(*args)
        try:
            self.launch(*outputs, *args)
        except ValueError as error:
            raise renamed(error) from None
        return outputs

    def fake(self, *args: Any) -> Values:
        """One meta tensor brings a call here, where real results would stay unwritten."""
        tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
        meta = [i for i, x in tensors.items() if x.device.type == "meta"]
        # The first tensor gives the results their device. Meta ones have no use for offsets.
        real = [
            x for i, x in tensors.items() if i not in meta and (i == 0 or x.is_floating_point())
        ]
        if meta and real:
            name = self.argument_names[0 if self.takes_list else meta[0]]
            raise renamed(ValueError(f"{name} is on meta, but others are on {real[0].device}"))
        return self.allocate(*args)

    def dispatch(self, args: Values) -> Any:
        return self.op(list(args)) if self.takes_list else self.op(*args)

    def record(self, *args: Any) -> Any:
        if torch._C._any_requires_grad(*args) or forward_ad._current_level >= 0:
            return self.function.apply(*args)
        return self.below_autograd(*args)

    def below_autograd(self, *args: Any) -> Values:
        if _C.is_plain(*args):
            return self.run(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(self.dispatch(args))


def _autograd_functions(operator: Operator) -> list[type[torch.autograd.Function]]:
    """One for any call, and one for plain values.

    Transforms need a separate `setup_context`, but with one torch inspects the forward's signature
    at each call, which takes longer than a small kernel.
    """

    def plain_forward(ctx: Any, *args: Any) -> Values:
        outputs = operator.run(*args)
        setup_context(ctx, args, outputs)
        return outputs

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

    def function(**methods: Callable[..., Any]) -> type[torch.autograd.Function]:
        name = "Attnkit" + operator.name.title().replace("_", "")
        members = {key: staticmethod(method) for key, method in methods.items()}
        return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

    return [
        function(forward=operator.below_autograd, setup_context=setup_context, backward=backward),
        function(forward=plain_forward, backward=backward),
    ]
