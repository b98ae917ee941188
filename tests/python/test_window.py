"""Window attention and its two drop-ins."""

import math
from functools import partial

import pytest
import torch

import attnkit
from attnkit.natten import na2d
from reference import assert_matches, assert_near, plain, results

DIMS = [[8, 16, 7, 13], [5, 9, 5, 9], [1, 40, 1, 37]]


def randn(device, *shape, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for _ in range(3)]


def packed_reference(q, k, v, r, dims):
    n = torch.arange(q.shape[2], device=q.device)
    _, pitch, height, width = dims.to(q.device).T[:, :, None]
    y, x = n // pitch, n % pitch
    real = (y < height) & (x < width)
    near = torch.maximum((y[:, None] - y[..., None]).abs(), (x[:, None] - x[..., None]).abs()) <= r
    mask = near & real[:, None] & real[..., None]
    q, k, v = (t.where(real[:, None, :, None], 0).transpose(1, 2) for t in (q, k, v))
    return plain(q, k, v, mask=mask[:, None]).transpose(1, 2)


def natten_axis(length, size, dilation):
    """Which keys each query sees, by NATTEN's formula."""
    mask = torch.zeros(length, length, dtype=torch.bool)
    for x in range(length):
        u, group = divmod(x, dilation)
        start = min(max(u - size // 2, 0), math.ceil((length - group) / dilation) - size)
        mask[x, group + dilation * torch.arange(start, start + size)] = True
    return mask


def natten_reference(q, k, v, sizes, dilations, scale=None):
    grid = q.shape[1:3]
    mask = torch.kron(*map(natten_axis, grid, sizes, dilations)).to(q.device)
    flat = (x.flatten(1, 2) for x in (q, k, v))
    out, lse = plain(*flat, mask=mask, scale=scale, return_lse=True)
    return out.unflatten(1, grid), lse.mT.unflatten(1, grid)


def test_the_reference_has_nattens_published_windows():
    windows = [row.nonzero().flatten().tolist() for row in natten_axis(8, 5, 1)[[0, 1, 3, 7]]]
    assert windows == [[0, 1, 2, 3, 4]] * 2 + [[1, 2, 3, 4, 5], [3, 4, 5, 6, 7]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("r", [0, 3, 50])
def test_packed(device, dtype, r):
    dims = torch.tensor(DIMS, dtype=torch.int32)  # on the CPU, whatever the device
    tensors = randn(device, 3, 2, 131, 40, dtype=dtype)
    for x in tensors:
        x[0, :, 13:16] = x[0, :, 112:] = x[1, :, 45:] = math.nan
    ours = partial(attnkit.packed_window_attention, r=r, dims=dims, max_tiles=1)
    out = ours(*tensors)
    assert out.dtype == dtype
    assert out.is_contiguous()
    assert not out[1, :, 45:].any()
    if r == 0:  # the gradients of q and k are 0, so have no scale to compare by
        assert_near(out, packed_reference(*tensors, r, dims))
    else:
        assert_matches(ours, partial(packed_reference, r=r, dims=dims), tensors)


@pytest.mark.parametrize(
    ("sizes", "dilations"),
    [((3, 3), (1, 1)), ((4, 7), (2, 1)), ((2, 5), (5, 2)), ((11, 14), (1, 1))],
)
def test_na2d(device, sizes, dilations):
    shapes = [(4, 32), (2, 32), (2, 24)]
    tensors = [torch.randn(2, 11, 14, *shape, device=device) for shape in shapes]
    assert_matches(
        partial(na2d, kernel_size=sizes, dilation=dilations, scale=0.2, return_lse=True),
        partial(natten_reference, sizes=sizes, dilations=dilations, scale=0.2),
        tensors,
    )


@pytest.mark.parametrize(
    ("sizes", "dilations"),
    [((3, 3), (1, 1)), ((4, 7), (2, 1)), ((2, 5), (5, 2)), ((6, 3), (3, 7)), ((19, 24), (1, 1))],
)
def test_na2d_against_natten(gpu, sizes, dilations):
    natten = pytest.importorskip("natten")
    tensors = [torch.randn(2, 19, 26, h, 64, device=gpu, dtype=torch.bfloat16) for h in (4, 2, 2)]
    options = {"kernel_size": sizes, "dilation": dilations, "scale": 0.1}
    ours, theirs = (
        [*results(partial(f, **options), tensors), f(*tensors, **options, return_lse=True)[1]]
        for f in (na2d, natten.na2d)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, expected)


def test_na2d_takes_none_and_0_for_defaults(device):
    tensors = randn(device, 1, 6, 7, 2, 16)
    actual = na2d(*tensors, 3, stride=None, dilation=None, is_causal=None, scale=0)
    assert torch.equal(actual, na2d(*tensors, 3))


def test_every_way_to_give_a_grid(device):
    channels_first = randn(device, 2, 2, 16, 9, 12)
    tensors = [x.permute(0, 3, 4, 1, 2)[:, :, 1:11] for x in channels_first]
    run = partial(attnkit.window_attention, window=(3, 6), dilation=(2, 1), border="shift")
    expected = natten_reference(*tensors, (3, 6), (2, 1))[0]
    assert_near(run(*tensors), expected)
    sizes = torch.tensor([9, 10], device=device).expand(2, 2)
    for grid in (9, 10), sizes, sizes.repeat(1, 2).int():
        assert_near(run(*(x.flatten(1, 2) for x in tensors), grid=grid), expected.flatten(1, 2))


def test_autocast(device):
    q, k, v = randn(device, 1, 6, 7, 2, 16)
    tensors = [q, k, v.bfloat16()]
    with torch.autocast(device, torch.bfloat16):
        out, *grads = results(partial(na2d, kernel_size=3), tensors)
    assert torch.equal(out, na2d(*(x.bfloat16() for x in tensors), 3))
    assert [x.dtype for x in grads] == [x.dtype for x in tensors]
    with pytest.raises(ValueError, match="value has dtype bfloat16"):
        na2d(*tensors, 3)


def test_opcheck(device):
    tensors = [x.requires_grad_() for x in randn(device, 3, 128, 2, 16)]
    args = *tensors, torch.tensor(DIMS, device=device), 0, 0, 3, 5, 1, 2, True, None
    checks = torch.library.opcheck(torch.ops.attnkit.window_attention.default, args)
    assert set(checks.values()) == {"SUCCESS"}


def test_compile_with_dynamic_shapes(device):
    def model(q, k, v, dims):
        packed = (x.flatten(1, 2).transpose(1, 2) for x in (q, k, v))
        return na2d(q, k, v, (3, 5)), attnkit.packed_window_attention(*packed, 2, dims, 0)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((3, 9, 15), "default"), ((3, 14, 11), "fail_on_recompile")]:
        tensors, dims = randn(device, *shape, 2, 16), torch.tensor(DIMS, device=device)
        with torch.compiler.set_stance(stance):
            actual = results(partial(compiled, dims=dims), tensors)
        assert all(map(torch.equal, actual, results(partial(model, dims=dims), tensors)))


@pytest.mark.parametrize(
    "option",
    [
        {"stride": (1, 2)},
        {"is_causal": (True, False)},
        {"additional_keys": torch.zeros(1, 2, 2, 16)},
        {"additional_values": torch.zeros(1, 2, 2, 16)},
        {"attention_kwargs": {"backend": "flex-fmha"}},
    ],
)
def test_na2d_refuses_what_it_does_not_offer(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        na2d(*randn("cpu", 1, 6, 7, 2, 16), 3, **option)


def test_bad_arguments():
    q, k, v = randn("cpu", 1, 6, 7, 2, 16)
    flat = [x.flatten(1, 2) for x in (q, k, v)]
    window, packed = attnkit.window_attention, attnkit.packed_window_attention
    dims = torch.tensor([[1, 2, 1, 2]])
    for words, call in [
        ("fit the grid of", lambda: na2d(q, k, v, 3, dilation=3)),
        ("at least 2", lambda: na2d(q, k, v, 1)),
        ("k has shape", lambda: window(q, k.transpose(1, 2), v, window=3)),
        ("without `grid`", lambda: window(*flat, window=3)),
        ("must fit q's 42 tokens", lambda: window(*flat, window=3, grid=(7, 7))),
        (r"window\[1\] is 0", lambda: window(q, k, v, window=(3, 0))),
        ("window is", lambda: window(q, k, v, window=(3, 3, 3))),
        ("dilation is 0", lambda: window(q, k, v, window=3, dilation=0)),
        ("border is 'wrap'", lambda: window(q, k, v, window=3, border="wrap")),
        ("r is -1", lambda: packed(*flat, -1, dims, 1)),
        ("have shapes", lambda: packed(*flat, 1, dims[:, :2], 1)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_a_grid_that_does_not_fit(device):
    tensors = randn(device, 2, 12, 2, 16)
    run = partial(attnkit.window_attention, *tensors, window=3)
    grids = torch.tensor([[3, 4], [4, 4]], device=device)
    if device == "cuda":  # the error comes with the next call
        assert run(grid=grids).isnan().flatten(1).all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"sample 1.*a grid must fit"):
        run(grid=grids)
