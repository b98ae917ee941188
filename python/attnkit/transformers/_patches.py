"""Everything in transformers that attnkit replaces, for want of a hook."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel, masking_utils

from ._masks import FACTORIES, Labelled, MaskFunction


def label_mask_functions() -> None:
    """transformers builds masks from closures, which torch.compile does not let us look into."""

    def labelling(name: str, factory: Callable[..., MaskFunction]) -> Callable[..., MaskFunction]:
        def make(*args: Any, **kwargs: Any) -> MaskFunction:
            function = factory(*args, **kwargs)
            return function if kwargs else Labelled(function, name, args)

        return make

    for name in FACTORIES.keys() & vars(masking_utils):
        setattr(masking_utils, name, labelling(name, getattr(masking_utils, name)))


def _knows_interface(layer: type) -> bool:
    """Whether a layer runs code from a file that looks back ends up."""
    forwards = (inspect.unwrap(vars(x)["forward"]) for x in layer.__mro__ if "forward" in vars(x))
    return any("ALL_ATTENTION_FUNCTIONS" in getattr(x, "__globals__", ()) for x in forwards)


def _refuse_if_bypassing(model: nn.Module) -> None:
    """Such a model would be right, since it gets eager's mask, but would never run attnkit."""
    layers = {type(x) for x in model.modules()}
    if any("Attention" in x.__name__ for x in layers) and not any(map(_knows_interface, layers)):
        raise NotImplementedError(
            f"{type(model).__name__} computes attention itself and would bypass attnkit; "
            "choose another attn_implementation"
        )


def _extend_class_tables(model: nn.Module) -> None:
    """Older layers are picked from a table by the back end's name. attnkit gets the eager ones."""
    for base in type(model).__mro__:
        for name, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                table.setdefault("attnkit", table["eager"])


def refuse_bypassing_models() -> None:
    """transformers lets any model select any registered name."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def checked_choice(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = choose(model, *args, **kwargs)
        if name == "attnkit":
            _extend_class_tables(model)
            _refuse_if_bypassing(model)  # has layers to judge only in set_attn_implementation
        return name

    @functools.wraps(finish)
    def checked_finish(model: Any) -> None:
        if model.config._attn_implementation == "attnkit":
            _refuse_if_bypassing(model)
        finish(model)

    PreTrainedModel.get_correct_attn_implementation = checked_choice
    PreTrainedModel.post_init = checked_finish
