"""The operators under the rest of PyTorch."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attnkit
from reference import assert_near, inputs, plain, results


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attnkit":
            self.seen[op] = args
        return op(*args, **kwargs or {})


def two_parts(q, k, v, bias, sinks, qkv):
    """Only attnkit's operators, so that Inductor has no code of its own to compile."""
    options = {"return_lse": True, "deterministic": True, "window_left": q.shape[1] // 2}
    first = attnkit.attention(q, k, v, bias=bias, sinks=sinks, **options)
    return attnkit.merge(attnkit.attention(qkv, **options), first)


def two_parts_inputs(device, batch=3, lq=19, lk=23):
    q, k, v = inputs(device, batch=batch, lq=lq, lk=lk)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    shapes = [(lq, lk), (4,), (batch, lq, 3, 4, 64)]
    return [q, k, v, *(torch.randn(shape, device=device) for shape in shapes)]


def assert_opcheck(name, function, tensors):
    with Calls() as calls:
        results(function, tensors)
    op = getattr(torch.ops.attnkit, name).default
    args = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_("backward" not in name), calls.seen[op]
    )
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["attention", "attention_backward", "merge", "merge_backward"])
def test_opcheck(device, name):
    assert_opcheck(name, two_parts, two_parts_inputs(device))


@pytest.mark.parametrize("name", ["attention", "attention_backward"])
def test_opcheck_by_distance(device, name):
    def attend(q, k, v, table):
        return attnkit.attention(q, k, v, bias=table, bias_by_distance=True, deterministic=True)

    assert_opcheck(name, attend, [*inputs(device), torch.randn(41, 4, device=device).T])


def test_compile_with_dynamic_shapes(device):
    compiled = torch.compile(two_parts, fullgraph=True, dynamic=True)
    for sizes, stance in [((5, 19, 23), "default"), ((7, 33, 40), "fail_on_recompile")]:
        tensors = two_parts_inputs(device, *sizes)
        with torch.compiler.set_stance(stance):
            actual = results(compiled, tensors)
        assert all(map(torch.equal, actual, results(two_parts, tensors)))


def test_compile_drop_ins(device):
    def model(q, k, v):
        offsets = torch.arange(3, device=q.device) * 19
        qkv = torch.stack([q.flatten(0, 1)] * 3, 1)
        with torch.autocast(device, torch.bfloat16):
            out = attnkit.flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 19, 0.2)
        heads_first = (x.transpose(1, 2) for x in (q, k, v[0, None]))
        return out, attnkit.scaled_dot_product_attention(*heads_first, enable_gqa=True)

    tensors = inputs(device)
    both = []
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(3)
        both.append(results(function, tensors))
    for a, b in zip(*both, strict=True):
        assert a.dtype == b.dtype
        assert_near(a, b, torch.bfloat16)


def test_tracing_sees_the_operator(device):
    traced = make_fx(lambda q, k, v: attnkit.attention(q, k, v))(*inputs(device))
    tensors = inputs(device)
    assert_near(traced(*tensors), plain(*tensors))


def test_tensors_without_memory(device):
    assert attnkit.attention(*inputs("meta")).shape == (2, 19, 4, 64)
    with FakeTensorMode():
        out, lse = attnkit.attention(*inputs(device, torch.float16), return_lse=True)
    assert (out.shape, out.dtype, out.device.type) == ((2, 19, 4, 64), torch.float16, device)
    assert (lse.shape, lse.dtype) == ((2, 4, 19), torch.float32)


def test_subclasses(device):
    first, second = inputs(device), inputs(device)
    out = attnkit.attention(*map(TwoTensor, first, second))
    assert_near(out.a, plain(*first))
    assert_near(out.b, plain(*second))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_functorch(device):
    q, k, v = inputs(device)

    def per_sample_gradients(attend):
        gradient = torch.func.grad(lambda q: attend(q, k, v).square().sum())
        return torch.vmap(gradient)(torch.stack([q, -q]))

    assert_near(per_sample_gradients(attnkit.attention), per_sample_gradients(plain))


def test_other_derivatives_raise(device):
    q, k, v = inputs(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        attnkit.attention(forward_ad.make_dual(q, q), k, v)
    out = attnkit.attention(q.requires_grad_(), k, v)
    (grad,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.sum().backward()


def test_inference_mode(device):
    tensors = [torch.nn.Parameter(x) for x in inputs(device)]
    with torch.inference_mode():
        assert_near(attnkit.attention(*tensors, return_lse=True)[0], plain(*tensors))


def test_autocast(device):
    q, k, v = inputs(device, lq=16, lk=16)
    tensors = [q, k, v.bfloat16(), torch.randn(16, 16, device=device, dtype=torch.float16)]
    attend = torch.autocast(device, torch.bfloat16)(
        lambda q, k, v, bias: attnkit.attention(q, k, v, bias=bias)
    )
    actual = results(attend, tensors)
    assert [x.dtype for x in actual] == [torch.bfloat16, *(x.dtype for x in tensors)]
    lowered = [q.bfloat16(), k.bfloat16(), *tensors[2:]]
    expected = results(lambda *x: plain(*x[:3], bias=x[3]), [x.double() for x in lowered])
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b, torch.bfloat16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(device, reentrant):
    attend, tensors = partial(attnkit.attention, dropout=0.3), inputs(device)
    both = []
    for function in (attend, partial(checkpoint, attend, use_reentrant=reentrant)):
        torch.manual_seed(5)
        leaves = [x.clone().requires_grad_() for x in tensors]
        function(*leaves).square().sum().backward()
        both.append([x.grad for x in leaves])
    for a, b in zip(*both, strict=True):
        assert_near(a, b)


def test_deterministic_algorithms(device):
    tensors = [x[0] for x in inputs(device, torch.bfloat16, lq=1000, lk=1000)]
    offsets = torch.tensor([0, 700, 1000], device=device)
    attend = partial(attnkit.attention, q_offsets=offsets, k_offsets=offsets)
    expected = results(partial(attend, deterministic=True), tensors)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(10):
            assert all(map(torch.equal, results(attend, tensors), expected))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("lq", [1, 300])
def test_deterministic_sample_ignores_its_batch(device, lq):
    tensors = inputs(device, batch=40, lq=lq, lk=1100, size=16)
    alone = [x[:1] for x in tensors]

    def first_sample(attend, tensors):
        found = results(lambda *x: [y[:1] for y in attend(*x, return_lse=True)], tensors)
        return [x[0] for x in (attend(*tensors), *found)]

    attend = partial(attnkit.attention, deterministic=True)
    expected = first_sample(attend, alone)
    assert all(map(torch.equal, first_sample(attend, tensors), expected))
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, first_sample(attnkit.attention, tensors), expected))
    finally:
        torch.use_deterministic_algorithms(False)


def test_graph_replay(gpu):
    q, k, v = inputs(gpu, torch.bfloat16, lq=64, lk=64)
    key_end, grad_out = torch.tensor([64, 64], device=gpu), torch.randn_like(q)

    def step(attend, *tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = attend(*leaves, key_end=key_end)
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    step(plain, q, k, v)  # starts autograd's thread
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(attnkit.attention, q, k, v)
        dropped = attnkit.attention(q, k, v, dropout=0.5)
    q.normal_()
    key_end[1] = 30
    graph.replay()
    for a, b in zip(captured, step(plain, q.double(), k.double(), v.double()), strict=True):
        assert_near(a, b)
    before = dropped.clone()
    graph.replay()
    assert not torch.equal(dropped, before)
