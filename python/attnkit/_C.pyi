from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")

version: str
cuda_version: str  # empty in a CPU-only build
AK_MAX_HEAD_SIZE: int

class FaultError(ValueError): ...

# For each argument, the fields that it goes to, as indices into `fields(operation)`.
_Routes: TypeAlias = tuple[tuple[int, ...], ...]

def fields(operation: str, /) -> list[str]: ...
def bind(
    operation: str, outputs: _Routes, inputs: _Routes, /
) -> Callable[[tuple[object, ...], tuple[object, ...]], int | None]: ...
def bind_direct(
    operation: str,
    inputs: _Routes,
    views: tuple[tuple[int, str], ...],
    keywords: dict[str, int],
    record: Callable[..., Any] | None,
    leading: int,
    /,
) -> Callable[..., Any]: ...

# The bits of a route, which torch.h explains.
WATCHED: int
RECORDED: int
AUTOCAST: int
PROFILED: int

def route(*args: object) -> int: ...
def is_direct(*args: object) -> bool: ...  # but for autocast and a default device
def call_without_default_device(
    function: Callable[..., _Result], args: tuple[object, ...], kwargs: dict[str, Any], /
) -> _Result: ...
def check_faults() -> None: ...
def last_kernel() -> str: ...
