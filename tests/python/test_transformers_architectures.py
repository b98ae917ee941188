"""A fixed sample of the sweep in architectures.py."""

import pytest
import torch

from architectures import EQUAL, REFUSED, judge

DECODERS = """
    afmoe apertus bamba biogpt cohere2 deepseek_v3 deepseek_v32 deepseek_v4 diffllama doge
    exaone4 falcon_h1 gemma2 gemma3_text gemma3n_text gemma4_text glm4_moe glm_moe_dsa gpt2
    gpt_bigcode gpt_neox gpt_oss granite_swa hy_v4 inkling_text jamba jetmoe lfm2 llama llama4_text
    mimo_v2_flash minimax mistral mixtral modernbert-decoder nemotron_h olmo3 opt phi phi3 qwen2
    qwen3_5_text qwen3_moe qwen3_next smollm3 stablelm starcoder2 zamba2
"""
ENCODERS = "albert bert distilbert electra esm eurobert layoutlm modernbert roberta xlm-roberta-xl"
SEQ2SEQ = "bart longt5 m2m_100 marian pegasus_x pix2struct switch_transformers t5 t5gemma t5gemma2"
VISION = (
    "beit clip dinov2 dinov3_vit ijepa owlv2 segformer siglip siglip2 videomae vit vjepa2 yolos"
)
AUDIO = "audio-spectrogram-transformer hubert mimi moonshine parakeet_ctc voxtral wav2vec2 whisper"
MULTIMODAL = """
    aya_vision gemma3 gemma4 git glm4v idefics3 internvl llava mistral3 paligemma qwen2_5_vl
    qwen2_vl qwen3_vl
"""
SAMPLE = " ".join([DECODERS, ENCODERS, SEQ2SEQ, VISION, AUDIO, MULTIMODAL]).split()


@pytest.mark.parametrize("model_type", SAMPLE)
def test_architecture_equals_eager(device, model_type):
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to TF32
        verdict, details = judge(model_type, device)
    assert verdict == EQUAL, details


@pytest.mark.parametrize(
    "model_type", ["bloom", "deberta-v2", "gpt_neo", "longformer", "mpt", "xlnet"]
)
def test_architecture_is_refused(model_type):
    verdict, details = judge(model_type)
    assert verdict == REFUSED, details
