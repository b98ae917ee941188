"""NATTEN's `na2d`."""

from typing import Any, NoReturn

from torch import Tensor

from ._names import passes
from ._operator import without_default_device
from ._window import Pair, attend, checked_dilation, per_axis

__all__ = ["na2d"]


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(f"na2d does not offer {name}")


@without_default_device
@passes(query="q", key="k", value="v")
def na2d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Pair,
    stride: Pair | None = 1,
    dilation: Pair | None = 1,
    is_causal: bool | tuple[bool, bool] | None = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    attention_kwargs: dict[str, Any] | None = None,
    backend: str | None = None,
    q_tile_shape: Any = None,
    kv_tile_shape: Any = None,
    backward_q_tile_shape: Any = None,
    backward_kv_tile_shape: Any = None,
    backward_kv_splits: Any = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: Any = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Neighbourhood attention on (B, X, Y, H, D), with windows that shift at the borders.

    `backend` and the options after it only tune NATTEN's kernels; attnkit picks its own.
    """
    stride, dilation = 1 if stride is None else stride, 1 if dilation is None else dilation
    if stride != 1 and per_axis("stride", stride) != (1, 1):
        _refuse("stride")
    if is_causal and any(per_axis("is_causal", is_causal)):
        _refuse("is_causal")
    if additional_keys is not None or additional_values is not None:
        _refuse("additional_values" if additional_keys is None else "additional_keys")
    if attention_kwargs:
        _refuse("attention_kwargs")
    sizes, steps = per_axis("kernel_size", kernel_size), checked_dilation(dilation)
    grid = tuple(query.shape)[1:3]  # slicing a Size is slower
    for size, step, length in zip(sizes, steps, grid, strict=False):
        if size < 2 or size * step > length:
            raise ValueError(
                f"kernel_size is {kernel_size} and dilation {dilation}, but each size must be at "
                f"least 2, and times its dilation fit the grid of {grid}"
            )
    scale = scale or None  # NATTEN takes 0 for the default too
    results = attend(query, key, value, None, sizes, steps, True, scale, return_lse)
    return (results[0], results[1].permute(0, 2, 3, 1)) if return_lse else results
