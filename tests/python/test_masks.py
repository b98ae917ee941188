"""Prepared masks: each source, with the other options and with the rest of PyTorch."""

import io
import re
import sys
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit import PreparedMask
from programs import ROOT, run
from reference import assert_matches, assert_near, inputs, plain, plain_packed, results

LQ, LK = 200, 333


def random_pairs(device, *leading, lq=LQ, lk=LK):
    """With hidden, whole and partial cells, and rows that see nothing."""
    chances = torch.randint(3, (*leading, -(-lq // 64), -(-lk // 64))) / 2
    pairs = torch.rand(*leading, lq, lk) < spread(chances, 64, 64, lq, lk)
    pairs[..., 3, :] = False
    return pairs.to(device)


def spread(blocks, down, across, lq=LQ, lk=LK):
    return blocks.repeat_interleave(down, -2).repeat_interleave(across, -1)[..., :lq, :lk]


def assert_means(mask, pairs, dtype=torch.float32, **options):
    assert_matches(
        partial(attnkit.attention, mask=mask, return_lse=True, **options),
        partial(plain, mask=pairs, return_lse=True, **options),
        inputs(pairs.device, dtype, lq=mask.shape[2], lk=mask.shape[3]),
    )


def attend(q, k, v, mask):
    return attnkit.attention(q, k, v, mask=mask)


def case(device, lq=LQ, lk=LK):
    pairs = random_pairs(device, 2, 1, lq=lq, lk=lk)
    return inputs(device, lq=lq, lk=lk), PreparedMask.from_tensor(pairs), pairs


# ---- Sources ----


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("leading", [(), (4,), (2, 1), (2, 4)])
def test_from_tensor(device, leading, dtype):
    pairs = random_pairs(device, *leading)
    mask = PreparedMask.from_tensor(pairs)
    assert mask.shape == (*(1, 1, *leading)[-2:], LQ, LK)
    assert_means(mask, pairs, dtype)


def test_from_views(device):
    transposed = random_pairs(device, lq=LK, lk=LQ).T
    assert_means(PreparedMask.from_tensor(transposed), transposed)
    keys = (torch.rand(2, 1, 1, LK, device=device) > 0.3).expand(2, 4, LQ, LK)
    mask = PreparedMask.from_tensor(keys)
    assert mask.shape == (2, 1, LQ, LK)
    assert_means(mask, keys)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("capacity", [None, 1000])
def test_from_intervals(device, dtype, capacity):
    begin = torch.randint(-50, LK, (2, 1, LQ, 3), dtype=dtype, device=device)
    end = torch.randint(LK + 50, (4, LQ, 3), dtype=dtype, device=device)
    j = torch.arange(LK, device=device)
    pairs = ((begin[..., None] <= j) & (j < end[..., None])).any(3)
    assert_means(PreparedMask.from_intervals(begin, end, LK, capacity=capacity), pairs)


@pytest.mark.parametrize("size", [(64, 64), (128, 64), (16, 100)])
def test_from_blocks(device, size):
    blocks = torch.rand(4, -(-LQ // size[0]), -(-LK // size[1]), device=device) > 0.5
    assert_means(PreparedMask.from_blocks(blocks, size, lengths=(LQ, LK)), spread(blocks, *size))


def test_from_partial_blocks(device):
    patterns = torch.rand(2, 48, 48, device=device) > 0.5
    mask = PreparedMask.from_blocks(
        torch.tensor([[2, 0], [-1, 1]], device=device), 48, partial_blocks=patterns
    )
    none = torch.zeros_like(patterns[0])
    pairs = torch.cat([torch.cat([patterns[1], none], 1), torch.cat([~none, patterns[0]], 1)])
    assert_means(mask, pairs)


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_no_pairs(device, lengths):
    q, k, v = inputs(device, lq=lengths[0], lk=lengths[1])
    for mask in (
        PreparedMask.from_tensor(torch.ones(lengths, dtype=torch.bool, device=device)),
        PreparedMask.from_mask_mod(lambda b, h, i, j: j <= i, None, None, *lengths, device),
    ):
        assert torch.equal(attend(q, k, v, mask), torch.zeros_like(q))


def test_it_is_a_copy_and_moves(device):
    pairs = random_pairs("cpu")
    source = pairs.clone()
    mask = PreparedMask.from_tensor(source).to(device)
    source.fill_(True)
    assert mask.device.type == device
    assert_means(mask, pairs.to(device))
    assert_means(PreparedMask.from_tensor(pairs.to(device)).to("cpu"), pairs)


def test_128k_tokens(device):
    """Documents of 100 tokens, in which each also sees the first 4 keys."""
    i = torch.arange(1 << 17, device=device)[:, None]
    begin, end = torch.cat([i * 0, i // 100 * 100], 1), torch.cat([i * 0 + 4, i + 1], 1)
    mask = PreparedMask.from_intervals(begin, end, len(i))
    assert mask.storage.nbytes < 32 << 20
    q, k, v = inputs(device, batch=1, lq=len(i), lk=len(i), heads=1, kv_heads=1, size=16)
    actual = results(partial(attend, mask=mask), [q, k, v])
    rows = slice(131_000, None)
    k, v = (torch.cat([x[:, :4], x[:, rows]], 1) for x in (k, v))
    assert_near(actual[0][:, rows], plain(q[:, rows], k, v, causal=True))
    assert all(x.isfinite().all() for x in actual)


def sources_without_a_wait(device):
    pairs, i = random_pairs(device), torch.arange(LQ, device=device)[:, None]
    return [
        lambda: PreparedMask.from_tensor(pairs),
        lambda: PreparedMask.from_blocks(pairs[:2, :6], (128, 64), lengths=(LQ, LK)),
        lambda: PreparedMask.from_intervals(i - 70, i, LK, capacity=20),
    ]


def test_the_host_reads_only_a_count(device, monkeypatch):
    sources, i = sources_without_a_wait(device), torch.arange(LQ, device=device)[:, None]
    reads = []
    monkeypatch.setattr(torch.Tensor, "__int__", lambda x: reads.append(x) or x.item())
    for source in sources:
        source()
    assert not reads
    PreparedMask.from_intervals(i - 70, i, LK)
    assert len(reads) == 1


def test_built_within_a_cuda_graph(gpu):
    tensors, sources = inputs(gpu, lq=LQ, lk=LK), sources_without_a_wait(gpu)
    expected = [attend(*tensors, source()) for source in sources]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [attend(*tensors, source()) for source in sources]
    graph.replay()
    assert all(map(torch.equal, outs, expected))


# ---- With the other options and functions ----


def test_with_options(device):
    _, mask, pairs = case(device)
    assert_means(mask, pairs, causal=True, window_left=150, softcap=5.0)
    ranges = torch.tensor([[0, 70], [300, 333]], device=device)
    assert_means(mask, pairs, key_begin=ranges[0], key_end=ranges[1])
    assert_means(mask, pairs, bias=torch.randn(4, LQ, LK, device=device))


def test_with_offsets(device):
    """It is indexed by position within the sample."""
    pairs, bounds = random_pairs(device, lq=150, lk=150), [0, 150, 220]
    offsets = torch.tensor(bounds, device=device)
    options = {"q_offsets": offsets, "k_offsets": offsets, "mask": PreparedMask.from_tensor(pairs)}

    def reference(*qkv):
        first = plain_packed(*qkv, bounds[:2], bounds[:2], mask=pairs)
        return torch.cat([first, plain_packed(*qkv, bounds[1:], bounds[1:], mask=pairs[:70, :70])])

    tensors = [x[0] for x in inputs(device, batch=1, lq=220, lk=220)]
    assert_matches(partial(attnkit.attention, **options), reference, tensors)
    nested = [torch.nested.nested_tensor_from_jagged(x, offsets) for x in tensors]
    assert_near(attend(*nested, options["mask"]).values(), reference(*tensors))


def test_backward_without_autograd(device):
    tensors, mask, pairs = case(device)
    out, lse = attnkit.attention(*tensors, mask=mask, return_lse=True)
    grads = attnkit.attention_backward(out, *tensors, out, lse, mask=mask)
    leaves = [x.double().requires_grad_() for x in tensors]
    expected = torch.autograd.grad(plain(*leaves, mask=pairs), leaves, out.double())
    for a, b in zip(grads[:3], expected, strict=True):
        assert_near(a, b)


def test_sdpa_drop_in(device):
    tensors, mask, pairs = case(device)
    sdpa = partial(attnkit.scaled_dot_product_attention, enable_gqa=True)
    q, k, v = (x.transpose(1, 2) for x in tensors)
    assert_near(sdpa(q, k, v, mask), plain(*tensors, mask=pairs).transpose(1, 2))
    assert_near(sdpa(q[None], k[:1], v[:1], mask), sdpa(q[None], k[:1], v[:1], pairs))
    many, shared = torch.stack([q, -q]), PreparedMask.from_tensor(pairs[0])
    assert_near(sdpa(many, k, v, shared), sdpa(many, k, v, pairs[0]))
    with pytest.raises(NotImplementedError, match="attn_mask is a PreparedMask of 2 samples"):
        sdpa(many, k, v, mask)
    with pytest.raises(ValueError, match="is_causal"):
        sdpa(q, k, v, mask, is_causal=True)


def test_functions_without_masks_refuse_it():
    tensors, mask, _ = case("cpu")
    for function in attnkit.distributed.attention, attnkit.decode:
        with pytest.raises(TypeError, match="'mask'"):
            function(*tensors, mask=mask)


# ---- Errors ----


@pytest.mark.parametrize("shape", [(3, 1, LQ, LK), (1, 2, LQ, LK), (1, 1, 1, LK), (1, 1, 512, 512)])
def test_hard46_a_mask_of_another_size(device, shape):
    mask = PreparedMask.from_tensor(torch.ones(shape, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match=re.escape(f"prepared for shape {shape}, but")):
        attend(*inputs(device, lq=LQ, lk=LK), mask)


def test_storage_that_does_not_fit(device):
    tensors, mask, _ = case(device)
    with pytest.raises(ValueError, match="has 100 elements, but the mask needs"):
        attend(*tensors, PreparedMask(mask.storage[:100], mask.shape))
    other = PreparedMask.from_tensor(random_pairs(device, lq=512, lk=512))
    with pytest.raises(ValueError, match="mask"):  # noqa: PT012
        attend(*tensors, PreparedMask(other.storage, mask.shape))
        attnkit.check_faults()
    with pytest.raises(ValueError, match="is on meta"):
        attend(*tensors, mask.to("meta"))


def test_too_little_capacity(device):
    with pytest.raises(ValueError, match="capacity"):  # noqa: PT012
        PreparedMask.from_tensor(random_pairs(device), capacity=1)
        attnkit.check_faults()


def test_bad_sources(device):
    bools, i = torch.ones(2, 3, dtype=torch.bool, device=device), torch.ones(9, 2, device=device)
    intervals, blocks = PreparedMask.from_intervals, PreparedMask.from_blocks
    for words, call in {
        "^mask has dtype": lambda: PreparedMask.from_tensor(i),
        r"^mask has shape \(3,\)": lambda: PreparedMask.from_tensor(bools[0]),
        "^capacity is -1": lambda: PreparedMask.from_tensor(bools, capacity=-1),
        "^key_end has dtype": lambda: intervals(i.long(), i, 9),
        "^key_begin has shape": lambda: intervals(i.long()[:5], i.long(), 9),
        "is -9": lambda: intervals(i.long(), i.long(), -9),
        "^blocks has shape": lambda: blocks(bools, 64, lengths=(129, 192)),
        r"^block_size\[1\] is 0": lambda: blocks(bools, (64, 0)),
        "^partial_blocks has shape": lambda: blocks(bools.int(), 4, partial_blocks=bools[None]),
        "^KV_LEN is -1": lambda: PreparedMask.from_mask_mod(max, 1, 1, 5, -1, device),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()


# ---- With the rest of PyTorch ----


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpoints(device, reentrant):
    tensors, mask, pairs = case(device)
    leaves = [x.bfloat16().float().requires_grad_() for x in tensors]
    with torch.autocast(device, torch.bfloat16):
        out = checkpoint(attend, *leaves, mask, use_reentrant=reentrant)
    assert out.dtype == torch.bfloat16
    out.sum().backward()
    expected = torch.autograd.grad(plain(*leaves, mask=pairs).sum(), leaves)
    for x, grad in zip(leaves, expected, strict=True):
        assert_near(x.grad, grad, torch.bfloat16)


def test_compile_with_dynamic_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for lengths, stance in [((LQ, LK), "default"), ((150, 290), "fail_on_recompile")]:
        tensors, mask, pairs = case(device, *lengths)
        with torch.compiler.set_stance(stance):
            assert_matches(partial(compiled, mask=mask), partial(plain, mask=pairs), tensors)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_built_within_traced_code(device):
    def build_and_attend(q, k, v, pairs):
        return attend(q, k, v, PreparedMask.from_tensor(pairs))

    tensors, _, pairs = case(device)
    torch.compiler.reset()
    compiled = torch.compile(build_and_attend, backend="aot_eager")
    for traced in compiled, make_fx(build_and_attend)(*tensors, ~pairs):
        assert_near(traced(*tensors, pairs), plain(*tensors, mask=pairs))


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return attend(q, k, v, mask)


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    tensors, mask, _ = case(device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Attend(), (*tensors, mask), strict=strict), file)
    file.seek(0)
    tensors, mask, pairs = case(device)
    assert_near(torch.export.load(file).module()(*tensors, mask), plain(*tensors, mask=pairs))


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [("attention", 26, "heads_first"), ("attention_backward", 32, "for_sinks")],
)
def test_the_arguments_of_release_0_1_come_first(name, count, last):
    """Its exported programs pass them by position, and no others."""
    arguments = getattr(torch.ops.attnkit, name).default._schema.arguments
    assert arguments[count - 1].name == last
    assert all(x.has_default_value() for x in arguments[count:])


def test_tensors_without_memory():
    tensors, mask, _ = case("meta")
    assert attend(*tensors, mask).is_meta
    with FakeTensorMode(shape_env=ShapeEnv()):
        mask = PreparedMask.from_tensor(torch.ones(LQ, LK, dtype=torch.bool))
        assert attend(*inputs("cpu", lq=LQ, lk=LK), mask).shape == (2, LQ, 4, 64)


def test_the_example():
    """It fails if the two losses differ."""
    sizes = "--steps=5", "--prompt=150", "--answers=3", "--answer-length=40", "--heads=2"
    assert "times as fast" in run(sys.executable, ROOT / "examples/shared_prompt.py", *sizes)
