"""Heads over 256, at sizes and values that the C tests' reference is too slow or too rough for."""

from functools import partial

import pytest
import torch

import attnkit
from reference import assert_matches, inputs, plain


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [320, 512])
def test_keys_of_several_sections(gpu, size, causal):
    tensors = inputs(gpu, torch.bfloat16, 1, 11_000, 13_000, heads=2, kv_heads=1, size=size)
    options = {"causal": causal, "key_begin": torch.tensor([77], device=gpu)}
    assert_matches(partial(attnkit.attention, **options), partial(plain, **options), tensors)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("options", [{}, {"deterministic": True}])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_huge_scores_from_every_column_have_weights_that_sum_to_one(device, dtype, options, sign):
    q, k, v = inputs(device, dtype, 1, 200, 300, heads=1, kv_heads=1, size=512)
    q, k = sign * 100 * (1 + q.abs()), 100 * (1 + k.abs())
    out = attnkit.attention(q, k, v.requires_grad_(), **options)
    (grad_v,) = torch.autograd.grad(out, v, torch.ones_like(out))
    assert float(grad_v[..., 0].double().sum()) == pytest.approx(200, rel=0.01)
