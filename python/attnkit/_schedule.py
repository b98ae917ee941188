"""A schedule that the layers of one step share."""

import ctypes
from collections.abc import Callable
from typing import Any

from torch import Tensor, int8


class Schedule:
    """Lets `decode` divide a step's work once, instead of in each layer.

    Make one for each step, and give it to all the layers, on one stream. Between them the offsets,
    the lengths, the page table, `key_begin` and `rotary_start` must keep their values. A `k_cache`
    that comes a second time begins a new step, as when a forward is repeated to capture a graph.
    It changes no result, and a compiled call ignores it.
    """

    def __init__(self) -> None:
        self._key = ctypes.c_uint64()
        self._caches: frozenset[int] = frozenset()
        self._workspace: Tensor | None = None
        self._held: list[object] = []

    def _arguments(
        self, k_cache: Tensor, indices: object, measure: Callable[[], Any]
    ) -> tuple[Tensor, int]:
        """Each step allocates anew, so that a captured one uses its graph's memory."""
        if self._workspace is None or k_cache.data_ptr() in self._caches:
            # An invalid call has no size, and raises once it is made. No tensor may be empty.
            self._workspace = k_cache.new_empty(measure() or 1, dtype=int8)
            self._key.value, self._caches, self._held = 0, frozenset(), []
        self._caches |= {k_cache.data_ptr()}
        self._held.append(indices)  # the key knows them by address, which no other may get
        return self._workspace, ctypes.addressof(self._key)
