"""The drop-ins mean what the tools that they replace mean."""

from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import attnkit
from attnkit import flash_attn
from reference import assert_matches, assert_near, inputs, plain, plain_packed

USUAL = [(2, 4, 5, 16), (2, 4, 9, 16), (2, 4, 9, 16)]
SDPA_CASES = {
    "usual": (USUAL, {}),
    "causal_is_top_left": (USUAL, {"is_causal": True, "scale": 0.3}),
    "no_batch": ([(4, 5, 16), (4, 9, 16), (4, 9, 8)], {}),
    "no_heads": ([(5, 16), (9, 16), (9, 16)], {}),
    "five_axes": ([(2, 3, 4, 5, 16), (1, 3, 4, 9, 16), (4, 9, 16)], {}),
    "shared_keys": ([(2, 4, 5, 16), (1, 1, 9, 16), (2, 1, 9, 16)], {}),
    "shared_queries": ([(1, 1, 5, 16), (2, 4, 9, 16), (2, 1, 9, 16)], {}),
    "gqa": ([(2, 4, 5, 16), (2, 2, 9, 16), (2, 2, 9, 16)], {"enable_gqa": True}),
    "uneven_gqa": ([(2, 6, 5, 16), (2, 2, 9, 16), (2, 3, 9, 16)], {"enable_gqa": True}),
    "bias": ([*USUAL, (2, 1, 5, 9)], {}),
    "bias_five_axes": ([(2, 3, 4, 5, 16), (2, 3, 4, 9, 16), (2, 3, 4, 9, 16), (3, 1, 5, 9)], {}),
    "shared_bias_five_axes": ([(2, 3, 4, 5, 16), (9, 16), (9, 16), (1, 1, 4, 5, 9)], {}),
}


@pytest.mark.parametrize("name", SDPA_CASES)
def test_sdpa(device, name):
    shapes, options = SDPA_CASES[name]
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    ours = partial(attnkit.scaled_dot_product_attention, **options)
    assert_matches(ours, partial(torch_sdpa, **options), tensors)


def test_sdpa_masks(device):
    tensors = [torch.randn(shape, device=device) for shape in USUAL]
    every = torch.ones(5, 9, dtype=torch.bool, device=device)
    some = torch.rand(5, 9, device=device) < 0.7
    some[2] = False
    pairs = [(some, some), (causal_lower_right(5, 9), every.tril(4))]
    for given, meant in [*pairs, (causal_upper_left(5, 9), every.tril())]:
        ours = partial(attnkit.scaled_dot_product_attention, attn_mask=given)
        assert_matches(ours, partial(torch_sdpa, attn_mask=meant), tensors)


def test_sdpa_takes_nested_tensors(device):
    offsets = torch.tensor([0, 3, 7], device=device)

    def ours(*packed):
        nested = (torch.nested.nested_tensor_from_jagged(x, offsets) for x in packed)
        out = attnkit.scaled_dot_product_attention(*(x.transpose(1, 2) for x in nested))
        return out.transpose(1, 2).values()

    reference = partial(plain_packed, q_offsets=[0, 3, 7], k_offsets=[0, 3, 7])
    assert_matches(ours, reference, [x[0] for x in inputs(device, lq=7, lk=7, kv_heads=4)])


@pytest.mark.parametrize("compiled", [False, True])
def test_hard37_a_nested_result_pads_to_its_longest(device, compiled):
    rows = [torch.randn(length, 2, 64, device=device) for length in (5, 9, 2, 7)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    attend = attnkit.scaled_dot_product_attention
    if compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    padded = torch.nested.to_padded_tensor(attend(x, x, x).transpose(1, 2), 0.0)
    assert padded.shape == (4, 9, 2, 64)
    assert_near(padded[1:2], plain(*[rows[1][None]] * 3))


def test_sdpa_refuses_what_torch_does(device):
    q, k, v = (torch.randn(shape, device=device) for shape in USUAL)
    mask = torch.ones(5, 9, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="is_causal"):
        attnkit.scaled_dot_product_attention(q, k, v, mask.bool(), is_causal=True)
    with pytest.raises(ValueError, match="int64"):
        attnkit.scaled_dot_product_attention(q, k, v, mask)
    with pytest.raises(ValueError, match="enable_gqa"):
        attnkit.scaled_dot_product_attention(q, k[:, :2], v[:, :2])


def test_flash_attn_fwd(device):
    q, k, v = torch.randn(3, 2, 3, 131, 64, device=device, dtype=torch.float16)
    out = attnkit.flash_attn_fwd(q, k, v, 0.2)
    assert out.is_contiguous()
    assert_near(out, torch_sdpa(q.double(), k.double(), v.double(), is_causal=True, scale=0.2))


def stackings(packed, q, k, v):
    """Each flash-attn function, its tensors, and the way from those back to q, k and v."""
    prefix = "flash_attn_varlen" if packed else "flash_attn"
    forms = {
        "func": ([q, k, v], lambda *x: x),
        "kvpacked_func": ([q, torch.stack([k, v], -3)], lambda q, kv: (q, *kv.unbind(-3))),
        "qkvpacked_func": ([torch.stack([q, k, v], -3)], lambda qkv: qkv.unbind(-3)),
    }
    return [(getattr(flash_attn, f"{prefix}_{name}"), *form) for name, form in forms.items()]


@pytest.mark.parametrize("form", range(3))
@pytest.mark.parametrize("packed", [False, True])
def test_flash_attn_positional_arguments(device, packed, form):
    tensors = inputs(device, torch.bfloat16, lq=7, lk=7, kv_heads=4)
    slopes = torch.rand(4, device=device)
    meant = {"scale": 0.1, "causal": True, "window_left": 3, "softcap": 5.0, "alibi_slopes": slopes}
    given, reference = [0.0, 0.1, True, (3, -1), 5.0, slopes, True], partial(plain, **meant)
    if packed:
        tensors = [x[0] for x in tensors]
        offsets = torch.tensor([0, 2, 7], dtype=torch.int32, device=device)
        sides = 1 if form == 2 else 2
        given = [offsets] * sides + [3] * sides + given  # a maximum that is too low does no harm
        reference = partial(plain_packed, q_offsets=[0, 2, 7], k_offsets=[0, 2, 7], **meant)
    function, stacked, unstack = stackings(packed, *tensors)[form]
    assert_matches(lambda *x: function(*x, *given), lambda *x: reference(*unstack(*x)), stacked)


def test_flash_attn_is_bottom_right_and_returns_lse(device):
    tensors = inputs(device, torch.float16, lq=5, lk=2)
    out, lse, _ = flash_attn.flash_attn_func(*tensors, causal=True, return_attn_probs=True)
    expected = plain(*(x.double() for x in tensors), causal=True, return_lse=True)
    assert_near(out, expected[0])
    assert_near(lse, expected[1], out.dtype)


def test_flash_attn_options_not_offered(device):
    q, k, v = inputs(device)
    with pytest.raises(NotImplementedError, match="S_dmask"):
        flash_attn.flash_attn_func(q, k, v, 0.1, return_attn_probs=True)
