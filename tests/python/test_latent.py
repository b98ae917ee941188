"""Latent and top-k sparse attention: in `decode`, and in the drop-ins."""

from math import inf

import pytest
import torch
import transformers
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

import attnkit
from attnkit import flash_attn_3 as fa3
from attnkit import flash_mla
from paged import plain_paged, step
from reference import assert_near, plain
from test_decode import integers

E4M3 = torch.float8_e4m3fn
NO_PLAN = flash_mla.get_mla_metadata(None, 16, 1)


def parts(rows):
    """The rotary columns, and the latent."""
    return rows[..., 512:], rows[..., :512]


def latent_step(device, dtype=torch.float32, width=576):
    """Two queries for each of three samples, a cache of pages of 16, and a table."""
    q = torch.randn(3, 2, 4, width, device=device, dtype=dtype)
    cache = torch.randn(9, 16, 1, width, device=device, dtype=dtype)
    return q, cache, torch.randperm(9, device=device).view(3, 3).int()


def plain_seen(q, rows, seen, **options):
    """`seen` is (B, Lq, rows). As in FlashMLA, a query without keys has lse +inf."""
    rows = rows.double().flatten(0, -3)[None].expand(len(q), -1, -1, -1)
    out, lse = plain(
        q.double(), rows, rows[..., :512], mask=seen[:, None], return_lse=True, **options
    )
    return out, lse.nan_to_num(neginf=inf)


def seen_through(table, lengths):
    """By two causal queries."""
    positions = torch.full((3, 144), 99, device=table.device)
    slots = table.long()[:, :, None] * 16 + torch.arange(16, device=table.device)
    positions.scatter_(1, slots.flatten(1), torch.arange(48, device=table.device).expand(3, -1))
    return positions[:, None] < (lengths[:, None] + integers(table.device, -1, 0))[..., None]


def draw_lists(device, counts=(20, 20, 20)):
    """20 of the 144 slots for each query, with gaps; and which of them count."""
    lists = torch.rand(3, 2, 144, device=device).argsort()[..., :20].int()
    lists[..., 3::7] = lists[2, 1] = -1
    counted = torch.arange(20, device=device) < integers(device, *counts)[:, None, None]
    used = lists.where(counted, -1)
    return lists, (used[..., None] == torch.arange(144, device=device)).any(2)


def assert_both_near(results, expected):
    (out, lse), empty = results, expected[1] == inf
    assert_near(out, expected[0])
    assert torch.equal(lse == inf, empty)
    assert_near(lse[~empty], expected[1][~empty], out.dtype)


@torch.no_grad()
def test_decode_equals_the_expanded_attention_of_deepseek_v3(device):
    config = transformers.DeepseekV3Config(
        hidden_size=64, num_attention_heads=4, num_key_value_heads=4, q_lora_rank=None,
        attn_implementation="eager",
    )  # fmt: skip
    layer, x = deepseek.DeepseekV3Attention(config, 0).to(device), torch.randn(2, 24, 64) * 4
    x, positions = x.to(device), torch.arange(24, device=device)
    angles = deepseek.DeepseekV3RotaryEmbedding(config).to(device)(x, positions[None])
    expected, _ = layer(x, angles, torch.zeros(24, 24, device=device).fill_(-inf).triu(1))

    to_keys, to_values = layer.kv_b_proj.weight.view(4, 256, 512).chunk(2, 1)
    cache = torch.full((6, 8, 1, 576), torch.nan, device=device)
    table, outs = torch.randperm(6, device=device).view(2, 3), []
    for begin, end in (0, 19), (19, 20), (20, 24):  # a prompt, a step and a draft
        unrotated, q = layer.q_proj(x[:, begin:end]).unflatten(2, (4, 192)).split([128, 64], 3)
        k, v = parts(layer.kv_a_proj_with_mqa(x[:, begin:end])[:, :, None])
        out = attnkit.decode(
            q, *parts(cache), k, layer.kv_a_layernorm(v), lengths=begin, page_table=table,
            qv=torch.einsum("blhn,hnc->blhc", unrotated, to_keys), rotary_size=64,
            rotary_interleaved=True, causal=True, scale=layer.scaling,
        )  # fmt: skip
        outs.append(torch.einsum("blhc,hvc->blhv", out, to_values).flatten(2))
    assert_near(layer.o_proj(torch.cat(outs, 1)), expected)


def test_key_slots_under_autocast(device):
    (q, cache, _), (lists, seen) = latent_step(device, torch.bfloat16), draw_lists(device)
    rotary, qv = parts(q.float())
    with torch.autocast(device, torch.bfloat16):
        out = attnkit.decode(rotary, *parts(cache), qv=qv, key_slots=lists)
    assert out.dtype == torch.bfloat16
    assert_near(out, plain_seen(q, cache, seen)[0])


# ---- FlashAttention-3 ----


def test_qv_in_each_function(device):
    q, k, v, where = step(device)
    qv = torch.randn_like(q)
    joined, starts = (torch.cat([q, qv], -1), torch.cat([k, v], -1), v), where["q_offsets"]
    expected = plain_paged(*joined, **where)
    pages = {"page_table": where["page_table"], "cu_seqlens_q": starts}
    out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=where["lengths"], **pages)
    assert_near(out, expected)
    pages["seqused_k"] = where["lengths"]
    assert_near(fa3.flash_attn_varlen_func(q, k, v, qv=qv, **pages), expected)
    by_vllm = plain_paged(*joined, **where, scale=64**-0.5)
    assert_near(fa3.flash_attn_varlen_func(q, k, v, q_v=qv, **pages), by_vllm)
    dense = fa3.flash_attn_func(q[None], k[:1], v[:1], qv=qv[None])
    assert_near(dense, plain(joined[0][None], joined[1][:1], v[:1]))
    with pytest.raises(NotImplementedError, match=r"^qv needs a table"):
        fa3.flash_attn_varlen_func(q, q, q, starts, starts, qv=qv)


def test_only_qv(device):
    qv, k, v, where = step(device, torch.bfloat16)
    v, scale = v.to(E4M3), torch.tensor([0.5, 2], device=device)
    values = v.double() * scale[:, None]
    expected = plain_paged(qv, values, values, **where)
    given = {"page_table": where["page_table"], "cu_seqlens_q": where["q_offsets"]}
    given |= {"qv": qv, "only_qv": True, "v_descale": scale.expand(4, 2)}
    out = fa3.flash_attn_with_kvcache(None, None, v, cache_seqlens=where["lengths"], **given)
    assert_near(out, expected)
    unread = qv * torch.nan, k * torch.nan
    out = fa3.flash_attn_varlen_func(*unread, v, seqused_k=where["lengths"], **given)
    assert_near(out, expected)
    with pytest.raises(NotImplementedError, match=r"^only_qv "):
        fa3.flash_attn_with_kvcache(None, None, v, qv, qv, **given)
    with pytest.raises(ValueError, match="only_qv needs qv"):
        fa3.flash_attn_with_kvcache(qv, k, v, only_qv=True)
    with pytest.raises(ValueError, match="None only with only_qv"):
        fa3.flash_attn_with_kvcache(None, None, v, qv=qv)


# ---- FlashMLA ----


@pytest.mark.parametrize("width", [576, 512])
def test_with_kvcache_by_position(device, width):
    (q, cache, table), lengths = latent_step(device, torch.bfloat16, width), (48, 1, 20)
    lengths, out = integers(device, *lengths), torch.empty_like(q[..., :512])
    given = *NO_PLAN, None, True, False, None, None, None, None, None, None, out, True
    results = flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *given)
    assert results[0] is out
    assert_both_near(results, plain_seen(q, cache, seen_through(table, lengths)))


def test_with_kvcache_fp8(device):
    (q, cache, table), lengths = latent_step(device), integers(device, 48, 0, 20)
    q, cache, scales = q.to(E4M3), cache.to(E4M3), torch.tensor([[0.3], [1.5]], device=device)
    plan = flash_mla.get_mla_metadata_dense_fp8(lengths, 8, 1)
    results = flash_mla.flash_mla_with_kvcache_fp8(
        q, cache, table, lengths, 512, *plan, 0.1, True, *scales
    )
    values = q.double() * scales[0], cache.double() * scales[1]
    assert results[0].dtype == torch.bfloat16
    assert_both_near(results, plain_seen(*values, seen_through(table, lengths), scale=0.1))


def test_indices_with_a_sink_and_a_second_cache(device):
    (q, cache, _), (_, extra, _) = (latent_step(device, torch.bfloat16) for _ in range(2))
    counts, sink = ((20, 0, 9), (5, 13, 20)), torch.tensor([3, -inf, inf, 0], device=device)
    (lists, seen), (extra_lists, extra_seen) = (draw_lists(device, x) for x in counts)
    results = flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, *NO_PLAN, 0.1, False, False, lists, sink, extra, extra_lists,
        *(integers(device, *x) for x in counts),
    )  # fmt: skip
    both = torch.cat([cache, extra]), torch.cat([seen, extra_seen], 2)
    out, _ = plain_seen(q, *both, scale=0.1, sinks=sink.clamp(max=1e4).double())
    assert_both_near(results, (out, plain_seen(q, *both, scale=0.1)[1]))


def test_sparse_fwd(device):
    (q, cache, _), (lists, seen) = (
        latent_step(device, torch.bfloat16),
        draw_lists(device, (9, 20, 20)),
    )
    lists[..., 3] = 144  # past the end, and so skipped too
    counts, sink = integers(device, 9, 9, 20, 20, 20, 20), torch.randn(4, device=device)
    filled = q.new_empty(6, 4, 512)
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(
        q.flatten(0, 1), cache.flatten(0, 1), lists.view(6, 1, 20), 0.1, 512, sink, counts, filled
    )
    assert out is filled
    assert largest is None
    expected = plain_seen(q, cache, seen, scale=0.1, sinks=sink.double())[0].flatten(0, 1)
    assert_both_near(
        (out, lse), (expected, plain_seen(q, cache, seen, scale=0.1)[1].mT.flatten(0, 1))
    )


def test_what_flash_mla_refuses():
    (q, cache, table), (lists, _) = latent_step("cpu", torch.bfloat16), draw_lists("cpu")
    dense = {"block_table": table, "cache_seqlens": table[:, 0], "head_dim_v": 512}
    dense |= {"q": q, "k_cache": cache, "tile_scheduler_metadata": NO_PLAN[0]}
    packed, sparse = torch.zeros(9, 16, 1, 656, dtype=torch.uint8), {"indices": lists}
    second = {"extra_k_cache": packed[..., :288], "extra_indices_in_kvcache": lists}
    for error, words, change in [
        (NotImplementedError, "^k_cache .* 656 bytes", {"k_cache": packed, "is_fp8_kvcache": True}),
        (NotImplementedError, "^extra_k_cache .* 288 bytes", sparse | second),
        (ValueError, "k_cache has 512 columns", {"k_cache": cache[..., :512]}),
        (ValueError, "values have 600 columns", {"head_dim_v": 600}),
        (ValueError, "required without indices", {"block_table": None}),
        (ValueError, "need indices", {"topk_length": table[:, 0]}),
        (ValueError, "needs both", sparse | {"extra_k_cache": cache}),
        (ValueError, "excludes causal", sparse | {"causal": True}),
        (ValueError, "attn_sink has shape", sparse | {"attn_sink": torch.zeros(1)}),
    ]:
        with pytest.raises(error, match=words):
            flash_mla.flash_mla_with_kvcache(**dense | change)
