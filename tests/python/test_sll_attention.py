"""The three fused operators, against their formulas in float64 and against FBGEMM."""

from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

from attnkit.sll import _attention as sll
from reference import assert_matches, assert_near, results

LENGTHS = [5, 0, 70, 1, 33, 0]
ROWS, SAMPLES, COLUMNS = sum(LENGTHS), len(LENGTHS), 9
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def windows(limit):
    for start, end in pairwise(accumulate(LENGTHS, initial=0)):
        yield slice(start, min(end, start + limit))


def plain_self_attention(q, k, v, limit, use_mask=False):
    out = torch.zeros_like(v)
    for rows in windows(limit):
        weights = (q[..., rows, :] @ k[..., rows, :].mT).softmax(-1)
        out[..., rows, :] = (weights.triu() if use_mask else weights) @ v[..., rows, :] / limit
    return out


def plain_dense(q, k, v, bias, limit):
    scores = [q[r] @ k[b] + bias[b, : r.stop - r.start] for b, r in enumerate(windows(limit))]
    return torch.stack([s.softmax(0).T @ v[r] for s, r in zip(scores, windows(limit), strict=True)])


def normal(device, dtype, *shapes):
    return [torch.randn(shape, device=device, dtype=dtype) / 2 for shape in shapes]


def on_offsets(function, device, limit, **options):
    offsets = torch.tensor([*accumulate(LENGTHS, initial=0)], device=device)
    return partial(function, offsets=offsets, max_seq_len=limit, allow_tf32=False, **options)


def dense_inputs(device, dtype, size, limit):
    shapes = (ROWS, size), (SAMPLES, size, COLUMNS), (ROWS, size), (SAMPLES, limit, COLUMNS)
    return normal(device, dtype, *shapes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "limit"), [(8, 70), (25, 40), (64, 200)])
class TestFormulas:
    @pytest.mark.parametrize("use_mask", [False, True])
    def test_basic(self, device, dtype, size, limit, use_mask):
        assert_matches(
            on_offsets(sll.jagged_flash_attention_basic, device, limit, use_mask=use_mask),
            partial(plain_self_attention, limit=limit, use_mask=use_mask),
            normal(device, dtype, *[(ROWS, size)] * 3),
        )

    def test_multi_head(self, device, dtype, size, limit):
        q, k, v = normal(device, dtype, (ROWS, 3, size), (ROWS, 3, size), (3, ROWS, size))
        assert_matches(
            on_offsets(sll.multi_head_jagged_flash_attention, device, limit),
            partial(plain_self_attention, limit=limit),
            [q.transpose(0, 1), k.transpose(0, 1), v],
        )

    def test_dense(self, device, dtype, size, limit):
        ours = on_offsets(sll.jagged_dense_flash_attention, device, limit)
        inputs = dense_inputs(device, dtype, size, limit)
        assert_matches(ours, partial(plain_dense, limit=limit), inputs)
        assert ours(*inputs).is_contiguous()


def test_no_values(device):
    empty = torch.empty(0, 8, device=device)
    offsets = torch.zeros(3, dtype=torch.int32, device=device)
    assert sll.jagged_flash_attention_basic(empty, empty, empty, offsets, 0).shape == (0, 8)
    k, bias = normal(device, torch.float32, (2, 8, 5), (2, 4, 5))
    out = sll.jagged_dense_flash_attention(empty, k, empty, bias, offsets, 4)
    assert torch.equal(out, torch.zeros(2, 5, 8, device=device))


def test_wrong_rank():
    x = torch.zeros(4, 2, 8)
    with pytest.raises(ValueError, match=r"q_weights has shape \(4, 2, 8\), but must have 2 axes"):
        sll.jagged_flash_attention_basic(x, x, x, torch.tensor([0, 4]), 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("jagged_flash_attention_basic", {"use_mask": False}),
        ("jagged_flash_attention_basic", {"use_mask": True}),
        ("multi_head_jagged_flash_attention", {}),
        ("jagged_dense_flash_attention", {}),
    ],
)
def test_matches_fbgemm(device, name, options):
    on_cpu, heads = device == "cpu", (2,) if "multi_head" in name else ()
    if on_cpu and heads:
        pytest.skip("FBGEMM has this operator only for GPUs")
    fbgemm = pytest.importorskip(f"fbgemm_gpu.sll.{'cpu' if on_cpu else 'triton'}")
    limit = max(LENGTHS) if on_cpu else 40  # its CPU operators truncate wrongly
    offsets = torch.tensor([*accumulate(LENGTHS, initial=0)], device=device)
    inputs = normal(device, torch.float32, *[(*heads, ROWS, 32)] * 3)
    if "dense" in name:
        inputs = dense_inputs(device, torch.float32, 32, limit)

    def run(function):
        return results(lambda *x: function(*x, offsets, limit, *options.values(), False), inputs)

    theirs = run(getattr(fbgemm, f"cpu_{name}" if on_cpu else name))
    for ours, expected in zip(run(getattr(sll, name)), theirs, strict=True):
        assert_near(ours, expected)


@pytest.mark.parametrize("use_mask", [False, True])
def test_70000_strided_sequences(device, use_mask):
    count, size = 70_000, 16
    q, k, v = (
        x.mT.contiguous().mT for x in normal(device, torch.float32, *[(2 * count, size)] * 3)
    )
    offsets = torch.arange(0, 2 * count + 1, 2, device=device)

    def plain(q, k, v):
        weights = (q.view(count, 2, size) @ k.view(count, 2, size).mT).softmax(-1)
        return ((weights.triu() if use_mask else weights) @ v.view(count, 2, size)).view(
            -1, size
        ) / 2

    fused = partial(
        sll.jagged_flash_attention_basic,
        offsets=offsets,
        max_seq_len=2,
        use_mask=use_mask,
        allow_tf32=False,
    )
    assert_matches(fused, plain, [q, k, v])


def test_70000_dense_samples(device):
    count, size, columns = 70_000, 8, 3
    shapes = (size, 2 * count), (count, columns, size), (size, 2 * count), (count, columns, 2)
    offsets = torch.arange(0, 2 * count + 1, 2, device=device)

    def plain(q, k, v, bias):
        return (q.view(count, 2, size) @ k + bias).softmax(1).mT @ v.view(count, 2, size)

    fused = partial(
        sll.jagged_dense_flash_attention, offsets=offsets, max_seq_len=2, allow_tf32=False
    )
    assert_matches(fused, plain, [x.mT for x in normal(device, torch.float32, *shapes)])
