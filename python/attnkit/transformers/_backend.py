"""The attention function that a model's layers call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from .._attention import Options, attention
from . import _keywords, _paged, _prepared
from ._packing import find_documents, separate
from ._rule import Rule, dense, hide, rule_of


def _usable_rule(mask: Tensor | None, q_length: int, kv_length: int) -> Rule | None:
    """The rule that `mask` carries, if it describes this layer."""
    rule = rule_of(mask)
    if rule is None or not rule.holds():
        return None
    fits = rule.shape[2] == q_length and rule.shape[3] == kv_length
    return rule if fits or not rule.options else None


def _mask_options(mask: Tensor | None, rule: Rule | None, q: Tensor, to_change: bool) -> Options:
    """With `to_change`, a mask among them is a tensor. Otherwise it is prepared, if it has been."""
    if rule is not None:
        return rule.unprepared() if to_change else rule.options.copy()
    mask = dense(mask)
    if mask is None:
        return {}
    if mask.dtype == torch.bool:
        return {"mask": mask if to_change else _prepared.carried_by(mask)}
    return {"bias": mask if mask.dtype == q.dtype else mask.float()}


def _selected(indices: Tensor, kv_length: int) -> Tensor:
    """A mask from each query's chosen keys, (B, Lq, n) or (B, H, Lq, n). Out of range is none."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    columns = torch.where((indices >= 0) & (indices < kv_length), indices, kv_length).long()
    keep = indices.new_zeros(*indices.shape[:3], kv_length + 1, dtype=torch.bool)
    return keep.scatter(3, columns, True)[..., :kv_length]


def _attend(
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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **kwargs: Any,
) -> Tensor:
    """Takes (B, H, L, D) tensors and returns (B, Lq, H, Dv).

    `s_aux` holds a sink for each head, and `sinks` one for each query, as (B, H, Lq, 1).
    """
    _keywords.check(kwargs)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    (q_batch, length, _, _), (batch, kv_length, _, _) = q.shape, k.shape
    if q_batch != batch:  # learned queries, shared by the batch
        q = q.expand(batch, -1, -1, -1)
    rule = _usable_rule(attention_mask, length, kv_length)
    offsets = find_documents(module, rule, q, k, position_ids, cu_seq_lens_q, cu_seq_lens_k)
    options = _mask_options(attention_mask, rule, q, indices is not None or offsets is not None)
    if indices is not None:
        hide(options, _selected(indices, kv_length))
    if position_bias is not None:
        bias = options.get("bias")
        options["bias"] = position_bias if bias is None else position_bias + bias
    if offsets is not None:
        unaware = indices is not None and rule is not None and "q_offsets" not in rule.options
        if unaware and not is_tracing(offsets):  # a trace has offsets for one document too
            raise NotImplementedError(
                "its indices were chosen across packed documents; pass use_cache=False, "
                "position_ids and no attention_mask"
            )
        separate(options, offsets, rule is not None and rule.padded, batch, length)
    if "mask" in options:
        options["mask"] = _prepared.for_both_passes(options["mask"], q, k, v)
    packed = "q_offsets" in options
    if packed:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)

    options.update({"scale": scaling, "softcap": softcap or 0.0, "dropout": dropout})
    options.update({"sinks": s_aux, "deterministic": bool(deterministic)})
    if sinks is None:
        out = attention(q, k, v, **options)
    else:
        out, lse = attention(q, k, v, return_lse=True, **options)
        sinks = sinks[..., 0].transpose(1, 2).reshape(out.shape[:-1])
        out = out * (lse.transpose(-1, -2) - sinks).sigmoid()[..., None].to(out.dtype)
    return (out.unflatten(0, (batch, length)) if packed else out).contiguous()


def attend(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """The output, and None for the weights. A refusal names the layer."""
    function = _paged.attend if "write_index" in kwargs else _attend
    try:
        return function(module, *args, **kwargs), None
    except NotImplementedError as error:
        raise NotImplementedError(f"attnkit cannot run {type(module).__name__}: {error}") from None
