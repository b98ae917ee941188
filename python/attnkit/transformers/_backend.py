"""The attention function that a model's layers call, and the check that they will."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._attention import Options, attention
from ._masks import MaskRule

_PADDING = {"key_begin", "key_end", "mask"}


def _visibility(mask: MaskRule | Tensor | None, q: Tensor, k: Tensor, causal: bool) -> Options:
    if isinstance(mask, Tensor):
        return {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}
    if mask is None:
        # As for sdpa, more keys than queries then means a cache that is not yet full.
        return {"causal": causal, "top_left": q.shape[1] > 1}
    # Padding alone is the same for every query.
    same_queries = mask.q_length == q.shape[1] or set(mask.options) <= _PADDING
    if mask.kv_length != k.shape[1] or not same_queries:
        raise ValueError(
            f"the mask was made for {mask.q_length} queries and {mask.kv_length} keys, "
            f"but the layer has {q.shape[1]} and {k.shape[1]}"
        )
    return mask.options.copy()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, L, D) tensors and returns (B, Lq, H, Dv)."""
    if kwargs.get("output_attentions"):
        raise NotImplementedError('output_attentions needs attn_implementation="eager"')
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # learned queries, shared by the batch
        q = q.expand(k.shape[0], -1, -1, -1)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = _visibility(attention_mask, q, k, bool(causal))
    if attention_mask is None and causal and sliding_window:
        options["window_left"] = sliding_window - 1

    # As for flash-attention, padding or a caller's own mask overrides cu_seq_lens.
    if cu_seq_lens_q is not None and not set(options) & {*_PADDING, "bias", "diagonal"}:
        options.update({"q_offsets": cu_seq_lens_q, "k_offsets": cu_seq_lens_k, "top_left": False})
    batch = q.shape[:2]
    packed = "q_offsets" in options
    if packed:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    if position_bias is not None:
        if packed:
            raise NotImplementedError("a position bias cannot be combined with packed sequences")
        bias = options.get("bias")
        options["bias"] = position_bias if bias is None else position_bias + bias

    options.update({"scale": scaling, "softcap": softcap or 0.0, "dropout": dropout})
    options["sinks"] = s_aux
    out = attention(q, k, v, **options)
    return (out.unflatten(0, batch) if packed else out).contiguous(), None


def _bypasses_interface(model: Any) -> bool:
    """Whether the model's file has attention layers that never call a back end, or only its own."""
    names = vars(sys.modules[type(model).__module__])
    has_attention = any(
        "Attention" in name and isinstance(x, type) and nn.Module in x.__bases__
        for name, x in names.items()
        if getattr(x, "__module__", None) == type(model).__module__
    )
    takes_others = model._supports_sdpa or model._supports_flash_attn
    return has_attention and not (takes_others and "ALL_ATTENTION_FUNCTIONS" in names)


def refuse_bypassing_models() -> None:
    """transformers lets any model select any registered name, and has no hook to object."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = choose(model, *args, **kwargs)
        if name == "attnkit" and _bypasses_interface(model):
            raise NotImplementedError(
                f"{type(model).__name__} computes attention itself and would bypass attnkit; "
                "choose another attn_implementation"
            )
        return name

    PreTrainedModel.get_correct_attn_implementation = checked
