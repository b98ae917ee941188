"""Programs of other libraries, with random weights. None of them mentions attnkit.

Each function builds one and returns its step. `size` is "tiny" for tests, "small" for a CPU or
"real" for a GPU.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Step = Callable[[], Tensor]


class Setting(NamedTuple):
    size: str
    device: str
    dtype: torch.dtype

    def pick(self, tiny: Any, small: Any, real: Any) -> Any:
        return {"tiny": tiny, "small": small, "real": real}[self.size]

    def build(self, make: Callable[[], Any]) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = make()
        return nn.Module.to(model, self.dtype).eval()

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def padding(self, batch: int, length: int) -> Tensor:
        """True after each sample's end. Lengths run from the full one down to a quarter."""
        lengths = torch.linspace(length, length // 4, batch, device=self.device).long()
        return torch.arange(length, device=self.device) >= lengths[:, None]


def _step(model: nn.Module, forward: Step, train: bool) -> Step:
    """In training, the result is the first parameter's gradient."""
    if not train:
        return torch.no_grad()(forward)
    parameters = list(model.train().parameters())

    def step() -> Tensor:
        out = forward().float()
        loss = (out * torch.linspace(-1, 1, out.shape[-1], device=out.device)).square().mean()
        return torch.autograd.grad(loss, parameters, allow_unused=True)[0]

    return step


def vit(on: Setting, train: bool = False, batch: int | None = None) -> Step:
    import timm

    name = on.pick("test_vit", "vit_small_patch16_224", "vit_base_patch16_224")
    model = on.build(lambda: timm.create_model(name))
    images = on.randn(batch or on.pick(2, 4, 64), *model.default_cfg["input_size"])
    return _step(model, lambda: model(images), train)


def diffusion(on: Setting) -> Step:
    """At its real size this is Stable Diffusion 2 at 768 x 768, for four steps."""
    import diffusers

    widths = on.pick((32, 64), (64, 128), (320, 640, 1280, 1280))
    vae_widths = on.pick((32, 32), (32, 64), (128, 256, 512, 512))
    side, text = on.pick((8, 32), (32, 64), (96, 1024))
    levels = len(widths)
    unet = on.build(
        lambda: diffusers.UNet2DConditionModel(
            sample_size=side,
            block_out_channels=widths,
            layers_per_block=on.pick(1, 1, 2),
            down_block_types=("CrossAttnDownBlock2D",) * (levels - 1) + ("DownBlock2D",),
            up_block_types=("UpBlock2D",) + ("CrossAttnUpBlock2D",) * (levels - 1),
            attention_head_dim=tuple(max(width // 64, 2) for width in widths),
            cross_attention_dim=text,
            use_linear_projection=True,
        )
    )
    vae = on.build(
        lambda: diffusers.AutoencoderKL(
            block_out_channels=vae_widths,
            layers_per_block=on.pick(1, 1, 2),
            down_block_types=("DownEncoderBlock2D",) * levels,
            up_block_types=("UpDecoderBlock2D",) * levels,
        )
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae=vae,
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        text_encoder=None,
        tokenizer=None,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    prompt, negative = on.randn(2, 1, 77, text)
    latents = on.randn(1, 4, side, side)
    inputs = {"prompt_embeds": prompt, "negative_prompt_embeds": negative, "latents": latents}
    steps = on.pick(2, 2, 4)
    return lambda: pipeline(**inputs, num_inference_steps=steps, output_type="pt").images


def encoder(on: Setting, train: bool = False) -> Step:
    width, heads, layers = on.pick((32, 2, 2), (384, 6, 4), (768, 12, 12))

    def make() -> nn.Module:
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True)
        return nn.TransformerEncoder(layer, layers)

    model, (batch, length) = on.build(make), on.pick((3, 20), (4, 384), (32, 512))
    x, padding = on.randn(batch, length, width), on.padding(batch, length)
    return _step(model, lambda: model(x, src_key_padding_mask=padding), train)


def _llama(on: Setting) -> Any:
    """At its real size this is Llama 3.2 1B, with a smaller vocabulary."""
    import transformers

    width, heads, layers = on.pick((64, 4, 2), (512, 8, 4), (2048, 32, 16))
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        num_hidden_layers=layers,
        vocab_size=on.pick(100, 1000, 32000),
        attn_implementation="sdpa",
    )
    return on.build(lambda: transformers.LlamaForCausalLM(config))


def llama(on: Setting, train: bool = False, padded: bool = False) -> Step:
    model, shape = _llama(on), on.pick((2, 20), (2, 512), (4, 2048))
    tokens = torch.randint(100, shape, device=on.device)
    mask = ~on.padding(*shape) if padded else None
    return _step(model, lambda: model(tokens, mask, use_cache=False).logits, train)


def generation(on: Setting, padded: bool = False) -> Step:
    """The tokens are fixed beforehand, since rounding may change which is likeliest."""
    model, (batch, length, steps) = _llama(on), on.pick((2, 20, 3), (2, 256, 8), (4, 1024, 8))
    tokens = torch.randint(100, (batch, length + steps), device=on.device)
    mask = ~on.padding(batch, length + steps).flip(1) if padded else None

    @torch.no_grad()
    def step() -> Tensor:
        cache, start = None, 0
        for end in range(length, length + steps + 1):
            seen = None if mask is None else mask[:, :end]
            out = model(tokens[:, start:end], seen, None, cache, logits_to_keep=1)
            cache, start = out.past_key_values, end
        return out.logits  # type: ignore[no-any-return]

    return step


class _FlashBlock(nn.Module):
    """As many research models are: on flash-attn if it imports, and otherwise on PyTorch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64))
        return x + self.mlp(attend(qkv).flatten(-2))  # type: ignore[no-any-return]


def flash_user(on: Setting, train: bool = False) -> Step:
    width, layers = on.pick((128, 2), (384, 4), (1024, 12))
    model = on.build(lambda: nn.ModuleList(_FlashBlock(width) for _ in range(layers)))
    batch, length = on.pick((3, 20), (4, 384), (16, 1024))
    inputs, kept = on.randn(batch, length, width), ~on.padding(batch, length)

    def padded(qkv: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        out = nn.functional.scaled_dot_product_attention(q, k, v, kept[:, None, None])
        return out.transpose(1, 2)

    def through(x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        for block in model:
            x = block(x, attend)
        return x

    def forward() -> Tensor:
        with contextlib.suppress(ModuleNotFoundError):
            from flash_attn import flash_attn_varlen_qkvpacked_func as packed
            from flash_attn.bert_padding import pad_input, unpad_input

            x, indices, offsets, longest, _ = unpad_input(inputs, kept)
            x = through(x, lambda qkv: packed(qkv, offsets, longest))
            return pad_input(x, indices, batch, length)  # type: ignore[no-any-return]
        return through(inputs, padded) * kept[..., None]

    return _step(model, forward, train)


PROGRAMS: dict[str, Callable[[Setting], Step]] = {
    "timm ViT": vit,
    "timm ViT, one image": lambda on: vit(on, batch=1),
    "timm ViT, training": lambda on: vit(on, train=True),
    "timm ViT, training on two images": lambda on: vit(on, train=True, batch=2),
    "diffusers pipeline with its VAE": diffusion,
    "TransformerEncoder, padded": encoder,
    "TransformerEncoder, padded, training": lambda on: encoder(on, train=True),
    "Llama on sdpa, training": lambda on: llama(on, train=True),
    "Llama on sdpa, padded, training": lambda on: llama(on, train=True, padded=True),
    "Llama on sdpa, generating": generation,
    "Llama on sdpa, padded, generating": lambda on: generation(on, padded=True),
    "a model that imports flash_attn": flash_user,
    "a model that imports flash_attn, training": lambda on: flash_user(on, train=True),
}
