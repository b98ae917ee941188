"""How attention divides over DTensors: by sample or by head. Any other sharding is first undone."""

import functools
import math
from typing import Any

import torch

from ._schema import Arguments, Schema, Values

_TOKENS = "q", "k", "v", "out", "grad_out"
_SUMS = "lse", "grad_lse"
_BY_SAMPLE = "key_begin", "key_end", "diagonal"
_GRADIENTS = "q", "k", "v", "bias", "sinks"


def _axis(name: str, rank: int, args: Arguments, by_head: bool) -> int:
    """That of a tensor's samples or heads. It is negative if the tensor has none."""
    if name in _TOKENS:
        return rank - 2 - args.heads_first if by_head else 0
    if name in _SUMS:
        return rank - 2 if by_head else 0
    if name in ("mask", "bias"):
        return rank - 4 + by_head + (name == "bias" and args.bias_by_distance)
    if name in ("sinks", "alibi_slopes"):
        return rank - 2 + by_head
    return 0 if name in _BY_SAMPLE and not by_head else -1


def _can_divide(args: Arguments, by_head: bool) -> bool:
    if args.prepared_mask_storage is not None:
        return False
    if not by_head:
        return args.q_offsets is None and args.k_offsets is None
    # Each rank needs whole groups of query heads.
    keys = args.q if args.k is None else args.k
    heads, key_heads = (x.shape[-2 - args.heads_first] for x in (args.q, keys))
    mesh, axis = args.q.mesh, _axis("q", args.q.ndim, args, by_head)
    # DTensor keeps a mesh axis that is sharded by sample as it is, since that moves nothing.
    by_sample = [all(x.placements[i].is_shard(0) for x in (args.q, keys)) for i in range(mesh.ndim)]
    ranks = math.prod(mesh.size(i) for i in range(mesh.ndim) if axis == 0 or not by_sample[i])
    return bool(heads == key_heads or key_heads % ranks == 0)


def _strategies(schema: Schema, *given: Any) -> list[tuple[list[Any], list[Any]]]:
    """Placements of the results and of the arguments, which arrive as DTensors' descriptions."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    args = schema.Arguments(*given, *schema.defaults[len(given) :])
    tensors = {name: x for name, x in args._asdict().items() if hasattr(x, "placements")}

    def place(name: str, by_head: bool | None, otherwise: Any) -> Any:
        if by_head is None:
            return Replicate()
        shape = tensors[name].shape
        axis = _axis(name, len(shape), args, by_head)
        is_shared = axis < 0 or (shape[axis] == 1 and name not in _TOKENS + _SUMS)
        return otherwise if is_shared else Shard(axis)

    def results(by_head: bool | None) -> list[Any]:
        if "grad_out" in tensors:
            wanted = {"bias": args.for_bias, "sinks": args.for_sinks}
            given = [name in tensors and wanted.get(name, True) for name in _GRADIENTS]
            pairs = zip(_GRADIENTS, given, strict=True)
            return [
                place(name, by_head, Partial()) if is_given else None for name, is_given in pairs
            ]
        if by_head is None:
            return [Replicate(), Replicate()]
        rank = args.q.ndim - (args.k is None)
        return [
            Shard(_axis("out", rank, args, by_head)),
            Shard(_axis("lse", rank - 1, args, by_head)),
        ]

    ways = [None, *(by_head for by_head in (False, True) if _can_divide(args, by_head))]
    return [(results(way), [place(name, way, Replicate()) for name in tensors]) for way in ways]


def is_sharded(x: torch.Tensor) -> bool:
    return hasattr(x, "device_mesh")


@functools.cache
def _register(schema: Schema) -> None:
    from torch.distributed.tensor.experimental import register_sharding

    op = getattr(torch.ops.attnkit, schema.name).default
    register_sharding(op)(functools.partial(_strategies, schema))


def register_if_sharded(schema: Schema, args: Values) -> None:
    """Waits for the first DTensor, since its module takes a second to import."""
    if is_sharded(args[0]):
        _register(schema)
