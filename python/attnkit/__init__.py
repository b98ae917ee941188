"""Exact attention on CPUs and NVIDIA GPUs."""

# First, so that the extension binds to the OpenMP runtime that torch brings.
import torch  # noqa: F401

from . import (
    _C,
    _flops,
    distributed,
    flash_attn,
    flash_attn_3,
    flash_mla,
    ft_attention,
    jagged,
    natten,
    sll,
    transformers,
)
from ._attention import attention, attention_backward
from ._C import FaultError, last_kernel
from ._decode import decode
from ._errors import ArgumentError
from ._faults import check_faults
from ._flex_attention import flex_attention
from ._heads_first import flash_attn_fwd, scaled_dot_product_attention
from ._imports import Watch as _Watch
from ._install import call_counts, install, uninstall
from ._mask import PreparedMask
from ._merge import merge
from ._schedule import Schedule
from ._window import packed_window_attention, window_attention

_Watch("torch.utils.flop_counter", _flops.register)

__version__ = _C.version
__all__ = [
    "ArgumentError",
    "FaultError",
    "PreparedMask",
    "Schedule",
    "attention",
    "attention_backward",
    "call_counts",
    "check_faults",
    "decode",
    "distributed",
    "flash_attn",
    "flash_attn_3",
    "flash_attn_fwd",
    "flash_mla",
    "flex_attention",
    "ft_attention",
    "install",
    "jagged",
    "last_kernel",
    "merge",
    "natten",
    "packed_window_attention",
    "scaled_dot_product_attention",
    "sll",
    "transformers",
    "uninstall",
    "window_attention",
]
