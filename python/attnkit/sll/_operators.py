"""FBGEMM's sll operators other than attention, with its names and arguments.

Lengths repeat what the offsets say, and `use_fbgemm_kernel` chose between two implementations, so
neither is read.
"""

from torch import Tensor

from .. import _jagged, jagged
from .._jagged import layout
from .._names import passes
from .._operator import without_default_device


def _constant(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


@without_default_device
@passes(a="first", b="values", a_offsets="offsets")
def dense_jagged_cat_jagged_out(
    a: Tensor, b: Tensor, a_offsets: Tensor, max_seq_len: int
) -> tuple[Tensor, Tensor]:
    """a (B), b (L) -> (L + B) and its offsets: a[i], then sequence i of b. `a_offsets` are b's."""
    return jagged.prepend(_constant(a), _constant(b), a_offsets, max_length=max_seq_len)


@passes(y="dense", x_offsets="offsets")
def jagged_dense_bmm(
    x: Tensor,
    y: Tensor,
    x_offsets: Tensor,
    N: int,
    allow_tf32: bool,
    use_fbgemm_kernel: bool = True,
) -> Tensor:
    """x (L, D), y (B, D, T) -> (L, T)."""
    return jagged.bmm(x, y, x_offsets, max_length=N, allow_tf32=allow_tf32)


@passes(x_offsets="offsets")
def jagged_jagged_bmm(
    x: Tensor,
    y: Tensor,
    x_offsets: Tensor,
    N: int,
    allow_tf32: bool,
    use_fbgemm_kernel: bool = True,
) -> Tensor:
    """x (L, D), y (L, T) -> (B, D, T)."""
    return jagged.transposed_bmm(x, y, x_offsets, max_length=N, allow_tf32=allow_tf32)


@passes(values="blocks", offsets="block_offsets")
def jagged2_to_padded_dense(
    values: Tensor, offsets: Tensor, max_length: int, padding_value: float = 0.0
) -> Tensor:
    """Blocks -> (B, N, N). `offsets` are the blocks'."""
    return jagged.block_pad(values, offsets, max_length, padding_value)


@without_default_device
@passes(
    x="a",
    y="b",
    x_offsets="a_block_offsets",
    y_offsets="a_column_offsets",
    z_offsets="a_offsets",
)
def array_jagged_bmm_jagged_out(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor,
    x_offsets: Tensor,
    y_lengths: Tensor,
    y_offsets: Tensor,
    z_lengths: Tensor,
    z_offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool = True,
) -> Tensor:
    """Blocks x, y (L, D) -> (L, D)."""
    factors = (x, layout(z_offsets, y_offsets, x_offsets), False), (y, layout(y_offsets), False)
    return _jagged.product(y.shape, layout(z_offsets), *factors, max_seq_len, allow_tf32)


@without_default_device
@passes(x_offsets="offsets", z_offsets="block_offsets")
def jagged_jagged_bmm_jagged_out(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor,
    x_offsets: Tensor,
    y_lengths: Tensor,
    y_offsets: Tensor,
    z_lengths: Tensor,
    z_offsets: Tensor,
    max_seq_len: int,
    allow_tf32: bool = True,
) -> Tensor:
    """x (Lx, D), y (Ly, D) -> blocks x_b y_b'. Finding their size waits for the device."""
    return jagged.dots(
        x,
        y,
        x_offsets,
        z_offsets,
        y_offsets=y_offsets,
        total=int(z_lengths.sum()) if x.is_meta and not z_lengths.is_meta else None,
        max_length=max_seq_len,
        allow_tf32=allow_tf32,
    )


@passes(x_offsets="offsets")
def jagged_softmax(
    x: Tensor, x_offsets: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True
) -> Tensor:
    """(L, H): a softmax down the rows of each sequence."""
    return jagged.softmax(x, x_offsets, max_length=max_seq_len)


@passes(offsets="x_offsets", offsets_total="x_block_offsets")
def jagged2_softmax(
    x: Tensor, offsets: Tensor, offsets_total: Tensor, max_seq_len: int, transpose: bool
) -> Tensor:
    """Each row of each block sums to 1, or with `transpose` each column."""
    return _jagged.softmax(x, layout(offsets, None, offsets_total), transpose, max_seq_len)


@without_default_device
@passes(x="a", x_offsets="a_offsets offsets", y="b dense")
def jagged_dense_elementwise_add(
    x: Tensor, x_offsets: Tensor, y: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True
) -> Tensor:
    """x (L, D) + y (B, N, D). The limit is y's own N, and rows past it keep x."""
    return _jagged.add(x, y, x_offsets, passes_grad=True)


@without_default_device
@passes(a="values", offsets_a="offsets", offsets_b="block_offsets")
def jagged_self_substraction_jagged_out(
    a: Tensor, offsets_a: Tensor, offsets_b: Tensor, max_seq_len: int
) -> Tensor:
    """(L) -> blocks of a_b[i] - a_b[j + 1]. Finding their size waits for the device."""
    return jagged.differences(_constant(a), offsets_a, offsets_b, max_length=max_seq_len)


@without_default_device
@passes(x="blocks", y="factor", x_offsets="block_offsets")
def jagged_dense_elementwise_mul_jagged_out(
    x: Tensor, y: Tensor, x_seq_lengths: Tensor, x_offsets: Tensor, max_seq_len: int
) -> Tensor:
    """Each block of x times y (N, N), which gets no gradient. `x_offsets` are the blocks'."""
    if len(shape := y.shape) != 2 or not 0 <= max_seq_len <= min(shape):
        raise ValueError(f"y has shape {tuple(y.shape)}, but max_seq_len is {max_seq_len}")
    factor = y if shape[0] == shape[1] == max_seq_len else y[:max_seq_len, :max_seq_len]
    return jagged.block_multiply(x, _constant(factor), x_offsets)
