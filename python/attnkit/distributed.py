"""Attention over sequences whose rows are spread over the ranks of a process group.

Queries stay where they are. Keys and values travel round the ring of ranks, each block moving on
while it is being used, and their gradients follow one step behind.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _attention
from ._merge import merge
from ._operator import cast

__all__ = ["attention", "gather", "shard"]

_ALL = slice(None)
_DESCRIPTION_BYTES = 512


class _Block(NamedTuple):
    """The rows of this rank's queries, and of one rank's keys, that see each other."""

    queries: slice
    keys: slice
    causal: bool = False


class _Ring:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group")

    def check_agreement(self, tensors: dict[str, Tensor], **options: object) -> None:
        """Raises on every rank if any two differ, where a transfer would hang or misread."""
        device = next(iter(tensors.values())).device
        if self.size == 1 or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return
        terms = [
            f"{name} {tuple(x.shape)} {x.dtype} {x.device.type}" for name, x in tensors.items()
        ]
        text = ", ".join(terms + [f"{name}={value}" for name, value in options.items()])
        padded = text.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        own = torch.frombuffer(bytearray(padded), dtype=torch.uint8).to(device)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own, self.group)
        texts = [bytes(row).decode().rstrip() for row in torch.stack(gathered).tolist()]
        for rank, other in enumerate(texts):
            if other != texts[0]:
                raise ValueError(
                    f"ranks must agree, but rank 0 has {texts[0]}; rank {rank} has {other}"
                )

    def block(self, step: int, rows: int, causal: bool) -> _Block:
        """After `step` moves. The keys of every other rank cost half of a full block."""
        owner = (self.rank - step) % self.size
        if not causal or owner == self.rank:
            return _Block(_ALL, _ALL, causal)
        first, second = slice(rows // 2), slice(rows // 2, None)
        return _Block(_ALL, first) if owner < self.rank else _Block(second, _ALL)

    @contextmanager
    def passing_on(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """While the body runs, sends these to the next rank and receives the previous rank's."""
        if self.size == 1 or not tensors:
            yield list(tensors)
            return
        sent = [x.contiguous() for x in tensors]
        received = [torch.empty_like(x) for x in sent]
        transfers = [
            dist.P2POp(op, x, group=self.group, group_peer=(self.rank + ahead) % self.size, tag=tag)
            for op, ahead, side in ((dist.isend, 1, sent), (dist.irecv, -1, received))
            for tag, x in enumerate(side)
        ]
        requests = dist.batch_isend_irecv(transfers)
        try:
            yield received
        finally:
            for request in requests:
                request.wait()


class _RingAttention(torch.autograd.Function):
    """Running sums are float32, so that the error does not grow with the number of ranks."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring, causal: bool, options: Any
    ) -> Tensor:
        held = [k, v]
        for step in range(ring.size):
            rows, keys, on_diagonal = ring.block(step, q.shape[1], causal)
            with ring.passing_on(held if step < ring.size - 1 else []) as arriving:
                inputs = q[:, rows], held[0][:, keys], held[1][:, keys]
                part = _attention.attention(*inputs, causal=on_diagonal, return_lse=True, **options)
                if step == 0:
                    out, lse = part[0].float(), part[1]
                else:
                    out[:, rows], lse[..., rows] = merge((out[:, rows], lse[..., rows]), part)
            held = arriving
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.settings = ring, causal, options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        ring, causal, options = ctx.settings
        held = [k, v]
        sums: list[Tensor] = []  # the gradients of the block held one step ago
        for step in range(ring.size):
            rows, keys, on_diagonal = ring.block(step, q.shape[1], causal)
            with ring.passing_on(sums + (held if step < ring.size - 1 else [])) as arriving:
                inputs = q[:, rows], held[0][:, keys], held[1][:, keys]
                results = out[:, rows], lse[..., rows]
                shares = _attention.attention_backward(
                    grad_out[:, rows], *inputs, *results, causal=on_diagonal, **options
                )[:3]
            if step == 0:
                held, (grad_q, *sums) = arriving, (x.float() for x in shares)
            else:
                held, sums = arriving[2:], arriving[:2]
                for total, where, share in zip(
                    (grad_q, *sums), (rows, keys, keys), shares, strict=True
                ):
                    total[:, where].add_(share)
        with ring.passing_on([x.to(k.dtype) for x in sums]) as own:
            grad_q = grad_q.to(q.dtype)
        return grad_q, *own, None, None, None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    allow_tf32: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """This rank's rows of `attnkit.attention`, from its rows of q, k and v as `shard` deals them.

    Every rank of the group calls it with the same shapes and options, and runs its backward. If the
    shapes, dtypes, `causal`, `scale` or `softcap` differ, every rank raises.
    """
    tensors: list[Any] = [q, k, v]
    if torch.is_autocast_enabled(q.device.type):
        tensors = [cast(x, torch.get_autocast_dtype(q.device.type)) for x in tensors]
    ring, named = _Ring(group), dict(zip("qkv", tensors, strict=True))
    # First, so that no rank raises alone and leaves the others waiting.
    ring.check_agreement(
        named,
        causal=bool(causal),
        scale=None if scale is None else float(scale),
        softcap=float(softcap),
    )
    for name, x in named.items():
        if x.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have 4 axes")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
    if causal and (q.shape[1] != k.shape[1] or q.shape[1] % 2):
        raise ValueError(
            f"q has {q.shape[1]} rows and k has {k.shape[1]}, but causal attention needs the same "
            "even number of both"
        )
    options = _attention.Options(
        scale=scale, softcap=softcap, allow_tf32=allow_tf32, deterministic=deterministic
    )
    out: Tensor = _RingAttention.apply(*tensors, ring, causal, options)
    return out


def _split(x: Tensor, count: int, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % count:
        raise ValueError(f"axis {dim} has size {x.shape[dim]}, but must be a multiple of {count}")
    return x.tensor_split(count, dim)


def shard(x: Tensor, *, group: dist.ProcessGroup | None = None, dim: int = 1) -> Tensor:
    """This rank's rows. Of 2N equal chunks, rank r has the r-th from each end."""
    ring = _Ring(group)
    chunks = _split(x, 2 * ring.size, dim)
    return torch.cat([chunks[ring.rank], chunks[-1 - ring.rank]], dim)


def gather(x: Tensor, *, group: dist.ProcessGroup | None = None, dim: int = 1) -> Tensor:
    """Undoes `shard`, on every rank. It is not differentiable."""
    ring = _Ring(group)
    ring.check_agreement({"x": x}, dim=dim + x.dim() if dim < 0 else dim)
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("gather has no derivative; detach x, or use it shard by shard")
    x = x.contiguous()
    shards = [torch.empty_like(x) for _ in range(ring.size)]
    dist.all_gather(shards, x, group)
    firsts, seconds = zip(*(_split(rows, 2, dim) for rows in shards), strict=True)
    return torch.cat(firsts + seconds[::-1], dim)
