"""An operator's arguments, listed once and reached by name."""

import inspect
import re
from ast import literal_eval
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from torch import Tensor

from . import _C
from ._names import schema_name

Values = tuple[Any, ...]
Arguments = Any  # a named tuple whose fields are a schema's arguments
Launch = Callable[[Values, Arguments], Any]

_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
}
_ZEROS = {"bool": False, "float": 0.0, "int": 0, "SymInt": 0}  # any other type's is None


def _schema_type(kind: object) -> str:
    """Whatever may stand in a tensor's place, such as an int, is an argument of its own."""
    return "Tensor?" if Tensor in get_args(kind) else _SCHEMA_TYPES[kind]


class OptionList:
    """A function's keyword options, from a TypedDict. Each is None, False or 0 by default.

    `following` gives, by an option's name, the arguments that come next in a schema and are no
    options themselves, with their types.
    """

    def __init__(self, options: type, **following: Mapping[str, str]) -> None:
        annotations = inspect.get_annotations(options)
        self.types = {name: _schema_type(kind) for name, kind in annotations.items()}
        self.declared: dict[str, str] = {}
        for name, kind in self.types.items():
            self.declared |= {name: kind, **following.get(name, {})}

    def declare(self, last_required: str | None = None) -> str:
        """The options as a schema's text. Those after `last_required` get defaults, so that a
        program that was exported before they came still loads."""
        names = list(self.declared)
        optional = names[names.index(last_required) + 1 :] if last_required else []
        return ", ".join(
            f"{kind} {name}={_ZEROS.get(kind)}" if name in optional else f"{kind} {name}"
            for name, kind in self.declared.items()
        )

    def check(self, function: str, options: Mapping[str, object]) -> None:
        for name in options:
            if name not in self.types:
                raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")

    def check_signature(self, function: Callable[..., object]) -> None:
        """For a function that spells its options out: they must be these, with these defaults."""
        defaults = function.__kwdefaults__ or {}
        spelt = {n: x for n, x in defaults.items() if n not in ("return_lse", "schedule")}
        listed = {name: _ZEROS.get(kind) for name, kind in self.types.items()}
        if differing := {name for name, _ in spelt.items() ^ listed.items()}:
            raise TypeError(f"{function.__name__} and its Options disagree on {sorted(differing)}")


class Schema:
    """An operator's signature in torch's notation, and its arguments' names and order."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.name, _, arguments = text.partition(") ->")[0].partition("(")
        self.types = {name: kind for kind, name in re.findall(r"(\S+) (\w+)\S*", arguments)}
        self.names = tuple(self.types)
        self.positions = {name: i for i, name in enumerate(self.names)}
        self.zeros = {name: _ZEROS.get(kind) for name, kind in self.types.items()}
        defaults = re.findall(r"=([\w.]+)", arguments)
        self.defaults = (None,) * (len(self.names) - len(defaults)) + (
            *map(literal_eval, defaults),
        )
        self.Arguments: Any = namedtuple("Arguments", self.names)  # type: ignore[misc]

    def arrange(self, **named: object) -> Values:
        """The arguments in order. One that is not given is None, False or 0."""
        return tuple({**self.zeros, **named}.values())

    def replace(self, args: Values, changes: Mapping[str, object]) -> Values:
        values = list(args)
        for name, value in changes.items():
            values[self.positions[name]] = value
        return tuple(values)


def _field_numbers(operation: str) -> dict[str, int]:
    """Where a backward and its forward both have a name, it means the forward's field."""
    numbers: dict[str, int] = {}
    for number, field in enumerate(_C.fields(operation)):
        numbers.setdefault(schema_name(field), number)
    return numbers


def _routes(
    operation: str, names: Sequence[str], fields: Mapping[str, str]
) -> tuple[tuple[int, ...], ...]:
    numbers = _field_numbers(operation)
    targets = [fields.get(name, name).split() for name in names]
    if unknown := [field for some in targets for field in some if field not in numbers]:
        raise TypeError(f"the table of {operation}'s fields has no {', '.join(unknown)}")
    return tuple(tuple(numbers[field] for field in some) for some in targets)


def bind(operation: str, outputs: Sequence[str], inputs: Sequence[str], /, **fields: str) -> Launch:
    """A function of (outputs, inputs), two tuples with these names, that runs a C operation.

    Each value goes to the field of its name, or to those that `fields` gives for it, separated by
    spaces. A name with no field raises here, at import, unless `fields` gives "" for it.
    """
    return _C.bind(
        operation, _routes(operation, outputs, fields), _routes(operation, inputs, fields)
    )


def bind_direct(
    operation: str,
    inputs: Sequence[str],
    options: Sequence[str] = (),
    *,
    fields: Mapping[str, str] | None = None,
    views: Mapping[str, str] | None = None,
    record: Callable[..., Any] | None = None,
    leading: int = 3,
) -> Callable[..., Any]:
    """A function of the inputs, and then of a dict of any options, that makes and fills results.

    It skips the dispatcher, and returns None if torch has to see the call or the call is invalid.
    `views` rearranges arguments' and results' axes, as extension/views.h describes. `fields` is as
    for `bind`. With `record`, the `leading` inputs may need gradients: see `recorder` in
    extension/binding.h.
    """
    fields, views = fields or {}, views or {}

    def numbers(names: Sequence[str]) -> list[int]:
        return [number for (number,) in _routes(operation, names, fields)]

    keywords = dict(zip(options, numbers(options), strict=True))
    viewed = tuple(zip(numbers(list(views)), views.values(), strict=True))
    routes = _routes(operation, inputs, fields)
    return _C.bind_direct(operation, routes, viewed, keywords, record, leading if record else 0)
