"""Shrinks any architecture of transformers, and guesses inputs for it."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

WIDTH, HEADS, VOCABULARY, LENGTH = 32, 4, 64, 12

# Limits on a configuration's integer fields, by name. The first match counts.
ALWAYS = {
    r".*vocab(_size.*)?|codebook_size|num_embeddings": VOCABULARY,
    r"n_groups?|topk_groups?|(\w+_)?shared_experts": 1,
    r".*experts_per_tok.*|moe_top_?k|top_k_experts|moe_k|top_k": 2,
    r"(.*_)?(num|n)_(\w+_)?experts|zero_expert_num": 4,
    r"(.*_)?sliding_window(_size)?|local_attention|attention_(chunk|window)_size|index_topk": 4,
    r"max_position_embeddings|n_positions": 512,
    r"max_source_positions": LENGTH,
    r"num_frames|frames_per_clip": 4,
    r"num_queries|num_query_tokens": 8,
    r"num_filters": 8,
}
DEPTHS = {
    r"num_kv_shared_layers|first_k_dense_replace|num_dense_layers": 1,
    r"num_nextn_predict_layers|num_mtp_layers": 0,
    r".*(hidden|encoder|decoder|num|n|spatial|temporal)_layers?|(.*_)?depth|layers|num_blocks": 2,
}
WIDTHS = {
    r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads|n_kv_heads|num_query_groups)": 2,
    r".*(n_head|nhead|_heads)": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": 4,
    r".*head_(dim|size)|d_kv|d_head|kv_channels|dim_head": WIDTH // HEADS,
    r"mamba_d_head": 2 * WIDTH // HEADS,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*_rank|.*_d_state|.*state_size|(mamba_)?chunk_size": 8,
    r".*(hidden|intermediate|embed|embedding|ffn|mlp|projection|proj|output|model|inner|ff|condition"
    r"|codebook|in|out|expert|input)_(size|dim|dims|dimension)(_\w+)?|d_(model|ff|inner|embed)"
    r"|n_(embd|inner)|dim|dim_ff|(lru_)?width|.*feedforward.*|.*hidden_size.*|cross_attention_dim"
    r"|upsample_groups|base_channels|upsample_initial_channel": WIDTH,
}
# Fields that are tied to each other defeat the first of these, and survive a later one.
SHRINKINGS = [ALWAYS | DEPTHS | WIDTHS, ALWAYS | WIDTHS, ALWAYS | DEPTHS, ALWAYS]

# For fields that default to None, although the model needs them.
MISSING = {
    "head_dim": WIDTH // HEADS,
    "vocab_size": VOCABULARY,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "prediction_length": 4,
    "pad_token_id": 0,
    "vocabulary_map": {"<image>": 63, "<|extra_200|>": 62},
}
DERIVED = {"transformers_version", "id2label", "label2id", "per_layer_config"}
PER_LAYER = re.compile(r".*(layer_types?|block_types?|_layers|_per_layer|_pattern|_ratios|_freq)")
TOKEN = re.compile(r".*_(token|token_id|token_index|token_idx)|(pad|bos|eos)_index")

_MLA_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
_BOTH_LAYERS = ["sliding_attention", "full_attention"]
_GEMMA4 = {"global_head_dim": 16}
_SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": 2 * _BOTH_LAYERS}
_SERIES = {"num_time_features": 1, "context_length": 8, "prediction_length": 4}
_SAM = {"num_pos_feats": WIDTH // 2, "output_channels": WIDTH, "global_attn_indexes": [1]}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH}
# What the rules above get wrong, by model_type.
OVERRIDES = {
    "align_vision_model": {"image_size": 64, "width_coefficient": 0.25, "depth_coefficient": 0.25}
    | {"hidden_dim": WIDTH},
    "apertus1p5": {"image_token_offset": 32, "audio_token_offset": 48},
    "apertus1p5_vision_tokenizer": {"codebook_size": 16},
    "autoformer": _SERIES,
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},
    "bridgetower_vision_model": {"hidden_size": 64},
    "cohere_compass_text": {"rope_parameters": dict.fromkeys(_BOTH_LAYERS, _MLA_ROPE)},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": WIDTH},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "diffusion_gemma_text": _GEMMA4 | _EXPERTS,
    "efficientloftr": {"stage_num_blocks": [1, 1, 1, 1]},
    "embedding_gemma2_text": _GEMMA4,
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [8, 8], "rope_parameters": _MLA_ROPE},
    "esmc": {"num_key_value_heads": HEADS},
    "falcon_h1": {"mamba_d_head": 16, "mamba_n_heads": HEADS, "mamba_d_ssm": 64},
    "florence_vision": {"embed_dim": [8, 16, 32, 32], "num_heads": [2] * 4, "num_groups": [2] * 4},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": WIDTH, "activation_sparsity_pattern": None},
    "gemma4_text": _GEMMA4 | _SHARED_KV,
    "gemma4_unified_text": _GEMMA4,
    "glm5_next_text": {"index_kpool": 2},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hy_v4_vl_text": {"qk_rope_head_dim": 8},
    "informer": _SERIES,
    "inkling_vision": {"n_layers": 2, "patch_size": 4},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2}
    | dict.fromkeys(["index_layers", "kv_source_layers", "mlp_only_layers"]),
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH, "projector_input_dim": WIDTH},
    "longcat_flash": {"head_dim": 4},
    "moonshine": {"encoder_num_key_value_heads": HEADS, "decoder_num_key_value_heads": HEADS},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "moonshine_streaming_encoder": {"num_key_value_heads": HEADS},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [8] * 4},
    "patchtsmixer": {"self_attn": True},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": WIDTH},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "reformer": {"is_decoder": True},
    "sam2_hiera_det_model": {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64]}
    | {"image_size": [64, 64], "blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3]},
    "sam2_prompt_encoder": {"image_size": 64, "patch_size": 16},
    "sam2_vision_model": {"backbone_channel_list": [64, 32, 16, 8]}
    | {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam_hq_vision_model": _SAM,
    "sam_vision_model": _SAM,
    "sapiens2": {"num_key_value_heads_per_layer": [HEADS, 2]},
    "step3p5": {"sliding_window": 4},
    "time_series_transformer": _SERIES,
    "unlimited_ocr_text": {"num_key_value_heads": HEADS},
    "vibevoice_acoustic_tokenizer": {"num_filters": 2},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "wavtokenizer_encoder": {"codebook_size": 16},
    "xmod": {"default_language": "en_XX"},
    "yolos": {"image_size": [32, 48]},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 16},
}


def _limit(name, value, limits):
    limit = next((x for pattern, x in limits.items() if re.fullmatch(pattern, name)), value)
    return min(value, limit)


def _variety(values, count):
    """`count` items of a list with one for each layer, with as many kinds as fit."""
    kinds = [x for i, x in enumerate(values) if x not in values[:i]]
    return (kinds * count)[:count]


def _fields(config, limits):
    """The constructor's arguments for a small version of `config`."""
    known = inspect.signature(type(config).__init__).parameters
    old = {name: x for name, x in vars(config).items() if name in known and name not in DERIVED}
    shallow, narrow = DEPTHS.keys() <= limits.keys(), WIDTHS.keys() <= limits.keys()
    layers = [x for name, x in old.items() if re.fullmatch(r"(num_hidden|n|num)_layers", name)]
    new, special = {}, {}
    for name, value in old.items():
        if isinstance(value, PreTrainedConfig):
            new[name] = type(value)(**_fields(value, limits))
        elif value is None and name in MISSING and narrow:
            new[name] = MISSING[name]
        elif type(value) is int and TOKEN.fullmatch(name):
            if value >= VOCABULARY // 2:  # special tokens go above the ordinary ones
                new[name] = special.setdefault(value, VOCABULARY - 1 - len(special))
        elif type(value) is int:
            new[name] = _limit(name, value, limits)
        elif type(value) is float and re.search("drop|jitter", name):
            new[name] = 0.0
        elif isinstance(value, (list, tuple)) and value:
            per_layer = len(value) in layers and (PER_LAYER.fullmatch(name) or len(value) > 4)
            if shallow and per_layer:
                new[name] = _variety(list(value), 2)
            elif shallow and name.endswith("depths"):
                new[name] = [min(x, 2) for x in value]
            elif name.endswith("eos_token_id"):
                new[name] = 2
            elif narrow and name == "mrope_section":
                new[name] = [2, 1, 1]
            else:
                new[name] = value
        elif isinstance(value, (dict, str, bool, float)):
            new[name] = value
    if hasattr(config, "out_indices") and ("depths" in old or not shallow):  # of a backbone
        new["out_indices"] = config.out_indices
    is_square = type(old.get("patch_size")) is int and type(old.get("image_size")) is int
    if is_square and "depths" not in old:
        new |= (
            {"patch_size": 4, "image_size": 16} if narrow else {"image_size": 4 * old["patch_size"]}
        )
    if narrow and "qk_rope_head_dim" in old:  # latent attention derives its other sizes
        new = {x: y for x, y in new.items() if x not in ("head_dim", "qk_head_dim")}
        new |= {"num_key_value_heads": HEADS} if "num_key_value_heads" in old else {}
    rope = old.get("rope_parameters") or {}
    if narrow and "rope_type" in rope and _has_mrope(config):
        new["rope_parameters"] = rope | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    return copy.deepcopy(new | OVERRIDES.get(config.model_type or type(config).__name__, {}))


def _has_mrope(config):
    path = inspect.getfile(type(config)).replace("configuration_", "modeling_")
    try:
        with open(path) as file:
            return "mrope_section" in file.read() and hasattr(config, "vocab_size")
    except FileNotFoundError:
        return False


def tiny_config(model_type, limits=SHRINKINGS[0], **changes):
    kind = CONFIG_MAPPING[model_type]
    return kind(**_fields(kind(), limits) | changes)


def _class_names():
    """Each model_type's classes: those with a generating head, the bare model, then the rest."""
    heads = "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM"
    order = [*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in heads), "MODEL_MAPPING_NAMES"]
    order += [x for x in vars(modeling_auto) if re.fullmatch(r"MODEL_\w+_NAMES", x)]
    names = {}
    for table in order:
        for model_type, x in getattr(modeling_auto, table).items():
            names.setdefault(model_type, []).append(x if isinstance(x, str) else x[0])
    return dict(sorted(names.items()))


CLASS_NAMES = _class_names()


def model_class(model_type):
    config = CONFIG_MAPPING[model_type]
    kinds = [getattr(transformers, x) for x in CLASS_NAMES[model_type]]
    return next((x for x in kinds if x.config_class is config), kinds[0])


def build(kind, config, attention):
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    return kind._from_config(
        config, attn_implementation=attention, experts_implementation="eager", dtype=torch.float32
    ).eval()


@torch.no_grad()
def randomise(model):
    """Default weights give nearly uniform attention, and some gates shut it off altogether."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.dim() > 1:
                weight.copy_(noise * max(weight[0].numel(), 8) ** -0.5)
            else:
                weight.nan_to_num_(0, 0, 0).clamp_(-4, 4)
                weight.add_(0.2 * noise * torch.where(weight == 0, 1, weight.abs().clamp(max=1)))
    return model


def _first(config, *names, default=None):
    """A field of the configuration, or of one inside it."""
    configs = [config]
    for x in configs:
        configs += [y for y in vars(x).values() if isinstance(y, PreTrainedConfig)]
        for name in names:
            if vars(x).get(name) is not None:
                return vars(x)[name]
    return default


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def fit(model, inputs):
    """The inputs, on the model's device and in its dtype."""

    def convert(x):
        return x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)

    return {name: convert(x) if torch.is_tensor(x) else x for name, x in inputs.items()}


def tokens(*shape):
    return torch.randint(4, VOCABULARY // 2, shape)


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _images(config, takes):
    size = _pair(_first(config, "image_size", "img_size", default=64))
    channels = _first(config, "num_channels", "in_channels", default=3)
    patch = _pair(_first(config, "patch_size", default=4))[0]
    frames = _first(config, "num_frames", "frames_per_clip", default=2)
    area = channels * patch * patch
    if "flattened_patches" in takes:
        width = 2 + _first(config, "patch_embed_hidden_size", default=WIDTH)
        yield {"flattened_patches": torch.rand(2, LENGTH, width)}
    name = next((x for x in takes if re.match("pixel_values|hidden_states?$", x)), None)
    if name is None:
        return
    if grid := next((x for x in takes if x.endswith(("grid_thw", "grid_hws"))), None):
        grids = {grid: torch.tensor([[1, 4, 4], [1, 2, 4]])}
        grids |= {"merge_sizes": torch.tensor([2, 2])} if "merge_sizes" in takes else {}
        time = _first(config, "temporal_patch_size", "patch_temporal", default=1)
        for shape in [(24, area * time), (24, area), (24, channels, patch, patch)]:
            yield {name: torch.randn(shape), **grids}
        yield {name: torch.randn(1, 24, channels, patch, patch), **grids}
    if "target_sizes" in takes:
        sizes = torch.tensor([[4, 4], [4, 4]], dtype=torch.int32)
        yield {name: torch.randn(1, channels, patch, 32 * patch), "target_sizes": sizes}
    if "spatial_shapes" in takes:
        mask = next(x for x in takes if x.endswith("attention_mask"))
        keep = torch.arange(16) < torch.tensor([[16], [8]])
        shapes = torch.tensor([[4, 4], [2, 4]])
        yield {name: torch.randn(2, 16, area), mask: keep.long(), "spatial_shapes": shapes}
    if "pixel_position_ids" in takes:
        positions = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        yield {name: torch.rand(2, 36, area), "pixel_position_ids": positions}
    if "aspect_ratio_ids" in takes:
        tiles = {"aspect_ratio_ids": _ones(2, 1), "aspect_ratio_mask": _ones(2, 1, 4)}
        yield {name: torch.randn(2, 1, 4, channels, *size), **tiles}
    if "image_attention_mask" in takes:
        yield {
            name: torch.randn(2, 1, channels, *size),
            "image_attention_mask": _ones(2, LENGTH, 1),
        }
    if name.startswith("pixel") and max(size) <= 640:
        tasks = {"task_inputs": tokens(2, 77)} if "task_inputs" in takes else {}
        yield {name: torch.randn(2, channels, *size), **tasks}
        yield {name: torch.randn(2, frames, channels, *size)}


def _sounds(config, takes):
    names = "num_mel_bins", "input_feat_per_channel", "feature_size", "input_size"
    bins = _first(config, *names, default=80)
    if "input_features" in takes:
        width = _first(config, "feature_projection_input_dim", "input_dim", default=bins)
        shapes = [
            (bins, 2 * LENGTH),
            (bins, 100),
            (48, width),
            (48, bins),
            (48, 128),
            (48, 320),
            (48, 560),
        ]
        for shape in shapes:
            features = {"input_features": torch.randn(2, *shape)}
            yield features
            if "input_features_mask" in takes:
                yield from (features | {"input_features_mask": _ones(2, n)} for n in shape)
        if "feature_lens" in takes:
            lengths = {"feature_lens": torch.tensor([24, 16])}
            lengths |= {"aftercnn_lens": torch.tensor([12, 8])} if "aftercnn_lens" in takes else {}
            yield {"input_features": torch.randn(bins, 40), **lengths}
    if "input_values" in takes:
        for shape in [(4000,), (1, 7680), (_first(config, "max_length", default=1), bins)]:
            yield {"input_values": torch.randn(2, *shape)}


def _series(config, takes):
    if "past_values" not in takes:
        return
    length = _first(config, "context_length", default=32)
    if "past_time_features" in takes:
        length += max(config.lags_sequence)
        spans = {"past": length, "future": config.prediction_length}
        inputs = {f"{x}_values": torch.rand(2, n) for x, n in spans.items()}
        inputs |= {f"{x}_time_features": torch.rand(2, n, 1) for x, n in spans.items()}
        yield inputs | {"past_observed_mask": torch.ones(2, length)}
    yield {"past_values": torch.randn(2, length, 1)}
    series = {"past_values": torch.randn(2, length)}
    yield series
    yield series | {"past_values_padding": 0 * _ones(2, length), "freq": 0 * _ones(2, 1)}


def guess_inputs(model):
    """Batches of 2 that the model may accept, the likeliest first."""
    takes = list(inspect.signature(model.forward).parameters)
    config = model.config
    text = {x: tokens(2, LENGTH) for x in ("input_ids", "qformer_input_ids") if x in takes}
    seq2seq = getattr(config, "is_encoder_decoder", False) or "input_ids" not in text
    if "decoder_input_ids" in takes and seq2seq:
        text["decoder_input_ids"] = tokens(2, 7)
    if "input_ids" in text:
        yield text
        if "bbox" in takes:
            yield text | {"bbox": torch.rand(2, LENGTH, 4).sort().values}
    for media in (_images, _sounds, _series):
        for inputs in media(config, takes):
            yield text | inputs
            if "input_ids" in text:
                yield {x: y for x, y in text.items() if x != "input_ids"} | inputs
    for name in ("inputs_embeds", "hidden_states", "query_embeds"):
        if name in takes:
            width = _first(config, "hidden_size", "d_model", default=WIDTH)
            states = {name: torch.randn(2, LENGTH, width)}
            if "encoder_hidden_states" in takes:
                width = _first(config, "encoder_hidden_size", default=width)
                yield states | {"encoder_hidden_states": torch.randn(2, 5, width)}
            yield states


def with_images(model, inputs):
    """The prompt of a model that takes images, with one in each row. None if none is known."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    token = _first(config, "image_token_id", "image_token_index")
    if token is None or list(inputs) != ["input_ids"] or not hasattr(model, "get_image_features"):
        return None
    for images in _images(config, list(takes)):
        with contextlib.suppress(Exception):
            features = model.get_image_features(**fit(model, images), return_dict=True)
            counts = [x[..., 0].numel() for x in features.pooler_output]
            place = torch.arange(max(counts) + 6)
            is_image = (place >= 2) & (place < 2 + torch.tensor(counts)[:, None])
            prompt = {"input_ids": tokens(*is_image.shape).masked_fill(is_image, token), **images}
            prompt |= {x: is_image.long() for x in takes if x.endswith("token_type_ids")}
            model(**fit(model, prompt))
            return prompt
    return None
