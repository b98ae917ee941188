"""attnkit as an attention back end of Hugging Face transformers 5."""

import functools
from collections.abc import Iterable


def register(*, ignored_keywords: Iterable[str] = ()) -> None:
    """Makes `attn_implementation="attnkit"` available. transformers is first imported here.

    Args:
        ignored_keywords: keywords of your own that reach attention and mean nothing to it.
    """
    from . import _keywords

    if isinstance(ignored_keywords, str):
        raise TypeError(f"ignored_keywords is {ignored_keywords!r}, but must be a list of names")
    _keywords.IGNORED.update(ignored_keywords)
    _register_once()


@functools.cache
def _register_once() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    from . import _backend, _masks, _patches

    AttentionInterface.register("attnkit", _backend.attend)
    AttentionMaskInterface.register("attnkit", _masks.make_mask)
    _patches.label_mask_functions()
    _patches.prepare_own_masks()
    _patches.inspect_models()
    _patches.admit_to_generate_batch()
