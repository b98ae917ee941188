"""Exact attention on CPUs and NVIDIA GPUs."""

# First, so that the extension binds to the OpenMP runtime that torch brings.
import torch  # noqa: F401

from . import _C, distributed, flash_attn, ft_attention, jagged, natten, sll, transformers
from ._attention import attention, attention_backward
from ._C import last_kernel
from ._decode import decode
from ._heads_first import flash_attn_fwd, scaled_dot_product_attention
from ._merge import merge
from ._window import packed_window_attention, window_attention

__version__ = _C.version
__all__ = [
    "attention",
    "attention_backward",
    "decode",
    "distributed",
    "flash_attn",
    "flash_attn_fwd",
    "ft_attention",
    "jagged",
    "last_kernel",
    "merge",
    "natten",
    "packed_window_attention",
    "scaled_dot_product_attention",
    "sll",
    "transformers",
    "window_attention",
]
