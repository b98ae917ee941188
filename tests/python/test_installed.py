"""PyTorch's own attention after `attnkit.install()`."""

import sys
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa  # before any install()
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnkit
from attnkit._install import _choice
from programs import run
from reference import assert_near, plain_packed, results
from test_drop_ins import SDPA_CASES, USUAL

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.usefixtures("known_to_be_quicker"),
]
WATCHED = "a tensor subclass, a dispatch mode or a torch.func transform"


@pytest.fixture
def known_to_be_quicker(request):
    on_gpu = "device" in request.fixturenames and request.getfixturevalue("device") == "cuda"
    if reason := _choice.why_not_on(0 if on_gpu else -1, torch.float32):
        pytest.skip(reason)


def draw(device, shapes=USUAL, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def assert_same(install, function, counts, dtype=None, unfused=False):
    """`function` gives a list of tensors."""
    torch.manual_seed(1)
    expected = (sdpa_kernel(SDPBackend.MATH)(function) if unfused else function)()
    install()
    torch.manual_seed(1)
    actual = function()
    found = attnkit.call_counts()
    attnkit.uninstall()
    assert found == counts
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.numel():
            assert_near(a, b, dtype)


@pytest.mark.parametrize("name", SDPA_CASES)
def test_sdpa(device, install, name):
    shapes, options = SDPA_CASES[name]
    tensors, attend = draw(device, shapes), partial(sdpa, **options)
    assert_same(install, lambda: [attend(*tensors), *results(attend, tensors)], {"attnkit": 2})


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, torch.device])
@pytest.mark.parametrize("shape", [(5, 9), (4, 5, 9), (2, 1, 1, 9)])
def test_masks(device, install, context, shape):
    tensors, mask = draw(device), torch.rand(shape, device=device) < 0.7
    mask[..., 0, :] = shape[-2] == 1
    with context(device) if context is torch.device else context():
        assert_same(install, lambda: [sdpa(*tensors, mask)], {"attnkit": 1})


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
@pytest.mark.parametrize("shape", [(5, 9), (2, 4, 5, 9)])
def test_a_mask_may_change_before_the_backward(device, install, shape, dropout):
    tensors, seen = draw(device), torch.rand(5, 9, device=device) < 0.7

    def attend(*x):
        with torch.inference_mode():
            cached = seen.clone()
        mask = seen.clone()
        out = sum(sdpa(*x, pairs.expand(shape), dropout) for pairs in (mask, cached))
        mask.logical_not_()
        return out

    assert_same(partial(install, dropout=True), partial(results, attend, tensors), {"attnkit": 2})


def test_a_causal_bias(device, install):
    tensors = draw(device)
    assert_same(install, lambda: [sdpa(*tensors, causal_upper_left(5, 9))], {"attnkit": 1})


def test_autocast(device, install):
    if reason := _choice.why_not_on(0 if device == "cuda" else -1, torch.bfloat16):
        pytest.skip(reason)
    tensors, attend = draw(device), torch.autocast(device, torch.bfloat16)(sdpa)
    assert_same(install, lambda: results(attend, tensors), {"attnkit": 1}, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("grad", [False, True])
def test_the_result_has_pytorchs_strides(device, install, dtype, grad):
    def new(heads, length, size, by_length):
        x = torch.randn(2, heads, length, size, device=device, dtype=dtype, requires_grad=grad)
        return x.transpose(1, 2).contiguous().transpose(1, 2) if by_length else x

    bias = torch.randn(1, 4, 24, 32, device=device, dtype=dtype)
    masks = None, bias > -1, bias, bias[0, 0], bias.clone().requires_grad_(grad)
    calls = [
        partial(sdpa, new(4, 24, 32, order), new(heads, 32, 32, order), new(heads, 32, size, order),
                mask, enable_gqa=heads != 4)
        for order in (False, True) for heads in (4, 2) for size in (32, 16) for mask in masks
    ]  # fmt: skip
    q, k = new(4, 24, 32, True), new(4, 32, 32, True)
    for some in [q[0], k[0], k[0]], [q, k[:, :1], k[:, :1]], [q, k[:1], k[:1]], [q[None], k, k]:
        calls += [partial(sdpa, *some), partial(sdpa, *some, bias[0])]
    calls.append(partial(sdpa, q, k.mT.contiguous().mT, k))
    expected = [call().stride() for call in calls]
    install()
    assert [call().stride() for call in calls] == expected


def test_later_calls_are_judged_as_the_first(device, install):
    """After one plain call, the extension judges the next of its dtype by itself."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q, k, v = torch.randn(3, 2, 9, 4, 16, device=device, dtype=dtype).transpose(2, 3)
    strided = k.mT.contiguous().mT

    def calls():
        outs = [sdpa(q, k, v), sdpa(q, k, v, is_causal=True, scale=0.5), sdpa(q, k, v[..., :8])]
        outs += [sdpa(q, strided, v), sdpa(q, k[:, :2], v[:, :2], enable_gqa=True)]
        with sdpa_kernel(SDPBackend.MATH):
            return [*outs, sdpa(q, k, v)]

    expected = calls()
    install()
    for a, b in zip(calls(), expected, strict=True):
        assert a.stride() == b.stride()
        assert_near(a, b)
    assert attnkit.call_counts() == {"attnkit": 5, "sdpa_kernel turned flash attention off": 1}


def test_an_unfused_result_may_be_written_to(device, install):
    for shapes in [(2, 3, 4, 5, 16)] * 3, [*USUAL[:2], (2, 4, 9, 7)]:
        doubled = partial(results, lambda *x: sdpa(*x).mul_(2), draw(device, shapes))
        assert_same(install, doubled, {"attnkit": 1})


STAYING = {
    "float64": lambda q, k, v: sdpa(q.double(), k.double(), v.double()),
    "a head size over 512": lambda *x: sdpa(*(y.repeat(1, 1, 1, 64) / 4 for y in x)),
    "an empty tensor": lambda q, k, v: sdpa(q[:, :, :0], k, v),
    "dropout, without install(dropout=True)": partial(sdpa, dropout_p=0.5),
    "sdpa_kernel turned flash attention off": lambda *x: sdpa_kernel(SDPBackend.MATH)(sdpa)(*x),
}


@pytest.mark.parametrize("reason", STAYING)
def test_calls_that_stay(device, install, reason):
    tensors, attend = draw(device), STAYING[reason]
    assert_same(install, lambda: [attend(*tensors), *results(attend, tensors)], {reason: 2})


def test_wide_float32_heads_train_on_pytorch(device, install):
    tensors = draw(device, [(1, 1, 5, 512)] * 3)
    counts = {"a head size over 256, where attnkit is not known to be quicker": 1}
    assert_same(install, lambda: results(sdpa, tensors), counts)


@pytest.mark.parametrize("kv_heads", [4, 1])
def test_wide_16_bit_heads_train_on_attnkit(gpu, install, kv_heads):
    shapes = [(2, 4, 70, 512), *[(2, kv_heads, 70, 512)] * 2]
    tensors = [x.bfloat16() for x in draw(gpu, shapes)]
    attend = partial(sdpa, is_causal=True, enable_gqa=True)
    assert_same(install, lambda: results(attend, tensors), {"attnkit": 1})


def test_hardware_that_is_not_known_to_be_quicker(monkeypatch):
    why_not = _choice.why_not_on.__wrapped__
    monkeypatch.setattr(_choice, "_cpu_flags", lambda: {"avx2", "fma", "amx_bf16"})
    assert [why_not(-1, x) for x in _choice.DTYPES] == [None, None, "bfloat16 on a CPU with AMX"]
    monkeypatch.setattr(_choice, "_cpu_flags", lambda: {"asimd"})
    assert why_not(-1, torch.float32) == "a CPU without AVX2"
    monkeypatch.setattr(attnkit._C, "cuda_version", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: [(9, 0), (10, 0)][gpu])
    assert [why_not(gpu, torch.float16) for gpu in (0, 1)] == [None, "a GPU other than Hopper"]


def test_errors_are_pytorchs(device, install):
    q, k, v = draw(device)
    for args in (q, k[:, :2], v[:, :2]), (q, k.half(), v), (q, k[..., :8], v), (q[0, 0, 0], k, v):
        with pytest.raises(RuntimeError) as before:
            sdpa(*args)
        install()
        with pytest.raises(RuntimeError) as after:
            sdpa(*args)
        attnkit.uninstall()
        assert (after.type, str(after.value)) == (before.type, str(before.value))


def test_dropout_on_request(device, install):
    q, k, v = draw(device)
    install(dropout=True)
    kept = sdpa(q, k, torch.eye(9, 16, device=device).expand_as(v), dropout_p=0.5)[..., :9]
    assert attnkit.call_counts() == {"attnkit": 1}
    weights = (q @ k.mT / 4).softmax(-1)
    assert 0.35 < (kept != 0).float().mean() < 0.65
    assert_near(kept, 2 * weights * (kept != 0))


def test_other_derivatives(device, install):
    """PyTorch has them all where it takes its unfused back end, as with these keys and values."""
    q, k, v, bias = draw(device, [(4, 5, 16), (4, 9, 16), (4, 9, 7), (5, 9)])

    def penalty(q, k, bias):
        out = sdpa(q, k, k, bias) + sdpa(q[None], k[None], k[None, ..., :8], is_causal=True).mean()
        grads = torch.autograd.grad(out.sin().sum(), (q, k, bias), create_graph=True)
        return sum(x.square().sum() for x in grads)

    counts = {"attnkit": 2, "a second derivative": 2}
    assert_same(install, lambda: results(penalty, [q, k, bias]), counts, unfused=True)

    def tangent():
        with forward_ad.dual_level():
            return [forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q, q), k, v)).tangent]

    assert_same(install, tangent, {"forward-mode differentiation": 1})
    small = partial(sdpa, key=k[:1], value=v[:1])
    hessian = torch.func.hessian(lambda q: small(q).sin().sum())
    install()
    expected = hessian(q[:1, :1])
    assert "attnkit" not in attnkit.call_counts()
    for vectorize in False, True:
        found = torch.autograd.functional.hessian(
            lambda q: small(q).sin().sum(), q[:1, :1], vectorize=vectorize
        )
        assert_near(found, expected)
        jacobian = torch.autograd.functional.jacobian(small, q[:1, :1], vectorize=vectorize)
        assert_near(jacobian, torch.func.jacrev(small)(q[:1, :1]))


def test_modes_see_pytorchs_operators(device, install):
    tensors = draw(device, [shape[1:] for shape in USUAL])

    def flops():
        with FlopCounterMode(display=False) as counter:
            sdpa(*tensors)
        return [torch.tensor(float(counter.get_total_flops()))]

    assert_same(install, flops, {WATCHED: 1})


def test_checkpointing_and_threads(device, install):
    tensors = draw(device)
    attend = partial(checkpoint, sdpa, use_reentrant=False)
    assert_same(install, lambda: results(attend, tensors), {"attnkit": 1})
    install()
    thread = threading.Thread(target=sdpa, args=tensors)
    thread.start()
    thread.join()
    assert attnkit.call_counts() == {"attnkit": 1}
    attnkit.uninstall()
    sdpa(*tensors)
    assert attnkit.call_counts() == {"attnkit": 1}


def operators_run(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = function()
    return found, {event.name for event in profile.events()}


@pytest.mark.parametrize("masked", [False, True])
def test_compiled(device, install, masked):
    """The same function each time, so that a cache on disk could confuse them."""
    mask = torch.ones(5, 9, dtype=torch.bool, device=device).tril(3) if masked else None
    tensors, found = draw(device), []
    backend = "aot_eager" if masked else "inductor"  # a mask would need a kernel compiled
    for change in install, attnkit.uninstall:
        change()
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *x: sdpa(*x, mask), fullgraph=True, dynamic=masked, backend=backend
        )
        found.append(operators_run(partial(results, compiled, tensors)))
    (actual, ours), (expected, theirs) = found
    assert ours - theirs >= {"attnkit::attention", "attnkit::attention_backward"}
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_compiled_inference(device, install, context):
    tensors = draw(device)
    expected = sdpa(*tensors)
    install()
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: sdpa(*x), fullgraph=True)
    with context():
        compiled(*tensors)
        actual, names = operators_run(lambda: compiled(*tensors))
    assert "attnkit::attention" in names
    assert_near(actual, expected)


def test_dynamo_does_not_compile_the_hook(install):
    graphs, attend = [], torch.compiler.disable(lambda *x: sdpa(*x), recursive=False)
    install()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.compile(lambda *x: attend(*x), backend=lambda graph, _: graphs.append(graph) or graph)(
        *draw("cpu")
    )
    assert attnkit.call_counts() == {"attnkit": 1}
    assert not graphs
    assert not [x for x in torch._dynamo.utils.counters["graph_break"] if "attnkit" in x]


class Attend(nn.Module):
    def forward(self, q, k, v):
        return sdpa(q, k, v)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_does_not_need_attnkit(device, install, strict):
    def graphs():
        program = torch.export.export(Attend(), tuple(draw(device)), strict=strict)
        stages = program, program.run_decompositions({}), program.run_decompositions()
        return [[str(node.target) for node in stage.graph.nodes] for stage in stages]

    expected = graphs()
    install()
    assert graphs() == expected


def test_inference_mode_leaves_other_tensors_alone(install):
    rows = [torch.randn(2, length, 16) for length in (3, 5)]

    @torch.inference_mode()
    def attend():
        nested = torch.nested.nested_tensor(rows)
        assert sdpa(*draw("meta")).is_meta
        return sdpa(nested, nested, nested).unbind()

    assert_same(install, attend, {"another device": 1, WATCHED: 1})


def padding(device):
    return torch.arange(7, device=device) >= torch.tensor([[7], [1], [4]], device=device)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masks", ["", "padding", "pairs", "padding pairs"])
def test_multihead_attention(device, install, training, masks):
    layer = nn.MultiheadAttention(32, 2, batch_first=True, device=device).train(training)
    nn.init.normal_(layer.in_proj_bias)
    x, pairs = torch.randn(3, 7, 32, device=device), torch.ones(7, 7, device=device).triu(1).bool()
    options = {"key_padding_mask": padding(device)} if "padding" in masks else {}
    options |= {"attn_mask": pairs} if "pairs" in masks else {}
    with torch.set_grad_enabled(training):
        assert_same(
            install, lambda: layer(x, x, x, need_weights=False, **options)[:1], {"attnkit": 1}
        )
        counts = {} if training else {"need_weights": 1}
        assert_same(install, lambda: layer(x, x, x, **options), counts)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_transformer_encoder(device, install, nested, context):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=device)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()
    x = torch.randn(3, 7, 32, device=device)
    with context():
        assert_same(
            install, lambda: [model(x, src_key_padding_mask=padding(device))], {"attnkit": 2}
        )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
def test_varlen_attn(device, install, window, compiled):
    install()
    from torch.nn.attention.varlen import varlen_attn

    ends = [0, 3, 3, 12]
    offsets = torch.tensor(ends, device=device, dtype=torch.int32)
    attend = lambda *x: varlen_attn(*x, offsets, offsets, 9, 9, scale=0.3, window_size=window)  # noqa: E731
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    tensors = draw(device, [(12, 2, 16)] * 3, torch.float16 if device == "cuda" else torch.float32)
    actual = results(attend, tensors)
    assert attnkit.call_counts() == {"attnkit": 2}
    left, right = (side if side >= 0 else None for side in window)
    meant = partial(
        plain_packed,
        q_offsets=ends,
        k_offsets=ends,
        scale=0.3,
        window_left=left,
        window_right=right,
    )
    for a, b in zip(actual, results(meant, [x.double() for x in tensors]), strict=True):
        assert_near(a, b)


def test_varlen_attn_over_pages(device, install):
    from torch.nn.attention import varlen

    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("needs a later torch")
    install()
    q, k, v = draw(device, [(3, 4, 16), (4, 4, 2, 16), (4, 4, 2, 16)])
    integers = partial(torch.tensor, device=device, dtype=torch.int32)
    paged = {
        "seqused_k": integers([6, 3]),
        "block_table": integers([[2, 0], [3, 1]]),
        "enable_gqa": True,
    }
    args, out = (q, k, v, integers([0, 1, 3]), None, 2, 6), torch.empty_like(q)
    varlen.varlen_attn_out(out, *args, **paged)
    rows = [8, 9, 10, 11, 0, 1, 12, 13, 14]
    expected = plain_packed(q, k.flatten(0, 1)[rows], v.flatten(0, 1)[rows], [0, 1, 3], [0, 6, 9])
    assert_near(out, expected)
    assert_near(varlen.varlen_attn(*args, **paged), expected)


def test_install_imports_nothing_slow():
    program = """
import sys, attnkit, torch
attnkit.install()
assert not {"torch._dynamo", "triton", "torch.distributed.tensor"} & sys.modules.keys()
assert not torch.cuda.is_initialized()
from torch.nn.attention.varlen import varlen_attn
x, offsets = torch.ones(4, 1, 8), torch.tensor([0, 4])
varlen_attn(x, x, x, offsets, offsets, 4, 4)
print(attnkit.call_counts())
"""
    assert run(sys.executable, "-c", program) == "{'attnkit': 1}\n"
