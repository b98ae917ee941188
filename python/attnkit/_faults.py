"""Bad values that kernels find in GPU memory."""

import torch

from . import _C, _private


def check_faults(*, wait: bool = True) -> None:
    """Raises `FaultError` if a kernel has found a bad offset, length or page, and clears them all.

    It covers this thread's calls on every stream, replays of any CUDA graph, and threads that have
    ended. It first waits for every GPU that the process uses. Without `wait` it takes microseconds,
    but knows only of the kernels that have run.
    """
    if wait and torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            if _private.uses_gpu(index):
                torch.cuda.synchronize(index)
    _C.check_faults()
