"""8-bit caches, against torch's own conversions. The kernels' accuracy is tested in C."""

import pytest
import torch

import attnkit
from attnkit.flash_attn import flash_attn_with_kvcache
from reference import assert_near, inputs, plain

E4M3 = torch.float8_e4m3fn
LARGEST = {E4M3: 448, torch.int8: 127}
SHAPES = {"tensor": (), "one": (1,), "head": (2,), "slot": (2, 24, 2)}

each_format = pytest.mark.parametrize("dtype", list(LARGEST), ids=["e4m3", "int8"])
each_pair = pytest.mark.parametrize(
    "kinds",
    [("tensor", "head"), ("one", "slot"), ("slot", "tensor"), ("slot", "slot")],
    ids="-".join,
)


def new_caches(dtype, device="cpu"):
    """NaN in e4m3."""
    return [
        torch.full((2, 24, 2, 64), -1, dtype=torch.int8, device=device).view(dtype) for _ in "kv"
    ]


def new_scale(kind, dtype):
    if kind == "slot":
        return torch.full(SHAPES[kind], torch.nan)
    return (2 + torch.rand(SHAPES[kind])) / LARGEST[dtype]


def converted(x, dtype):
    x = x.clamp(-LARGEST[dtype], LARGEST[dtype])
    return (x.round() if dtype == torch.int8 else x).to(dtype)


def same_bits(a, b):
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def two_steps(q, k, v, k_cache, v_cache, k_scale, v_scale):
    options = {"causal": True, "k_scale": k_scale, "v_scale": v_scale}
    outs = [
        attnkit.decode(q[:, a:b], k_cache, v_cache, k[:, a:b], v[:, a:b], lengths=a, **options)
        for a, b in [(0, 19), (19, 20)]
    ]
    return tuple(outs)


@each_format
@each_pair
@pytest.mark.parametrize("token_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_steps_store_what_torch_would(dtype, kinds, token_dtype):
    q, *tokens = inputs("cpu", token_dtype, lq=20, lk=20)
    caches, scales = new_caches(dtype), [new_scale(kind, dtype) for kind in kinds]
    out = torch.cat(two_steps(q, *tokens, *caches, *scales), 1)
    stored = []
    for x, cache, scale in zip(tokens, caches, scales, strict=True):
        used = scale[:, :20] if scale.dim() == 3 else scale
        if scale.dim() == 3:
            assert torch.equal(used, x.float().abs().amax(-1) / LARGEST[dtype])
            assert scale[:, 20:].isnan().all()
        assert same_bits(cache[:, :20], converted(x.float() / used[..., None], dtype))
        assert (cache[:, 20:].view(torch.int8) == -1).all()
        stored.append(cache[:, :20].double() * used[..., None])
    assert out.dtype == token_dtype
    assert_near(out, plain(q.double(), *stored, causal=True))


@pytest.mark.parametrize("token_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_as_e4m3(token_dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(token_dtype).view(1, 1024, 1, 64)
    caches = torch.empty(2, *x.shape, dtype=E4M3)
    attnkit.decode(x[:, :0], *caches, x, x, lengths=0)
    expected = converted(x.float(), E4M3).float().expand_as(caches)
    torch.testing.assert_close(caches.float(), expected, rtol=0, atol=0, equal_nan=True)


@each_format
@pytest.mark.parametrize("queries", [1, 17])
def test_every_code_reads_as_in_torch(dtype, queries):
    v = torch.arange(256, dtype=torch.uint8).view(dtype).view(1, 1, 1, 256)
    k, one = torch.zeros(v.shape, dtype=dtype), torch.ones(())
    out = attnkit.decode(torch.ones(1, queries, 1, 256), k, v, k_scale=one, v_scale=one)
    torch.testing.assert_close(out, v.float().expand_as(out), rtol=0, atol=0, equal_nan=True)


@each_format
@each_pair
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_hard19_compiled_steps_write_caches_and_scales(dtype, kinds, backend):
    torch.compiler.reset()
    tokens = inputs("cpu", lq=20, lk=20)
    eager = [*new_caches(dtype), *(new_scale(kind, dtype) for kind in kinds)]
    compiled = [x.clone() for x in eager]
    outs = torch.compile(two_steps, fullgraph=True, backend=backend)(*tokens, *compiled)
    assert all(map(torch.equal, outs, two_steps(*tokens, *eager)))
    assert all(map(same_bits, compiled, eager))


@pytest.mark.parametrize("v_kind", ["shared", "slot"])
def test_compiled_steps_only_read_fixed_scales(v_kind):
    torch.compiler.reset()
    tokens, fixed = inputs("cpu", lq=20, lk=20), torch.tensor(0.01)
    k_scale = fixed.expand(2)
    scales = k_scale, k_scale if v_kind == "shared" else new_scale("slot", E4M3)
    compiled = torch.compile(two_steps, fullgraph=True, backend="aot_eager")
    for value in (0.01, 0.03):
        version = fixed.fill_(value)._version
        outs = compiled(*tokens, *new_caches(E4M3), *scales)
        assert all(map(torch.equal, outs, two_steps(*tokens, *new_caches(E4M3), *scales)))
        assert fixed._version == version


def test_schema():
    q, k, v = inputs("cpu", lq=1, lk=1)
    options = [2, False, 8, None, False, False, True, None, None, None, 0.0, False]
    args = q, *new_caches(torch.int8), k, v, *[None] * 9, *options
    for op, kind in [("decode", "head"), ("decode_writing_scales", "slot")]:
        scales = [torch.rand(SHAPES[kind]) for _ in "kv"]
        torch.library.opcheck(getattr(torch.ops.attnkit, op), (*args, *scales))


@pytest.mark.parametrize("return_lse", [False, True])
def test_autograd_sees_only_written_scales(return_lse):
    q, k, v = inputs("cpu", lq=1, lk=1)
    caches, scales = new_caches(E4M3), {"k_scale": torch.ones(2), "v_scale": torch.ones(2, 24, 2)}
    attnkit.decode(q, *caches, lengths=0, return_lse=return_lse, **scales)
    assert [x._version for x in scales.values()] == [0, 0]
    attnkit.decode(q, *caches, k, v, lengths=0, return_lse=return_lse, **scales)
    assert [x._version > 0 for x in scales.values()] == [False, True]


def test_autocast_leaves_caches_and_scales():
    tokens = inputs("cpu", lq=20, lk=20)
    scales = [new_scale(kind, E4M3) for kind in ("head", "slot")]
    with torch.autocast("cpu", torch.bfloat16):
        outs = two_steps(*tokens, *new_caches(E4M3), *scales)
    expected = two_steps(*(x.bfloat16() for x in tokens), *new_caches(E4M3), *scales)
    assert all(map(torch.equal, outs, expected))


def test_errors():
    (q, k, v), one = inputs("cpu", lq=1, lk=1), torch.ones(())
    e4m3, int8 = new_caches(E4M3), new_caches(torch.int8)
    for caches, scales, words in [
        (int8, {"k_scale": one}, "v_scale is required"),
        ((k, v), {"k_scale": one}, "k_scale is given"),
        ((e4m3[0], int8[1]), {}, "k_cache has dtype"),
        (new_caches(torch.float8_e5m2), {}, "k_cache has dtype"),
        (new_caches(torch.uint8), {}, "k_cache has dtype"),
        (e4m3, {"k_scale": one.bfloat16()}, "k_scale has dtype"),
        (e4m3, {"v_scale": one - 1}, "v_scale is 0"),
        (e4m3, {"v_scale": one.expand(2, 24, 2)}, "v_scale is an output"),
    ]:
        with pytest.raises(ValueError, match=f"^{words}"):
            attnkit.decode(q, *caches, k, v, lengths=0, **scales)
    with pytest.raises(ValueError, match=r"^v has inf"):
        attnkit.decode(q, *int8, k, v.abs() / 0, lengths=0, k_scale=one, v_scale=one)
    with pytest.raises(TypeError, match="k_scale is a"):
        attnkit.decode(q, *e4m3, k_scale=0.5)
    assert all((x.view(torch.int8) == -1).all() for x in (*e4m3, *int8))


@each_format
@pytest.mark.parametrize("function", [attnkit.attention, flash_attn_with_kvcache])
def test_other_functions_refuse(dtype, function):
    with pytest.raises(ValueError, match=r"^k(_cache)? has dtype"):
        function(inputs("cpu")[0], *new_caches(dtype))


def test_a_gpu_refuses_float32_queries(gpu):
    with pytest.raises(NotImplementedError, match="needs 16-bit queries"):
        attnkit.decode(inputs(gpu)[0], *new_caches(E4M3, gpu))
