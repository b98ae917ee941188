"""FlashAttention-3's functions, as it, vLLM and SGLang call them, and flash-attn 2's over pages."""

from functools import partial

import pytest
import torch

from attnkit import flash_attn
from attnkit import flash_attn_3 as fa3
from paged import LENGTHS, QUERIES, offsets, plain_paged, step
from reference import assert_matches, assert_near, inputs, plain, plain_packed
from test_decode import angles, integers, rotated

MEANT = {"scale": 0.1, "causal": True, "window_left": 3, "softcap": 5.0}
GIVEN = {"softmax_scale": 0.1, "causal": True, "window_size": (3, -1), "softcap": 5.0}
E4M3 = torch.float8_e4m3fn


def test_func_by_position(device):
    given = 0.1, True, None, None, None, None, (3, -1), 0, 5.0, 2, True, False, 8, True
    reference = partial(plain, **MEANT, return_lse=True)
    assert_matches(lambda *x: fa3.flash_attn_func(*x, *given), reference, inputs(device))


@pytest.mark.parametrize("grouped", [False, True])
def test_qkvpacked_func_by_position(device, grouped):
    given = 0.1, True, None, None, None, (3, -1), 0, 5.0, False, 4 if grouped else None

    def ours(*x):
        return fa3.flash_attn_qkvpacked_func(
            torch.cat(x, 2) if grouped else torch.stack(x, 2), *given
        )

    tensors = inputs(device, lq=7, lk=7, kv_heads=2 if grouped else 4)
    assert_matches(ours, partial(plain, **MEANT), tensors)


def test_func_with_chunks(device):
    q, k, v = inputs(device)
    keys = torch.arange(23, device=device)
    expected = plain(q, k, v, causal=True, mask=keys[4:, None] // 6 == keys // 6)
    assert_near(fa3.flash_attn_func(q, k, v, causal=True, attention_chunk=6), expected)


def test_varlen_func_by_position(device):
    bounds = offsets([5, 14], device), offsets([11, 12], device)
    given = *bounds, 14, 12, None, None, 0.1, True, None, None, None, None, (3, -1), 0, 5.0
    reference = partial(plain_packed, q_offsets=[0, 5, 19], k_offsets=[0, 11, 23], **MEANT)
    tensors = [x[0] for x in inputs(device)]
    assert_matches(lambda *x: fa3.flash_attn_varlen_func(*x, *given), reference, tensors)


def test_varlen_func_never_uses_the_rows_past_seqused(device):
    bounds = offsets([5, 14], device), offsets([11, 12], device)
    used = integers(device, 3, 14), integers(device, 11, 7)

    def ours(q, k, v):
        q, k, v = q.clone(), k.clone(), v.clone()
        q[3:5] = k[18:] = v[18:] = torch.nan
        return fa3.flash_attn_varlen_func(q, k, v, *bounds, 14, 12, *used, causal=True)

    def reference(q, k, v):
        out = plain_packed(torch.cat([q[:3], q[5:]]), k, v, [0, 3, 17], [0, 11, 18], causal=True)
        return torch.cat([out[:3], torch.zeros_like(out[:2]), out[3:]])

    assert_matches(ours, reference, [x[0] for x in inputs(device)])


def test_varlen_func_fills_out(device):
    q, k, v = (x[0] for x in inputs(device))
    bounds, out = (offsets([19], device), offsets([23], device)), torch.empty_like(q)
    result, lse = fa3.flash_attn_varlen_func(q, k, v, *bounds, out=out, return_softmax_lse=True)
    expected = plain(q[None], k[None], v[None], return_lse=True)
    assert result is out
    assert_near(out, expected[0][0])
    assert_near(lse, expected[1][0])
    with pytest.raises(ValueError, match="out has dtype"):
        fa3.flash_attn_varlen_func(q, k, v, *bounds, out=out.half())


@pytest.mark.parametrize("cache", [torch.bfloat16, E4M3])
def test_as_vllm_calls_it(device, cache):
    """It passes descales whatever the cache's dtype."""
    q, k, v, where = step(device, torch.bfloat16)
    k, v, out = k.to(cache), v.to(cache), torch.empty_like(q)
    scales, sinks = torch.rand(2, 2, device=device) + 0.5, torch.randn_like(q[0, :, 0])
    schedule = fa3.get_scheduler_metadata(4, 21, 40, 4, 2, 64, where["lengths"], page_size=8)
    result = fa3.flash_attn_varlen_func(
        q=q, k=k, v=v, out=out, cu_seqlens_q=where["q_offsets"], max_seqlen_q=21,
        seqused_k=where["lengths"], max_seqlen_k=40, alibi_slopes=None,
        block_table=where["page_table"], scheduler_metadata=schedule, fa_version=3, q_descale=None,
        k_descale=scales[0].expand(4, 2), v_descale=scales[1].expand(4, 2), dynamic_causal=None,
        num_splits=32, s_aux=sinks, mask_mod=None, aux_tensors=None, **GIVEN,
    )  # fmt: skip
    if cache == E4M3:
        k, v = k.double() * scales[0, :, None], v.double() * scales[1, :, None]
    assert result is out
    assert_near(out, plain_paged(q, k, v, **where, **MEANT, sinks=sinks))


def test_as_sglang_calls_it(device):
    q, k, v, where = step(device)
    sinks = torch.randn(4, device=device)
    out, lse, *rest = fa3.flash_attn_with_kvcache(
        q=q, k_cache=k, v_cache=v, page_table=where["page_table"], cache_seqlens=where["lengths"],
        cu_seqlens_q=where["q_offsets"], cu_seqlens_k_new=offsets(LENGTHS, device), max_seqlen_q=21,
        attention_chunk=None, return_softmax_lse=True, sinks=sinks, only_qv=False, ver=3, **GIVEN,
    )  # fmt: skip
    assert_near(out, plain_paged(q, k, v, **where, **MEANT, sinks=sinks))
    assert (lse.shape, rest) == ((4, sum(QUERIES)), [None, None])


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"attention_chunk": 16}])
def test_with_kvcache_by_position(device, options):
    q, k, v = inputs(device, batch=1, lq=3, lk=2)
    caches, table = (
        torch.randn(2, 3, 16, 2, 64, device=device),
        angles(torch.arange(17).to(device), 16),
    )
    expected = caches.double()
    length, row, first, start, q_bounds, k_bounds = (
        integers(device, *x) for x in [[9], [2], [3], [5], [0, 3], [0, 2]]
    )
    out = fa3.flash_attn_with_kvcache(
        q[0], *caches, k[0], v[0], None, table.cos().float(), table.sin().float(), length, row,
        first, None, q_bounds, k_bounds, 3, start, None, None, None, 0.3, **options,
    )  # fmt: skip
    expected[0, 2, 9:11], expected[1, 2, 9:11] = rotated(k, table[5:7], True), v
    turned = rotated(q, table[5 : 8 if options else 6], True)
    assert_near(
        out, plain(turned, *expected[:, 2:, 3:11], scale=0.3, causal="causal" in options)[0]
    )
    assert_near(caches, expected)


@pytest.mark.parametrize(("num_splits", "deterministic"), [(0, False), (1, True), (32, False)])
def test_one_split_asks_for_the_same_bits(monkeypatch, num_splits, deterministic):
    monkeypatch.setattr(fa3, "decode", lambda *_, **x: (x["deterministic"], x["free_sms"]))
    monkeypatch.setattr(fa3, "step", lambda *args: fa3.decode(**args[-1]))
    q, k, v, where = step("cpu")
    hints = {"num_splits": num_splits, "sm_margin": 8}
    pages = {"seqused_k": where["lengths"], "block_table": where["page_table"]}
    assert fa3.flash_attn_with_kvcache(q, k, v, **hints) == (deterministic, 8)
    assert fa3.flash_attn_varlen_func(q, k, v, where["q_offsets"], **pages, **hints) == (
        deterministic,
        8,
    )


@pytest.mark.parametrize("splits", [3, 70])
def test_combine(device, splits):
    outs, lses = (
        torch.randn(splits, 2, 5, 4, 64, device=device),
        torch.randn(splits, 2, 5, 4, device=device),
    )
    lses[1] = -torch.inf
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=torch.float16)
    assert out.dtype == torch.float16
    assert_near(out, (outs * lses.softmax(0)[..., None]).sum(0))
    assert_near(lse, lses.logsumexp(0))


def test_what_is_not_offered_is_named(device):
    q, k, v, where = step(device)
    paged = partial(
        fa3.flash_attn_varlen_func, q=q, k=k.to(E4M3), v=v.to(E4M3), cu_seqlens_q=where["q_offsets"]
    )
    paged = partial(paged, seqused_k=where["lengths"], block_table=where["page_table"])
    refused = {"q": q.to(E4M3), "cp_world_size": 2}
    refused |= {"output_scale": q, "mask_mod": max, "dropout_p": 0.1, "seqused_q": where["lengths"]}
    for name, value in {**refused, "k_descale": torch.ones(4, 2, device=device)}.items():
        with pytest.raises(NotImplementedError, match=f"^{name} "):
            paged(**{name: value})
    with pytest.raises(NotImplementedError, match=r"^attention_chunk "):
        fa3.flash_attn_varlen_func(q, q, q, *[where["q_offsets"]] * 2, attention_chunk=4)
    with pytest.raises(TypeError, match="casual"):
        paged(casual=True)
    with pytest.raises(ValueError, match="block_table or page_table"):
        paged(page_table=where["page_table"])


def test_flash_attn_2_over_pages(device):
    q, k, v, where = step(device)
    slopes, bounds = torch.rand(4, device=device), (where["q_offsets"], offsets(LENGTHS, device))
    given = 21, 40, 0.0, 0.1, True, (3, -1), 5.0, slopes, False, True, where["page_table"]
    out, lse, _ = flash_attn.flash_attn_varlen_func(q, k, v, *bounds, *given)
    assert_near(out, plain_paged(q, k, v, **where, **MEANT, alibi_slopes=slopes))
    assert lse.shape == (4, len(q))
