"""What `FlopCounterMode` counts. As for PyTorch's attention, hidden pairs count too."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from . import _attention
from ._schema import Arguments, Schema


def _pairs(args: Arguments, q: torch.Tensor, k: torch.Tensor) -> int:
    """Of a query and a key, over all samples and heads."""
    rows, heads = (-2, -3) if args.heads_first else (-3, -2)

    def lengths(x: torch.Tensor, offsets: torch.Tensor | None) -> list[int]:
        if offsets is None:
            return [x.shape[rows]] * math.prod(x.shape[:-3])
        samples = len(offsets) - 1
        if offsets.untyped_storage().device.type == "meta":  # unknown, so taken as equal
            return [x.shape[rows] // max(samples, 1)] * samples
        return offsets.diff().tolist()

    both = zip(lengths(q, args.q_offsets), lengths(k, args.k_offsets), strict=True)
    return q.shape[heads] * sum(queries * keys for queries, keys in both)


def _formula(schema: Schema, key_products: int, value_products: int) -> Callable[..., int]:
    def count(*given: Any, out_val: object) -> int:
        args = schema.Arguments(*given, *schema.defaults[len(given) :])
        q, k, v = _attention.unstack(args.q, args.k, args.v)
        return 2 * _pairs(args, q, k) * (key_products * q.shape[-1] + value_products * v.shape[-1])

    return count


def register(flop_counter: ModuleType) -> None:
    for schema, products in (_attention.FORWARD, (1, 1)), (_attention.BACKWARD, (3, 2)):
        op = getattr(torch.ops.attnkit, schema.name)
        flop_counter.register_flop_formula(op, get_raw=True)(_formula(schema, *products))
