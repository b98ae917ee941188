"""Puts a function in front of one of PyTorch's kernels, through the dispatcher."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from .._operator import keys_after
from .._private import forget_kernels, hidden_from_dynamo
from ._choice import OURS, counts


def _kernel(attempt: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        result = attempt(*args, **kwargs)
        if type(result) is not str:
            counts[OURS] += 1
            return result
        counts[result] += 1
        return original(keys, *args, **kwargs)

    return kernel


def _original(op: Any, key: str) -> Any:
    if key == "BackendSelect":  # where PyTorch has no kernel, and goes on to the next key
        return lambda keys, *args, **kwargs: op.redispatch(keys_after(key, keys), *args, **kwargs)
    return torch.library.get_kernel(op, key).call_boxed


def override(
    undo: ExitStack,
    name: str,
    keys: Sequence[str],
    attempt: Callable[..., Any],
    kernel_of: Callable[[Any, Any], Any] = _kernel,
) -> None:
    """`attempt` returns the operator's result, or as a string its reason to leave it to PyTorch."""
    namespace, _, operator = name.partition("::")
    overloads = getattr(getattr(torch.ops, namespace), operator, None)
    if overloads is None:  # a private one may be gone
        return
    op = overloads.default
    originals = {key: _original(op, key) for key in keys}
    libraries = [torch.library.Library(namespace, "IMPL")]
    undo.callback(forget_kernels, op)
    undo.callback(libraries.clear)  # a library's kernels go with it
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key, original in originals.items():
            kernel = kernel_of(attempt, original)
            libraries[0].impl(operator, kernel, key, with_keyset=True, allow_override=True)
    forget_kernels(op)
