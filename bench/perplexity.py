"""SmolLM2's perplexity on real text, with each kind of 8-bit cache and with bf16.

The model is float32, so that only attention's inputs are rounded. Fixed scales come from the text's
own largest magnitudes, which is the best that a calibration could do.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

import attnkit

from .real_inputs import MODEL
from .recording import text

LARGEST_CODES = {torch.float8_e4m3fn: 448, torch.int8: 127}
Scale = Callable[[Tensor], Tensor | None]  # from the magnitudes of k or v, over the largest code
SCALES: dict[str, Scale] = {
    "tensor": lambda x: x.amax(),
    "head": lambda x: x.amax((0, 1, 3)),
    "token and head": lambda x: torch.empty_like(x[..., 0]),  # the call fills it in
}


def register(dtype: torch.dtype, scale: Scale) -> None:
    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        q, k, v = (x.transpose(1, 2).bfloat16() for x in (q, k, v))
        caches = (torch.empty(x.shape, dtype=dtype, device=x.device) for x in (k, v))
        k_scale, v_scale = (scale(x.float().abs() / LARGEST_CODES.get(dtype, 1)) for x in (k, v))
        options = {"lengths": 0, "causal": True, "k_scale": k_scale, "v_scale": v_scale}
        return attnkit.decode(q, *caches, k, v, **options).float(), None

    AttentionInterface.register("cached", attend)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    tokens = text(MODEL, args.length)["input_ids"].to(args.device)
    kinds: list[tuple[torch.dtype, str, Scale]] = [
        (dtype, "no scale", lambda x: None) for dtype in (torch.bfloat16, torch.float8_e4m3fn)
    ]
    kinds += [(dtype, *scale) for dtype in LARGEST_CODES for scale in SCALES.items()]
    register(torch.bfloat16, lambda x: None)
    options = {"attn_implementation": "cached", "dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(MODEL, **options).to(args.device)
    baseline = None
    for dtype, name, scale in kinds:
        register(dtype, scale)
        with torch.no_grad():
            logs = model(tokens, use_cache=False).logits[0, :-1].log_softmax(-1)
        baseline = logs if baseline is None else baseline
        perplexity = (-logs.gather(1, tokens[0, 1:, None]).mean()).exp()
        divergence = (baseline.exp() * (baseline - logs)).sum(-1).mean()
        print(f"{dtype!s:20} {name:15} perplexity {perplexity:.3f}  KL from bf16 {divergence:.5f}")


if __name__ == "__main__":
    main()
