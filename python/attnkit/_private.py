"""The private names of torch that attnkit uses. Any release may drop one.

A name that is missing is None here, or gives way to a slower public one. The extension reads these
too, and sends a call through the dispatcher unless it can see that nothing is watching.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, otherwise: object = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return otherwise


# Each gives False or 0 unless some part of torch has to see calls.
dispatch_modes = _find("_C._len_torch_dispatch_stack")
has_function_mode = _find("_C._is_torch_function_mode_enabled")
has_transform = _find("_C._are_functorch_transforms_active")
is_tracing = _find("_C._is_tracing", _find("jit.is_tracing", lambda: False))
is_profiling = _find("_C._autograd._profiler_enabled")
has_autocast = _find("_C._is_any_autocast_enabled", lambda: True)

# A default device is a function mode, whose module torch imports on first use.
with contextlib.suppress(ImportError):
    importlib.import_module("torch.utils._device")
default_device_mode = _find("utils._device.DeviceContext")
function_modes = _find("_C._len_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
push_function_mode = _find("_C._push_on_torch_function_stack")

# Inductor's allocators, which skip the dispatcher and so take half the time of torch.empty.
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_on_gpu = _find("_C._dynamo.guards._empty_strided_cuda")

current_gpu = _find("_C._cuda_getDevice", torch.cuda.current_device)
uses_gpu = _find("_C._cuda_hasPrimaryContext", torch.cuda.max_memory_reserved)
is_deterministic = _find(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
is_flash_enabled = _find("_C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
increment_version = _find("_C._increment_version", torch.autograd.graph.increment_version)
graph_task = _find("_C._current_graph_task_id")
saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
is_functional = _find("_is_functional_tensor", lambda _: False)
tell_tracer = _find("_check", lambda _: None)
compile_id = _find("_guards.CompileContext.current_compile_id", lambda: None)
nested_sizes = _find("Tensor._nested_tensor_size")

_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")


def hidden_from_dynamo(kernel: Function) -> Function:
    """Dynamo would compile a kernel that the dispatcher calls between two graphs."""
    if _set_strategy is None or _strategy is None or _SKIP is None:
        return torch.compiler.disable(kernel)  # type: ignore[no-any-return]
    _set_strategy(kernel.__code__, _strategy(_SKIP, _SKIP))
    return kernel


def forget_kernels(op: object) -> None:
    """Tracers remember which of an operator's kernels each dispatch key leads to."""
    getattr(op, "_dispatch_cache", {}).clear()


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` would spend microseconds on looking for functorch's wrappers."""
    base: Any = super(torch.autograd.Function, function)
    return getattr(base, "apply", function.apply)  # type: ignore[no-any-return]
