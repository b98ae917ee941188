"""attnkit.sll against its definitions in float64 and against FBGEMM, and its registration."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from attnkit import sll
from reference import assert_near, results
from sll_cases import NAMES, bind, cases, draw

LENGTHS = [5, 0, 70, 1, 33, 0]
SIZED_BY_DATA = "jagged_jagged_bmm_jagged_out", "jagged_self_substraction_jagged_out"
HAS_FBGEMM = importlib.util.find_spec("fbgemm_gpu") is not None
each_operator = pytest.mark.parametrize("name", NAMES)


def outcomes(function, case, inputs):
    return results(function, inputs) if case.differentiable else [function(*inputs)]


def assert_agree(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        if a.numel():
            assert_near(a.cpu(), b.cpu())


def assert_defined(name, case, inputs, reference=None):
    exact = outcomes((reference or case).define, case, [x.cpu().double() for x in inputs])
    actual = outcomes(bind(sll, name, case), case, inputs)
    assert {x.dtype for x in actual} == {inputs[0].dtype}
    assert_agree(actual, exact)


@each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("lengths", "limit"), [(LENGTHS, 72), (LENGTHS, 20), ([0, 0], 4)])
def test_definition(device, name, dtype, lengths, limit):
    case = cases(lengths, limit, device)[name]
    assert_defined(name, case, draw(case, device, dtype), cases(lengths, limit, "cpu")[name])


@each_operator
def test_strided_inputs_and_int32_offsets(device, name):
    case = cases(LENGTHS, 40, device, d=7, t=3, offsets_dtype=torch.int32)[name]
    inputs = [torch.stack([x, x], -1)[..., 1] for x in draw(case, device)]
    assert_defined(name, case, inputs, cases(LENGTHS, 40, "cpu", d=7, t=3)[name])


@each_operator
def test_70000_sequences(device, name):
    """Copies of a small batch must each give its result and its gradients."""
    lengths, copies = [2, 0, 3, 1, 4], 14000
    small, large = (cases(lengths * k, 3, device, d=4, t=2)[name] for k in (1, copies))

    def run(case, inputs):
        leaves = [x.requires_grad_(case.differentiable) for x in inputs]
        out = bind(sll, name, case)(*leaves)
        return [out, *(torch.autograd.grad(out, leaves, out) if case.differentiable else [])]

    inputs = draw(small, device)
    actual = run(large, [torch.cat([x] * copies) for x in inputs])
    assert_agree(actual, [torch.cat([x] * copies) for x in run(small, inputs)])


@each_operator
def test_expanded_gradient_and_writing_to_the_result(device, name):
    case = cases(LENGTHS, 40, device)[name]
    leaves = [x.requires_grad_() for x in draw(case, device)]
    function = bind(sll, name, case)
    assert function(*leaves).requires_grad == case.differentiable
    if case.differentiable and "softmax" not in name:  # which needs its result, as torch's does
        expected = torch.autograd.grad(case.define(*leaves).sum(), leaves)
        assert_agree(torch.autograd.grad(function(*leaves).add_(1).sum(), leaves), expected)


@pytest.mark.parametrize("name", [NAMES[0], SIZED_BY_DATA[1]])
def test_int64_is_exact(device, name):
    case = cases(LENGTHS, 20, device)[name]
    inputs = [torch.randint(1 << 62, shape, device=device) for shape in case.shapes]
    assert torch.equal(bind(sll, name, case)(*inputs), case.define(*inputs))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_cat_gives_offsets(device, dtype):
    offsets = torch.tensor([0, 0, 3], device=device, dtype=dtype)
    a, b = torch.ones(2, device=device), torch.ones(3, device=device)
    new_offsets = sll.dense_jagged_cat_jagged_out(a, b, offsets, 9)[1]
    assert (new_offsets.dtype, new_offsets.tolist()) == (dtype, [0, 1, 5])


@each_operator
def test_fake_tensors(name):
    case = cases(LENGTHS, 40, "cpu")[name]
    inputs = draw(case, "cpu", torch.float16)
    real = bind(sll, name, case)(*inputs)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        args = [mode.from_tensor(x) if torch.is_tensor(x) else x for x in case.arguments(*inputs)]
        fake = bind(sll, name, case._replace(arguments=lambda: args))()
    assert (fake.dtype, fake.dim()) == (real.dtype, real.dim())
    assert name in SIZED_BY_DATA or fake.shape == real.shape


@pytest.mark.skipif(not HAS_FBGEMM, reason="needs FBGEMM")
@each_operator
def test_agrees_with_fbgemm(device, name):
    """Upstream, only the two plain products are right past the limit on both devices."""
    pytest.importorskip("fbgemm_gpu.sll", exc_type=ImportError)
    chooses = name in NAMES[1:3] or name in ("jagged_softmax", "jagged_dense_elementwise_add")
    options = {"use_fbgemm_kernel": False} if chooses and device == "cuda" else {}
    case = cases(LENGTHS, 40 if name in NAMES[1:3] else 72, device, d=32, t=16)[name]
    inputs = draw(case, device)
    theirs = outcomes(bind(torch.ops.fbgemm, name, case, "sll_", **options), case, inputs)
    assert_agree(outcomes(bind(sll, name, case), case, inputs), theirs)


REGISTERED = """
import sys, torch, attnkit
from sll_cases import NAMES, bind, cases, draw
order, device = sys.argv[1:]
ops = torch.ops.fbgemm

if order == "before":
    import fbgemm_gpu.sll
    for name in attnkit.sll.__all__[:-1]:
        schema = f"fbgemm::sll_{name}" + attnkit.sll._schema(getattr(attnkit.sll, name))
        assert schema == str(getattr(ops, f"sll_{name}").default._schema), schema
attnkit.sll.register()
attnkit.sll.register()
if order == "after":
    import fbgemm_gpu.sll

def check(kernel, run, *inputs):
    for mode in torch.enable_grad, torch.inference_mode:
        attnkit.jagged.offsets_from_lengths(torch.tensor([1]))
        with mode():
            out = run(*inputs)
        assert "offsets" not in attnkit.last_kernel() and kernel in attnkit.last_kernel()
    return out

for name, case in cases([5, 0, 9], 8, device).items():
    inputs = [x.requires_grad_() for x in draw(case, device)]
    function = bind(ops, name, case, "sll_")
    torch.testing.assert_close(check("jagged", function, *inputs), case.define(*inputs))
    assert function(*inputs).requires_grad == case.differentiable

x, y = torch.randn(7, 16, device=device), torch.randn(2, 16, 16, device=device)
batch = dict(offsets=torch.tensor([0, 3, 7], device=device), max_seq_len=16)
check("", lambda: ops.sll_jagged_flash_attention_basic(x, x, x, **batch))
check("", lambda: ops.sll_multi_head_jagged_flash_attention(x[None], x[None], x[None], **batch))
check("", lambda: ops.sll_jagged_dense_flash_attention(x, y, x, y, **batch))

x, offsets, n = x.to("meta"), batch["offsets"].to("meta"), torch.tensor([3, 4])
args = n, offsets, n, offsets, n * n, offsets, 16, False
assert ops.sll_jagged_jagged_bmm_jagged_out(x, x.T, *args).shape == (25,)
assert ops.sll_jagged_softmax(x, offsets, 16).shape == x.shape

for name in "jagged_dense_bmm", "jagged_jagged_bmm_jagged_out":
    case = cases([5, 0, 9], 8, device)[name]
    inputs = [x.requires_grad_() for x in draw(case, device)]
    compiled = torch.compile(getattr(ops, f"sll_{name}"), fullgraph=True, backend="aot_eager")
    grads = [torch.autograd.grad(out.square().sum(), inputs)
             for out in (compiled(*case.arguments(*inputs)), case.define(*inputs))]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)
"""


@pytest.mark.parametrize("order", ["absent", "before", "after"])
def test_register(device, order):
    if order != "absent" and not HAS_FBGEMM:
        pytest.skip("needs FBGEMM")
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-c", REGISTERED, order, device]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)
