"""What attnkit.jagged adds to the sll operators, and nested tensors in attention."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.nn.utils.rnn import pad_sequence

import attnkit
from attnkit import jagged, sll
from reference import assert_matches, plain_packed, results

LENGTHS, BOUNDS = [3, 0, 9, 1], [0, 3, 3, 12, 13]


@pytest.fixture
def offsets(device):
    return torch.tensor(BOUNDS, device=device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_offsets_from_lengths(device, dtype):
    lengths = torch.tensor(LENGTHS, device=device, dtype=dtype)
    offsets = jagged.offsets_from_lengths(lengths)
    assert (offsets.dtype, offsets.tolist()) == (dtype, BOUNDS)
    assert jagged.offsets_from_lengths(lengths, lengths).tolist() == [0, 9, 9, 90, 91]
    assert jagged.offsets_from_lengths(lengths[:0]).tolist() == [0]


@pytest.mark.parametrize("trailing", [(), (5,), (2, 4)])
def test_pad_and_unpad(device, offsets, trailing):
    def plain_pad(x):
        return pad_sequence(x.split(LENGTHS), batch_first=True, padding_value=-2)[:, :6]

    def plain_unpad(x):
        beyond = x.new_zeros(3, *trailing)
        return torch.cat([x[0, :3], x[2], beyond, x[3, :1]])

    values = torch.randn(13, *trailing, device=device)
    assert_matches(lambda x: jagged.pad(x, offsets, 6, -2), plain_pad, [values])
    for total in (None, 13):
        assert_matches(lambda x: jagged.unpad(x, offsets, total), plain_unpad, [plain_pad(values)])  # noqa: B023
    ids = torch.randint(1 << 62, values.shape, device=device)
    assert torch.equal(jagged.pad(ids, offsets, 6, -2), plain_pad(ids))


def test_gradient_of_add_outside_the_sequences(device, offsets):
    """FBGEMM's operator hands the gradient on as it is."""
    x, grad = torch.randn(2, 15, 8, device=device)
    dense = torch.randn(4, 6, 8, device=device)
    inputs = x.requires_grad_(), dense.requires_grad_()
    own = torch.autograd.grad(jagged.add(x, dense, offsets), inputs, grad)
    handed = torch.autograd.grad(
        sll.jagged_dense_elementwise_add(x, offsets, dense, 6), inputs, grad
    )
    assert torch.equal(own[0], torch.cat([grad[:13], torch.zeros_like(grad[13:])]))
    assert torch.equal(handed[0], grad)
    assert torch.equal(own[1], jagged.pad(grad, offsets, 6))
    assert torch.equal(handed[1], own[1])


def test_dots_of_unequal_sides(device, offsets):
    widths = [2, 5, 4, 0]
    n, m = (torch.tensor(x, device=device) for x in (LENGTHS, widths))
    y_offsets, block_offsets = jagged.offsets_from_lengths(m), jagged.offsets_from_lengths(n, m)

    def plain(x, y):
        pairs = zip(x.split(LENGTHS), y.split(widths), strict=True)
        return torch.cat([(a @ b.T).flatten() for a, b in pairs])

    function = partial(
        jagged.dots, offsets=offsets, block_offsets=block_offsets, y_offsets=y_offsets
    )
    assert_matches(function, plain, [torch.randn(rows, 8, device=device) for rows in (13, 11)])


def unfused_attention(q, k, v, offsets, blocks):
    scores = jagged.dots(q, k, offsets, blocks, total=91)
    return jagged.block_bmm(jagged.block_softmax(scores, blocks), v, offsets, blocks)


@pytest.mark.parametrize("compiled", [False, True])
def test_blocks_make_attention(device, offsets, compiled):
    def plain(*qkv):
        return plain_packed(*(x[:, None] for x in qkv), BOUNDS, BOUNDS, scale=1)[:, 0]

    function = torch.compile(unfused_attention, fullgraph=True) if compiled else unfused_attention
    blocks = jagged.offsets_from_lengths(offsets.diff(), offsets.diff())
    qkv = list(torch.randn(3, 13, 8, device=device))
    assert_matches(partial(function, offsets=offsets, blocks=blocks), plain, qkv)


def test_autocast_lowers_products(device, offsets):
    x, dense = torch.randn(13, 8, device=device), torch.randn(4, 8, 2, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        out, grad_x, grad_dense = results(lambda *xs: jagged.bmm(*xs, offsets), [x, dense])
    assert (out.dtype, grad_x.dtype, grad_dense.dtype) == (dense.dtype, x.dtype, dense.dtype)


@pytest.mark.parametrize("bounds", [[0, 5, 3, 13], [-1, 3, 5, 13], [0, 3, 5, 14]])
def test_bad_offsets(device, bounds):
    x = torch.randn(13, 8, device=device)

    def call_twice():
        jagged.softmax(x, torch.tensor(bounds, device=device)).cpu()
        jagged.softmax(x, torch.tensor(BOUNDS, device=device))

    with pytest.raises(ValueError, match="must not be negative, decrease or pass the end"):
        call_twice()


def test_bad_arguments(device, offsets):
    x = torch.randn(13, 8, device=device)
    for call, words in [
        (lambda: jagged.bmm(x, x.new_zeros(4, 7, 2), offsets), "n x 8 times 7 x 2"),
        (lambda: jagged.bmm(x, x.new_zeros(3, 8, 2), offsets), r"shape \(3, 8, 2\)"),
        (lambda: jagged.add(x, x.new_zeros(4, 9, 7), offsets), "dense has shape"),
        (lambda: jagged.pad(x, offsets, -1), "length is -1"),
        (lambda: jagged.pad(x, offsets[:0], 1), "offsets have shape"),
        (lambda: jagged.softmax(x, offsets, max_length=-1), "max_length is -1"),
        (lambda: jagged.softmax(x.double(), offsets), "float64"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    out, _ = jagged.prepend(x[:4], x.clone().requires_grad_(), offsets)
    with pytest.raises(NotImplementedError, match="no gradient"):
        out.sum().backward()


def test_graph_replay_reads_new_offsets(gpu):
    x, offsets = torch.randn(13, 8, device=gpu), torch.tensor(BOUNDS, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = jagged.softmax(x, offsets)
    offsets.copy_(torch.tensor(bounds := [0, 1, 6, 6, 13]))
    graph.replay()
    torch.testing.assert_close(out, torch.cat([x[a:b].softmax(0) for a, b in pairwise(bounds)]))


@pytest.mark.parametrize("stacked", [False, True])
def test_attention_takes_nested_tensors(device, offsets, stacked):
    def nested(qkv):
        x = nested_tensor_from_jagged(qkv, offsets)
        parts = [x] if stacked else [nested_tensor_from_jagged(y, offsets) for y in qkv.unbind(1)]
        out = attnkit.attention(*parts, causal=True)
        assert out.shape[:2] == x.shape[:2]
        return out.values()

    def plain(qkv):
        return plain_packed(*qkv.unbind(1), BOUNDS, BOUNDS, causal=True)

    assert_matches(nested, plain, [torch.randn(13, 3, 2, 64, device=device)])


def test_attention_refuses_other_nested_tensors(device, offsets):
    values = torch.randn(13, 2, 64, device=device)
    x = nested_tensor_from_jagged(values, offsets)
    with pytest.raises(NotImplementedError, match="along axis 1"):
        attnkit.attention(x.transpose(1, 2), x, x)
    with pytest.raises(NotImplementedError, match="without holes"):
        attnkit.attention(nested_tensor_from_jagged(values, offsets, offsets.diff()), x, x)
    with pytest.raises(ValueError, match="nested alike"):
        attnkit.attention(x, x, nested_tensor_from_jagged(values, offsets.clone()))
    with pytest.raises(ValueError, match="other offsets"):
        attnkit.attention(x, x, x, q_offsets=offsets)


@pytest.mark.parametrize("pad", [jagged.pad, jagged.block_pad])
def test_hard37_an_integer_fill_is_exact_or_refused(device, pad):
    values, offsets = torch.tensor([7], device=device), torch.tensor([0, 1], device=device)
    for fill in 2**53, 2**53 + 2, -(2**63):
        assert pad(values, offsets, 2, fill).flatten()[-1].item() == fill
    for fill in 2**53 + 1, 2**63 - 1:
        with pytest.raises(ValueError, match=f"fill is {fill}"):
            pad(values, offsets, 2, fill)
