"""Turns an operation of the extension into a PyTorch operator."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _C, _private
from ._C import AUTOCAST, PROFILED, RECORDED, WATCHED
from ._names import renamed
from ._schema import Arguments, Launch, Schema, Values

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_library = torch.library.Library("attnkit", "DEF")


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`torch.compiler.disable`, without importing the compiler in a program that has none."""
    disabled: list[Callable[Parameters, Result]] = []

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not (is_compiling() or "torch._dynamo" in sys.modules):
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return run


def without_default_device(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function that names the device of every tensor it makes, and runs no user's code.

    Under a default device, each look at a tensor would take microseconds.
    """

    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return _C.call_without_default_device(function, args, kwargs)

    # torch.compile keeps a cache of limited size for each code object.
    run.__code__ = run.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(run)


def cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Autocast's rule for one tensor."""
    if x is None or (own := x.dtype) is dtype or not own.is_floating_point or own.itemsize == 8:
        return x
    return x.to(dtype=dtype)  # by keyword, torch need not try whether it is a device


def has_tangent(tensors: Sequence[Tensor]) -> bool:
    return any(unpack_dual(x).tangent is not None for x in tensors)


def is_differentiated(args: Values) -> bool:
    """In either mode."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return has_tangent(tensors)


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
    direct(*args), from `bind_direct`, makes and fills the outputs, if it can.
    before_subclass(schema, args) runs before a tensor subclass may get the call.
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
        direct: Callable[..., Any] | None = None,
        before_subclass: Callable[[Schema, Values], None] | None = None,
        unsaved: Sequence[str] = (),
        saves_outputs: bool = True,
        note: Callable[[Arguments], object] | None = None,
    ) -> None:
        _library.define(schema.text, tags=(torch.Tag.pt2_compliant_tag,))
        self.schema, self.op = schema, getattr(torch.ops.attnkit, schema.name).default
        self.takes_list = "Tensor[]" in schema.types.values()
        self.allocate, self.launch, self.direct = allocate, launch, direct
        self.derivative, self.autocast = derivative, autocast
        self.unsaved, self.saves_outputs, self.note = unsaved, saves_outputs, note
        self.function, plain = _autograd_functions(self)
        self.before_subclass = before_subclass
        self.apply_plain = _private.plain_apply(plain)
        self.register()

    def register(self) -> None:
        name, defaults = self.schema.name, self.schema.defaults

        def complete(args: Values) -> Values:
            """The dispatcher drops the last arguments if they have their defaults."""
            return tuple(args[0]) if self.takes_list else args + defaults[len(args) :]

        def kernel(f: Callable[[Values], Any]) -> Callable[..., Any]:
            return lambda *args: f(complete(args))

        for key in "CPU", "CUDA":
            _library.impl(name, kernel(self.run), key)
            if self.autocast:
                autocasting = functools.partial(self.autocasting, key.lower())
                _library.impl(name, kernel(autocasting), f"Autocast{key}")
        _library.impl(
            name,
            lambda keys, *args: self.record(keys, complete(args)),
            "Autograd",
            with_keyset=True,
        )
        torch.library.register_fake(self.op, kernel(self.fake), lib=_library)

    def __call__(self, *args: Any) -> Any:
        if self.direct and not is_dynamo_compiling() and (outputs := self.run_directly(args)):
            return outputs
        if is_compiling():
            return self.dispatch(self.cast(args))
        route = _C.route(*args)
        if route & WATCHED:
            return _C.call_without_default_device(self.look_again, args, {})
        return self.follow(route, args) if route else self.run(args)

    def run_directly(self, args: Values) -> Values | None:
        made = self.direct(*args) if self.direct else None
        return made if made is None or type(made) is tuple else (made,)

    def look_again(self, *args: Any) -> Any:
        return self.follow(_C.route(*args), args)

    def follow(self, route: int, args: Values) -> Any:
        if route & AUTOCAST:
            args = self.cast(args)
        if not route & (WATCHED | PROFILED):
            return self.apply_plain(*args) if route & RECORDED else self.run(args)
        tensors = (x for x in args if isinstance(x, Tensor))
        if _private.is_tracing() or any(map(_private.is_functional, tensors)):
            return self.dispatch(args)  # neither of those takes a Function
        return self.function.apply(*args)  # functorch can transform it only outside the dispatcher

    def cast(self, args: Values) -> Values:
        device = "cuda" if args[0].is_cuda else "cpu"
        if not (self.autocast and torch.is_autocast_enabled(device)):
            return args
        named = self.schema.Arguments(*args) if is_dynamo_compiling() else self.named(args)
        return self.schema.replace(args, self.autocast(torch.get_autocast_dtype(device), named))

    def autocasting(self, device: str, args: Values) -> Any:
        """For a program that calls the operator itself, as an exported one does."""
        args = self.cast(args)
        with torch.autocast(device, enabled=False):
            return self.dispatch(args)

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

    def record(self, keys: torch.DispatchKeySet, args: Values) -> Any:
        if outputs := self.run_directly(args):
            return outputs
        route = _C.route(*args)
        if route & RECORDED or (route & WATCHED and is_differentiated(args)):
            return self.function.apply(*args)
        if not route & WATCHED:
            return self.run(args)
        if self.before_subclass:
            self.before_subclass(self.schema, args)
        return self.op.redispatch(
            keys_after("Autograd", keys), *(list(args),) if self.takes_list else args
        )

    def below_autograd(self, args: Values) -> Values:
        """For a Function's forward, in which autograd is off."""
        if _C.route(*args) & (WATCHED | PROFILED):
            if self.before_subclass:  # inference mode skips `record`
                self.before_subclass(self.schema, args)
            return tuple(self.dispatch(args))
        return self.run(args)


def keys_after(prefix: str, keys: torch.DispatchKeySet) -> torch.DispatchKeySet:
    """The dispatch keys that follow the first one whose name starts so."""
    first = keys.highestPriorityTypeId()
    rest = keys.remove(first)
    return rest if first.name.startswith(prefix) else keys_after(prefix, rest)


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
        outputs = operator.run_directly(args) or operator.run(args)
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
