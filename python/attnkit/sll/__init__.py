"""FBGEMM's 14 sll operators: call these functions, or `register()` them under its names."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ._attention import (
    jagged_dense_flash_attention,
    jagged_flash_attention_basic,
    multi_head_jagged_flash_attention,
)
from ._operators import (
    array_jagged_bmm_jagged_out,
    dense_jagged_cat_jagged_out,
    jagged2_softmax,
    jagged2_to_padded_dense,
    jagged_dense_bmm,
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_mul_jagged_out,
    jagged_jagged_bmm,
    jagged_jagged_bmm_jagged_out,
    jagged_self_substraction_jagged_out,
    jagged_softmax,
)

__all__ = [
    "array_jagged_bmm_jagged_out",
    "dense_jagged_cat_jagged_out",
    "jagged2_softmax",
    "jagged2_to_padded_dense",
    "jagged_dense_bmm",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_mul_jagged_out",
    "jagged_dense_flash_attention",
    "jagged_flash_attention_basic",
    "jagged_jagged_bmm",
    "jagged_jagged_bmm_jagged_out",
    "jagged_self_substraction_jagged_out",
    "jagged_softmax",
    "multi_head_jagged_flash_attention",
    "register",
]

# FBGEMM fills each of these that it finds free, even if an alias such as Autograd covers it.
_KEYS = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutogradMeta"


def _schema(function: Callable[..., Any]) -> str:
    """FBGEMM's schemas have its functions' defaults, but only those of the attention operators
    include `allow_tf32`, and none includes `padding_value`."""

    def argument(p: inspect.Parameter) -> str:
        optional = p.name == "use_fbgemm_kernel" or "attention" in function.__name__
        default = f"={p.default}" if optional and p.default is not p.empty else ""
        return f"{p.annotation.__name__} {p.name}{default}"

    signature = inspect.signature(function)
    result = "Tensor" if signature.return_annotation is torch.Tensor else "(Tensor, Tensor)"
    return f"({', '.join(map(argument, signature.parameters.values()))}) -> {result}"


@functools.cache  # which also keeps the registrations alive
def _library() -> torch.library.Library:
    library = torch.library.Library("fbgemm", "FRAGMENT")
    for name in __all__[:-1]:
        function, op = globals()[name], f"sll_{name}"
        if not hasattr(torch.ops.fbgemm, op):
            library.define(op + _schema(function))
        for key in _KEYS:
            library.impl(op, function, key, allow_override=True)
        torch.library.register_fake(f"fbgemm::{op}", function, lib=library, allow_override=True)
    return library


def register() -> None:
    """Runs `torch.ops.fbgemm.sll_*` on attnkit, with FBGEMM absent, or imported at any time."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library()
