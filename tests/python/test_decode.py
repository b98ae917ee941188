"""`decode` and its two drop-ins. The kernels' accuracy and layouts are tested in C."""

import pytest
import torch

import attnkit
from attnkit.flash_attn import flash_attn_with_kvcache
from attnkit.ft_attention import single_query_attention
from reference import assert_near, inputs, plain


def angles(positions, size, base=10000.0):
    rates = base ** -(torch.arange(0, size, 2, device=positions.device).double() / size)
    return positions[..., None] * rates


def rotated(x, angle, interleaved=False):
    """x is (B, L, H, D), and the angles broadcast to (B, L, R / 2)."""
    x, size = x.double(), 2 * angle.shape[-1]
    a, b = (x[..., 0:size:2], x[..., 1:size:2]) if interleaved else x[..., :size].chunk(2, -1)
    cos, sin = angle.cos()[..., None, :], angle.sin()[..., None, :]
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), x[..., size:]], -1)


def integers(device, *values):
    return torch.tensor(values, device=device, dtype=torch.int32)


def ft_caches(q, kv_heads, slots):
    samples, size, width = len(q), q.shape[-1], 16 // q.itemsize
    k_cache = q.new_full((samples, kv_heads, size // width, slots, width), torch.nan)
    return k_cache, q.new_full((samples, kv_heads, slots, size), torch.nan)


def test_prefill_then_steps_equal_causal_attention(device):
    q, k, v = inputs(device, lq=80, lk=80)
    caches = torch.full((2, 41, 4, 2, 64), torch.nan, device=device)
    table = torch.randperm(41, device=device)[:40].view(2, 20)
    options = {"causal": True, "window_left": 50, "softcap": 3.0, "scale": 0.2}
    options |= {"sinks": torch.randn(4, device=device), "return_lse": True}
    rotary = {"rotary_size": 32, "rotary_base": 500.0}
    parts = [
        attnkit.decode(q[:, a:b], *caches, k[:, a:b], v[:, a:b], lengths=a, page_table=table,
                       **rotary, **options)
        for a, b in [(0, 70), (70, 71), (71, 79), (79, 80)]
    ]  # fmt: skip
    angle = angles(torch.arange(80, device=device), 32, 500.0)
    out, lse = plain(rotated(q, angle), rotated(k, angle), v.double(), **options)
    assert_near(torch.cat([part[0] for part in parts], 1), out)
    assert_near(torch.cat([part[1] for part in parts], 2), lse)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("neox", [True, False])
def test_single_query_attention_past_the_wrap(device, dtype, neox):
    q, k, v = inputs(device, dtype, lq=12, lk=12, size=32)
    caches = ft_caches(q, 2, 5)
    outs = [
        single_query_attention(q[:, t], k[:, t], v[:, t], *caches, None, None, None, None, t, 6,
                               100.0, neox)
        for t in range(12)
    ]  # fmt: skip
    angle = angles(torch.arange(12, device=device), 6, 100.0)
    q, k = rotated(q, angle, not neox), rotated(k, angle, not neox)
    assert_near(torch.stack(outs, 1), plain(q, k, v.double(), causal=True, window_left=4))
    assert_near(caches[0][:, :, :, 11 % 5].flatten(2), k[:, 11])
    assert outs[0].is_contiguous()


def test_hard31_rotary_size_and_base_of_0(device):
    """As flash-attn's MHA module calls it."""
    q, k, v = (x[:, 0] for x in inputs(device, kv_heads=4))
    k_cache, v_cache = (x.zero_() for x in ft_caches(q, 4, 8))
    single_query_attention(q, k, v, k_cache, v_cache, None, None, None, None, 3, 0, 0.0)
    assert torch.equal(k_cache[:, :, :, 3].flatten(2), k)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_single_query_attention_tables_lengths_and_heads(device, shape):
    q, k, v = (x[:, 0] for x in inputs(device, kv_heads=4))
    k_cache, v_cache = (x.zero_() for x in ft_caches(q, 4, 8))
    angle = torch.randn(shape, device=device)
    lengths, heads = integers(device, 0, 3), integers(device, 2)
    out = single_query_attention(
        q, k, v, k_cache, v_cache, lengths, angle.cos(), angle.sin(), heads, 0
    )  # the timestep is too small, and does not matter
    assert_near(k_cache[1, 2, :, 3].flatten(), rotated(k[:, None], angle[..., None, :])[1, 0, 2])
    assert_near(out[0, 2], v[0, 2])
    assert not out[:, [0, 1, 3]].any()
    assert not v_cache[:, [0, 1, 3]].any()


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (4, 1)}])
def test_flash_attn_with_kvcache(device, options):
    q, k, v = inputs(device, lq=3, lk=2)
    caches = torch.randn(2, 3, 16, 2, 64, device=device)
    lengths, rows, padding = (integers(device, *x) for x in [(9, 14), (2, 0), (3, 0)])
    slopes, table = torch.rand(4, device=device), angles(torch.arange(17, device=device), 16)
    expected = caches.double()
    out, lse = flash_attn_with_kvcache(
        q, *caches, k, v, table.cos().float(), table.sin().float(), lengths, rows, padding,
        softmax_scale=0.3, softcap=5.0, alibi_slopes=slopes, return_softmax_lse=True, **options,
    )  # fmt: skip
    left, right = options.get("window_size", (None, None))
    for b, (n, row, first) in enumerate(zip(lengths, rows, padding, strict=True)):
        expected[0, row, n : n + 2] = rotated(k[b, None], table[n : n + 2], True)
        expected[1, row, n : n + 2] = v[b]
        own_q = rotated(q[b, None], table[n : n + (3 if options else 1)], True)
        want = plain(
            own_q, *expected[:, row, None, first : n + 2], scale=0.3, softcap=5.0,
            alibi_slopes=slopes, causal="causal" in options, window_left=left, window_right=right,
            return_lse=True,
        )  # fmt: skip
        assert_near(out[b, None], want[0])
        assert_near(lse[b, None], want[1])
    assert_near(caches, expected)


def test_flash_attn_with_kvcache_reads_whole_pages(device):
    q, k, v = inputs(device, lq=1, lk=24)
    table = torch.arange(6, device=device).flip(0).view(2, 3)
    pages = [x.view(6, 8, 2, 64).flip(0) for x in (k, v)]
    assert_near(flash_attn_with_kvcache(q, *pages, block_table=table), plain(q, k, v))


def test_a_full_cache_is_an_error(device):
    q, k, v = inputs(device, lq=1, lk=1)
    caches = torch.zeros(2, 2, 16, 2, 64, device=device)

    def overfill():
        out = attnkit.decode(q, *caches, k, v, lengths=integers(device, 3, 16))
        assert out[1].isnan().all()  # on a GPU this waits, and the next call raises
        attnkit.decode(q, *caches)

    with pytest.raises(ValueError, match=r"sample 1.*must fit"):
        overfill()
    assert not caches[:, 1].any()


def test_autograd_sees_the_write(device):
    q, k, v = inputs(device, lq=1, lk=1)
    caches = torch.zeros(2, 2, 4, 2, 64, device=device)
    saved_caches = (caches * torch.ones((), device=device, requires_grad=True)).sum()
    attnkit.decode(q, *caches, k, v, lengths=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_caches.backward()
    with pytest.raises(NotImplementedError, match="no derivative"):
        attnkit.decode(q.requires_grad_(), *caches).sum().backward()


def two_flash_steps(q, k, v, caches, lengths):
    first = flash_attn_with_kvcache(q[:, :1], *caches, k[:, :1], v[:, :1], cache_seqlens=lengths)
    return flash_attn_with_kvcache(first, *caches, k[:, 1:], v[:, 1:], cache_seqlens=lengths + 1)


def two_ft_steps(q, k, v, caches, lengths):
    out = q[:, 0]
    for t in range(2):
        out = single_query_attention(out, k[:, t], v[:, t], *caches, lengths + t, None, None, None,
                                     4, 64)  # fmt: skip
    return out


@pytest.mark.parametrize("steps", [two_flash_steps, two_ft_steps])
def test_hard19_compiled_steps_write_the_cache(device, steps):
    q, k, v = inputs(device, lq=2, lk=2)
    like = ft_caches(q, 2, 8) if steps is two_ft_steps else inputs(device, lk=8)[1:]
    eager = [torch.randn_like(x) for x in like]
    compiled, lengths = [x.clone() for x in eager], integers(device, 3, 3)
    out = torch.compile(steps, fullgraph=True, backend="aot_eager")(q, k, v, compiled, lengths)
    assert torch.equal(out, steps(q, k, v, eager, lengths))
    assert all(map(torch.equal, compiled, eager))


def test_schema(device):
    q, k, v = inputs(device, lq=1, lk=1)
    caches = [torch.randn(2, 4, 2, 64, device=device) for _ in range(2)]
    options = [2, False, 8, None, False, False, True, None, None, None, 0.0, False]
    torch.library.opcheck(torch.ops.attnkit.decode, (q, *caches, k, v, *[None] * 9, *options))


def test_a_graph_follows_the_lengths(gpu):
    q, k, v = inputs(gpu, torch.bfloat16, lq=1, lk=1)
    caches = torch.randn(2, 2, 3000, 2, 64, device=gpu, dtype=torch.bfloat16)
    lengths, graph = integers(gpu, 0, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attnkit.decode(q, *caches, k, v, lengths=lengths)
    for length in (5, 2999):
        lengths.fill_(length)
        graph.replay()
        assert torch.equal(caches[0, :, length], k[:, 0])
        assert_near(out, plain(q.double(), *caches[:, :, : length + 1].double()))


def test_attention_with_one_query_reaches_the_decode_kernels(device):
    q, k, v = inputs(device, lq=1, lk=700)
    options = {"key_begin": integers(device, 0, 90), "sinks": torch.randn(4, device=device)}
    options |= {"mask": torch.rand(2, 1, 1, 700, device=device) < 0.9, "softcap": 4.0}
    assert_near(attnkit.attention(q, k, v, **options), plain(q, k, v, **options))
    assert "decode" in attnkit.last_kernel()
