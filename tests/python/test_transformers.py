"""Tiny models with random weights, against their own eager attention."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, masking_utils

import attnkit
from attnkit.transformers import _backend
from reference import assert_near

attnkit.transformers.register()

SMALL = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "gpt2": {},
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": 4},
    "gemma2": {**DECODER, "sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**DECODER, "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bert": {"intermediate_size": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": 4},
    "t5": {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 2},
    "bloom": {},
    "mpnet": {},
}
PADDINGS = {
    "none": ["1111111111", "1111111111"],
    "left": ["0001111111", "1111111111"],
    "right": ["1111111111", "1111110000"],
    "holes": ["0110011111", "1111111011"],
}


def build(name, device, kind=AutoModel):
    """The model with attnkit, and with eager attention."""
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(name, **SMALL, **MODELS[name], **special, initializer_range=0.1)
    models = []
    for attention in ("attnkit", "eager"):
        torch.manual_seed(0)
        extra = {"experts_implementation": "eager"} if name == "gpt_oss" else {}
        model = kind.from_config(copy.deepcopy(config), attn_implementation=attention, **extra)
        models.append(model.to(device).eval())
    return models


def batch(padding, device):
    keep = torch.tensor([[int(x) for x in row] for row in PADDINGS[padding]], device=device)
    return {"input_ids": torch.randint(2, 50, keep.shape, device=device), "attention_mask": keep}


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that reaches attnkit."""
    seen = []

    def spy(*tensors, **options):
        seen.append(options)
        return attnkit.attention(*tensors, **options)

    monkeypatch.setattr(_backend, "attention", spy)
    return seen


def mask_shapes(calls):
    assert calls
    return {tuple(options["mask"].shape) for options in calls if "mask" in options}


def assert_same_states_and_gradients(models, inputs, used):
    both = []
    for model in models:
        states = model(**inputs).last_hidden_state[used]
        states.sin().sum().backward()
        grads = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        both.append([states, torch.cat(grads)])
    for a, b in zip(*both, strict=True):
        assert_near(a, b)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gpt_oss", "bert", "modernbert"])
def test_padded_batch(device, name, padding, calls):
    inputs = batch(padding, device)
    assert_same_states_and_gradients(build(name, device), inputs, inputs["attention_mask"] > 0)
    assert mask_shapes(calls) == ({(2, 1, 1, 10)} if padding == "holes" else set())


def test_position_bias_and_cross_attention(device, calls):
    inputs = batch("right", device)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :6]
    assert_same_states_and_gradients(build("t5", device), inputs, ...)
    assert not mask_shapes(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "gemma2"])
def test_generation(device, name, padding, cache, calls):
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, **batch(padding, device)}
    ours, eager = (x.generate(**options) for x in build(name, device, AutoModelForCausalLM))
    assert_near(torch.stack(ours.logits), torch.stack(eager.logits))
    assert not mask_shapes(calls)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("explicit", [False, True])
def test_packed_batch(device, name, explicit, calls):
    ours, eager = build(name, device)
    tokens = batch("none", device)["input_ids"]
    positions = torch.cat([torch.arange(n, device=device) for n in (3, 7, 9, 1)]).view(2, 10)
    offsets = torch.tensor([0, 3, 10, 19, 20], device=device)
    extra = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets} if explicit else {}
    packed = ours(tokens, position_ids=positions, use_cache=explicit, **extra).last_hidden_state
    alone = [eager(x[None]).last_hidden_state[0] for x in tokens.flatten().split([3, 7, 9, 1])]
    assert_near(packed.flatten(0, 1), torch.cat(alone))
    assert not mask_shapes(calls)


def test_other_masks_arrive_whole(device, calls):
    models = build("llama", device)
    inputs = batch("none", device)
    embeds = torch.zeros(2, 10, 64, device=device)
    prefix = {"or_mask_function": lambda b, h, i, j: j < 4}
    masks = [
        masking_utils.create_causal_mask(model.config, embeds, None, None, **prefix)
        for model in models
    ]
    expected = models[1](inputs["input_ids"], attention_mask=masks[1]).last_hidden_state
    for mask in masks:  # boolean, then additive
        assert_near(models[0](inputs["input_ids"], attention_mask=mask).last_hidden_state, expected)
    assert mask_shapes(calls) == {(2, 1, 10, 10)}


@pytest.mark.parametrize("padding", ["holes", None])
def test_compiled_model(padding):
    ours, eager = build("gemma2", "cpu")
    inputs = {**batch(padding or "none", "cpu"), "use_cache": False}
    used = inputs["attention_mask"] > 0
    if not padding:
        del inputs["attention_mask"]
        inputs["position_ids"] = torch.arange(10)[None] % 6
    masks = []

    def backend(graph, _):
        nodes = graph.graph.find_nodes(
            op="call_function", target=torch.ops.attnkit.attention.default
        )
        masks.extend(x.args[6] and x.args[6].meta["example_value"].shape for x in nodes)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    assert_near(compiled(**inputs).last_hidden_state[used], eager(**inputs).last_hidden_state[used])
    assert masks == [(2, 1, 1, 10) if padding else None] * 2


def test_compiled_generation():
    ours, eager = build("llama", "cpu", AutoModelForCausalLM)
    torch.compiler.reset()
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    options = {"max_new_tokens": 4, "cache_implementation": "static", **batch("left", "cpu")}
    assert torch.equal(ours.generate(**options), eager.generate(**options))


@pytest.mark.parametrize("name", ["bloom", "mpnet"])
def test_bypassing_model_raises(name):
    with pytest.raises(NotImplementedError, match=f"(?i){name}Model"):
        build(name, "cpu")
