"""A schedule that the layers of one step share."""

import ctypes
from collections.abc import Callable
from typing import Any

from torch import Tensor, int8


class Schedule:
    """Lets `decode` divide a step's work once, instead of in each layer.

    Give one to all the layers of a step, on one stream. Between them the offsets, the lengths, the
    page table, `key_begin` and `rotary_start` must keep their values. A call with the first layer's
    `k_cache` begins the next step. It changes no result, and a compiled call ignores it.
    """

    def __init__(self) -> None:
        self._key = ctypes.c_uint64()
        self._first_cache = 0
        self._workspace: Tensor | None = None

    def _arguments(self, k_cache: Tensor, measure: Callable[[], Any]) -> tuple[Tensor, int]:
        """Each step allocates anew, so that a captured one uses its graph's memory."""
        if self._workspace is None or k_cache.data_ptr() == self._first_cache:
            # An invalid call has no size, and raises once it is made. No tensor may be empty.
            self._workspace = k_cache.new_empty(measure() or 1, dtype=int8)
            self._key.value, self._first_cache = 0, k_cache.data_ptr()
        return self._workspace, ctypes.addressof(self._key)
