"""The three classes that vLLM asks of a back end. A layer's whole step is one `decode`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from .._attention import attention
from .._decode import decode
from .._schedule import Schedule


@dataclass
class Step:
    """Views of vLLM's own buffers, so a graph's replay reads each step's values."""

    tokens: int
    causal: bool
    q_offsets: Tensor
    max_queries: int  # while a graph is captured, the most of any replay
    lengths: Tensor
    page_table: Tensor
    slots: Tensor
    schedule: Schedule = field(default_factory=Schedule)


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # which is abstract

    def build(
        self,
        common_prefix_len: int,  # always 0; the kernels find shared prefixes
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError("attnkit does not offer a causal flag for each request")
        for name in ("mm_req_doc_ranges", "rswa_prefix_lens"):
            if getattr(batch, name) is not None:
                raise NotImplementedError(f"attnkit does not offer the mask of {name}")
        requests, tokens = batch.num_reqs, batch.num_actual_tokens
        return Step(
            tokens,
            batch.causal,
            batch.query_start_loc[: requests + 1],
            batch.max_query_len,
            batch.seq_lens[:requests],
            batch.block_table_tensor[:requests],
            batch.slot_mapping[:tokens],
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        metadata.schedule = Schedule()


def refuse_unoffered(
    backend: type["Backend"], attn_type: str, kv_cache_dtype: str, others: dict[str, object]
) -> None:
    """vLLM asks a back end what it supports on a GPU, but not on the CPU."""
    refused = [name for name, value in others.items() if value is not None]
    if not backend.supports_attn_type(attn_type):
        refused.append(f"attn_type {attn_type}")
    if not backend.supports_kv_cache_dtype(kv_cache_dtype):
        refused.append(f"kv_cache_dtype {kv_cache_dtype}")
    if refused:
        raise NotImplementedError(f"attnkit does not offer {', '.join(refused)}")


class Layer(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        refuse_unoffered(Backend, attn_type, kv_cache_dtype, others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name, self.sinks = kv_sharing_target_layer_name, sinks
        self.softcap = logits_soft_cap or 0.0
        self.reach = None if sliding_window is None else sliding_window - 1
        # vLLM builds a model under its device.
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """query is (T, H, D), key and value are (T, Hk, D), and kv_cache is (N, Hk, P, 2 D)."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("attnkit does not offer output_scale or output_block_scale")
        step = attn_metadata
        if step is None:  # vLLM is measuring memory
            return output.zero_()
        if self.kv_sharing_target_layer_name is not None:  # that layer has written the cache
            key = value = None
        tensors: list[Any] = [query, key, value, output]
        if len(query) != step.tokens:  # piecewise graphs pad these, but not the slots
            tensors = [None if x is None else x[: step.tokens] for x in tensors]
        q, k, v, out = tensors
        options: dict[str, Any] = {
            "q_offsets": step.q_offsets,
            "causal": step.causal,
            "window_left": self.reach,
            "window_right": None if step.causal else self.reach,
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
        }
        if self.attn_type == AttentionType.ENCODER_ONLY:
            out.copy_(attention(q, k, v, k_offsets=step.q_offsets, **options))
            return output
        if kv_cache.dtype.itemsize == 1:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            options |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k_cache, v_cache = kv_cache.transpose(1, 2).tensor_split((self.head_size,), -1)
        decode(
            q, k_cache, v_cache, k, v, lengths=step.lengths, lengths_include_new=True,
            page_table=step.page_table, slots=None if k is None else step.slots,
            max_queries=step.max_queries, out=out, schedule=step.schedule, **options,
        )  # fmt: skip
        return output


class Backend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "ATTNKIT"

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
