"""Plain attention, and the comparison. The kernels' accuracy contract is tested in C; the bounds
here only have to tell rounding from a misplaced argument."""

import math

import torch


def inputs(device, dtype=torch.float32, batch=2, lq=19, lk=23, heads=4, kv_heads=2, size=64):
    shapes = [(batch, lq, heads, size), (batch, lk, kv_heads, size), (batch, lk, kv_heads, size)]
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def plain(q, k, v, *, bias=None, sinks=None, alibi_slopes=None, mask=None, key_begin=None,
          key_end=None, diagonal=None, top_left=False, causal=False, window_left=None,
          window_right=None, scale=None, softcap=0.0, return_lse=False):  # fmt: skip
    lq, lk, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    s = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    j = torch.arange(lk, device=q.device)
    first = diagonal.view(-1, 1, 1, 1) if diagonal is not None else 0 if top_left else lk - lq
    ahead = j - (torch.arange(lq, device=q.device)[:, None] + first)
    if bias is not None:
        s = s + bias
    if alibi_slopes is not None:
        s = s - alibi_slopes[..., None, None] * ahead.abs()
    hidden = [
        None if mask is None else ~mask,
        None if key_begin is None else j < key_begin.view(-1, 1, 1, 1),
        None if key_end is None else j >= key_end.view(-1, 1, 1, 1),
        ahead > 0 if causal else None,
        None if window_left is None else ahead < -window_left,
        None if window_right is None else ahead > window_right,
    ]
    for pairs in hidden:
        s = s if pairs is None else s.masked_fill(pairs, -math.inf)
    if sinks is not None:
        s = torch.cat([s, sinks.view(-1, 1, 1).expand(*s.shape[:3], 1)], 3)
    empty = (s == -math.inf).all(3, keepdim=True)
    s = s.masked_fill(empty, 0)
    out = torch.einsum("bhij,bjhd->bihd", s.softmax(3).masked_fill(empty, 0)[..., :lk], v)
    return (out, s.logsumexp(3).masked_fill(empty[..., 0], -math.inf)) if return_lse else out


def plain_packed(q, k, v, q_offsets, k_offsets, **options):
    bounds = zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:], strict=False)
    outs = [plain(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0] for a, b, c, d in bounds]
    return torch.cat(outs)


def assert_near(actual, expected, dtype=None):
    largest = float(expected.detach().nan_to_num(neginf=0).abs().max())
    tolerance = max(3 * torch.finfo(dtype or actual.dtype).eps, 3e-5) * largest
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def results(function, tensors):
    """The outputs, then the gradients for fixed weights that every dtype holds exactly."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    weights = [(torch.randint(-8, 9, x.shape, generator=generator) / 8).to(x) for x in outputs]
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, weights)]


def assert_matches(function, reference, tensors):
    """Outputs and gradients, against the reference in float64."""
    expected = results(reference, [x.double() for x in tensors])
    for a, b in zip(results(function, tensors), expected, strict=True):
        assert_near(a, b, tensors[0].dtype)
