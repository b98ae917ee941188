"""Inputs and surroundings of the kinds that break attention libraries, for every operation.

Results on ordinary tensors are checked against float64 elsewhere, so they are the reference here.
"""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import attnkit
from attnkit import jagged
from programs import run
from reference import assert_near, inputs, results


def halves(x):
    return torch.arange(3, device=x.device) * (x.shape[1] // 2)


def rows(x):
    return x[0, :, 0]


def packed(q, k, v):
    offsets = halves(q)
    return attnkit.attention(
        q[0], k[0], v[0], q_offsets=offsets, k_offsets=offsets, deterministic=True
    )


def dots(q, k, v):
    n = q.shape[1] // 2
    return jagged.dots(rows(q), rows(k), halves(q), halves(q) * n, total=2 * n * n)


# Each takes q, k and v of shape (2, L, 2, 64), and hands on views of them.
OPERATIONS = {
    "attention": partial(attnkit.attention, causal=True, deterministic=True),
    "packed": packed,
    "merge": lambda q, k, v: attnkit.merge((q, v[..., 0].mT.float()), (k, v[..., 1].mT.float()))[0],
    "window": lambda q, k, v: attnkit.window_attention(q, k, v, window=3, grid=(1, q.shape[1])),
    "decode": lambda *x: attnkit.decode(x[0][:, :1].detach(), x[1].detach(), x[2].detach()),
    "bmm": lambda q, k, v: jagged.bmm(rows(q), k[:, :, 0].mT, halves(q)),
    "transposed_bmm": lambda q, k, v: jagged.transposed_bmm(rows(q), rows(k), halves(q)),
    "dots": dots,
    "softmax": lambda q, k, v: jagged.softmax(rows(q), halves(q)),
    "add": lambda q, k, v: jagged.add(rows(q), k[:, :, 0], halves(q)),
}


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


def tokens(device, dtype=torch.bfloat16, length=64):
    return inputs(device, dtype, lq=length, lk=length, heads=2)


def outcome(operation, tensors, gradient=torch.Tensor.detach):
    """The output, and the gradients that it has for a gradient made from itself."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = operation(*leaves)
    if not out.requires_grad:
        return [out]
    grads = torch.autograd.grad(out, leaves, gradient(out), allow_unused=True)
    return [out.detach(), *(x for x in grads if x is not None)]


def assert_all_near(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b.to(a.device))


# ---- Layouts ----


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(device, operation, axis):
    near = tokens(device, torch.float16, length=2)
    strides = [256, 128, 64, 1]
    strides[axis] = 2**31 + 2048
    memory = torch.empty(2**31 + 4096, device=device, dtype=torch.float16)  # barely touched
    far = [memory.as_strided(x.shape, strides, 512 * i).copy_(x) for i, x in enumerate(near)]
    assert_all_near(outcome(operation, far), outcome(operation, near))


def test_misaligned_inputs(device, dtype, operation):
    aligned = tokens(device, dtype, length=17)
    shifted = [
        x.new_empty(x.numel() + shift)[shift:].view_as(x).copy_(x)
        for shift, x in enumerate(aligned, 1)
    ]
    assert_all_near(outcome(operation, shifted), outcome(operation, aligned))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: x.new_ones(()).expand_as(x),
        torch._neg_view,
    ],
    ids=["transposed", "expanded", "negated"],
)
def test_output_gradient_may_be_any_view(device, dtype, operation, view):
    tensors = tokens(device, dtype, length=32)
    expected = outcome(operation, tensors, lambda x: torch.empty_like(x).copy_(view(x.detach())))
    assert_all_near(outcome(operation, tensors, lambda x: view(x.detach())), expected)


def test_merge_of_70000_samples(device):
    out, lse = torch.randn(70_000, 2, 1, 16, device=device), torch.zeros(70_000, 1, 2).to(device)
    merged, *grads = results(lambda *x: attnkit.merge(*((y, lse) for y in x))[0], [out, 3 * out])
    expected = results(lambda a, b: (a + b) / 2, [out, 3 * out])
    assert_all_near([merged, *grads], expected)


# ---- Numerics ----

ATTENDERS = {
    "attention": attnkit.attention,
    "decode": lambda q, k, v, **options: attnkit.decode(q[:, :1], k, v, **options),
    "window": lambda *x, **options: attnkit.window_attention(
        *x, window=2 * x[0].shape[1], grid=(1, x[0].shape[1]), **options
    ),
}


@pytest.mark.parametrize("name", ATTENDERS)
@pytest.mark.parametrize("key", [-512, 512])
def test_a_tie_far_from_zero(device, name, key):
    q, k, v = torch.zeros(3, 1, 2, 2, 64, device=device, dtype=torch.bfloat16)
    q[..., 0], k[..., 0], v[:, 0], v[:, 1] = 512, key, 1, 3
    assert (ATTENDERS[name](q, k, v, scale=1.0) == 2).all()


@pytest.mark.parametrize("name", ATTENDERS)
def test_a_sum_beyond_float16(device, name):
    zeros = torch.zeros(1, 2200, 1, 16, device=device, dtype=torch.float16)
    assert (ATTENDERS[name](zeros, zeros, zeros + 32) == 32).all()


def test_jagged_sums_beyond_float16(device):
    ones = torch.ones(2**17, 8, device=device, dtype=torch.float16)
    offsets = torch.tensor([0, 2**17], device=device)
    assert (jagged.softmax(ones, offsets) == 2**-17).all()
    signs = torch.cat([8 * ones[: 2**16], -8 * ones[: 2**16]])
    assert (jagged.transposed_bmm(ones, signs, offsets) == 0).all()


def test_softmax_at_the_finite_minimum(device, dtype):
    x = torch.full((8, 4), torch.finfo(dtype).min, device=device, dtype=dtype)
    assert (jagged.softmax(x, torch.tensor([0, 8], device=device)) == 1 / 8).all()
    assert (jagged.block_softmax(x.flatten(), torch.tensor([0, 16, 32]).to(device)) == 1 / 4).all()


def test_decode_under_autocast(device):
    q, k, v = tokens(device, torch.float32, length=1)
    caches = torch.zeros(2, 2, 1, 2, 64, device=device, dtype=torch.bfloat16)
    step = partial(attnkit.decode, q, *caches, k, v.bfloat16(), lengths=0)
    with pytest.raises(ValueError, match="dtype"):
        step()
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(step(), v.bfloat16())
    assert torch.equal(caches[0], k.bfloat16())


# ---- Runtime ----


def test_compiles_whole(device, operation):
    tensors = tokens(device)
    compiled = torch.compile(operation, fullgraph=True, backend="aot_eager")
    assert_all_near(outcome(compiled, tensors), outcome(operation, tensors))


def test_same_bits_from_new_threads(device, operation):
    tensors = tokens(device, length=700)
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda _: outcome(operation, tensors), range(10)))
    expected = outcome(operation, tensors)
    for actual in outcomes:
        assert all(map(torch.equal, actual, expected))


def test_side_stream(gpu, operation):
    q, k, v = tokens(gpu)
    late = torch.zeros_like(q)
    expected = outcome(operation, [q, k, v])  # loading a kernel may synchronise
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on another stream would still see zeros
        actual = outcome(operation, [late.copy_(q), k, v])
    torch.cuda.synchronize()
    assert_all_near(actual, expected)


def capture_first_calls():
    for operation in OPERATIONS.values():
        tensors, graph = tokens("cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = outcome(operation, tensors)
        tensors[0].neg_()
        graph.replay()
        assert_all_near(captured, outcome(operation, tensors))


def test_first_calls_may_be_captured(gpu):
    program = "import test_hard_inputs as t; t.capture_first_calls()"
    run(sys.executable, "-c", program, cwd=Path(__file__).parent)


def test_mixed_devices(gpu, operation):
    q, k, v = tokens(gpu)
    if operation is OPERATIONS["softmax"]:
        operation = lambda q, k, v: jagged.softmax(rows(q), halves(k))  # noqa: E731
    with pytest.raises(ValueError, match="is on cpu"):
        operation(q, k.cpu(), v)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_gpu_than_the_current(gpu, operation):
    tensors = tokens("cuda:0")
    actual = outcome(operation, [x.to("cuda:1") for x in tensors])
    assert {x.device.index for x in actual} == {1}
    assert torch.cuda.current_device() == 0
    assert_all_near(actual, outcome(operation, tensors))
    with pytest.raises(ValueError, match="one device"):
        attnkit.attention(tensors[0].to("cuda:1"), *tensors[1:])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_call_after_fork(operation):
    tensors = tokens("cpu", torch.float32, length=1024)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    expected = operation(*tensors)

    def child():
        # Not torch.equal, which would itself wait for the parent's threads.
        assert operation(*tensors).tolist() == expected.tolist()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    torch.set_num_threads(threads)
    assert process.exitcode == 0
