"""A ragged step over pages, and its plain reference."""

from itertools import accumulate

import torch

from reference import plain

QUERIES, LENGTHS = [1, 0, 4, 21], [30, 0, 9, 40]  # a decode, padding, a draft and a chunk


def offsets(counts, device):
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)


def step(device, dtype=torch.float32):
    """q, both caches, and the options that describe them. The caches hold the new tokens."""
    q = torch.randn(sum(QUERIES), 4, 64, device=device, dtype=dtype)
    caches = [torch.randn(21, 8, 2, 64, device=device, dtype=dtype) for _ in range(2)]
    table = torch.randperm(21, device=device)[:20].view(4, 5).int()
    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=device)
    return (
        q,
        *caches,
        {"q_offsets": offsets(QUERIES, device), "lengths": lengths, "page_table": table},
    )


def last_slots(table, counts=QUERIES):
    """Those of each sample's last tokens."""
    every = (table[:, :, None] * 8 + torch.arange(8, device=table.device)).flatten(1)
    return torch.cat([row[n - m : n] for row, n, m in zip(every, LENGTHS, counts, strict=True)])


def plain_paged(q, k_cache, v_cache, *, q_offsets, lengths, page_table, visible=None, **options):
    """In float64. `visible` takes the positions of a sample's queries and keys, as a grid."""
    out = q.new_zeros(*q.shape[:2], v_cache.shape[-1], dtype=torch.float64)
    bounds = q_offsets.tolist()
    for a, b, n, pages in zip(bounds, bounds[1:], lengths.tolist(), page_table, strict=False):
        if a < b:
            k, v = (x.double()[pages].flatten(0, 1)[None, :n] for x in (k_cache, v_cache))
            keys = torch.arange(n, device=q.device)
            mask = visible and visible(keys[n - (b - a) :, None], keys)
            out[a:b] = plain(q[None, a:b].double(), k, v, mask=mask, **options)[0]
    return out
