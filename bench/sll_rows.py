"""FBGEMM's sll operators: the rows and the peers. A row's work is the bytes that must move."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit import jagged, sll

from .row import OURS, Contender, Row

HEADS, HEAD_SIZE = 4, 64


class Batch(NamedTuple):
    samples: int
    longest: int
    d: int
    t: int


class Operator(NamedTuple):
    shapes: list[tuple[int, ...]]  # of the inputs that have gradients, if any do
    arguments: Callable[..., tuple[Any, ...]]
    forward: int  # elements moved
    backward: int  # 0 if there is no gradient
    eager: tuple[str, ...] = ()  # phases in which a contender waits for the device


BATCHES = {"cuda": Batch(1024, 256, 128, 64), "cpu": Batch(256, 200, 64, 64)}
ON_CPU = "jagged_dense_bmm", "jagged_softmax"
NATIVE = (*ON_CPU, "jagged_jagged_bmm", "jagged_dense_elementwise_add")  # FBGEMM has two of each


def _operators(batch: Batch, n: Tensor, dtype: torch.dtype) -> dict[str, Operator]:
    b, most, d, t = batch
    lesser, n2 = n - 1, n * n
    rows, blocks, lesser_blocks = (jagged.offsets_from_lengths(x) for x in (n, n2, lesser * lesser))
    total, size = int(rows[-1]), int(blocks[-1])
    mask = torch.ones(most, most, device=n.device, dtype=dtype).triu()
    x, z, dense, heads = total * d, total * t, b * d * t, HEADS * total * HEAD_SIZE
    bmm, block_bmm = x + z + dense, 2 * x + size
    return {
        "jagged_dense_bmm": Operator(
            [(total, d), (b, d, t)], lambda *xs: (*xs, rows, most, True), bmm, 2 * bmm - z
        ),
        "jagged_jagged_bmm": Operator(
            [(total, d), (total, t)], lambda *xs: (*xs, rows, most, True), bmm, 2 * bmm - dense
        ),
        "jagged_jagged_bmm_jagged_out": Operator(
            [(total, d), (total, d)],
            lambda *xs: (*xs, n, rows, n, rows, n2, blocks, most, True),
            block_bmm,
            4 * x + size,
            eager=("forward", "training"),
        ),
        "array_jagged_bmm_jagged_out": Operator(
            [(size,), (total, d)],
            lambda *xs: (*xs, n2, blocks, n, rows, n, rows, most, True),
            block_bmm,
            3 * x + 2 * size,
            eager=("training",),
        ),
        "jagged_softmax": Operator([(total, d)], lambda x: (x, rows, most), 2 * x, 3 * x),
        "jagged2_softmax": Operator(
            [(size,)], lambda x: (x, rows, blocks, most, False), 2 * size, 3 * size
        ),
        "jagged2_to_padded_dense": Operator(
            [(size,)], lambda x: (x, blocks, most, 0.0), size + b * most**2, 2 * size, ("training",)
        ),
        "jagged_dense_elementwise_add": Operator(
            [(total, d), (b, most, d)], lambda x, y: (x, rows, y, most), 3 * x, x + b * most * d
        ),
        "jagged_dense_elementwise_mul_jagged_out": Operator(
            [(size,)], lambda x: (x, mask, n, blocks, most), 2 * size, 2 * size
        ),
        "jagged_self_substraction_jagged_out": Operator(
            [(total,)],
            lambda x: (x, rows, lesser_blocks, most),
            size - 2 * total,
            0,
            eager=("forward",),
        ),
        "dense_jagged_cat_jagged_out": Operator(
            [(b,), (total,)], lambda *xs: (*xs, rows, most), 2 * (total + b), 0
        ),
        "jagged_dense_flash_attention": Operator(
            [(total, d), (b, d, t), (total, d), (b, most, t)],
            lambda *xs: (*xs, rows, most, True),
            2 * x + z + 2 * dense,
            4 * x + z + 4 * dense + b * most * t,
        ),
        "multi_head_jagged_flash_attention": Operator(
            [(HEADS, total, HEAD_SIZE)] * 3,
            lambda *xs: (*xs, rows, most, True),
            4 * heads,
            8 * heads,
        ),
    }


def _contender(function: Callable[..., Any], operator: Operator, **options: bool) -> Contender:
    def run(*inputs: Tensor) -> Tensor:
        result = function(*operator.arguments(*inputs), **options)
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out

    return Contender(run)


def _fbgemm(name: str, operator: Operator) -> dict[str, Contender]:
    with contextlib.suppress(ModuleNotFoundError):
        import fbgemm_gpu.sll  # noqa: F401

        contender = partial(_contender, getattr(torch.ops.fbgemm, f"sll_{name}"), operator)
        if name not in NATIVE:
            return {"fbgemm": contender()}
        found = {"fbgemm": contender(use_fbgemm_kernel=False)}
        return found | ({"native": contender()} if hasattr(torch.ops.fbgemm, ON_CPU[0]) else {})
    return {}


def _torch(n: Tensor, longest: int) -> dict[str, Contender]:
    """A loop over the sequences, and a padded call whose indices are ready."""
    lengths, used = n.tolist(), torch.arange(longest) < n[:, None]
    unpad = used.flatten().nonzero()[:, 0]
    pad = (used.flatten().cumsum(0) - 1).view(used.shape)

    def padded(x: Tensor, y: Tensor | None = None) -> Tensor:
        x = x.index_select(0, pad.flatten()).unflatten(0, pad.shape)
        out = x.masked_fill_(~used[..., None], -torch.inf).softmax(1) if y is None else x @ y
        return out.flatten(0, 1).index_select(0, unpad)

    def loop(x: Tensor, y: Tensor | None = None) -> Tensor:
        if y is None:
            return torch.cat([part.softmax(0) for part in x.split(lengths)])
        return torch.cat([a @ b for a, b in zip(x.split(lengths), y, strict=True)])

    return {"padded": Contender(padded), "loop": Contender(loop)}


def rows_of(batch: Batch, n: Tensor, dtype: torch.dtype) -> Iterator[Row]:
    device = n.device.type

    def make_inputs(name: str, operator: Operator) -> list[Tensor]:
        spread = 0.3 if "attention" in name else 1  # whose scores have no 1 / sqrt(D)
        return [spread * torch.randn(x, device=device, dtype=dtype) for x in operator.shapes]

    for name, operator in _operators(batch, n, dtype).items():
        if device == "cpu" and name not in ON_CPU:
            continue
        found = {OURS: _contender(getattr(sll, name), operator), **_fbgemm(name, operator)}
        found |= _torch(n, batch.longest) if device == "cpu" else {}
        work = {"forward": operator.forward}
        if operator.backward:
            work["training"] = operator.forward + operator.backward
        for phase, elements in work.items():
            yield Row(
                "sll",
                name,
                dtype,
                partial(make_inputs, name, operator),
                found,
                {phase: elements * dtype.itemsize},
                phase in operator.eager,
                counts_bytes=True,
                tolerance=1e-2 if device == "cuda" else 0,  # TF32 is allowed
            )


def rows(device: str, dtype: torch.dtype) -> Iterator[Row]:
    batch = BATCHES[device]
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, batch.longest + 1, (batch.samples,), generator=generator)
    return rows_of(batch, lengths.to(device), dtype)
