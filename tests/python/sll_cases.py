"""The eleven sll operators that are not attention: a call of each, and its definition."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch


class Case(NamedTuple):
    shapes: list  # of the inputs that may be floats
    arguments: Callable  # from those to all the operator's
    define: Callable  # from those to its result
    differentiable: bool = True


def cases(lengths, limit, device, d=24, t=10, offsets_dtype=torch.int64):
    def on_device(values):
        return torch.tensor(values, device=device, dtype=offsets_dtype)

    squares, lesser = [n * n for n in lengths], [max(n - 1, 0) ** 2 for n in lengths]
    n, n2 = on_device(lengths), on_device(squares)
    rows, blocks, lesser_blocks = (
        on_device([*accumulate(sizes, initial=0)]) for sizes in (lengths, squares, lesser)
    )
    samples, total, size = len(lengths), sum(lengths), sum(squares)
    mask = (torch.arange(limit * limit, device=device) % 3 > 0).view(limit, limit)

    def windows(x):
        return [part[:limit] for part in x.split(lengths)]

    def block_windows(x):
        return [
            b.view(k, k)[:limit, :limit] for b, k in zip(x.split(squares), lengths, strict=True)
        ]

    def grown(x, rows, columns=None, fill=0.0):
        extra = 0 if columns is None else columns - x.shape[1]
        return torch.nn.functional.pad(x, (0, extra, 0, rows - x.shape[0]), value=fill)

    def as_rows(parts):
        return torch.cat([grown(x, k) for x, k in zip(parts, lengths, strict=True)])

    def as_blocks(parts, sides=lengths):
        return torch.cat([grown(x, k, k).flatten() for x, k in zip(parts, sides, strict=True)])

    def cat(a, b):
        parts = zip(a, windows(b[:, None]), lengths, strict=True)
        return torch.cat([torch.cat([x[None], grown(y, k)[:, 0]]) for x, y, k in parts])

    def subtract(a):
        parts = [(x[:-1, None] - x[None, 1:])[:limit, :limit] for x in a.split(lengths)]
        return as_blocks(parts, [max(k - 1, 0) for k in lengths])

    def block_softmax(transpose):
        return Case(
            [(size,)],
            lambda x: (x, rows, blocks, limit, transpose),
            lambda x: as_blocks([b.softmax(0 if transpose else 1) for b in block_windows(x)]),
        )

    def pairs(xs, ys):
        return zip(xs, ys, strict=True)

    return {
        "dense_jagged_cat_jagged_out": Case(
            [(samples,), (total,)], lambda a, b: (a, b, rows, limit), cat, False
        ),
        "jagged_dense_bmm": Case(
            [(total, d), (samples, d, t)],
            lambda x, y: (x, y, rows, limit, False),
            lambda x, y: as_rows([a @ b for a, b in pairs(windows(x), y)]),
        ),
        "jagged_jagged_bmm": Case(
            [(total, d), (total, t)],
            lambda x, y: (x, y, rows, limit, False),
            lambda x, y: torch.stack([a.T @ b for a, b in pairs(windows(x), windows(y))]),
        ),
        "jagged2_to_padded_dense": Case(
            [(size,)],
            lambda x: (x, blocks, limit, -1.5),
            lambda x: torch.stack([grown(b, limit, limit, -1.5) for b in block_windows(x)]),
        ),
        "array_jagged_bmm_jagged_out": Case(
            [(size,), (total, d)],
            lambda x, y: (x, y, n2, blocks, n, rows, n, rows, limit, False),
            lambda x, y: as_rows([a @ b for a, b in pairs(block_windows(x), windows(y))]),
        ),
        "jagged_jagged_bmm_jagged_out": Case(
            [(total, d), (total, d)],
            lambda x, y: (x, y, n, rows, n, rows, n2, blocks, limit, False),
            lambda x, y: as_blocks([a @ b.T for a, b in pairs(windows(x), windows(y))]),
        ),
        "jagged_softmax": Case(
            [(total, d)],
            lambda x: (x, rows, limit),
            lambda x: as_rows([a.softmax(0) for a in windows(x)]),
        ),
        "jagged2_softmax": block_softmax(False),
        "jagged2_softmax transposed": block_softmax(True),
        "jagged_dense_elementwise_add": Case(
            [(total, d), (samples, limit, d)],
            lambda x, y: (x, rows, y, limit),
            lambda x, y: x + as_rows([b[:k] for b, k in pairs(y, lengths)]),
        ),
        "jagged_self_substraction_jagged_out": Case(
            [(total,)], lambda a: (a, rows, lesser_blocks, limit), subtract, False
        ),
        "jagged_dense_elementwise_mul_jagged_out": Case(
            [(size,)],
            lambda x: (x, mask, n, blocks, limit),
            lambda x: as_blocks([b * mask[: len(b), : len(b)] for b in block_windows(x)]),
        ),
    }


NAMES = list(cases([1], 1, "cpu"))


def bind(namespace, name, case, prefix="", **options):
    """The operator as a function of the case's inputs, with only its first result."""
    operator = getattr(namespace, prefix + name.split()[0])

    def function(*inputs):
        result = operator(*case.arguments(*inputs), **options)
        return result[0] if isinstance(result, tuple) else result

    return function


def draw(case, device, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in case.shapes]
