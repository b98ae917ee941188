"""vLLM's back end for latent attention (MLA). Prompts too attend to the latents as they lie in the
cache, so to vLLM every token is a decode, and a layer's step is one write and one `decode`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata, MLAAttentionImpl

from .._decode import decode
from . import backend


@dataclass
class Step:
    """What vLLM's layer reads of its metadata."""

    decode: backend.Step
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    prefill: None = None


class Builder(backend.Builder):
    def build(  # type: ignore[override]
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        return Step(step, step.tokens, step.tokens, len(step.lengths))

    def update_draft_decode_metadata(self, metadata: Step) -> None:  # type: ignore[override]
        super().update_draft_decode_metadata(metadata.decode)


class Layer(MLAAttentionImpl):  # type: ignore[misc]
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        sliding_window: int | None,
        kv_cache_dtype: str,
        attn_type: str,
        kv_lora_rank: int,
        # vLLM's layer itself absorbs the projections that these describe.
        q_lora_rank: int | None,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: object,
        **others: object,
    ) -> None:
        backend.refuse_unoffered(Backend, attn_type, kv_cache_dtype, others)
        if not qk_rope_head_dim:
            raise NotImplementedError("attnkit does not offer a qk_rope_head_dim of 0")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_lora_rank = kv_lora_rank
        self.reach = None if sliding_window is None else sliding_window - 1
        self.null_page = torch.zeros(1, dtype=torch.int32)  # vLLM builds a model under its device

    def _caches(self, kv_cache: Tensor, scale: Tensor) -> dict[str, Any]:
        """From (N, P, latent + rotary) to the arguments of `decode`."""
        scales = {}
        if kv_cache.dtype.itemsize == 1:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            scales = {"k_scale": scale, "v_scale": scale}
        v_cache, k_cache = kv_cache[:, :, None].tensor_split((self.kv_lora_rank,), -1)
        return {"k_cache": k_cache, "v_cache": v_cache, **scales}

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # only says that the scale is 1
    ) -> None:
        """Each token is a sample without queries, which its slot alone places."""
        if not kv_cache.numel():  # vLLM is measuring memory
            return
        slots = slot_mapping.view(-1, 1)
        k, v = k_pe[: len(slots), None], kv_c_normed[: len(slots), None, None]
        decode(
            k[:, :0], k=k, v=v, slots=slots, lengths=0,
            page_table=self.null_page.expand(len(slots)), **self._caches(kv_cache, k_scale),
        )  # fmt: skip

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Step,
        layer: Any,
    ) -> tuple[Tensor, None]:
        """q is (T, H, latent + rotary), or those two parts."""
        qv, q_rotary = q.tensor_split((self.kv_lora_rank,), -1) if isinstance(q, Tensor) else q
        step = attn_metadata.decode
        out = decode(
            q_rotary, qv=qv, q_offsets=step.q_offsets, max_queries=step.max_queries,
            lengths=step.lengths, page_table=step.page_table, causal=step.causal,
            window_left=self.reach, window_right=None if step.causal else self.reach,
            scale=self.scale, schedule=step.schedule,
            **self._caches(kv_c_and_k_pe_cache, layer._k_scale),
        )  # fmt: skip
        return out, None


class Backend(backend.Backend):
    @staticmethod
    def get_name() -> str:
        return "ATTNKIT_MLA"

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 576  # of a whole row

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return bool(attn_type == AttentionType.DECODER)

    @classmethod
    def supports_sink(cls) -> bool:
        return False
