"""Direct calls skip the dispatcher and take their views in C, but must act as the operators do."""

import contextlib
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit import natten, sll
from reference import assert_near, inputs, results


def profiled():
    """Sends calls through their operators."""
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


def case(name, device):
    """A function, and the tensors that it has gradients for."""
    integers = partial(torch.tensor, device=device)
    packed = {"offsets": integers([0, 3, 3, 11]), "max_seq_len": 8, "allow_tf32": False}
    grids = [(2, 4, 5, 2, 16), (2, 4, 5, 1, 16), (2, 4, 5, 1, 8)]
    lines, heads_first = [(2, 20, 2, 16)] * 3, [(2, 2, 20, 16)] * 3
    window = partial(attnkit.window_attention, window=3)
    mask = attnkit.PreparedMask.from_tensor(torch.ones(20, 20, device=device).tril().bool())
    function, shapes = {
        "grid": (window, grids),
        "sizes": (partial(window, grid=integers([[4, 5], [3, 3]])), lines),
        "packed": (
            partial(attnkit.packed_window_attention, r=1, dims=integers([[4, 5, 3, 5]] * 2)),
            heads_first,
        ),
        "na2d": (partial(natten.na2d, kernel_size=2), grids),
        "flex": (partial(attnkit.flex_attention, block_mask=mask), heads_first),
        "basic": (partial(sll.jagged_flash_attention_basic, **packed), [(12, 16)] * 3),
        # So many columns as the head has hide a missing transpose from the checks of shapes.
        "square": (
            partial(sll.jagged_dense_flash_attention, **packed),
            [(12, 8), (3, 8, 8), (12, 8), (3, 8, 8)],
        ),
        "dense": (
            partial(sll.jagged_dense_flash_attention, **packed),
            [(12, 16), (3, 16, 5), (12, 8), (3, 8, 5)],
        ),
    }[name]
    return function, [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


each_case = pytest.mark.parametrize(
    "name", ["grid", "sizes", "packed", "na2d", "flex", "basic", "square", "dense"]
)


def assert_alike(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_near(a, b)


@each_case
def test_one_node(device, name):
    function, leaves = case(name, device)
    out = function(*leaves)  # which keeps its node alive
    edges = out.grad_fn.next_functions
    assert {id(node.variable) for node, _ in edges if node} == set(map(id, leaves))


@each_case
@pytest.mark.parametrize("casts", [False, True])
def test_results_equal_the_operators(device, name, casts):
    function, leaves = case(name, device)
    function = torch.autocast(device, torch.bfloat16, enabled=casts)(function)
    with profiled():
        expected = results(function, leaves)
    for a, b in zip(results(function, leaves), expected, strict=True):
        assert (a.shape, a.dtype, a.is_contiguous()) == (b.shape, b.dtype, b.is_contiguous())
        assert_near(a, b, expected[0].dtype)


@each_case
def test_one_gradient_alone(device, name):
    function, leaves = case(name, device)
    expected = torch.autograd.grad(function(*leaves).sum(), leaves)
    for i, leaf in enumerate(leaves):
        out = function(*(x if x is leaf else x.detach() for x in leaves))
        assert_near(torch.autograd.grad(out.sum(), leaf)[0], expected[i])


@each_case
@pytest.mark.parametrize("reason", ["profiler", "create_graph", "strides"])
def test_only_the_backward_takes_the_operator(device, name, reason):
    function, leaves = case(name, device)
    out = function(*leaves)
    weights = torch.randn_like(out)
    expected = torch.autograd.grad(out, leaves, weights, retain_graph=True)
    if reason == "strides":  # a grid's axes cannot then be joined
        weights = weights.transpose(1, -1).contiguous().transpose(1, -1)
    with profiled() if reason == "profiler" else contextlib.nullcontext():
        grads = torch.autograd.grad(out, leaves, weights, create_graph=reason == "create_graph")
    assert_alike(grads, expected)
    if reason == "create_graph":
        with pytest.raises(NotImplementedError, match="second derivatives"):
            grads[0].sum().backward()


@pytest.mark.parametrize("name", ["grid", "dense"])
def test_compiled_autograd(name):
    function, leaves = case(name, "cpu")
    expected = torch.autograd.grad(function(*leaves).sum(), leaves)
    loss = function(*leaves).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_alike([x.grad for x in leaves], expected)


@each_case
@pytest.mark.parametrize("watched", [0, 1], ids=["forward", "backward"])
def test_checkpointing_may_change_route(device, name, watched):
    function, leaves = case(name, device)
    expected = torch.autograd.grad(function(*leaves).sum(), leaves)
    with profiled() if watched == 0 else contextlib.nullcontext():
        loss = checkpoint(function, *leaves, use_reentrant=False).sum()
    with profiled() if watched == 1 else contextlib.nullcontext():
        assert_alike(torch.autograd.grad(loss, leaves), expected)


@each_case
def test_a_changed_input_is_noticed(device, name):
    function, leaves = case(name, device)
    for leaf in leaves:
        loss = function(*leaves).sum()
        leaf.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_merge(device):
    outs = torch.randn(2, 2, 3, 5, 8, device=device).transpose(2, 3)
    lses = torch.randn(2, 2, 5, 3, device=device).mT
    parts = (outs[0].half(), lses[0]), (outs[1], lses[1])
    with profiled():
        expected = attnkit.merge(*parts)
    torch.testing.assert_close(attnkit.merge(*parts), expected, rtol=0, atol=0, check_stride=True)


def test_merge_without_a_gradient_of_lse(device):
    tensors = [torch.randn(shape, device=device) for shape in [(2, 5, 3, 8), (2, 3, 5)] * 2]

    def merged(*x):
        return attnkit.merge(x[:2], x[2:])[0]

    with profiled():
        expected = results(merged, tensors)
    assert_alike(results(merged, tensors), expected)


def test_autocast_of_another_device_casts_nothing():
    torch.set_autocast_enabled("cuda", True)
    try:
        assert attnkit.attention(*inputs("cpu")).dtype == torch.float32
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_calls_of_one_shape_may_need_different_workspaces(device):
    """A call first tries the workspace of the last one with the same shapes."""
    tensors = inputs(device, torch.bfloat16, batch=1, lq=70, lk=3000)
    threads, expected = torch.get_num_threads(), None
    try:
        for count, deterministic in (1, False), (3, False), (4, True), (1, False):
            torch.set_num_threads(count)
            found = results(partial(attnkit.attention, deterministic=deterministic), tensors)
            assert_alike(found, expected := expected or found)
    finally:
        torch.set_num_threads(threads)
