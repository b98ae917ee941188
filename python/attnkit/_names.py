"""Makes an error about a tensor's dtype or device name the argument that the user passed."""

import inspect
import re
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Not shapes: a message would show that of a view which the user never saw.
_SUBJECT = re.compile(r"[\w.]+(?= has dtype | is on )")

_passed: dict[CodeType, dict[str, str]] = {}


def schema_name(field: str) -> str:
    """A C field's name as a schema has it: `a.values` is `a`, and `a.offsets` is `a_offsets`."""
    return field.removesuffix(".values").replace(".", "_")


def passes(**arguments: str) -> Callable[[Function], Function]:
    """Declares the names, separated by spaces, under which a function passes each argument on.

    It does not wrap the function, which would slow every call and share one cache among all such
    functions under torch.compile.
    """

    def declare(function: Function) -> Function:
        _passed[function.__code__] = arguments
        return function

    return declare


def renamed(error: ValueError) -> ValueError:
    """Follows the argument that an error is about out through the functions that are running."""
    message = str(error)
    if subject := _SUBJECT.match(message):
        name = schema_name(subject[0])
        for frame, _line in traceback.walk_stack(inspect.currentframe()):
            for own, inner in _passed.get(frame.f_code, {}).items():
                if name in inner.split() and frame.f_locals[own] is not None:
                    name = own
                    break
        error.args = (name + message[subject.end() :],)
    return error
