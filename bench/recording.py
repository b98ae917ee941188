"""Records q, k and v from small real models, on real text or a photograph."""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

GRID = 32  # a photograph's patches on each side


def text(name: str, length: int) -> dict[str, Tensor]:
    from transformers import AutoTokenizer

    words = topics["types"] + topics["specialnames"]  # from the Python language reference
    tokenize = AutoTokenizer.from_pretrained(name)
    return dict(tokenize(words, truncation=True, max_length=length, return_tensors="pt"))


def _photograph(patch: int) -> dict[str, Tensor]:
    from skimage import data

    side = GRID * patch
    pixels = torch.tensor(data.astronaut()[:side, :side]) / 255
    # Vision models expect ImageNet's mean and deviation.
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return {"pixel_values": pixels.permute(2, 0, 1)[None]}


def record(name: str, length: int) -> list[list[Tensor]]:
    """Each layer's q, k and v for the last `length` tokens, as float32 (1, length, heads, size).

    A vision model has GRID x GRID patches, after its class token.
    """
    from transformers import AttentionInterface, AutoModel

    layers = []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers.append([x.transpose(1, 2)[:, -length:] for x in (q, k, v)])
        out = scaled_dot_product_attention(q, k, v, is_causal=not patch, enable_gqa=True)
        return out.transpose(1, 2).contiguous(), None

    AttentionInterface.register("record", attend)
    model = AutoModel.from_pretrained(name, attn_implementation="record", dtype=torch.float32)
    patch = getattr(model.config, "patch_size", None)
    with torch.no_grad():
        model(**(_photograph(patch) if patch else text(name, length)))
    return layers
