"""The arguments of `decode` that servers use. The kernels' accuracy is tested in C."""

import pytest
import torch

import attnkit
from paged import QUERIES, last_slots, offsets, plain_paged, step
from reference import assert_near, inputs, plain


@pytest.mark.parametrize("by_slot", [False, True])
@pytest.mark.parametrize("counts", [QUERIES, [3, 0, 0, 5]], ids=["q_offsets", "k_offsets"])
def test_a_step_appends_and_attends(device, counts, by_slot):
    q, *caches, where = step(device)
    expected, slots = [x.clone() for x in caches], last_slots(where["page_table"], counts)
    new = [x.flatten(0, 1)[slots] for x in caches]
    for x in caches:
        x.flatten(0, 1)[slots] = torch.nan
    options = {"slots": slots if by_slot else None, "max_queries": 21, "free_sms": 8}
    options["k_offsets"] = None if counts is QUERIES else offsets(counts, device)
    out, lse = attnkit.decode(
        q, *caches, *new, **where, **options, lengths_include_new=True, causal=True, return_lse=True
    )
    assert all(map(torch.equal, caches, expected))
    assert_near(out, plain_paged(q, *caches, **where, causal=True))
    assert lse.shape == (4, len(q))


def test_layers_and_steps_share_a_schedule(device):
    """The third layer differs, and the second step has other lengths in the same tensor."""
    q, k, v, where = step(device)
    layers = [(k, v, {}), (v, k, {}), (k.clone(), v, {"window_left": 5}), (v.clone(), k, {})]
    schedule = attnkit.Schedule()
    for _ in range(2):
        for *caches, options in layers:
            out = attnkit.decode(q, *caches, **where, **options, schedule=schedule)
            assert torch.equal(out, attnkit.decode(q, *caches, **where, **options))
        where["lengths"].sub_(1).clamp_(min=0)


def test_a_schedule_tells_temporary_lengths_apart(device):
    """The allocator would give each the address of the one before."""
    q, k, v, where = step(device)
    lengths, schedule, caches = where.pop("lengths"), attnkit.Schedule(), [k, v]
    outs = [
        attnkit.decode(q, x, v, **where, lengths=lengths // (1 + i), schedule=schedule)
        for i, x in enumerate(caches)
    ]
    assert torch.equal(outs[1], attnkit.decode(q, v, v, **where, lengths=lengths // 2))


def test_a_later_layer_may_need_more_workspace(device):
    q, k, v, where = step(device)
    schedule = attnkit.Schedule()
    attnkit.decode(q[:0], v, k, schedule=schedule, **where | {"q_offsets": 0 * where["q_offsets"]})
    out = attnkit.decode(q, k, v, **where, schedule=schedule)
    assert torch.equal(out, attnkit.decode(q, k, v, **where))
    with pytest.raises(ValueError, match="window_left"):
        attnkit.decode(q, v, k, **where, window_left=-7, schedule=schedule)


def test_attention_chunk(device):
    q, *caches, where = step(device)
    expected = plain_paged(q, *caches, **where, visible=lambda p, j: p // 7 == j // 7)
    assert_near(attnkit.decode(q, *caches, **where, attention_chunk=7), expected)


def test_tree_mask(device):
    q, k, v = inputs(device, batch=1, lq=3, lk=9)
    tree = torch.tensor([[0b001, 0b011, 0b101]], device=device)
    mask = torch.ones(3, 9, dtype=torch.bool, device=device).tril(6)
    mask[2, 7] = False
    assert_near(attnkit.decode(q, k, v, tree_mask=tree), plain(q, k, v, mask=mask))


@pytest.mark.parametrize("return_lse", [False, True], ids=["direct", "operator"])
def test_out_is_written_in_place(device, return_lse):
    q, *caches, where = step(device)
    whole = torch.full((len(q), 2, 4, 64), torch.nan, device=device)
    out = whole[:, 1]
    saved = (whole * torch.ones((), device=device, requires_grad=True)).sum()
    result = attnkit.decode(q, *caches, **where, out=out, return_lse=return_lse)
    assert (result[0] if return_lse else result) is out
    assert_near(out, plain_paged(q, *caches, **where))
    assert whole[:, 0].isnan().all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_a_bad_out_is_refused(device):
    q, *caches, where = step(device)
    for out in (q[1:].clone(), q.half(), q):
        with pytest.raises(ValueError, match=r"\bout\b"):
            attnkit.decode(q, *caches, **where, out=out)
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        attnkit.decode(q.requires_grad_(), *caches, **where, out=torch.empty_like(q))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_with_out(device, backend):
    q, *caches, where = step(device)
    k, v = torch.randn(2, len(q), 2, 64, device=device)

    def layer(k_cache, v_cache, out, most):
        options = {"lengths_include_new": True, "max_queries": most, "out": out}
        return attnkit.decode(q, k_cache, v_cache, k, v, **where, **options) + 1

    eager = [*caches, torch.empty_like(q)]
    compiled = [x.clone() for x in eager]
    result = torch.compile(layer, fullgraph=True, backend=backend)(*compiled, 21)
    assert torch.equal(result, layer(*eager, 21))
    assert all(map(torch.equal, compiled, eager))


def test_a_step_does_not_wait_for_the_gpu(gpu):
    q, *caches, where = step(gpu, torch.bfloat16)
    out = torch.empty_like(q)
    expected = attnkit.decode(q, *caches, **where)  # loads the kernels
    torch.cuda._sleep(10**9)
    attnkit.decode(q, *caches, **where, out=out)
    assert not torch.cuda.current_stream().query()
    assert torch.equal(out, expected)
