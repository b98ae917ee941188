"""Tiny models with random weights, against their own eager attention."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, masking_utils

import attnkit
import tiny_models as tiny
from architectures import flatten
from attnkit.transformers import _backend, _masks, _rule
from reference import assert_near

attnkit.transformers.register()

SMALL = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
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


@pytest.fixture
def _never_dense(monkeypatch):
    def fail(*_):
        raise AssertionError("a dense mask was built")

    monkeypatch.setattr(_rule.Rule, "materialise", fail)


compact = pytest.mark.usefixtures("_never_dense")


def build_tiny(model_type, device, **changes):
    """As `build`, for any architecture."""
    kind, config = tiny.model_class(model_type), tiny.tiny_config(model_type, **changes)
    return [tiny.randomise(tiny.build(kind, config, x)).to(device) for x in ("attnkit", "eager")]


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


@compact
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


@compact
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "gemma2"])
def test_generation(device, name, padding, cache, calls):
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, **batch(padding, device)}
    ours, eager = (x.generate(**options) for x in build(name, device, AutoModelForCausalLM))
    assert_near(torch.stack(ours.logits), torch.stack(eager.logits))
    assert not mask_shapes(calls)


@compact
@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("explicit", [False, True])
def test_packed_rows(device, name, explicit, calls):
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
    for mask in [*masks, masks[1] == 0]:  # with its rule, additive, boolean
        assert_near(models[0](inputs["input_ids"], attention_mask=mask).last_hidden_state, expected)
    assert mask_shapes(calls) == {(2, 1, 10, 10)}


@compact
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


@compact
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_generation(device, name, backend):
    ours, eager = build(name, device, AutoModelForCausalLM)
    torch.compiler.reset()
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=backend)
    options = {"max_new_tokens": 3, "cache_implementation": "static", "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, **batch("left", device)}
    assert_near(*(torch.stack(x.generate(**options).logits) for x in (ours, eager)))


@compact
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_generation_at_batch_1_compiles_once(name):
    """Even though the last step fills the cache, and so has no empty slots to hide."""
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    ours, eager = build(name, "cpu", AutoModelForCausalLM)
    tokens = torch.randint(2, 50, (1, 7))
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 5}
    options["cache_implementation"] = "static"
    expected = eager.generate(tokens, **options)
    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    torch.compiler.reset()
    for _ in range(2):
        assert torch.equal(ours.generate(tokens, **options, compile_config=config), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(("ones", "options"), [(5, set()), (4, {"key_begin", "key_end"})])
def test_a_static_caches_empty_slots_are_not_padding(ones, options):
    """Unless the mask is too short for the queries."""
    mask = _masks.make_mask(1, 2, 9, torch.tensor(3), attention_mask=torch.ones(1, ones))
    assert set(mask.rule.options) == {"causal", "diagonal", *options}


@compact
def test_generation_in_cuda_graphs(gpu):
    """On a GPU, generate() compiles the steps over a static cache by itself."""
    torch.compiler.reset()
    options = {"max_new_tokens": 6, "cache_implementation": "static", **batch("left", gpu)}
    ours, eager = build("llama", gpu, AutoModelForCausalLM)
    assert torch.equal(ours.generate(**options), eager.generate(**options, disable_compile=True))


@pytest.mark.parametrize(("padding", "expected"), [(None, 0), ("none", 1), ("left", 1)])
def test_host_reads_only_the_padding_mask(padding, expected):
    ours, _ = build("llama", "cpu")
    inputs = batch(padding or "none", "cpu")
    if padding is None:
        del inputs["attention_mask"]
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "tolist", "__bool__", "__int__", "nonzero"):
                reads.append(func)
            return func(*args, **kwargs or {})

    with Reads():
        ours(**inputs)
    assert len(reads) == expected


@compact
def test_rule_survives_graph_breaks(device):
    ours, eager = build("mistral", device)
    ours.layers[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    inputs = batch("left", device)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager")
    assert_same_states_and_gradients([compiled, eager], inputs, inputs["attention_mask"] > 0)


@compact
@pytest.mark.parametrize("how", ["reentrant", "plain", "compiled"])
def test_gradient_checkpointing(device, how):
    ours, eager = build("gpt2", device)
    ours.train().gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    inputs = batch("left", device) | {"use_cache": False}
    assert_same_states_and_gradients([ours, eager], inputs, inputs["attention_mask"] > 0)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_model(strict):
    ours, eager = build("mistral", "cpu")
    inputs = batch("right", "cpu") | {"use_cache": False, "return_dict": False}
    program = torch.export.export(ours, (), inputs, strict=strict)
    inputs |= batch("left", "cpu")
    used = inputs["attention_mask"] > 0
    assert_near(program.module()(**inputs)[0][used], eager(**inputs)[0][used])


def documents():
    return [torch.randint(4, 30, (n,)) for n in (7, 12, 5)]


def packed_batch(texts, form, device):
    inputs = flatten(texts, explicit="cu_seq_lens" in form)
    if "ones" in form:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "alone" in form:
        del inputs["position_ids"]
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def each_alone(model, texts):
    return torch.cat([model(x[None].to(model.device))[0] for x in texts], 1)


@compact
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("mistral", "position_ids"),
        ("mistral", "ones"),
        ("mistral", "cu_seq_lens"),
        ("mistral", "cu_seq_lens and ones"),
        ("llama", "cu_seq_lens alone"),
        ("bert", "position_ids"),
        ("bert", "cu_seq_lens"),
    ],
)
def test_hard32_flattened_documents(device, name, form, compiled, calls):
    ours, eager = build(name, device)
    texts = documents()
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="eager")
    assert_near(ours(**packed_batch(texts, form, device))[0], each_alone(eager, texts))
    assert all("q_offsets" in options for options in calls)


@compact
def test_documents_in_compiled_training(device):
    ours, eager = build("gpt2", device)
    ours.train().gradient_checkpointing_enable()
    texts = documents()
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    compiled(**packed_batch(texts, "ones", device), use_cache=False)[0].sin().sum().backward()
    each_alone(eager, texts).sin().sum().backward()
    assert_near(ours.wte.weight.grad, eager.wte.weight.grad)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", ["ones", "cu_seq_lens and ones"])
def test_padding_overrides_packing(device, form, compiled):
    ours, eager = build("llama", device)
    inputs = packed_batch(documents(), form, device)
    inputs["attention_mask"][0, [0, 9]] = 0
    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="eager", disable=not compiled)
    assert_near(ours(**inputs)[0][:, 1:], eager(**inputs)[0][:, 1:])


def test_own_mask_overrides_restarts(device):
    ours, eager = build("llama", device)
    inputs = packed_batch(documents(), "position_ids", device)
    inputs["attention_mask"] = torch.full((1, 1, 24, 24), -1e9, device=device).triu(1)
    assert_near(ours(**inputs)[0], eager(**inputs)[0])


@torch.backends.cudnn.flags(enabled=False)  # its convolutions round to TF32
def test_hard33_offsets_stay_out_of_the_vision_tower(device):
    vision = {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4}
    vision |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    options = {"vision_feature_select_strategy": "full", "image_token_index": 63}
    ours, eager = build_tiny(
        "llava", device, vision_config=vision | {"num_hidden_layers": 2}, **options
    )
    texts = [torch.cat([torch.full((8,), 63), x]) for x in documents()]
    images = torch.randn(3, 2, 3, 8, 8, device=device)
    alone = [
        eager(x[None].to(device), pixel_values=y).logits for x, y in zip(texts, images, strict=True)
    ]
    inputs = packed_batch(texts, "cu_seq_lens", device)
    assert_near(ours(**inputs, pixel_values=images.flatten(0, 1)).logits, torch.cat(alone, 1))


def test_hard34_sparse_selection(device):
    ours, eager = build_tiny("deepseek_v32", device, index_topk=4)
    tokens = tiny.tokens(2, 32).to(device)
    assert_near(ours(tokens).logits, eager(tokens).logits)


@pytest.mark.parametrize("name", ["bloom", "mpnet"])
def test_bypassing_model_raises(name):
    with pytest.raises(NotImplementedError, match=f"(?i){name}Model"):
        build(name, "cpu")


class MyBloom(transformers.BloomModel):
    pass


class AttentionPooling(nn.Module):
    def forward(self, states):
        return (states.softmax(1) * states).sum(1)


class PooledBert(transformers.BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.pooling = AttentionPooling()
        self.post_init()


def test_hard35_subclasses_are_judged_by_their_layers(calls):
    with pytest.raises(NotImplementedError, match="MyBloom"):
        tiny.build(MyBloom, tiny.tiny_config("bloom"), "attnkit")
    ours, eager = (
        tiny.build(PooledBert, tiny.tiny_config("bert"), x) for x in ("attnkit", "eager")
    )
    inputs = batch("right", "cpu")
    assert_near(ours(**inputs)[0], eager(**inputs)[0])
    assert len(calls) == 2


@compact
def test_hard36_layers_on_two_devices(device):
    """accelerate's hooks move each layer's arguments. Without a GPU the move is to the same CPU."""
    hooks = pytest.importorskip("accelerate.hooks")
    ours, eager = build("mistral", "cpu")
    for layer, place in zip([*ours.layers, ours.norm], ["cpu", device, "cpu"], strict=True):
        hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(place, place_submodules=True))
    inputs = batch("left", "cpu")
    used = inputs["attention_mask"] > 0
    assert_near(ours(**inputs)[0][used], eager(**inputs)[0][used])


@compact
def test_hard36_shared_kv_layers_slice_their_mask(device):
    ours, eager = build_tiny("gemma4_text", device)
    inputs = batch("left", device) | {"logits_to_keep": 3}
    assert_near(ours(**inputs).logits, eager(**inputs).logits)


def test_gemma_4_with_its_own_head_sizes(device, monkeypatch):
    sizes = set()

    def spy(q, *others, **options):
        sizes.add(q.shape[-1])
        return attnkit.attention(q, *others, **options)

    monkeypatch.setattr(_backend, "attention", spy)
    config = transformers.Gemma4TextConfig(
        **SMALL, intermediate_size=32, num_key_value_heads=2, sliding_window=4,
        vocab_size_per_layer_input=50, hidden_size_per_layer_input=8, eos_token_id=None,
    )  # fmt: skip
    kind, inputs = transformers.Gemma4ForCausalLM, batch("left", device)
    models = [tiny.randomise(tiny.build(kind, config, x)).to(device) for x in ("attnkit", "eager")]
    # The layers do not scale their scores. Spread over 22, those would magnify any rounding.
    for layer in [*models[0].model.layers, *models[1].model.layers]:
        layer.self_attn.q_norm.weight.data *= 0.1
    used = inputs["attention_mask"] > 0
    assert_same_states_and_gradients([x.model.train() for x in models], inputs, used)
    greedy = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (x.eval().generate(**inputs, **greedy, do_sample=False) for x in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_near(torch.stack(ours.logits), torch.stack(eager.logits))
    assert sizes == {256, 512}


def test_refusals_name_the_layer():
    ours, _ = build_tiny("gemma4_text", "cpu", global_head_dim=1024)
    with pytest.raises(NotImplementedError, match=r"Gemma4TextAttention.*head size 1024"):
        ours(tiny.tokens(1, 4))


def test_causality_comes_from_the_mask():
    layer = nn.Module()
    layer.is_causal = True
    q, k, v = torch.randn(3, 1, 2, 5, 16)
    out, _ = _backend.attend(layer, q, k, v, None, is_causal=True, sliding_window=2)
    assert_near(out.transpose(1, 2), nn.functional.scaled_dot_product_attention(q, k, v))
