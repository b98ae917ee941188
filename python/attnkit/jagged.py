"""Operators on sequences of uneven length, stored end to end without padding.

`offsets` is (B + 1) integers: sequence b has rows offsets[b] to offsets[b + 1] - 1 of an (L, D)
tensor. Blocks are a matrix for each sequence, row-major and end to end in a tensor of one axis;
`block_offsets` says where each starts. With `max_length`, only that many rows of a sequence, and
rows and columns of a block, take part. The rest of a result or gradient is 0.
"""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _jagged
from ._jagged import (
    DENSE,
    MULTIPLY,
    SUBTRACT,
    check_rank,
    checked_size,
    last_offset,
    layout,
    mapped,
    product,
)
from ._names import passes
from ._operator import without_default_device

__all__ = [
    "add",
    "block_bmm",
    "block_multiply",
    "block_pad",
    "block_softmax",
    "bmm",
    "differences",
    "dots",
    "offsets_from_lengths",
    "pad",
    "prepend",
    "softmax",
    "transposed_bmm",
    "unpad",
]


def _as_columns(name: str, x: Tensor, leading: int) -> Tensor:
    """The axes after the leading ones, as one."""
    if (rank := x.dim()) < leading:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have {leading} axes or more")
    if rank == leading + 1:
        return x
    return x.flatten(leading) if rank > leading else x.unsqueeze(leading)


def _samples(offsets: Tensor) -> int:
    if len(shape := offsets.shape) != 1 or shape[0] == 0:
        raise ValueError(f"offsets have shape {tuple(shape)}, but must have (B + 1)")
    return shape[0] - 1


def _total(total: int | None, name: str, offsets: Tensor) -> int:
    _samples(offsets)
    return last_offset(name, offsets) if total is None else checked_size("total", total)


@without_default_device
def offsets_from_lengths(lengths: Tensor, widths: Tensor | None = None) -> Tensor:
    """(B) -> (B + 1) in the same dtype: the running sums of lengths, or of lengths * widths."""
    offsets: Tensor = _jagged.running_sums(lengths, widths)[0]
    return offsets


@without_default_device
@passes(values="a", offsets="a_offsets")
def pad(values: Tensor, offsets: Tensor, length: int, fill: float = 0.0) -> Tensor:
    """(L, ...) -> (B, length, ...). Longer sequences are cut."""
    rows = _as_columns("values", values, 1)
    shape = _samples(offsets), checked_size("length", length), rows.shape[1]
    padded = mapped(shape, DENSE, (rows, layout(offsets)), fill=fill)
    return padded if rows is values else padded.view(*shape[:2], *values.shape[1:])


@without_default_device
@passes(dense="a", offsets="out_offsets")
def unpad(dense: Tensor, offsets: Tensor, total: int | None = None) -> Tensor:
    """(B, N, ...) -> (L, ...), with 0 in rows past N. Give L as `total` to avoid a wait."""
    rows = _as_columns("dense", dense, 2)
    shape = _total(total, "offsets", offsets), rows.shape[2]
    packed = mapped(shape, layout(offsets), (rows, DENSE))
    return packed if rows is dense else packed.view(shape[0], *dense.shape[2:])


@without_default_device
@passes(first="a", values="b", offsets="b_offsets")
def prepend(
    first: Tensor, values: Tensor, offsets: Tensor, *, max_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Starts sequence b with first[b]: (B, ...), (L, ...) -> (L + B, ...) and its offsets."""
    direct = None if is_dynamo_compiling() else _jagged.direct_prepends.get(values.dim())
    if direct and (results := direct(first, values, offsets, max_length)):
        return results  # type: ignore[no-any-return]
    if first.dim() == 1:  # one view in place of two
        heads = first.view(-1, 1, 1)
    else:
        heads = _as_columns("first", first, 1).unsqueeze(1)
    rows = _as_columns("values", values, 1)
    out, out_offsets = _jagged.prepend(heads, rows, offsets, max_length)
    return out if rows is values else out.view(out.shape[0], *values.shape[1:]), out_offsets


@without_default_device
@passes(x="a", dense="b", offsets="a_offsets")
def add(x: Tensor, dense: Tensor, offsets: Tensor) -> Tensor:
    """(L, D) + (B, N, D) -> (L, D). Rows past N keep x."""
    return _jagged.add(x, dense, offsets, passes_grad=False)


@without_default_device
@passes(offsets="x_offsets")
def softmax(x: Tensor, offsets: Tensor, *, max_length: int | None = None) -> Tensor:
    """(L, H) -> (L, H): each column of each sequence sums to 1."""
    return _jagged.softmax(x, layout(offsets), True, max_length)


@without_default_device
@passes(x="a", dense="b", offsets="a_offsets")
def bmm(
    x: Tensor,
    dense: Tensor,
    offsets: Tensor,
    *,
    max_length: int | None = None,
    allow_tf32: bool = False,
) -> Tensor:
    """x_b dense[b]: (L, D), (B, D, T) -> (L, T)."""
    check_rank(2, x=x)
    check_rank(3, dense=dense)
    shape, rows = (x.shape[0], dense.shape[2]), layout(offsets)
    return product(shape, rows, (x, rows, False), (dense, DENSE, False), max_length, allow_tf32)


@without_default_device
@passes(x="a", y="b", offsets="a_offsets")
def transposed_bmm(
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    *,
    max_length: int | None = None,
    allow_tf32: bool = False,
) -> Tensor:
    """x_b' y_b: (L, D), (L, T) -> (B, D, T)."""
    check_rank(2, x=x, y=y)
    shape, rows = (_samples(offsets), x.shape[1], y.shape[1]), layout(offsets)
    return product(shape, DENSE, (x, rows, True), (y, rows, False), max_length, allow_tf32)


@without_default_device
@passes(
    x="a",
    y="b",
    offsets="a_offsets",
    y_offsets="b_offsets",
    block_offsets="out_block_offsets",
)
def dots(
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    block_offsets: Tensor,
    *,
    y_offsets: Tensor | None = None,
    total: int | None = None,
    max_length: int | None = None,
    allow_tf32: bool = False,
) -> Tensor:
    """x_b y_b': (L, D), (Ly, D) -> blocks. Give their size as `total` to avoid a wait."""
    y_offsets = offsets if y_offsets is None else y_offsets
    factors = (x, layout(offsets), False), (y, layout(y_offsets), True)
    blocks = layout(offsets, y_offsets, block_offsets)
    return product(
        (_total(total, "block_offsets", block_offsets),), blocks, *factors, max_length, allow_tf32
    )


@without_default_device
@passes(blocks="a", y="b", offsets="a_offsets", block_offsets="a_block_offsets")
def block_bmm(
    blocks: Tensor,
    y: Tensor,
    offsets: Tensor,
    block_offsets: Tensor,
    *,
    max_length: int | None = None,
    allow_tf32: bool = False,
) -> Tensor:
    """blocks_b y_b: square blocks, (L, D) -> (L, D)."""
    check_rank(2, y=y)
    rows = layout(offsets)
    factors = (blocks, layout(offsets, None, block_offsets), False), (y, rows, False)
    return product(y.shape, rows, *factors, max_length, allow_tf32)


@without_default_device
@passes(blocks="x", block_offsets="x_block_offsets")
def block_softmax(
    blocks: Tensor, block_offsets: Tensor, *, columns: bool = False, max_length: int | None = None
) -> Tensor:
    """Each row of each square block sums to 1, or with `columns` each column."""
    return _jagged.softmax(blocks, layout(block_offsets=block_offsets), columns, max_length)


@without_default_device
@passes(blocks="a", factor="b", block_offsets="a_block_offsets")
def block_multiply(blocks: Tensor, factor: Tensor, block_offsets: Tensor) -> Tensor:
    """Each square block times the top left of one (N, N) matrix, float or bool; 0 beyond it."""
    check_rank(1, blocks=blocks)
    check_rank(2, factor=factor)
    squares = layout(block_offsets=block_offsets)
    return mapped(blocks.shape, squares, (blocks, squares), (factor, DENSE), MULTIPLY)


@without_default_device
@passes(blocks="a", block_offsets="a_block_offsets")
def block_pad(blocks: Tensor, block_offsets: Tensor, length: int, fill: float = 0.0) -> Tensor:
    """Square blocks -> (B, length, length). Larger blocks are cut."""
    shape = _samples(block_offsets), checked_size("length", length), length
    return mapped(shape, DENSE, (blocks, layout(block_offsets=block_offsets)), fill=fill)


@without_default_device
@passes(values="a", offsets="a_offsets", block_offsets="out_block_offsets")
def differences(
    values: Tensor,
    offsets: Tensor,
    block_offsets: Tensor,
    *,
    total: int | None = None,
    max_length: int | None = None,
) -> Tensor:
    """(L) -> blocks of side n - 1 that hold values_b[i] - values_b[j + 1]."""
    check_rank(1, values=values)
    width = values.shape[0] if max_length is None else checked_size("max_length", max_length)
    repeated = values.unsqueeze(1).expand(-1, min(width, 10**9)), layout(offsets)
    shape = (_total(total, "block_offsets", block_offsets),)
    return mapped(shape, layout(block_offsets=block_offsets), repeated, repeated, SUBTRACT)
