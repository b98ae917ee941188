"""Masks that are prepared once for all layers, and towers that pack their windows."""

import pytest
import torch
import transformers
from transformers import masking_utils as stock

import attnkit
import tiny_models as tiny
from attnkit import PreparedMask
from attnkit.transformers import _backend, _masks, _prepared
from reference import assert_near, plain
from test_transformers import assert_same_states_and_gradients, build, build_tiny
from test_transformers import calls as calls
from test_transformers_mask import USES, assert_attends_as, both_masks

LENGTH = 256


@pytest.fixture(params=["stored", "in pieces"])
def _both_ways(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(_prepared, "MOST_STORED_PAIRS", 0)


@pytest.fixture
def _any_size(monkeypatch):
    monkeypatch.setattr(_prepared, "LEAST_QUERIES", 1)
    monkeypatch.setattr(_prepared, "LEAST_PAIRS", 1)


both_ways, any_size = pytest.mark.usefixtures("_both_ways"), pytest.mark.usefixtures("_any_size")


def prepared_masks(calls):
    """The different ones. No layer may have got a tensor."""
    masks = [options["mask"] for options in calls if "mask" in options]
    assert all(isinstance(mask, PreparedMask) for mask in masks)
    return set(masks)


def padded_batch(device, length=LENGTH):
    keep = torch.arange(length) >= torch.tensor([[0], [7]])
    return {"input_ids": tiny.tokens(2, length).to(device), "attention_mask": keep.to(device)}


@both_ways
def test_chunks(device, calls):
    models = build_tiny("llama4_text", device, attention_chunk_size=100)
    inputs = padded_batch(device)
    decoders = [model.model for model in models]
    assert_same_states_and_gradients(decoders, inputs, inputs["attention_mask"])
    assert len(prepared_masks(calls)) == 1


@any_size
@both_ways
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_in_chunks(device, cache, calls):
    if cache == "static" and transformers.__version__.startswith("5.17."):
        pytest.skip("this transformers cannot make a static cache's chunked mask for any back end")
    options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, **padded_batch(device, 11)}
    models = build_tiny("llama4_text", device, attention_chunk_size=6)
    assert_near(*(torch.stack(model.generate(**options).logits) for model in models))
    assert len(prepared_masks(calls)) == 3


@both_ways
def test_images(device, calls):
    models = [model.model for model in build_tiny("gemma3", device)]
    inputs = padded_batch(device)
    inputs["token_type_ids"] = (torch.arange(LENGTH, device=device) // 70 % 2).expand(2, -1)
    assert_same_states_and_gradients(models, inputs, inputs["attention_mask"])
    assert len(prepared_masks(calls)) == len(set(models[0].config.text_config.layer_types))


def test_a_large_mask_is_never_stored(monkeypatch):
    monkeypatch.setattr(_prepared, "MOST_STORED_PAIRS", LENGTH**2 - 1)
    monkeypatch.delattr(stock, "sdpa_mask")
    mask = _masks.make_mask(1, LENGTH, LENGTH, mask_function=lambda b, h, i, j: j // 9 <= i // 9)
    numbers = torch.arange(LENGTH) // 9
    assert_attends_as(mask, torch.where(numbers <= numbers[:, None], 0, -torch.inf)[None, None])


@any_size
@both_ways
def test_a_prepared_mask_is_still_eagers(device):
    for use in USES.values():
        ours, eager = both_masks("no rule", "cpu")
        assert isinstance(ours.rule.options["mask"], PreparedMask)
        ours, eager = use(ours.to(device)), use(eager.to(device))
        assert_attends_as(ours, eager)
        assert torch.equal(ours, eager)


@any_size
def test_a_prepared_mask_enters_compiled_code():
    ours, eager = both_masks("no rule", "cpu")
    q, k, v = torch.randn(3, 2, 2, 8, 16)
    torch.compiler.reset()
    attend = torch.compile(_backend.attend, fullgraph=True, backend="aot_eager")
    expected = plain(*(x.transpose(1, 2) for x in (q, k, v)), bias=eager)
    assert_near(attend(torch.nn.Module(), q, k, v, ours)[0], expected)


def own_mask(device):
    return (torch.rand(2, 1, LENGTH, LENGTH) > 0.5).tril().logical_or(torch.eye(LENGTH)).to(device)


@pytest.mark.parametrize("inference", [False, True])
def test_own_mask_is_prepared_in_each_forward(device, inference, calls):
    ours, eager = build("llama", device)
    with torch.inference_mode(inference):
        tokens, mask = tiny.tokens(2, LENGTH).to(device), own_mask(device)
        for _ in range(2):
            mask.data.copy_(own_mask(device))  # which no version counts
            expected = eager(tokens, attention_mask=torch.where(mask, 0, -1e30))[0]
            assert_near(ours(tokens, attention_mask=mask)[0], expected)
    assert (len(calls), len(prepared_masks(calls))) == (4, 2)


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_an_own_mask_counts(device, inference):
    with torch.inference_mode(inference):
        mask = _prepared.for_one_forward(own_mask(device))
        mask[..., 0] = True
        assert_attends_as(mask, torch.where(mask, 0, -torch.inf))


@pytest.mark.parametrize("reentrant", [False, True])
def test_own_mask_with_checkpoints(device, reentrant):
    ours, eager = build("llama", device)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens, mask = tiny.tokens(2, LENGTH).to(device), own_mask(device)
    for model, given in (ours, mask), (eager, torch.where(mask, 0, -1e30)):
        model(tokens, attention_mask=given, use_cache=False)[0].sin().sum().backward()
    assert_near(ours.embed_tokens.weight.grad, eager.embed_tokens.weight.grad)


def test_own_mask_in_a_compiled_model():
    ours, _ = build("llama", "cpu")
    inputs = {"input_ids": tiny.tokens(2, LENGTH), "attention_mask": own_mask("cpu")}
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_near(compiled(**inputs, use_cache=False)[0], ours(**inputs)[0])


@any_size
def test_a_selection_is_prepared_for_both_passes(device, calls):
    models = [model.model for model in build_tiny("deepseek_v32", device, index_topk=4)]
    assert_same_states_and_gradients(models, {"input_ids": tiny.tokens(2, 32).to(device)}, ...)
    assert len(prepared_masks(calls)) == len(calls) > 0


@any_size
def test_packed_documents_within_a_prepared_mask(device):
    ours, eager = build_tiny("llama4_text", device, attention_chunk_size=4)
    tokens, offsets = tiny.tokens(1, 19).to(device), torch.tensor([0, 8, 19], device=device)
    positions = torch.cat([torch.arange(8), torch.arange(11)])[None].to(device)
    packed = ours(tokens, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert_near(packed.logits, torch.cat([eager(x).logits for x in tokens.split([8, 11], 1)], 1))


# ---- Towers ----


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"])
@torch.backends.cudnn.flags(enabled=False)  # its convolutions round to TF32
def test_a_tower_packs_its_windows(device, name, calls):
    towers = [model.model.visual for model in build_tiny(name, device)]
    grids = torch.tensor([[1, 12, 20], [1, 4, 4], [1, 2, 6]], device=device)
    patch = towers[0].patch_embed.proj.weight[0].numel()
    pixels = torch.randn(int(grids.prod(1).sum()), patch, device=device)
    assert_same_states_and_gradients(towers, {"hidden_states": pixels, "grid_thw": grids}, ...)
    assert len(calls) == len(towers[0].blocks)
    assert all(len(options["q_offsets"]) > len(grids) for options in calls)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_towers_layer_drops_the_texts_offsets(compiled):
    """Some models pass the text's keywords on to their towers."""
    ours, eager = (x.model.visual.blocks[0].attn for x in build_tiny("qwen2_5_vl", "cpu"))
    states, angles = torch.randn(9, ours.dim), torch.randn(9, ours.head_dim)
    inputs = {
        "cu_seqlens": torch.tensor([0, 4, 9]),
        "position_embeddings": (angles.cos(), angles.sin()),
    }
    texts = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 2, 9]))
    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="eager", disable=not compiled)
    assert_near(ours(states, **inputs, **texts, max_length_q=7), eager(states, **inputs))


def test_a_towers_offsets_divide_every_row():
    layer = build_tiny("qwen2_5_vl", "cpu")[0].model.visual.blocks[0].attn
    qkv, offsets = torch.randn(3, 2, 4, 9, 16), torch.tensor([0, 4, 9])
    out, _ = _backend.attend(layer, *qkv, None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    parts = [attnkit.attention(*x) for x in qkv.transpose(2, 3).split([4, 5], 2)]
    assert_near(out, torch.cat(parts, 1))
