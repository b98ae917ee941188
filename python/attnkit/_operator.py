"""Turns an operation of the extension into a PyTorch operator."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _C
from ._names import renamed
from ._schema import Arguments, Launch, Schema, Values

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_library = torch.library.Library("attnkit", "DEF")


def is_direct(args: Values) -> bool:
    """Whether no part of torch needs to see a call, so that it may skip the dispatcher."""
    return not is_compiling() and _C.is_direct(*args)


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`torch.compiler.disable`, without importing the compiler in a program that has none."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        has_compiler = is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if has_compiler else function)(*args, **kwargs)

    return run


def cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Autocast's rule for one tensor."""
    return x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize < 8 else x


def cast_qkv(dtype: torch.dtype, args: Arguments) -> dict[str, Tensor | None]:
    return {"q": cast(args.q, dtype), "k": cast(args.k, dtype), "v": cast(args.v, dtype)}


class Recorded(NamedTuple):
    """A forward call, as its derivative sees it."""

    args: Arguments
    needs_grad: Arguments
    outputs: Values
    note: Any


class Operator:
    """Registers `attnkit::<schema>`; calling the instance runs it by the cheapest valid route.

    A call gives every argument in order, with a `Tensor[]`, which must be the only one, spread out.
    The functions below get them as `args`, a named tuple.

    allocate(args) makes the outputs, real or fake, with None for one that is not wanted.
    launch(outputs, args) fills them.
    derivative(recorded, *grad_outputs) gives the gradients of the leading arguments. A gradient
        that is zero arrives as None. Without a derivative, differentiating raises.
    autocast(dtype, args) gives, by name, the arguments that autocast replaces.
    unsaved names the tensors that the derivative does not read, and sees as None. Without
        saves_outputs it sees no outputs. note(args) gives anything else that it needs.
    """

    def __init__(
        self,
        schema: Schema,
        allocate: Callable[[Arguments], Values],
        launch: Launch,
        derivative: Callable[..., Values] | None = None,
        autocast: Callable[[torch.dtype, Arguments], Mapping[str, object]] | None = None,
        *,
        unsaved: Sequence[str] = (),
        saves_outputs: bool = True,
        note: Callable[[Arguments], object] | None = None,
    ) -> None:
        _library.define(schema.text, tags=(torch.Tag.pt2_compliant_tag,))
        self.schema, self.op = schema, getattr(torch.ops.attnkit, schema.name).default
        self.takes_list = "Tensor[]" in schema.types.values()
        self.allocate, self.launch = allocate, launch
        self.derivative, self.autocast = derivative, autocast
        self.unsaved, self.saves_outputs, self.note = unsaved, saves_outputs, note
        self.function, plain = _autograd_functions(self)
        # Function.apply would spend microseconds on looking for functorch's wrappers.
        self.apply_plain = super(torch.autograd.Function, plain).apply  # type: ignore[misc]

        defaults = [argument.default_value for argument in self.op._schema.arguments]

        def kernel(f: Callable[[Values], Values]) -> Callable[..., Any]:
            if self.takes_list:
                return lambda tensors: f(tuple(tensors))
            return lambda *args: f((*args, *defaults[len(args) :]))  # the dispatcher drops those

        _library.impl(schema.name, kernel(self.run), "CPU")
        _library.impl(schema.name, kernel(self.run), "CUDA")
        _library.impl(schema.name, kernel(self.record), "Autograd")
        torch.library.register_fake(self.op, kernel(self.fake), lib=_library)

    def __call__(self, *args: Any) -> Any:
        if is_direct(args):
            return self.run(args)
        device = "cuda" if args[0].is_cuda else "cpu"
        if self.autocast and torch.is_autocast_enabled(device):
            named = self.schema.Arguments(*args)  # Dynamo traces this, but not `self.named`
            args = self.schema.replace(args, self.autocast(torch.get_autocast_dtype(device), named))
        if is_compiling() or _is_tracing():
            return self.dispatch(args)
        if _C.is_plain(*args):
            return self.apply_plain(*args)
        return self.function.apply(*args)  # functorch can transform it only outside the dispatcher

    def named(self, args: Values) -> Arguments:
        """Skips the named tuple's own constructor, a Python function of every argument."""
        return tuple.__new__(self.schema.Arguments, (args,) if self.takes_list else args)

    def run(self, args: Values) -> Values:
        named = self.named(args)
        outputs = self.allocate(named)
        try:
            self.launch(outputs, named)
        except ValueError as error:
            raise renamed(error) from None
        return outputs

    def fake(self, args: Values) -> Values:
        """One meta tensor brings a call here, where real results would stay unwritten."""
        tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
        meta = [i for i, x in tensors.items() if x.device.type == "meta"]
        # The first tensor gives the results their device. Meta ones have no use for offsets.
        real = [
            x for i, x in tensors.items() if i not in meta and (i == 0 or x.is_floating_point())
        ]
        if meta and real:
            name = self.schema.names[0 if self.takes_list else meta[0]]
            raise renamed(ValueError(f"{name} is on meta, but others are on {real[0].device}"))
        return self.allocate(self.named(args))

    def dispatch(self, args: Values) -> Any:
        return self.op(list(args)) if self.takes_list else self.op(*args)

    def record(self, args: Values) -> Any:
        if torch._C._any_requires_grad(*args) or forward_ad._current_level >= 0:
            return self.function.apply(*args)
        return self.below_autograd(args)

    def below_autograd(self, args: Values) -> Values:
        if _C.is_plain(*args):
            return self.run(args)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(self.dispatch(args))


def _picker(positions: Sequence[int]) -> Callable[[Values], Values]:
    """`itemgetter`, but giving a tuple for fewer than two positions too."""
    if len(positions) < 2:
        return lambda values: tuple(values[i] for i in positions)
    return itemgetter(*positions)


def _savers(operator: Operator) -> list[Callable[[Values], Values]]:
    """Functions that pick the tensors that autograd saves; that pick the scalars; and that turn
    (*tensors, *scalars, None) back into the arguments."""
    if operator.takes_list:
        return [lambda args: args, lambda _: (), lambda kept: kept[:-1]]
    schema = operator.schema
    every = range(len(schema.names))
    scalars = [i for i, kind in enumerate(schema.types.values()) if not kind.startswith("Tensor")]
    unsaved = [schema.positions[name] for name in operator.unsaved]
    tensors = [i for i in every if i not in scalars + unsaved]
    places = [-1 if i in unsaved else (tensors + scalars).index(i) for i in every]
    return [_picker(tensors), _picker(scalars), _picker(places)]


def _autograd_functions(operator: Operator) -> list[type[torch.autograd.Function]]:
    """One for any call, and one for plain values.

    Transforms need a separate `setup_context`, but with one torch inspects the forward's signature
    at each call, which takes longer than a small kernel.
    """
    name = operator.schema.name
    tensors_of, scalars_of, restore = _savers(operator)

    def forward(*args: Any) -> Values:
        return operator.below_autograd(args)

    def plain_forward(ctx: Any, *args: Any) -> Values:
        outputs = operator.run(args)
        setup_context(ctx, args, outputs)
        return outputs

    def setup_context(ctx: Any, args: Values, outputs: Values) -> None:
        ctx.set_materialize_grads(False)
        if operator.derivative:
            ctx.save_for_backward(*tensors_of(args), *outputs if operator.saves_outputs else ())
            ctx.scalars = scalars_of(args)
            if operator.note:
                ctx.note = operator.note(operator.named(args))

    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Values:
        if not operator.derivative:
            raise NotImplementedError(
                f"attnkit::{name} has no derivative; second derivatives are not offered"
            )
        saved = ctx.saved_tensors
        inputs = len(saved) - len(grad_outputs) if operator.saves_outputs else len(saved)
        args = restore((*saved[:inputs], *ctx.scalars, None))
        needs_grad = operator.named(ctx.needs_input_grad)
        note = ctx.note if operator.note else None
        recorded = Recorded(operator.named(args), needs_grad, saved[inputs:], note)
        grads = tuple(operator.derivative(recorded, *grad_outputs))
        return grads + (None,) * (len(args) - len(grads))

    def function(**methods: Callable[..., Any]) -> type[torch.autograd.Function]:
        title = "Attnkit" + name.title().replace("_", "")
        members = {key: staticmethod(method) for key, method in methods.items()}
        return type(title, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

    return [
        function(forward=forward, setup_context=setup_context, backward=backward),
        function(forward=plain_forward, backward=backward),
    ]
