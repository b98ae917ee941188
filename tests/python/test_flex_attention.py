"""The drop-in for FlexAttention, and the conversion of its masks."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
)

import attnkit
from attnkit import PreparedMask, _block_mask, _mask_mod
from reference import assert_matches, assert_near, inputs, plain

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")

LQ, LK = 200, 333


def heads_first(device, dtype=torch.float32, lq=LQ, lk=LK, **sizes):
    return [x.transpose(1, 2) for x in inputs(device, dtype, lq=lq, lk=lk, **sizes)]


def reference(q, k, v, mask, **options):
    q, k, v = (x.expand(q.shape[0], -1, -1, -1).transpose(1, 2) for x in (q, k, v))
    out, lse = plain(q, k, v, mask=mask, return_lse=True, **options)
    return out.transpose(1, 2), lse


def ours(q, k, v, block_mask, **options):
    return attnkit.flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True, **options)


def assert_means(block_mask, pairs):
    tensors = heads_first(pairs.device, lq=pairs.shape[-2], lk=pairs.shape[-1])
    assert_near(ours(*tensors, block_mask), reference(*(x.double() for x in tensors), pairs)[0])


def mask_mods(device):
    """The tables are as long as the lengths, so that an index past them fails."""
    owner_q, owner_k = (torch.rand(2, n, device=device).mul(4).sort()[0].long() for n in (LQ, LK))
    reach = torch.tensor([3, 50, 130, 400], device=device)
    return {
        "causal": lambda b, h, i, j: j <= i,
        "documents": lambda b, h, i, j: owner_q[b, i] == owner_k[b][j],
        "by head": lambda b, h, i, j: (i - j).abs() < reach[h],
        "empty rows": and_masks(lambda b, h, i, j: i % 70 > 5, lambda b, h, i, j: j % 3 > 0),
        "nothing": lambda b, h, i, j: j < 0,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", mask_mods("cpu"))
def test_equals_the_reference(device, name, dtype):
    mask_mod = mask_mods(device)[name]
    block_mask = create_block_mask(mask_mod, 2, 4, LQ, LK, device)
    pairs = create_mask(mask_mod, 2, 4, LQ, LK, device)
    assert_matches(
        partial(ours, block_mask=block_mask, scale=0.1, return_lse=True),
        partial(reference, mask=pairs, scale=0.1),
        heads_first(device, dtype),
    )


@pytest.mark.parametrize("name", ["documents", "empty rows", None])
def test_equals_torch(device, name):
    torch.compiler.reset()
    block_mask = name and create_block_mask(mask_mods(device)[name], 2, None, LQ, LK, device)
    args = *heads_first(device), None, block_mask, 0.2, True, False, {"BLOCK_M": 64}
    (out, aux), (expected, expected_aux) = (
        function(*args, return_aux=AuxRequest(lse=True))
        for function in (attnkit.flex_attention, theirs.flex_attention)
    )
    assert_near(out, expected)
    assert_near(aux.lse, expected_aux.lse)
    assert type(aux) is type(expected_aux)
    assert attnkit.flex_attention(*args, return_aux=AuxRequest())[1] == (None, None)


@pytest.mark.parametrize("size", [1, 16, 64, 100, (48, 256), (192, 50), 1024])
def test_any_block_size(device, size, monkeypatch):
    monkeypatch.setattr(_mask_mod, "_CPU_PAIRS", 1 << 14)
    mask_mod = mask_mods(device)["documents"]
    block_mask = create_block_mask(mask_mod, 2, None, LQ, LK, device, BLOCK_SIZE=size)
    assert_means(block_mask, create_mask(mask_mod, 2, 1, LQ, LK, device))


@pytest.mark.parametrize("name", mask_mods("cpu"))
def test_bare_mask_mod(device, name, monkeypatch):
    monkeypatch.setattr(_mask_mod, "_CPU_PAIRS", 1 << 14)
    mask_mod = mask_mods(device)[name]
    mask = PreparedMask.from_mask_mod(mask_mod, 2, 4, LQ, LK, device)
    assert mask.shape == (2 if name == "documents" else 1, 4 if name == "by head" else 1, LQ, LK)
    assert_means(mask, create_mask(mask_mod, 2, 4, LQ, LK, device))


def from_lists(device, partial, full=None, **options):
    """Blocks of 128 from each row's list of columns, with junk past the counts."""

    def tensors(rows):
        padded = [row + [-7, 99, 1][len(row) :] for row in rows]
        both = [len(row) for row in rows], padded
        return [torch.tensor([[x]], dtype=torch.int32, device=device) for x in both]

    lists = tensors(partial) + (tensors(full) if full else [])
    options = {"seq_lengths": (LQ, LK), "compute_q_blocks": False, **options}
    return BlockMask.from_kv_blocks(*lists, **options)


def whole(device, blocks):
    blocks = torch.tensor(blocks, dtype=torch.bool, device=device)
    return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:LQ, :LK]


def test_the_lists_overrule_mask_mod(device):
    """As in compiled FlexAttention. The eager one reads only mask_mod."""

    def odd(b, h, i, j):
        return (i + j + h + b) % 2 == 1

    pairs = create_mask(odd, 2, 4, LQ, LK, device) & whole(device, [[1, 0, 1], [0, 0, 0]])
    assert_means(from_lists(device, [[2, 0], []], mask_mod=odd), pairs)
    pairs |= whole(device, [[0, 0, 0], [0, 1, 0]])
    assert_means(from_lists(device, [[2, 0], []], [[], [1]], mask_mod=odd), pairs)
    assert_means(from_lists(device, [[1], [0, 2, 3]]), whole(device, [[0, 1, 0], [1, 0, 1]]))


def test_shared_lists_need_the_sizes_that_mask_mod_reads(device):
    block_mask = from_lists(device, [[0], [1]], mask_mod=lambda b, h, i, j: j > h)
    with pytest.raises(ValueError, match="mask_mod reads h, so H must be given"):
        PreparedMask.from_block_mask(block_mask, B=2)
    assert PreparedMask.from_block_mask(block_mask, H=4).shape == (1, 4, LQ, LK)
    with pytest.raises(ValueError, match="mask_mod reads b, so B must be given"):
        PreparedMask.from_mask_mod(lambda b, h, i, j: j > b, None, None, LQ, LK, device)


def test_hard46_full_blocks_past_the_end(device):
    block_mask = from_lists(device, [[], []], [[0, 1], [0, 1]], seq_lengths=(200, 200))
    memory = torch.full((4, 1, 1, 256, 64), torch.nan, device=device)
    memory[:2, :, :, :200], memory[2:, :, :, :200] = 0, 1
    q, k, v, grad_out = memory[:, :, :, :200]
    out = ours(q, k, v.requires_grad_(), block_mask)
    assert_near(out, torch.ones_like(out))
    assert_near(torch.autograd.grad(out, v, grad_out)[0], torch.ones_like(v))

    longer = create_block_mask(lambda b, h, i, j: j <= i, None, None, 512, 512, device)
    for mask in longer, PreparedMask.from_block_mask(longer):
        with pytest.raises(ValueError, match=r"512, 512\), but the call has .*300 queries"):
            ours(*heads_first(device, lq=300, lk=300), mask)


def test_one_huge_block_takes_any_lengths(device):
    block_mask = from_lists(
        device, [[0]], BLOCK_SIZE=1 << 30, seq_lengths=(1, 1), mask_mod=lambda b, h, i, j: j <= i
    )
    assert_means(block_mask, torch.ones(LQ, LK, dtype=torch.bool, device=device).tril())


def test_samples_may_share_their_keys(device):
    mask_mod = mask_mods(device)["documents"]
    block_mask = create_block_mask(mask_mod, 2, None, LQ, LK, device)
    q, k, v = heads_first(device)
    assert_matches(
        partial(ours, block_mask=block_mask, return_lse=True),
        partial(reference, mask=create_mask(mask_mod, 2, 1, LQ, LK, device)),
        [q, k[:1], v[:1]],
    )


def test_refusals(device):
    q, k, v = heads_first(device)
    two_heads = create_block_mask(lambda b, h, i, j: j <= i, 1, 2, LQ, LK, device)
    for error, words, options in [
        (NotImplementedError, "bias, softcap or alibi_slopes", {"score_mod": lambda s, *_: s}),
        (NotImplementedError, "max_scores", {"return_aux": AuxRequest(max_scores=True)}),
        (ValueError, "cannot both", {"return_aux": AuxRequest(), "return_lse": True}),
        (ValueError, "needs enable_gqa", {"enable_gqa": False}),
        (ValueError, "H=2, but must have 1 or 4", {"block_mask": two_heads}),
        (ValueError, "twice", {"block_mask": from_lists(device, [[0], []], [[0], []])}),
        (ValueError, "negative", {"block_mask": from_lists(device, [[-1], []])}),
        (ValueError, "kv_num_blocks has shape", {"block_mask": from_lists(device, [[0]])}),
        (
            ValueError,
            "must return one bool",
            {"block_mask": from_lists(device, [[0], []], mask_mod=lambda b, h, i, j: i - j)},
        ),
    ]:
        with pytest.raises(error, match=words):
            attnkit.flex_attention(q, k, v, **{"enable_gqa": True, **options})


# ---- Converting once ----


@pytest.fixture
def conversions(monkeypatch):
    seen, evaluate = [], _block_mask.evaluate
    monkeypatch.setattr(_block_mask, "evaluate", lambda *args: seen.append(1) or evaluate(*args))
    return seen


def changing_mask(device):
    """Every block is partial, so that the mask is what its mask_mod says at the time."""
    state = SimpleNamespace(
        last=torch.arange(LQ, device=device),
        shift=torch.tensor(0, device=device),
        table=[0, 1],
        start=0,
        number=0,
        compare=torch.le,
    )

    def mask_mod(b, h, i, j):
        last = state.last[state.start :][i.clamp(max=100)] + state.shift + state.number
        return state.compare(j, last + torch.tensor(state.table, device=device)[j % 2])

    return state, from_lists(device, [[0, 1, 2]] * 2, mask_mod=mask_mod)


CHANGES = {
    "in place": lambda state, _: state.last.add_(9),
    "through a view": lambda state, _: state.last[20:].fill_(3),
    "one element": lambda state, _: state.shift.fill_(40),
    "rebound": lambda state, _: setattr(state, "last", state.last * 2),
    "new data": lambda state, _: setattr(state.last, "data", state.last * 2),
    "number": lambda state, _: setattr(state, "number", 7),
    "slice": lambda state, _: setattr(state, "start", 30),
    "list": lambda state, _: state.table.__setitem__(1, 50),
    "function": lambda state, _: setattr(state, "compare", torch.gt),
    "mask_mod": lambda _, block_mask: setattr(block_mask, "mask_mod", lambda b, h, i, j: j > i),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_mask_mod_is_converted_again(device, change, inference, conversions):
    with torch.inference_mode(inference):
        state, block_mask = changing_mask(device)
        before = create_mask(block_mask.mask_mod, 1, 1, LQ, LK, device)
        for _ in range(2):
            assert_means(block_mask, before)
        assert len(conversions) == (2 if inference else 1)
        CHANGES[change](state, block_mask)
        after = create_mask(block_mask.mask_mod, 1, 1, LQ, LK, device)
        assert not torch.equal(before, after)
        assert_means(block_mask, after)


def test_changed_lists_are_converted_again(device):
    block_mask = from_lists(device, [[0], [1]])
    assert_means(block_mask, whole(device, [[1, 0, 0], [0, 1, 0]]))
    block_mask.kv_indices[..., 0] = 2
    assert_means(block_mask, whole(device, [[0, 0, 1], [0, 0, 1]]))
    block_mask.kv_num_blocks = block_mask.kv_num_blocks * torch.arange(2, device=device).int()
    assert_means(block_mask, whole(device, [[0, 0, 0], [0, 0, 1]]))


def test_a_conversion_for_inference_serves_training(device, conversions):
    mask_mod = mask_mods(device)["documents"]
    block_mask = create_block_mask(mask_mod, 2, None, LQ, LK, device)
    tensors = heads_first(device)
    with torch.inference_mode():
        ours(*tensors, block_mask)
    assert_matches(
        partial(ours, block_mask=block_mask, return_lse=True),
        partial(reference, mask=create_mask(mask_mod, 2, 1, LQ, LK, device)),
        tensors,
    )
    assert len(conversions) == 1


def test_a_conversion_goes_with_its_block_mask(device):
    state, block_mask = changing_mask(device)
    ours(*heads_first(device), block_mask)
    captured = weakref.ref(state.last)
    del state, block_mask
    gc.collect()
    assert captured() is None


def test_compiled(device):
    state, block_mask = changing_mask(device)
    tensors = heads_first(device)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager")
    for _ in range(2):
        state.number += 20
        pairs = create_mask(block_mask.mask_mod, 1, 1, LQ, LK, device)
        assert_near(compiled(*tensors, block_mask), reference(*tensors, pairs)[0])
    torch.compiler.reset()
    unbroken = torch.compile(ours, fullgraph=True, backend="aot_eager")
    prepared = PreparedMask.from_block_mask(block_mask)
    assert_near(unbroken(*tensors, prepared), reference(*tensors, pairs)[0])


def test_a_cuda_graph_needs_a_prepared_mask(gpu):
    block_mask, tensors = from_lists(gpu, [[0], [1]]), heads_first(gpu)
    expected, prepared = ours(*tensors, block_mask), PreparedMask.from_block_mask(block_mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(NotImplementedError, match="within a CUDA graph"):
            ours(*tensors, block_mask)
        out = ours(*tensors, prepared)
    graph.replay()
    assert_near(out, expected)
