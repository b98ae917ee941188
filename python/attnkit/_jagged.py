"""The jagged primitives as operators. The derivative of each is the primitive itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _C
from ._names import renamed
from ._operator import Operator, Recorded, Values, cast

ADD, SUBTRACT, MULTIPLY, PREPEND = range(4)  # ak_map


class Layout(NamedTuple):
    """Where each sample's matrix is, as in `ak_jagged`."""

    offsets: Tensor | None = None
    column_offsets: Tensor | None = None
    block_offsets: Tensor | None = None


DENSE = Layout()
_SHAPE = "SymInt? size0, SymInt? size1, SymInt? size2"


def _schema(*names: str) -> str:
    return ", ".join(f"Tensor? {name}_{field}" for name in names for field in Layout._fields)


def _layouts(args: Values) -> list[Layout]:
    return [Layout(*args[i : i + 3]) for i in (2, 5, 8)]


def _padded(shape: Values) -> Values:
    return (*shape, None, None)[:3]


def check_rank(rank: int, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.dim() != rank:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have {rank} axes")


def checked_size(name: str, size: int) -> int:
    if is_compiling() or isinstance(size, torch.SymInt):  # Dynamo takes a SymInt for an int
        torch._check(size >= 0)  # which informs the tracer
    elif size < 0:
        raise ValueError(f"{name} is {size}, but must not be negative")
    return size


def last_offset(name: str, offsets: Tensor) -> int:
    """Waits for the device."""
    if offsets.dtype not in (torch.int32, torch.int64):
        raise renamed(ValueError(f"{name} has dtype {offsets.dtype}, but must be int32 or int64"))
    if offsets.device.type == "meta":
        raise renamed(ValueError(f"{name} is on meta, but the result's size is its last value"))
    return checked_size("the last offset", offsets[-1].item())  # type: ignore[arg-type]


def _allocate(a: Tensor, *args: Any) -> Values:
    """A size of None is the last of out's block offsets."""
    if args[-3] is None:
        return (a.new_empty(last_offset("block_offsets", args[9])),)
    return (a.new_empty([size for size in args[-3:] if size is not None]),)


# ---- Products ----


def product(
    shape: Values,
    out: Layout,
    a: tuple[Tensor, Layout, bool],
    b: tuple[Tensor, Layout, bool],
    max_length: int | None,
    allow_tf32: bool,
) -> Tensor:
    """A factor is its values, its layout and whether it is transposed."""
    options = a[2], b[2], max_length, allow_tf32
    result: Tensor = _product(a[0], b[0], *a[1], *b[1], *out, *options, *_padded(shape))[0]
    return result


def _product_derivative(call: Recorded, grad: Tensor | None) -> Values:
    if grad is None:
        return ()
    layouts, transposed, options = _layouts(call.args), call.args[11:13], call.args[13:15]

    def gradient(own: int) -> Tensor:
        # grad_a = grad b' and grad_b = a' grad. For a transposed factor, transpose both sides.
        flip, other = transposed[own], 1 - own
        factors = [
            (grad, layouts[2], flip),
            (call.args[other], layouts[other], transposed[other] == flip),
        ]
        left, right = factors if own == flip else reversed(factors)
        return product(call.args[own].shape, layouts[own], left, right, *options)

    return tuple(gradient(own) if call.needs_grad[own] else None for own in (0, 1))


def _autocast(dtype: torch.dtype, a: Tensor, b: Tensor, *args: Any) -> Values:
    return cast(a, dtype), cast(b, dtype), *args


_product = Operator(
    f"jagged_product(Tensor a, Tensor b, {_schema('a', 'b', 'out')}, bool a_transposed, "
    f"bool b_transposed, SymInt? max_length, bool allow_tf32, {_SHAPE}) -> Tensor[]",
    _allocate,
    lambda *args: _C.jagged_product(*args[:-3]),
    _product_derivative,
    _autocast,
    lambda args, outputs: (args, (None,)),
)


# ---- Softmax ----


def softmax(x: Tensor, layout: Layout, down_columns: bool, max_length: int | None) -> Tensor:
    result: Tensor = _softmax(x, None, *layout, down_columns, max_length)[0]
    return result


def _softmax_derivative(call: Recorded, grad: Tensor | None) -> Values:
    return () if grad is None else tuple(_softmax_backward(*call.outputs, grad, *call.args[2:]))


def _allocate_like(x: Tensor, *_: Any) -> Values:
    return (x.new_empty(x.shape),)


_SOFTMAX = f"(Tensor x, Tensor? grad, {_schema('x')}, bool down, SymInt? max_length) -> Tensor[]"
_softmax = Operator(
    f"jagged_softmax{_SOFTMAX}",
    _allocate_like,
    _C.jagged_softmax,
    _softmax_derivative,
    keep=lambda args, outputs: ((None, *args[1:]), outputs),
)
_softmax_backward = Operator(
    f"jagged_softmax_backward{_SOFTMAX}", _allocate_like, _C.jagged_softmax
)


# ---- Maps ----


def mapped(
    shape: Values,
    out: Layout,
    a: tuple[Tensor, Layout],
    b: tuple[Tensor | None, Layout] = (None, DENSE),
    kind: int = ADD,
    max_length: int | None = None,
    fill: float = 0.0,
) -> Tensor:
    """SUBTRACT transposes b and skips its first row, as `differences` needs."""
    if not isinstance(fill, float) and not a[0].is_floating_point() and int(float(fill)) != fill:
        raise ValueError(f"fill is {fill}, but must be an integer that a float64 holds exactly")
    options = kind, kind == SUBTRACT, int(kind == SUBTRACT), max_length, fill
    result: Tensor = _map(a[0], b[0], *a[1], *b[1], *out, *options, *_padded(shape))[0]
    return result


def _map_derivative(call: Recorded, grad: Tensor | None) -> Values:
    if grad is None:
        return ()
    (a, b, out), kind, max_length = _layouts(call.args), call.args[11], call.args[14]
    if kind == SUBTRACT or call.needs_grad[1]:
        raise NotImplementedError("differences, and the factor of block_multiply, have no gradient")
    return (mapped(call.args[-1], a, (grad, out), (call.args[1], b), kind, max_length),)


_map = Operator(
    f"jagged_map(Tensor a, Tensor? b, {_schema('a', 'b', 'out')}, int map, bool b_transposed, "
    f"int b_skip, SymInt? max_length, float fill, {_SHAPE}) -> Tensor[]",
    _allocate,
    lambda *args: _C.jagged_map(*args[:-3]),
    _map_derivative,
    keep=lambda args, _: ((None, *args[1:], args[0].shape), (None,)),
)


def add(x: Tensor, dense: Tensor, offsets: Tensor, passes_grad: bool) -> Tensor:
    """With `passes_grad`, x gets the result's gradient itself, even in the rows of no sequence."""
    check_rank(2, x=x)
    if dense.dim() != 3 or dense.shape[2] != x.shape[1]:
        raise ValueError(f"dense has shape {tuple(dense.shape)}, not (B, N, {x.shape[1]})")
    result: Tensor = _add(x, dense, offsets, passes_grad)[0]
    return result


def _launch_add(out: Tensor, x: Tensor, dense: Tensor, offsets: Tensor, _: bool) -> None:
    rows = Layout(offsets)
    _C.jagged_map(out, x, dense, *rows, *DENSE, *rows, ADD, False, 0, None, 0.0)


def _add_derivative(call: Recorded, grad: Tensor | None) -> Values:
    if grad is None:
        return ()
    offsets, passes_grad, shape, dtype = call.args[2:]
    rows = Layout(offsets)
    return (
        mapped(grad.shape, rows, (grad, rows)) if call.needs_grad[0] and not passes_grad else grad,
        mapped(shape, DENSE, (grad, rows)).to(dtype) if call.needs_grad[1] else None,
    )


_add = Operator(
    "jagged_add(Tensor x, Tensor dense, Tensor offsets, bool passes_grad) -> Tensor[]",
    _allocate_like,
    _launch_add,
    _add_derivative,
    keep=lambda args, _: ((None, None, *args[2:], args[1].shape, args[1].dtype), (None,)),
)


def _allocate_prepended(first: Tensor, values: Tensor, offsets: Tensor, _: int | None) -> Values:
    rows = values.shape[0] + first.shape[0] * first.shape[1]
    return first.new_empty(rows, values.shape[1]), offsets.new_empty(offsets.shape)


def _launch_prepend(out: Tensor, out_offsets: Tensor, *args: Any) -> None:
    first, values, offsets, max_length = args
    layouts = *DENSE, *Layout(offsets), *Layout(out_offsets)
    _C.jagged_map(out, first, values, *layouts, PREPEND, False, 0, max_length, 0.0)


def _no_gradient(*_: Any) -> Values:
    raise NotImplementedError("prepend has no gradient")


prepend = Operator(
    "jagged_prepend(Tensor first, Tensor values, Tensor offsets, SymInt? max_length) "
    "-> (Tensor, Tensor)",
    _allocate_prepended,
    _launch_prepend,
    _no_gradient,
)

running_sums = Operator(
    "jagged_offsets(Tensor lengths, Tensor? widths) -> Tensor[]",
    lambda lengths, _: (lengths.new_empty(lengths.numel() + 1),),
    _C.jagged_offsets,
)
