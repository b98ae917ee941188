"""Attention in parts: merge, and the backward with merged results."""

import math

import pytest
import torch

import attnkit
from reference import assert_matches, assert_near, inputs, plain

KEYS = [slice(0, 0), slice(0, 9), slice(9, 10), slice(10, None)]


def in_parts(q, k, v):
    return attnkit.merge(*(attnkit.attention(q, k[:, x], v[:, x], return_lse=True) for x in KEYS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_merge_equals_the_whole(device, dtype):
    assert_matches(in_parts, lambda *x: plain(*x, return_lse=True), inputs(device, dtype))
    assert_matches(lambda *x: in_parts(*x)[0], plain, inputs(device, dtype))


def test_all_parts_empty(device):
    out = torch.full((5, 2, 8), math.nan, device=device)
    lse = torch.full((2, 5), -math.inf, device=device)
    merged_out, merged_lse = attnkit.merge((out, lse), (out, -lse))
    assert torch.equal(merged_out, torch.zeros_like(out))
    assert torch.equal(merged_lse, lse)


def test_bad_parts(device):
    out, lse = attnkit.attention(*inputs(device), return_lse=True)
    with pytest.raises(ValueError, match="at least one"):
        attnkit.merge()
    with pytest.raises(ValueError, match="shape"):
        attnkit.merge((out, lse), (out[:, 1:], lse))
    with pytest.raises(NotImplementedError, match="33 parts"):
        attnkit.merge(*[(out, lse)] * 33)


def test_backward_with_merged_results(device):
    q, k, v = inputs(device)
    out, lse = in_parts(q, k, v)
    grad_out, grad_lse = torch.randn_like(out), torch.randn_like(lse)
    shares = [
        attnkit.attention_backward(grad_out, q, k[:, x], v[:, x], out, lse, grad_lse=grad_lse)
        for x in KEYS
    ]
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(plain(*leaves, return_lse=True), leaves, (grad_out, grad_lse))
    assert_near(sum(share[0] for share in shares), expected[0])
    for i in (1, 2):
        assert_near(torch.cat([share[i] for share in shares], 1), expected[i])
    with pytest.raises(TypeError, match="is_causal"):
        attnkit.attention_backward(grad_out, q, k, v, out, lse, is_causal=True)
    with pytest.raises(ValueError, match="dropout_seed"):
        attnkit.attention_backward(grad_out, q, k, v, out, lse, dropout=0.1)
