"""Runs the attention of an unedited program on attnkit."""

import contextlib

from . import _flash_attn, _multi_head, _sdpa, _varlen
from ._choice import call_counts, counts

__all__ = ["call_counts", "install", "uninstall"]

_undo = contextlib.ExitStack()


def install(*, dropout: bool = False, flash_attn: bool | None = None) -> None:
    """Sends PyTorch's attention to attnkit, in every thread, and makes `flash_attn` importable.

    A call stays with PyTorch if attnkit cannot take it or is not known to be quicker. `call_counts`
    tells which went where. A second `install` replaces the first, and starts the counts again.

    Args:
        dropout: also take calls with dropout. The same seed then drops other weights than
            PyTorch's, and those calls have no second derivative.
        flash_attn: stand in for the `flash_attn` and `flash_attn_interface` packages. By default,
            not beside a library that would then look for their compiled extension, nor where
            there is an AMD GPU, or any GPU and a CPU-only build.
    """
    uninstall()
    counts.clear()
    _sdpa.install(_undo, dropout)
    _multi_head.install(_undo)
    _varlen.install(_undo)
    if flash_attn is not False:
        _flash_attn.install(_undo, dropout, insists=bool(flash_attn))


def uninstall() -> None:
    """Undoes `install`. What was compiled, or imported from `flash_attn`, stays on attnkit."""
    _undo.close()
