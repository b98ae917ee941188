"""Context parallelism, with gloo processes on loopback."""

import multiprocessing
import os
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed import attention, gather, shard
from reference import assert_near, inputs, plain


def check_against_one_process(tensors, group=None, **options):
    grad_out = torch.randn(*tensors[0].shape[:3], tensors[2].shape[3]).to(tensors[0].dtype)
    leaves = [shard(x, group=group).requires_grad_() for x in tensors]
    out = attention(*leaves, group=group, **options)
    grads = torch.autograd.grad(out, leaves, shard(grad_out, group=group))
    actual = [gather(x, group=group) for x in (out.detach(), *grads)]
    assert {x.dtype for x in actual} == {grad_out.dtype}
    for function, dtype in ((attnkit.attention, grad_out.dtype), (plain, torch.float64)):
        whole = [x.detach().to(dtype).requires_grad_() for x in tensors]
        out = function(*whole, **options)
        expected = out.detach(), *torch.autograd.grad(out, whole, grad_out.to(dtype))
        for a, b in zip(actual, expected, strict=True):
            assert_near(a, b)


def check_results():
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        check_against_one_process(inputs("cpu", dtype, lq=72, lk=72), causal=True)
        check_against_one_process(inputs("cpu", dtype, lq=24, lk=40))
    check_against_one_process(inputs("cpu", lq=8, lk=8), causal=True, scale=0.5, softcap=3.0)
    q, k, v = (x.transpose(1, 2) for x in torch.randn(3, 2, 3, 16, 40))
    check_against_one_process([q, k, v[..., :24]], causal=True)


def check_subgroups():
    even, odd = (dist.new_group(list(range(first, dist.get_world_size(), 2))) for first in (0, 1))
    own, other = (odd, even) if dist.get_rank() % 2 else (even, odd)
    tensors = inputs("cpu", lq=16, lk=16)
    check_against_one_process(tensors, own, causal=True)
    with pytest.raises(ValueError, match="not a member"):
        attention(*tensors, group=other)


def check_autocast():
    q, k, v = inputs("cpu", lq=6, lk=6)
    leaves = [x.requires_grad_() for x in (q, k, v.bfloat16())]
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(*leaves, causal=True)
    assert torch.equal(out, attention(*(x.bfloat16() for x in leaves), causal=True))
    assert [x.dtype for x in torch.autograd.grad(out.sum(), leaves)] == [x.dtype for x in leaves]


def check_balance_and_overlap():
    """Each rank has the same work at each step, and a transfer is under way during it."""
    events = []

    def compute(function, first, *args, causal, **options):
        events.append(args[first].shape[1] * args[first + 1].shape[1] // (2 if causal else 1))
        return function(*args, causal=causal, **options)

    def start(transfers, original=dist.batch_isend_irecv):
        events.append("start")
        requests = original(transfers)
        return [*requests, mock.Mock(wait=lambda: events.append("wait"))]

    with (
        mock.patch.object(dist, "batch_isend_irecv", start),
        mock.patch.multiple(
            attnkit._attention,
            attention=partial(compute, attnkit.attention, 0),
            attention_backward=partial(compute, attnkit.attention_backward, 1),
        ),
    ):
        q, k, v = inputs("cpu", lq=10, lk=10)
        attention(q.requires_grad_(), k, v, causal=True).sum().backward()
    step, ranks = ["start", 50, "wait"], dist.get_world_size()
    assert events == [*step * (ranks - 1), 50, *step * ranks, "start", "wait"]


def check_errors():
    q, k, v = inputs("cpu", lq=6, lk=6)
    with pytest.raises(ValueError, match="same even number"):
        attention(q[:, 1:], k[:, 1:], v[:, 1:], causal=True)
    with pytest.raises(ValueError, match="same even number"):
        attention(q[:, 2:], k, v, causal=True)
    with pytest.raises(ValueError, match="4 axes"):
        attention(q[0], k, v)
    with pytest.raises(ValueError, match="v has dtype float16"):  # with a transfer under way
        attention(q, k, v.half())
    with pytest.raises(ValueError, match="k is on meta"):
        attention(q, k.to("meta"), v)
    with pytest.raises(ValueError, match="must be a multiple of"):
        shard(q)
    with pytest.raises(NotImplementedError, match="no derivative"):
        gather(q.requires_grad_())


def check_disagreement():
    """The last rank differs. With the same bytes, a transfer alone would not notice."""
    last = dist.get_world_size() - 1
    usual = inputs("cpu", torch.float16, lq=6, lk=6)
    for tensors, options in [
        (inputs("cpu", torch.float16, lq=8, lk=8), {}),
        (inputs("cpu", torch.float16, batch=1, lq=12, lk=12), {}),
        ([x.bfloat16() for x in usual], {}),
        ([x[0] for x in usual], {}),
        ([*usual[:2], usual[2].to("meta")], {}),
        (usual, {"causal": True}),
        (usual, {"scale": 0.5}),
    ]:
        own, own_options = (tensors, options) if dist.get_rank() == last else (usual, {})
        with pytest.raises(ValueError, match=f"rank 0 has q .*; rank {last} has q"):
            attention(*own, **own_options)
    with pytest.raises(ValueError, match=r"float16.*bfloat16"):
        gather(usual[0].bfloat16() if dist.get_rank() == last else usual[0])


def run_rank(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=ranks, rank=rank)
    check_errors()
    check_disagreement()
    check_results()
    check_subgroups()
    check_autocast()
    check_balance_and_overlap()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ring(ranks, tmp_path):
    multiprocessing.set_forkserver_preload(["torch"])  # imported once for all ranks
    arguments = ranks, (tmp_path / "store").as_uri()
    torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="forkserver")
