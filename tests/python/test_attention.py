"""attnkit.attention: each argument reaches the C interface, and each error comes back."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch

import attnkit
from reference import assert_matches, assert_near, inputs, plain, plain_packed, results

OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "top_left": {"causal": True, "top_left": True},
    "diagonal": {"causal": True, "diagonal": torch.tensor([-2, 7])},
    "window": {"window_left": 5, "window_right": 2},
    "zero_window": {"window_left": 0},
    "key_range": {"key_begin": torch.tensor([3, 0]), "key_end": torch.tensor([23, 11])},
    "mask": {"mask": torch.arange(19 * 23).view(19, 23) % 3 > 0},
    "scoring": {"scale": 0.2, "softcap": 3.0},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0])},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, dtype, name):
    options = {key: x.to(device) if torch.is_tensor(x) else x for key, x in OPTIONS[name].items()}
    attend = partial(attnkit.attention, **options)
    tensors = inputs(device, dtype)
    assert_matches(
        partial(attend, return_lse=True), partial(plain, **options, return_lse=True), tensors
    )
    assert torch.equal(attend(*tensors), attend(*tensors, return_lse=True)[0])


def test_an_unknown_option_raises():
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        attnkit.attention(*torch.ones(3, 1, 2, 1, 8), casual=True)


@pytest.mark.parametrize("shape", [(2, 4, 19, 23), (4, 1, 23), (19, 23)], ids=str)
def test_bias_and_sinks_have_gradients(device, shape):
    tensors = [*inputs(device), torch.randn(shape, device=device), torch.randn(4, device=device)]

    def call(attend, q, k, v, bias, sinks):
        return attend(q, k, v, bias=bias, sinks=sinks, causal=True, return_lse=True)

    assert_matches(partial(call, attnkit.attention), partial(call, plain), tensors)


def test_gradient_through_lse_alone(device):
    def call(attend, q, k):
        return attend(q, k, k, return_lse=True)[1]

    assert_matches(partial(call, attnkit.attention), partial(call, plain), inputs(device)[:2])


def test_value_head_size_may_differ(device):
    q, k, v = inputs(device, torch.float16)
    assert_matches(attnkit.attention, plain, [q, k, v[..., :40]])


@pytest.mark.parametrize("integer", [torch.int32, torch.int64], ids=str)
def test_offsets(device, integer):
    q_offsets, k_offsets = [0, 3, 7], [0, 5, 11]
    as_tensor = partial(torch.tensor, device=device, dtype=integer)
    assert_matches(
        partial(attnkit.attention, q_offsets=as_tensor(q_offsets), k_offsets=as_tensor(k_offsets)),
        partial(plain_packed, q_offsets=q_offsets, k_offsets=k_offsets),
        [x[0] for x in inputs(device, torch.bfloat16, lq=7, lk=11)],
    )


def heads_first(attend):
    return lambda *xs: attend(*(x.transpose(-3, -2) for x in xs)).transpose(-3, -2)


def test_heads_first(device):
    swapped = partial(attnkit.attention, heads_first=True)
    assert_matches(heads_first(swapped), plain, inputs(device))
    q, k, v = (x.transpose(1, 2).contiguous() for x in inputs(device))
    out, lse = swapped(q, k, v[..., :40], return_lse=True)
    expected = plain(*(x.transpose(1, 2) for x in (q, k, v[..., :40])), return_lse=True)
    assert_near(out.transpose(1, 2), expected[0])
    assert_near(lse, expected[1])
    offsets = torch.tensor([0, 3, 7], device=device)
    assert_matches(
        heads_first(partial(swapped, q_offsets=offsets, k_offsets=offsets)),
        partial(plain_packed, q_offsets=[0, 3, 7], k_offsets=[0, 3, 7]),
        [x[0] for x in inputs(device, lq=7, lk=7)],
    )


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_direct_calls_lay_out_as_the_operator_does(device, order):
    q, k, v = inputs(device)
    back = [order.index(axis) for axis in range(4)]
    dense = q.permute(order).contiguous().permute(back)
    gapped = torch.cat([q, q], 2).permute(order).contiguous().permute(back)[:, :, :4]
    for x in dense, gapped, dense[:1].expand_as(q), dense[:, :, :1].expand_as(q):
        for values in v, v[..., :40]:
            direct = attnkit.attention(x, k, values)
            expected = attnkit.attention(x, k, values, return_lse=True)[0]
            assert direct.stride() == expected.stride()
            assert torch.equal(direct, expected)


def test_empty_axes(device):
    assert attnkit.attention(*inputs(device, batch=0)).shape == (0, 19, 4, 64)
    out, grad_q, grad_k, _ = results(attnkit.attention, inputs(device, lk=0))
    assert not out.any()
    assert not grad_q.any()
    assert grad_k.shape == (2, 0, 2, 64)


def test_lazy_tensors(device):
    q, k, v = inputs(device)
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert_near(attnkit.attention(q, k, negated), plain(q, k, -v))
    zeros = torch._efficientzerotensor(q.shape, device=device)
    assert_near(attnkit.attention(zeros, k, v), plain(0 * q, k, v))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_row_at_the_finite_minimum(device, dtype):
    q, k, v = (x.requires_grad_() for x in inputs(device, dtype, kv_heads=4))
    bias = torch.zeros(19, 23, device=device, dtype=dtype)
    bias[5] = torch.finfo(dtype).min
    out = attnkit.attention(q, k, v, bias=bias)
    assert_near(out[:, 5], v.double().mean(1))
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, k, v)))
    assert_matches(
        lambda *x: attnkit.attention(*x, bias=bias)[:, 6:],
        lambda *x: plain(*x, bias=bias)[:, 6:],
        [q, k, v],
    )


def test_dropout(device):
    q, k, _ = inputs(device, lk=64)
    identity = torch.eye(64, device=device)[None, :, None].expand_as(k)  # out shows the weights
    attend = partial(attnkit.attention, dropout=0.25)

    def seeded(*tensors):
        torch.manual_seed(7)
        return attend(*tensors)

    kept = seeded(q, k, identity) != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(attend(q, k, identity) != 0, kept)

    def expected(q, k, v):
        weights = plain(q, k, identity.double()) * kept / 0.75
        return torch.einsum("bihj,bjhd->bihd", weights, v.repeat_interleave(2, 2))

    assert_matches(seeded, expected, [q, k, torch.randn_like(k)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v: (q, k, v.bfloat16()), ValueError, "v has dtype bfloat16"),
        (lambda q, k, v: (q.double(), k, v), ValueError, "has dtype torch.float64"),
        (lambda q, k, v: (q, k, v[:, 1:]), ValueError, "v has shape"),
        (lambda q, k, v: (q[:, :, 1:], k, v), ValueError, "3 heads"),
        (lambda q, k, v: (q[0, 0], k, v), ValueError, "must have 4 axes"),
        (lambda q, k, v: (q, k), ValueError, "kv has shape"),
        (lambda q, k, v: (q, None, v), ValueError, "k is required"),
        (lambda q, k, v: (q, k, v.repeat(1, 1, 1, 9)), NotImplementedError, "head size 576"),
    ],
)
def test_bad_tensors(device, change, error, message):
    with pytest.raises(error, match=message):
        attnkit.attention(*change(*inputs(device, kv_heads=2, lk=23)))


def test_bad_options(device):
    q, k, v = inputs(device)
    with pytest.raises(ValueError, match="window_left is -1"):
        attnkit.attention(q, k, v, window_left=-1)
    with pytest.raises(ValueError, match="dropout is 2"):
        attnkit.attention(q, k, v, dropout=2.0)
    with pytest.raises(RuntimeError, match="key_end"):
        attnkit.attention(q, k, v, key_end=[1, 2])
    slopes = torch.ones(4, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        attnkit.attention(q, k, v, alibi_slopes=slopes).sum().backward()


def test_bad_values_raise_by_the_next_call(device):
    q, k, v = inputs(device)

    def two_calls():
        attnkit.attention(q, k, v, key_end=torch.tensor([5, 99], device=device)).cpu()
        attnkit.attention(q, k, v)

    with pytest.raises(ValueError, match="key_end"):
        two_calls()
    assert_near(attnkit.attention(q, k, v), plain(q, k, v))


def test_new_threads(device):
    tensors = inputs(device, torch.bfloat16)
    with ThreadPoolExecutor(3) as pool:
        calls = list(
            pool.map(lambda _: (attnkit.attention(*tensors), attnkit.last_kernel()), range(6))
        )
    for out, kernel in calls:
        assert torch.equal(out, attnkit.attention(*tensors))
        assert kernel == attnkit.last_kernel() != ""


def test_openmp_runtime_is_torchs():
    libraries = set(re.findall(r"\S*libgomp\S*", Path("/proc/self/maps").read_text()))
    assert {Path(x).parent for x in libraries} == {Path(torch.__file__).resolve().parent / "lib"}
