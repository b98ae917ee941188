"""The real vLLM, on attnkit's back end. `make test-engines` runs this."""

from vllm_on_cpu import MODEL, MOST_TOKENS, NEW_TOKENS, PAGE, engine, greedy, run_rounds

# isort: split
# That sets the environment, which vLLM and Triton read when they are imported.
import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import CommonAttentionMetadata

from attnkit.vllm import latent
from attnkit.vllm.backend import Backend
from paged import last_slots, plain_paged, step
from programs import ROOT, run
from reference import assert_near, plain_packed


def assert_transformers_agrees(model, results):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    for result in results:
        prompt = torch.tensor([result.prompt_token_ids])
        tokens = model.generate(
            prompt, max_new_tokens=NEW_TOKENS, eos_token_id=None, do_sample=False
        )
        assert list(result.outputs[0].token_ids) == tokens[0, -NEW_TOKENS:].tolist()


def test_greedy_tokens_under_chunked_prefill_and_prefix_caching():
    results, steps = run_rounds()
    assert_transformers_agrees(MODEL, results)
    assert max(len(x.prompt_token_ids) - x.num_cached_tokens for x in results) > MOST_TOKENS
    assert results[-3].num_cached_tokens >= 4 * PAGE
    assert steps == json.loads((ROOT / "tests/python/vllm_steps.json").read_text())


def test_windows_and_softcap(tmp_path):
    """The windowed layers have a table of their own, from which vLLM drops old pages."""
    config = transformers.Gemma2Config(
        vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=2, head_dim=32,
        num_attention_heads=4, num_key_value_heads=2, sliding_window=20, initializer_range=0.3,
        attn_logit_softcapping=1.0, query_pre_attn_scalar=32, tie_word_embeddings=True,
    )  # fmt: skip
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path)
    prompts = [{"prompt_token_ids": torch.randint(3, 256, (n,)).tolist()} for n in (100, 7, 30)]
    with engine(str(tmp_path), skip_tokenizer_init=True) as llm:
        assert_transformers_agrees(tmp_path, greedy(llm, prompts))


def test_latent_attention(tmp_path):
    config = transformers.DeepseekV3Config(
        vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=2,
        first_k_dense_replace=2, num_attention_heads=4, num_key_value_heads=4, q_lora_rank=32,
        initializer_range=0.1,
    )  # fmt: skip
    transformers.DeepseekV3ForCausalLM(config).save_pretrained(tmp_path)
    prompts = [{"prompt_token_ids": torch.randint(3, 256, (n,)).tolist()} for n in (100, 7, 30)]
    with (
        engine(str(tmp_path), "ATTNKIT_MLA", skip_tokenizer_init=True) as llm,
        mock.patch.object(latent, "decode", wraps=latent.decode) as decode,
    ):
        assert_transformers_agrees(tmp_path, greedy(llm, prompts))
    assert decode.call_args.kwargs["qv"].shape[1:] == (4, 512)


def test_the_plug_in_only_adds_names():
    code = """
import sys, torch
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Names
before = {x.name: x.value for x in Names}
load_general_plugins()
sys.modules["attnkit.vllm"].register()
added = {"ATTNKIT": "attnkit.vllm.backend.Backend", "ATTNKIT_MLA": "attnkit.vllm.latent.Backend"}
assert {x.name: x.value for x in Names} == before | added
assert not any(x.is_overridden() for x in Names)
assert "attnkit.vllm.backend" not in sys.modules
"""
    run(sys.executable, "-c", code)


def build(q_offsets, lengths, page_table, slots, backend=Backend, **changes):
    batch = CommonAttentionMetadata(
        q_offsets,
        q_offsets,
        lengths,
        len(lengths),
        len(slots),
        21,
        40,
        page_table,
        slots,
        **changes,
    )
    return backend.get_builder_cls()(None, [], None, "cpu").build(0, batch)


def layer(**options):
    return Backend.get_impl_cls()(4, 64, 0.2, 2, **options)


SINKS, SLOPES = torch.tensor([0.0, 1.0, -2.0, 3.0]), [0.5, 0.25, 0.125, 0.0625]
LAYERS = {
    "window": ({"sliding_window": 5}, {"window_left": 4}),
    "both_sides": ({"sliding_window": 5}, {"window_left": 4, "window_right": 4, "causal": False}),
    "sinks": ({"sinks": SINKS}, {"sinks": SINKS}),
    "softcap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
    "alibi": ({"alibi_slopes": SLOPES}, {"alibi_slopes": torch.tensor(SLOPES)}),
    "fp8": ({"kv_cache_dtype": "fp8"}, {}),
    "kv_sharing": ({"kv_sharing_target_layer_name": "earlier"}, {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    """Its tensors have three rows of padding, as in a piecewise graph."""
    given, meant = LAYERS[name][0], {"causal": True, "scale": 0.2, **LAYERS[name][1]}
    q, k_cache, v_cache, where = step("cpu")
    slots, scales = last_slots(where["page_table"]), torch.tensor([[0.5, 2.0], [4.0, 0.25]])
    stored = torch.cat([k_cache, v_cache], -1)
    if name == "fp8":
        stored = stored.to(torch.float8_e4m3fn)
        k_cache, v_cache = (
            x * s[:, None] for x, s in zip(stored.float().chunk(2, -1), scales, strict=True)
        )
        stored = stored.view(torch.uint8)
    tensors = [q, k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots]]
    tensors = [torch.cat([x, torch.full_like(x[:3], torch.nan)]) for x in tensors]
    cache, out = stored.clone(), torch.empty_like(tensors[0])
    if name == "kv_sharing":
        tensors[1].neg_()
    else:
        cache.flatten(0, 1)[slots] = 1
    owner = SimpleNamespace(_k_scale=scales[0], _v_scale=scales[1])
    metadata = build(**where, slots=slots, causal=meant["causal"])
    layer(**given).forward(owner, *tensors, cache.transpose(1, 2), metadata, out)
    assert torch.equal(cache, stored)
    assert_near(out[:-3], plain_paged(q, k_cache, v_cache, **where, **meant))


def latent_layer(**changes):
    sizes = {"q_lora_rank": None, "qk_nope_head_dim": 8, "qk_head_dim": 24, "v_head_dim": 8}
    given = {"sliding_window": None, "kv_cache_dtype": "auto", "attn_type": "decoder", **sizes}
    given |= {"kv_lora_rank": 48, "qk_rope_head_dim": 16, "kv_b_proj": None}
    return latent.Layer(4, 64, 0.2, 1, **given | changes)


@pytest.mark.parametrize("name", ["window", "both_sides", "fp8"])
def test_a_latent_layer(name):
    """On the CPU, vLLM gives such a model neither chunks of prompts nor an 8-bit cache."""
    given, meant = LAYERS[name][0], {"causal": True, "scale": 0.2, **LAYERS[name][1]}
    q, rows, _, where = step("cpu")
    stored = rows = rows[:, :, 0]
    slots, scale = last_slots(where["page_table"]), torch.tensor(0.5)
    if name == "fp8":
        stored = rows.to(torch.float8_e4m3fn)
        rows, stored = stored.float() * scale, stored.view(torch.uint8)
    new = torch.cat([rows.flatten(0, 1)[slots], torch.full((3, 64), torch.nan)])
    cache, ours = stored.clone(), latent_layer(**given)
    cache.flatten(0, 1)[slots] = 1
    padded = torch.cat([slots, torch.tensor([-1])])
    ours.do_kv_cache_update(new[:, :48], new[:, None, 48:], cache, padded, "", scale)
    assert torch.equal(cache, stored)
    metadata = build(**where, slots=slots, backend=latent.Backend, causal=meant["causal"])
    out, _ = ours.forward_mqa(q, cache, metadata, SimpleNamespace(_k_scale=scale))
    assert_near(out, plain_paged(q, rows[:, :, None], rows[:, :, None, :48], **where, **meant))


def test_an_encoder_only_layer():
    q, *_, where = step("cpu")
    (k, v), out, bounds = torch.randn(2, len(q), 2, 64), torch.empty_like(q), [0, 1, 5, 26]
    metadata = build(**where, slots=torch.zeros(len(q)), causal=False)
    encoder = layer(attn_type="encoder_only", sliding_window=3)
    encoder.forward(None, q, k, v, torch.tensor([]), metadata, out)
    meant = {"scale": 0.2, "window_left": 2, "window_right": 2}
    assert_near(out, plain_packed(q, k, v, bounds, bounds, **meant))


def test_refusals_name_their_cause():
    for name, value in [
        ("attn_type", "encoder_decoder"),
        ("kv_cache_dtype", "fp8_e5m2"),
        ("chunk_lookback", 1),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            layer(**{name: value})
    for name, value in [("kv_cache_dtype", "fp8_ds_mla"), ("indexer", 1), ("qk_rope_head_dim", 0)]:
        with pytest.raises(NotImplementedError, match=name):
            latent_layer(**{name: value})
    where = step("cpu")[-1]
    for name in ("causal", "mm_req_doc_ranges", "rswa_prefix_lens"):
        with pytest.raises(NotImplementedError, match=name):
            build(**where, slots=torch.zeros(26), **{name: torch.ones(4)})


def test_what_vllm_asks_on_a_gpu():
    asked = {
        "head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8", "block_size": 16,
        "use_mla": False, "has_sink": True, "use_sparse": False, "use_mm_prefix": False,
        "use_per_head_quant_scales": True, "device_capability": DeviceCapability(9, 0),
        "attn_type": "decoder", "has_sliding_window": True, "use_non_causal": True,
    }  # fmt: skip
    assert Backend.validate_configuration(**asked) == []
    for change in ({"head_size": 576}, {"use_mla": True}, {"use_dcp": True}, {"use_rswa": True}):
        assert len(Backend.validate_configuration(**asked | change)) == 1
    asked |= {"head_size": 576, "use_mla": True, "has_sink": False}
    assert latent.Backend.validate_configuration(**asked) == []
    for change in ({"use_sparse": True}, {"use_pcp": True}, {"kv_cache_dtype": "fp8_ds_mla"}):
        assert len(latent.Backend.validate_configuration(**asked | change)) == 1
