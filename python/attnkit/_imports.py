"""Runs a function once a module is imported, for modules that are too slow to import unasked."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Watch:
    """Calls `then(module)` at once if the module is there, or else at the end of its import."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self.name, self.then, self.is_searching = name, then, False
        if module := sys.modules.get(name):
            then(module)
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        # A new list, since an import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, watch: Watch) -> None:
        self.loader, self.watch = loader, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.watch.cancel()
        self.watch.then(module)
