"""A step of `generate_batch`, whose requests lie end to end in one row.

In a step of decodes the kernel appends to the pages and reads them in place. In any other,
transformers writes the cache and gathers each request's keys.
"""

from typing import Any

from torch import Tensor, nn

from .._attention import attention
from .._decode import decode
from .._operator import untraced
from .._schedule import Schedule
from . import _keywords
from ._rule import rule_of

# What transformers' cache and sampler are told, beside the layer.
_BOOKKEEPING = "read_index", "write_index", "logits_indices", "logits_processor_args"


def _window(layer: Any, mask: Tensor | None) -> int | None:
    """The keys that a query sees, its own included. As for the cache, the configuration decides."""
    rule = rule_of(mask)  # 5.17 makes a mask, and 5.27 none
    is_causal = mask is None or (rule is not None and rule.holds() and "causal" in rule.options)
    if not is_causal:
        raise NotImplementedError("generate_batch needs a causal mask, with or without a window")
    kinds = getattr(layer.config, "layer_types", None)
    is_full = kinds is not None and kinds[layer.layer_idx] != "sliding_attention"
    return None if is_full else getattr(layer.config, "sliding_window", None)


def _update_cache(
    layer: Any, slides: bool, k: Tensor, v: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """In transformers 5.17 the back end does this. In 5.27 the layer has done it."""
    cache, table = kwargs["cache"], kwargs["block_table"]
    del kwargs["max_seqlen_q"], kwargs["max_seqlen_k"]
    if isinstance(kwargs["cu_seq_lens_k"], dict):
        kind = "sliding_attention" if slides else "full_attention"
        kwargs["cu_seq_lens_k"] = kwargs["cu_seq_lens_k"][kind]
    if table is None:
        k, v = cache.update(k, v, layer.layer_idx, kwargs["read_index"], kwargs["write_index"])
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    group, index = cache.layer_index_to_group_indices[layer.layer_idx]
    kwargs["block_table"] = table[group]
    for name, slots in (("k_cache", cache.key_cache), ("v_cache", cache.value_cache)):
        kwargs[name] = slots[index].unflatten(0, (-1, cache.block_size))
    return k, v


def _pages(layer: Any, k_offsets: Any, table: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
    """The arguments of `decode` that say where the keys are."""
    # 5.27 gives V as K's own pages shifted by one, and uses every other page. A call may not
    # write to tensors that overlap.
    stride = 2 if v.data_ptr() - k.data_ptr() == k.stride(0) * k.itemsize else 1
    # Later layers share the first one's work. A graph's capture repeats a forward, and so that too.
    first, shared = getattr(k_offsets, "attnkit_pages", (layer.layer_idx, {}))
    if layer.layer_idx <= first:
        shared = {
            "lengths": k_offsets.diff(),
            "page_table": table // stride,
            "schedule": Schedule(),
        }
        k_offsets.attnkit_pages = layer.layer_idx, shared
    return {"k_cache": k[::stride], "v_cache": v[::stride], **shared}


@untraced  # as transformers' own update is: the cache is many views of one tensor
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,  # the offsets say as much
    cu_seq_lens_q: Tensor,
    **kwargs: Any,
) -> Tensor:
    """Takes (1, H, T, D) tensors and returns (1, T, H, Dv)."""
    if dropout:
        raise NotImplementedError("generate_batch has no dropout; call model.eval()")
    window = _window(module, attention_mask)
    if "max_seqlen_q" in kwargs:
        key, value = _update_cache(module, window is not None, key, value, kwargs)
    k_offsets, table = kwargs.pop("cu_seq_lens_k"), kwargs.pop("block_table", None)
    caches = kwargs.pop("k_cache", None), kwargs.pop("v_cache", None)
    _keywords.check({name: x for name, x in kwargs.items() if name not in _BOOKKEEPING})
    if not isinstance(k_offsets, Tensor):
        raise NotImplementedError("it does not update generate_batch's cache")

    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    options: dict[str, Any] = {"causal": True, "window_left": window and window - 1}
    options |= {
        "q_offsets": cu_seq_lens_q,
        "scale": scaling,
        "softcap": softcap or 0.0,
        "sinks": s_aux,
    }
    if table is None:
        out = attention(q, k, v, k_offsets=k_offsets, **options)
    else:
        options |= _pages(module, k_offsets, table, *caches)
        out = decode(q, k=k, v=v, lengths_include_new=True, max_queries=1, **options)
    result: Tensor = out[None].contiguous()
    return result
