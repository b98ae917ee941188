"""attnkit as an attention back end of Hugging Face transformers 5."""

import functools


@functools.cache
def register() -> None:
    """Makes `attn_implementation="attnkit"` available. transformers is first imported here."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from . import _backend, _masks

    AttentionInterface.register("attnkit", _backend.attend)
    AttentionMaskInterface.register("attnkit", _masks.describe_mask)
    _masks.label_mask_functions()
    _backend.refuse_bypassing_models()
