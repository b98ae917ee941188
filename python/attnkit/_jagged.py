"""The jagged primitives as operators. The derivative of each is the primitive itself."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._names import renamed
from ._operator import Operator, Recorded, cast
from ._private import tell_tracer
from ._schema import Arguments, Schema, Values, bind, bind_direct

ADD, SUBTRACT, MULTIPLY = range(3)  # ak_map


# Where each sample's matrix is, as in `ak_jagged`. A named tuple would be slow to make.
Layout = tuple[Tensor | None, Tensor | None, Tensor | None]
_LAYOUT_FIELDS = "offsets", "column_offsets", "block_offsets"


def layout(
    offsets: Tensor | None = None,
    column_offsets: Tensor | None = None,
    block_offsets: Tensor | None = None,
) -> Layout:
    return offsets, column_offsets, block_offsets


DENSE = layout()
_SHAPE = "SymInt? size0, SymInt? size1, SymInt? size2"
_SHAPE_FIELDS = {"size0": "", "size1": "", "size2": ""}  # C finds the shape in out


def _declare_layouts(*names: str) -> str:
    return ", ".join(f"Tensor? {name}_{field}" for name in names for field in _LAYOUT_FIELDS)


def _layouts(args: Arguments) -> list[Layout]:
    """Those of a, b and out."""
    return [
        layout(args.a_offsets, args.a_column_offsets, args.a_block_offsets),
        layout(args.b_offsets, args.b_column_offsets, args.b_block_offsets),
        layout(args.out_offsets, args.out_column_offsets, args.out_block_offsets),
    ]


def _padded(shape: Values) -> Values:
    return (*shape, None, None)[:3]


def check_rank(rank: int, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.dim() != rank:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have {rank} axes")


def checked_size(name: str, size: int) -> int:
    if is_compiling() or isinstance(size, torch.SymInt):  # Dynamo takes a SymInt for an int
        tell_tracer(size >= 0)
    elif size < 0:
        raise ValueError(f"{name} is {size}, but must not be negative")
    return size


def last_offset(name: str, offsets: Tensor) -> int:
    """Waits for the device."""
    if offsets.dtype not in (torch.int32, torch.int64):
        raise renamed(ValueError(f"{name} has dtype {offsets.dtype}, but must be int32 or int64"))
    if offsets.is_meta:
        raise renamed(ValueError(f"{name} is on meta, but the result's size is its last value"))
    return checked_size("the last offset", offsets[-1].item())  # type: ignore[arg-type]


def _allocate(args: Arguments) -> Values:
    sizes = args.size0, args.size1, args.size2
    return (args.a.new_empty([size for size in sizes if size is not None]),)


# ---- Products ----


_PRODUCT = Schema(
    f"jagged_product(Tensor a, Tensor b, {_declare_layouts('a', 'b', 'out')}, bool a_transposed, "
    f"bool b_transposed, SymInt? max_length, bool allow_tf32, {_SHAPE}) -> Tensor[]"
)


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
    args, layouts = call.args, _layouts(call.args)
    values, transposed = (args.a, args.b), (args.a_transposed, args.b_transposed)

    def gradient(own: int) -> Tensor:
        # grad_a = grad b' and grad_b = a' grad. For a transposed factor, transpose both sides.
        flip, other = transposed[own], 1 - own
        factors = [
            (grad, layouts[2], flip),
            (values[other], layouts[other], transposed[other] == flip),
        ]
        left, right = factors if own == flip else reversed(factors)
        shape = values[own].shape
        return product(shape, layouts[own], left, right, args.max_length, args.allow_tf32)

    return gradient(0) if call.needs_grad.a else None, gradient(1) if call.needs_grad.b else None


_product = Operator(
    _PRODUCT,
    _allocate,
    bind("jagged_product", ["out"], _PRODUCT.names, **_SHAPE_FIELDS),
    _product_derivative,
    lambda dtype, args: {"a": cast(args.a, dtype), "b": cast(args.b, dtype)},
    direct=bind_direct("jagged_product", _PRODUCT.names),
    saves_outputs=False,
)


# ---- Softmax ----


_SOFTMAX_SIGNATURE = (
    f"(Tensor x, Tensor? grad, {_declare_layouts('x')}, bool down, SymInt? max_length) -> Tensor[]"
)
_SOFTMAX = Schema(f"jagged_softmax{_SOFTMAX_SIGNATURE}")


def softmax(x: Tensor, parts: Layout, down_columns: bool, max_length: int | None) -> Tensor:
    result: Tensor = _softmax(x, None, *parts, down_columns, max_length)[0]
    return result


def _softmax_derivative(call: Recorded, grad: Tensor | None) -> Values:
    if grad is None:
        return ()
    (out,) = call.outputs
    return tuple(_softmax_backward(*_SOFTMAX.replace(call.args, {"x": out, "grad": grad})))


def _allocate_like_x(args: Arguments) -> Values:
    return (args.x.new_empty(args.x.shape),)


_SOFTMAX_FIELDS = {"grad": "grad_out", "down": "x_transposed"}
_c_softmax = bind("jagged_softmax", ["out"], _SOFTMAX.names, **_SOFTMAX_FIELDS)
_direct_softmax = bind_direct("jagged_softmax", _SOFTMAX.names, fields=_SOFTMAX_FIELDS)
_softmax = Operator(
    _SOFTMAX,
    _allocate_like_x,
    _c_softmax,
    _softmax_derivative,
    direct=_direct_softmax,
    unsaved=["x"],
)
_softmax_backward = Operator(
    Schema(f"jagged_softmax_backward{_SOFTMAX_SIGNATURE}"),
    _allocate_like_x,
    _c_softmax,
    direct=_direct_softmax,
)


# ---- Maps ----


_MAP = Schema(
    f"jagged_map(Tensor a, Tensor? b, {_declare_layouts('a', 'b', 'out')}, int map, "
    f"bool b_transposed, int b_skip, SymInt? max_length, float fill, {_SHAPE}) -> Tensor[]"
)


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
    args, (a, b, out) = call.args, _layouts(call.args)
    if args.map == SUBTRACT or call.needs_grad.b:
        raise NotImplementedError("differences, and the factor of block_multiply, have no gradient")
    a_shape = call.note
    return (mapped(a_shape, a, (grad, out), (args.b, b), args.map, args.max_length),)


_map = Operator(
    _MAP,
    _allocate,
    bind("jagged_map", ["out"], _MAP.names, **_SHAPE_FIELDS),
    _map_derivative,
    direct=bind_direct("jagged_map", _MAP.names),
    unsaved=["a"],
    saves_outputs=False,
    note=lambda args: args.a.shape,
)


# ---- Adding a dense tensor ----

_ADD = Schema("jagged_add(Tensor x, Tensor dense, Tensor offsets, bool passes_grad) -> Tensor[]")


def add(x: Tensor, dense: Tensor, offsets: Tensor, passes_grad: bool) -> Tensor:
    """With `passes_grad`, x gets the result's gradient itself, even in the rows of no sequence."""
    check_rank(2, x=x)
    if dense.dim() != 3 or dense.size(2) != x.size(1):
        raise ValueError(f"dense has shape {tuple(dense.shape)}, not (B, N, {x.shape[1]})")
    result: Tensor = _add(x, dense, offsets, passes_grad)[0]
    return result


def _add_derivative(call: Recorded, grad: Tensor | None) -> Values:
    if grad is None:
        return ()
    rows, (dense_shape, dense_dtype) = layout(call.args.offsets), call.note
    clears_padding = call.needs_grad.x and not call.args.passes_grad
    return (
        mapped(grad.shape, rows, (grad, rows)) if clears_padding else grad,
        mapped(dense_shape, DENSE, (grad, rows)).to(dense_dtype) if call.needs_grad.dense else None,
    )


_ADD_FIELDS = {
    "x": "a",
    "dense": "b",
    "offsets": "a_offsets out_offsets",
    "passes_grad": "",
}
_add = Operator(
    _ADD,
    _allocate_like_x,
    bind("jagged_map", ["out"], _ADD.names, **_ADD_FIELDS),  # AK_ADD is the default map
    _add_derivative,
    direct=bind_direct("jagged_map", _ADD.names, fields=_ADD_FIELDS),
    unsaved=["x", "dense"],
    saves_outputs=False,
    note=lambda args: (args.dense.shape, args.dense.dtype),
)


# ---- Prepending ----

_PREPEND = Schema(
    "jagged_prepend(Tensor first, Tensor values, Tensor offsets, SymInt? max_length) "
    "-> (Tensor, Tensor)"
)
_PREPEND_FIELDS = {"first": "a", "values": "b", "offsets": "b_offsets"}
# By the rank of the tensors that `jagged.prepend` is given.
direct_prepends = {
    rank: bind_direct("jagged_prepend", _PREPEND.names, fields=_PREPEND_FIELDS, views=views)
    for rank, views in [(1, {"first": "0++", "values": "0+", "out": "0+"}), (2, {"first": "0+1"})]
}


def _allocate_prepended(args: Arguments) -> Values:
    first, values, offsets = args.first, args.values, args.offsets
    rows = values.shape[0] + first.shape[0] * first.shape[1]
    return first.new_empty(rows, values.shape[1]), offsets.new_empty(offsets.shape)


def _no_gradient(*_: Any) -> Values:
    raise NotImplementedError("prepend has no gradient")


prepend = Operator(
    _PREPEND,
    _allocate_prepended,
    bind("jagged_prepend", ["out", "out_offsets"], _PREPEND.names, **_PREPEND_FIELDS),
    _no_gradient,
)


# ---- Offsets ----

_OFFSETS = Schema("jagged_offsets(Tensor lengths, Tensor? widths) -> Tensor[]")

running_sums = Operator(
    _OFFSETS,
    lambda args: (args.lengths.new_empty(args.lengths.numel() + 1),),
    bind("jagged_offsets", ["offsets"], _OFFSETS.names),
)
