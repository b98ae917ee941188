"""Reads a FlexAttention BlockMask as the compiled kernels do.

They show a full block whole, call mask_mod in a partial one, and skip the rest. Samples or heads
that share their lists still give mask_mod their own b and h.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._mask_mod import CELL, UNKNOWN, WHOLE, Grid, Trace, planes, settle

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def _times_listed(name: str, counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """For each block of (B, H, rows, columns). Entries past a row's count may hold anything."""
    if not 2 <= indices.dim() <= 4 or counts.shape != indices.shape[:-1] or counts.shape[-1] < rows:
        raise ValueError(
            f"{name}_num_blocks has shape {tuple(counts.shape)} and {name}_indices has "
            f"{tuple(indices.shape)}, but they must have (B, H, {rows}) and (B, H, {rows}, n)"
        )
    indices = indices[(None,) * (4 - indices.dim())][:, :, :rows]
    used = torch.arange(indices.shape[3], device=indices.device) < counts[..., :rows, None]
    if (used & (indices < 0)).any():
        raise ValueError(f"{name}_indices lists a negative block")
    used &= indices < columns
    times = indices.new_zeros(*indices.shape[:3], columns, dtype=torch.int32)
    return times.scatter_add_(3, torch.where(used, indices, 0).long(), used.int())


def _in_cells(grid: Grid) -> Grid:
    """Cuts blocks into cells where they can be, so that a huge block needs no huge tensor."""
    blocks, sizes = grid.blocks, list(grid.block_size)
    for axis, length in enumerate(grid.lengths):
        if sizes[axis] % CELL == 0 or sizes[axis] >= length:
            starts = torch.arange(0, length, CELL, device=blocks.device)
            blocks, sizes[axis] = blocks.index_select(2 + axis, starts // sizes[axis]), CELL
    return Grid(blocks.contiguous(), (sizes[0], sizes[1]), grid.lengths)


def evaluate(
    block_mask: "BlockMask", B: int | None, H: int | None, lengths: tuple[int, int] | None = None
) -> Grid:
    from torch.nn.attention.flex_attention import noop_mask

    (down, across), (queries, keys) = block_mask.BLOCK_SIZE, lengths or block_mask.seq_lengths
    sides = -(-queries // down), -(-keys // across)
    partial = _times_listed("kv", block_mask.kv_num_blocks, block_mask.kv_indices, *sides)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        lists = block_mask.full_kv_num_blocks, block_mask.full_kv_indices
        full = _times_listed("full_kv", *lists, *sides)
    if (partial + full > 1).any():
        raise ValueError("block_mask lists a block twice, which would count its keys twice")
    shows_all = block_mask.mask_mod is noop_mask
    blocks = full * WHOLE + partial * (WHOLE if shows_all else UNKNOWN)

    samples, heads = blocks.shape[:2]
    for name, own, given in ("B", samples, B), ("H", heads, H):
        if own != 1 and given not in (None, own):
            raise ValueError(f"block_mask has {name}={own}, but must have 1 or {given}")
    if blocks.numel() and not shows_all:
        trace = Trace(block_mask.mask_mod, blocks.device)
        apart = planes(trace, B if samples == 1 else samples, H if heads == 1 else heads)
        blocks = blocks.expand(*torch.broadcast_shapes(apart, (samples, heads)), -1, -1)
    return settle(block_mask.mask_mod, _in_cells(Grid(blocks, (down, across), (queries, keys))))
