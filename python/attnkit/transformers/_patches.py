"""Everything in transformers that attnkit replaces, for want of a hook."""

import functools
import inspect
import sys
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import nn
from transformers import PreTrainedModel, masking_utils
from transformers.generation import continuous_batching
from transformers.utils import generic

from . import _prepared
from ._masks import FACTORIES, Labelled, MaskFunction
from ._packing import PACKING_LAYERS, reads_text

_ASKS_FOR_FLASH = "is_flash_attention_requested"
_packing_configs: set[type] = set()


def label_mask_functions() -> None:
    """transformers builds masks from closures, which torch.compile does not let us look into."""

    def labelling(name: str, factory: Callable[..., MaskFunction]) -> Callable[..., MaskFunction]:
        def make(*args: Any, **kwargs: Any) -> MaskFunction:
            function = factory(*args, **kwargs)
            return function if kwargs else Labelled(function, name, args)

        return make

    for name in FACTORIES.keys() & vars(masking_utils):
        setattr(masking_utils, name, labelling(name, getattr(masking_utils, name)))


def prepare_own_masks() -> None:
    """A user's 4D mask goes straight to the layers, past the back end's mask function."""
    preprocess = masking_utils._preprocess_mask_arguments

    def preparing(config: Any, *args: Any, **kwargs: Any) -> Any:
        is_final, mask, *others = preprocess(config, *args, **kwargs)
        if is_final and config._attn_implementation == "attnkit":
            mask = _prepared.for_one_forward(mask)
        return is_final, mask, *others

    masking_utils._preprocess_mask_arguments = preparing


def _forwards(layer: type) -> dict[type, Any]:
    """Its own and its bases'."""
    found = {x: inspect.unwrap(vars(x)["forward"]) for x in layer.__mro__ if "forward" in vars(x)}
    return {base: x for base, x in found.items() if inspect.isfunction(x)}


def _packs_for_flash(forward: Any) -> bool:
    """Whether it gives a flash back end its own offsets, where it calls others once per window."""
    code = forward.__code__
    chooses = {"ALL_ATTENTION_FUNCTIONS", _ASKS_FOR_FLASH} <= set(code.co_names)
    return chooses and "'cu_seq_lens_q'" in repr(code.co_consts)


def _asks_for_packing(*args: Any, **kwargs: Any) -> Any:
    config: Any = args[0] if args else kwargs.get("config")
    if type(config) in _packing_configs and config._attn_implementation == "attnkit":
        return True
    return generic.is_flash_attention_requested(*args, **kwargs)


def _drop_the_texts_offsets(layer: Any) -> None:
    """Some models pass them on to the tower, where they would clash with its own."""
    forward = layer.forward
    names = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
    dropped = tuple(names - inspect.signature(forward).parameters.keys())

    @functools.wraps(forward)
    def dropping(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == "attnkit":
            kwargs = {name: x for name, x in kwargs.items() if name not in dropped}
        return forward(self, *args, **kwargs)

    layer.forward = dropping


def _let_towers_pack(model: nn.Module) -> None:
    """Within the file of such a tower, and for its configuration, attnkit counts as flash."""
    for kind, layer in {type(x): x for x in model.modules()}.items():
        config = getattr(layer, "config", None)
        if config is None or reads_text(config):
            continue
        for base, forward in _forwards(kind).items():
            if _packs_for_flash(forward):
                forward.__globals__[_ASKS_FOR_FLASH] = _asks_for_packing
                _packing_configs.add(type(config))
                if base not in PACKING_LAYERS:
                    PACKING_LAYERS.append(base)
                    _drop_the_texts_offsets(base)


def _knows_interface(layer: type) -> bool:
    """Whether a layer runs code from a file that looks back ends up."""
    return any("ALL_ATTENTION_FUNCTIONS" in x.__globals__ for x in _forwards(layer).values())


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


def inspect_models() -> None:
    """transformers lets any model select any registered name, and tells the back end nothing."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def checked_choice(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = choose(model, *args, **kwargs)
        if name == "attnkit":
            _extend_class_tables(model)
            _refuse_if_bypassing(model)  # has layers to judge only in set_attn_implementation
            _let_towers_pack(model)
        return name

    @functools.wraps(finish)
    def checked_finish(model: Any) -> None:
        if model.config._attn_implementation == "attnkit":
            _refuse_if_bypassing(model)
            _let_towers_pack(model)
        finish(model)

    PreTrainedModel.get_correct_attn_implementation = checked_choice
    PreTrainedModel.post_init = checked_finish


def _replace_for_attnkit(
    owner: Any, name: str, config_of: Callable[[Any], Any], result: object
) -> None:
    """Makes a function give `result`, if its first arguments select attnkit."""
    function = getattr(owner, name, None)
    if function is None:  # another release's
        return

    @functools.wraps(function)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        is_ours = config_of(args)._attn_implementation == "attnkit"
        return result if is_ours else function(*args, **kwargs)

    setattr(owner, name, replaced)


def admit_to_generate_batch() -> None:
    """It knows back ends by name: it would replace attnkit, or deny it pages and CUDA graphs."""
    manager, setup = (
        continuous_batching.ContinuousBatchingManager,
        continuous_batching.initialization,
    )
    _replace_for_attnkit(manager, "switch_to_cb_friendly_attn", lambda args: args[1].config, None)
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _replace_for_attnkit(setup, name, itemgetter(0), None)
    for module in (setup, continuous_batching.cache):  # these ask whether it needs a mask
        _replace_for_attnkit(module, _ASKS_FOR_FLASH, itemgetter(0), True)
