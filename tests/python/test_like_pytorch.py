"""Where attnkit's operator has to behave as PyTorch's own does."""

import multiprocessing
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.flop_counter import FlopCounterMode

import attnkit
from attnkit import scaled_dot_product_attention as sdpa
from reference import assert_near, inputs, plain, results
from test_every_function import each_call


def test_flop_counter(device):
    def flops(attend, tensors):
        with FlopCounterMode(display=False) as counter:
            results(attend, tensors)
        return counter.get_total_flops()

    q, k, v = inputs(device, kv_heads=4)
    v, per_pair = v[..., :32], 2 * 4 * (4 * 64 + 3 * 32)  # the backward scores the keys again
    assert flops(attnkit.attention, [q, k, v]) == 2 * 19 * 23 * per_pair
    assert flops(sdpa, [x.transpose(1, 2) for x in (q, k, v)]) == 2 * 19 * 23 * per_pair
    offsets = torch.tensor([0, 4, 19], device=device)
    packed = partial(attnkit.attention, q_offsets=offsets, k_offsets=offsets)
    assert flops(packed, [x[0, :19] for x in (q, k, v)]) == (4 * 4 + 15 * 15) * per_pair


def operators_run(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events() if event.name.startswith("attnkit::")]


@each_call
def test_the_profiler_sees_every_function(function, arguments):
    assert operators_run(lambda: function(**arguments))


def test_the_profiler_sees_each_pass_once(device):
    names = operators_run(lambda: results(attnkit.attention, inputs(device)))
    assert names == ["attnkit::attention", "attnkit::attention_backward"]


def test_functionalize(device):
    def scaled(attend, q, k, v):
        return attend(q.clone().mul_(2), k, v)

    tensors, ours = inputs(device), torch.func.functionalize(partial(scaled, attnkit.attention))
    for a, b in zip(results(ours, tensors), results(partial(scaled, plain), tensors), strict=True):
        assert_near(a, b)


def test_an_exported_model_under_autocast(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attnkit.attention(q @ torch.eye(64, device=q.device), k, v)

    tensors = tuple(inputs(device))
    exported = torch.export.export(Model(), tensors).module()
    with torch.autocast(device, torch.bfloat16):
        out = exported(*tensors)
        assert out.dtype == torch.bfloat16
        assert torch.equal(out, Model()(*tensors))


@each_call
@pytest.mark.parametrize("setting", ["autocast", "default device"])
def test_direct_calls_equal_the_operators(function, arguments, setting):
    """The profiler sends a call through its operator."""

    def call():
        copied = {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}
        with torch.autocast("cpu") if setting == "autocast" else torch.device("meta"):
            found.append(function(**copied))
            assert torch.empty(0).is_meta == (setting != "autocast")

    found = []
    call()
    operators_run(call)
    torch.testing.assert_close(*found, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(("size", "v_size"), [(0, 8), (8, 0), (0, 0)])
def test_head_size_0(size, v_size):
    tensors = [torch.randn(2, 3, 5, size), torch.randn(2, 3, 7, size), torch.randn(2, 3, 7, v_size)]
    torch.testing.assert_close(results(sdpa, tensors), results(torch_sdpa, tensors))


def test_errors_are_runtime_errors_too(device):
    q, k, v = (x.transpose(1, 2) for x in inputs(device, kv_heads=4))
    mask = torch.ones(19, 23, device=device)
    for args in [
        (q, k.half(), v),
        (q, k[..., :8], v),
        (q, k[:, :2], v[:, :2]),
        (q, k[:1].expand(3, -1, -1, -1), v),
        (q[0, 0, 0], k, v),
        (q, k, v, mask.long()),
        (q, k, v, mask[:5]),
        (q[0], k[0], v[0], mask, 0.0, True),
    ]:
        for attend in torch_sdpa, sdpa:
            with pytest.raises(RuntimeError):
                attend(*args)


def run_rank(rank, store):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, whole = init_device_mesh("cpu", (2,)), Replicate()

    def check(ours, meant, tensors, placements, result):
        leaves = [
            distribute_tensor(x, mesh, [p]).requires_grad_()
            for x, p in zip(tensors, placements, strict=True)
        ]
        out = ours(*leaves)
        assert result is None or out.placements == (result,)
        actual = [out, *torch.autograd.grad(out.square().sum(), leaves)]
        leaves = [x.clone().requires_grad_() for x in tensors]
        out = meant(*leaves)
        for a, b in zip(
            actual, [out, *torch.autograd.grad(out.square().sum(), leaves)], strict=True
        ):
            assert_near(a.full_tensor(), b)

    q, k, v = inputs("cpu")
    first, bias = [x.transpose(1, 2) for x in (q, k, v)], torch.randn(4, 19, 23)
    ours, theirs = partial(sdpa, enable_gqa=True), partial(torch_sdpa, enable_gqa=True)
    check(ours, theirs, first, [Shard(0)] * 3, Shard(0))
    check(ours, theirs, [*first, bias], [Shard(0)] * 3 + [whole], Shard(0))
    check(ours, theirs, [*first, bias], [Shard(1)] * 3 + [Shard(0)], Shard(1))
    check(ours, theirs, first, [Shard(2)] * 3, None)
    check(
        ours, theirs, [first[0], first[1][:, :1], first[2][:, :1]], [Shard(1), whole, whole], None
    )
    check(attnkit.attention, plain, [q, k, v], [Shard(2)] * 3, Shard(2))
    qkv = torch.randn(2, 5, 3, 4, 16)
    check(attnkit.attention, lambda x: plain(*x.unbind(2)), [qkv], [Shard(3)], Shard(2))
    sharded = [distribute_tensor(x, mesh, [Shard(1)]) for x in first]
    assert ours(*sharded, dropout_p=0.5).placements == (Shard(1),)
    torch.distributed.destroy_process_group()


def test_dtensors(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.set_forkserver_preload(["torch"])
    torch.multiprocessing.start_processes(
        run_rank, (tmp_path / "store",), 2, start_method="forkserver"
    )
