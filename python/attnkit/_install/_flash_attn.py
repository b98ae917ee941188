"""`import flash_attn` and `import flash_attn_interface`.

A package that is absent gets a stand-in, from a folder that joins `sys.path`. One that is installed
keeps its modules, and its public functions try attnkit's first.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _C, flash_attn, flash_attn_3
from .._errors import ArgumentError
from .._imports import Watch
from ._choice import DROPOUT, OURS, REFUSED, counts, why_not_on

_STAND_INS = Path(__file__).with_name("stand_ins")
_PACKAGES = {"flash_attn": ("v2", flash_attn), "flash_attn_interface": ("v3", flash_attn_3)}
# If these find flash-attn, their import fails without its compiled extension.
_EXTENSION_USERS = "xformers", "transformer_engine"


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], dropout: bool) -> Any:
    names = list(inspect.signature(theirs).parameters)
    own = inspect.signature(ours).parameters
    # Early releases of FlashAttention-3 have no such option, and some always return lse too.
    if "return_attn_probs" in own and "return_attn_probs" not in names:
        return theirs

    def attempt(args: dict[str, Any]) -> Any:
        if args.get("dropout_p") and not dropout:
            return DROPOUT
        if not args.keys() <= own.keys() or args.get("scheduler_metadata") is not None:
            return REFUSED
        try:
            return why_not_on(args[names[0]].get_device(), args[names[0]].dtype) or ours(**args)
        except (ArgumentError, NotImplementedError):
            return REFUSED

    @functools.wraps(theirs)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return theirs(*args, **kwargs)
        result = attempt(dict(zip(names, args, strict=False), **kwargs))
        counts[result if isinstance(result, str) else OURS] += 1
        return theirs(*args, **kwargs) if isinstance(result, str) else result

    return run


def _go_in_front(undo: ExitStack, name: str, ours: ModuleType, dropout: bool) -> None:
    def patch(package: ModuleType) -> None:
        modules = {package, sys.modules.get(f"{name}.flash_attn_interface", package)}
        for function in [n for n in vars(ours) if n.endswith(("_func", "_with_kvcache"))]:
            # Both modules get the same object, or pickle would refuse it.
            wrap = functools.cache(functools.partial(_either, getattr(ours, function)))
            for module in modules:
                if theirs := getattr(module, function, None):
                    setattr(module, function, wrap(theirs, dropout))
                    undo.callback(setattr, module, function, theirs)

    undo.callback(Watch(name, patch).cancel)


def _forget(name: str) -> dict[str, ModuleType]:
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] == name}


def _stand_in(undo: ExitStack, name: str, folder: str) -> None:
    hidden = _forget(name)
    sys.path.append(folder)

    @undo.callback
    def leave() -> None:
        sys.path[:] = [entry for entry in sys.path if entry != folder]
        _forget(name)
        sys.modules.update(hidden)


def _is_installed(name: str) -> bool:
    """FlashAttention-4 alone leaves only a namespace, and a spawned child inherits `sys.path`."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    return origin is not None and not Path(origin).is_relative_to(_STAND_INS)


def _lacks_kernels() -> bool:
    """For this machine's GPUs. Asking for their kind would start CUDA, and so break a fork."""
    return bool(torch.version.hip or not _C.cuda_version) and torch.cuda.device_count() > 0


def install(undo: ExitStack, dropout: bool, insists: bool) -> None:
    may_stand_in = insists or not (any(map(_is_installed, _EXTENSION_USERS)) or _lacks_kernels())
    for name, (folder, ours) in _PACKAGES.items():
        if _is_installed(name):
            _go_in_front(undo, name, ours, dropout)
        elif may_stand_in:
            _stand_in(undo, name, str(_STAND_INS / folder))
