"""A bias by distance means the matrix that its table expands to."""

from functools import partial

import pytest
import torch

import attnkit
from reference import assert_matches, assert_near, inputs, plain, results


def distances(lq, lk, device):
    return torch.arange(lk, device=device) - torch.arange(lq, device=device)[:, None]


def by_table(q, k, v, table, **options):
    return attnkit.attention(q, k, v, bias=table, bias_by_distance=True, **options)


def by_matrix(q, k, v, table, **options):
    lq, lk = q.shape[1], k.shape[1]
    return plain(q, k, v, bias=table[..., distances(lq, lk, q.device) + lq - 1], **options)


def case(device, dtype=torch.float32, leading=(4,), lq=19, lk=23):
    table = torch.randn(*leading, lq + lk - 1, device=device, dtype=dtype)
    return [*inputs(device, dtype, lq=lq, lk=lk), table]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("leading", [(), (4,), (2, 1), (2, 4)], ids=str)
def test_shapes(device, dtype, leading):
    tensors = case(device, dtype, leading)
    assert_matches(partial(by_table, return_lse=True), partial(by_matrix, return_lse=True), tensors)
    assert torch.equal(by_table(*tensors), by_table(*tensors, return_lse=True)[0])


@pytest.mark.parametrize(("lq", "lk"), [(1, 23), (70, 23), (23, 70)])
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"causal": True, "top_left": True}, {"window_left": 5, "softcap": 3.0}],
    ids=["causal", "top_left", "window_softcap"],
)
def test_alignment_does_not_move_the_table(device, options, lq, lk):
    tensors = case(device, lq=lq, lk=lk)
    assert_matches(
        partial(by_table, **options, return_lse=True),
        partial(by_matrix, **options, return_lse=True),
        tensors,
    )


def test_strided_float32_table(device):
    q, k, v, table = case(device, torch.float16)
    columns = table.float().repeat(2, 1).T.contiguous()
    assert_matches(
        lambda q, k, v, x: by_table(q, k, v, x.T[::2]),
        lambda q, k, v, x: by_matrix(q, k, v, x.T[::2]),
        [q, k, v, columns],
    )


def t5_buckets(distance):
    """T5's encoder has 16 buckets each way: 8 exact, then logarithmic up to a distance of 128."""
    size = distance.abs()
    far = 8 + (2 * (size.clamp(min=8) / 8).log2()).long()
    return 16 * (distance > 0) + torch.where(size < 8, size, far.clamp(max=15))


# The second is large enough for a GPU's variants that take only a bias.
@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 150), (torch.bfloat16, 450)])
def test_t5_buckets_get_their_gradient(device, dtype, length):
    def ours(q, k, v, weight):
        buckets = t5_buckets(torch.arange(1 - length, length, device=device))
        return by_table(q, k, v, weight[buckets].T.to(dtype))

    def expected(q, k, v, weight):
        buckets = t5_buckets(distances(length, length, device))
        return plain(q, k, v, bias=weight[buckets].permute(2, 0, 1))

    # In float32, so that PyTorch does not sum a bucket's entries in 16 bits.
    weight = torch.randn(32, 4, device=device, dtype=dtype).float()
    assert_matches(ours, expected, [*inputs(device, dtype, lq=length, lk=length), weight])


# The second is large enough for a GPU to expand the table.
@pytest.mark.parametrize(
    ("dtype", "height", "width"), [(torch.float32, 5, 7), (torch.bfloat16, 20, 23)]
)
def test_swin_table(device, dtype, height, width):
    def ours(q, k, v, weight):
        return by_table(q, k, v, weight.T.flip(1).to(dtype), bias_grid_width=width)

    def expected(q, k, v, weight):
        y, x = torch.cartesian_prod(torch.arange(height), torch.arange(width)).T.to(device)
        index = (y[:, None] - y + height - 1) * (2 * width - 1) + x[:, None] - x + width - 1
        return plain(q, k, v, bias=weight[index].permute(2, 0, 1))

    weight = torch.randn((2 * height - 1) * (2 * width - 1), 4, device=device, dtype=dtype).float()
    tensors = inputs(device, dtype, lq=height * width, lk=height * width)
    assert_matches(ours, expected, [*tensors, weight])


def test_packed_samples_share_the_middle_entry(device):
    offsets, room = torch.tensor([0, 3, 12], device=device), 20

    def expected(q, k, v, table):
        outs = [
            by_matrix(q[None, a:b], k[None, a:b], v[None, a:b], table[:, room - (b - a) :])[0]
            for a, b in [(0, 3), (3, 12)]
        ]
        return torch.cat(outs)

    tensors = [x[0] for x in inputs(device, lq=12, lk=12)]
    table = torch.randn(4, 2 * room - 1, device=device)
    assert_matches(
        partial(by_table, q_offsets=offsets, k_offsets=offsets), expected, [*tensors, table]
    )


def test_backward_without_autograd(device):
    q, k, v, table = tensors = case(device)
    out, lse = by_table(*tensors, return_lse=True)
    grad_out = torch.randn_like(out)
    grads = attnkit.attention_backward(
        grad_out, q, k, v, out, lse, bias=table, bias_by_distance=True
    )
    leaves = [x.double().requires_grad_() for x in tensors]
    expected = torch.autograd.grad(by_matrix(*leaves), leaves, grad_out.double())
    for a, b in zip(grads[:4], expected, strict=True):
        assert_near(a, b)


def test_compile_with_dynamic_shapes(device):
    attend = partial(by_table, deterministic=True)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for (lq, lk), stance in [((19, 23), "default"), ((33, 40), "fail_on_recompile")]:
        tensors = case(device, lq=lq, lk=lk)
        with torch.compiler.set_stance(stance):
            actual = results(compiled, tensors)
        assert all(map(torch.equal, actual, results(attend, tensors)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: None, "bias_by_distance is set without a bias"),
        (lambda table: table[:, 1:], "bias has 40 entries"),
        (lambda table: table.repeat(1, 2), "bias has 82 entries"),
        (lambda table: table[1:], r"bias has shape \(3, 41\)"),
        (lambda table: table[None, :, None], r"bias has shape \(1, 4, 1, 41\)"),
        (lambda table: table.half(), "bias has dtype float16"),
    ],
)
def test_bad_tables(device, change, message):
    q, k, v, table = case(device)
    with pytest.raises(ValueError, match=message):
        by_table(q, k, v, change(table))
