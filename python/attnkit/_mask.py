"""A mask that is prepared once, for all layers and both passes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.types import Device

from . import _block_mask, _mask_mod, _prepare_mask
from ._mask_mod import MaskMod
from ._operator import untraced

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def _four_axes(name: str, x: Tensor, last_two: str) -> Tensor:
    """Of samples or heads that `expand` made, one stands for all."""
    if not 2 <= x.dim() <= 4:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have ([B,] [H,] {last_two})")
    x = x[(None,) * (4 - x.dim())]
    x = x[:1] if x.stride(0) == 0 else x
    return x[:, :1] if x.stride(1) == 0 else x


@dataclass(frozen=True, eq=False, repr=False)
class PreparedMask:
    """Which keys each query sees, in cells of 64 x 64. Attention skips the hidden cells.

    Make one with a `from_` method, and pass it as `mask`. It is a copy: later changes to its source
    do not reach it. `capacity` is the number of cells with both hidden and visible pairs to make
    room for, at 1 KiB each. A mask that has more raises, on a GPU as a fault.
    """

    storage: Tensor  # int32, in a format that may change with the release
    shape: tuple[int, int, int, int]  # (B or 1, H or 1, Lq, Lk)

    def __repr__(self) -> str:
        return f"PreparedMask(shape={self.shape}, device='{self.device}')"

    @property
    def device(self) -> torch.device:
        return self.storage.device

    def to(self, device: Device, *, non_blocking: bool = False) -> "PreparedMask":
        return PreparedMask(self.storage.to(device=device, non_blocking=non_blocking), self.shape)

    @staticmethod
    @untraced
    def from_tensor(mask: Tensor, *, capacity: int | None = None) -> "PreparedMask":
        """From bools of shape ([B,] [H,] Lq, Lk), where False hides. It never waits for a GPU.

        By default there is room for any values, which takes a quarter of the mask's bytes.
        """
        mask = _four_axes("mask", mask, "Lq, Lk")
        samples, heads, queries, keys = mask.shape
        shape = samples, heads, queries, keys
        return PreparedMask(_prepare_mask.from_tensor(mask, *shape, capacity)[0], shape)

    @staticmethod
    @untraced
    def from_intervals(
        key_begin: Tensor, key_end: Tensor, keys: int, *, capacity: int | None = None
    ) -> "PreparedMask":
        """Query i sees key j of `keys` if key_begin[..., i, n] <= j < key_end[..., i, n] for an n.

        The two are integers that broadcast to ([B,] [H,] Lq, K). Intervals may be empty, overlap or
        pass the ends. Without `capacity`, the host waits once for a count.
        """
        begin = _four_axes("key_begin", key_begin, "Lq, K")
        end = _four_axes("key_end", key_end, "Lq, K")
        samples, heads, queries = (
            begin.shape[axis] if end.shape[axis] == 1 else end.shape[axis] for axis in range(3)
        )
        shape = samples, heads, queries, keys
        return PreparedMask(_prepare_mask.from_intervals(begin, end, *shape, capacity)[0], shape)

    @staticmethod
    @untraced
    def from_blocks(
        blocks: Tensor,
        block_size: int | tuple[int, int],
        *,
        lengths: tuple[int, int] | None = None,
        partial_blocks: Tensor | None = None,
        capacity: int | None = None,
    ) -> "PreparedMask":
        """From a bool for each block of (queries, keys), as ([B,] [H,] rows, columns).

        Args:
            lengths: (Lq, Lk), if they end within the last row or column of blocks.
            partial_blocks: bools of (N, *block_size), cut to the lengths. `blocks` then holds
                integers: 0 hides a block, -1 shows it, and n > 0 gives it partial_blocks[n - 1].
            capacity: without it the host waits once for a count, unless the block sizes are
                multiples of 64 and there are no partial blocks.
        """
        blocks = _four_axes("blocks", blocks, "rows, columns")
        samples, heads, rows, columns = blocks.shape
        down, across = block_size if isinstance(block_size, tuple | list) else (block_size,) * 2
        queries, keys = lengths or (rows * down, columns * across)
        shape = samples, heads, queries, keys
        source = blocks, partial_blocks, down, across
        return PreparedMask(_prepare_mask.from_blocks(*source, *shape, capacity)[0], shape)

    @staticmethod
    @untraced
    def from_block_mask(
        block_mask: "BlockMask", B: int | None = None, H: int | None = None
    ) -> "PreparedMask":
        """What compiled FlexAttention makes of a BlockMask. Only its partial blocks are evaluated.

        Give the call's B or H if the BlockMask has 1 there but its mask_mod reads b or h. The host
        waits for the device.
        """
        return from_grid(_block_mask.evaluate(block_mask, B, H))

    @staticmethod
    @untraced
    def from_mask_mod(
        mask_mod: MaskMod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Device
    ) -> "PreparedMask":
        """From mask_mod(b, h, q_idx, kv_idx), with the arguments of `create_block_mask`.

        B or H is None if the function does not read b or h. It is evaluated on every pair, a piece
        at a time, and the host waits for the device.
        """
        return from_grid(_mask_mod.evaluate(mask_mod, B, H, (Q_LEN, KV_LEN), device))


def from_grid(grid: _mask_mod.Grid) -> PreparedMask:
    return PreparedMask.from_blocks(
        grid.blocks, grid.block_size, lengths=grid.lengths, partial_blocks=grid.partial_blocks
    )


torch.export.register_dataclass(PreparedMask, serialized_type_name="attnkit.PreparedMask")
torch.serialization.add_safe_globals([PreparedMask])  # an exported program keeps example inputs
