"""Tokens per second of a Hugging Face model at a long context, with attnkit and with sdpa."""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import attnkit

BACKENDS = ["attnkit", "sdpa"]


def filled_cache(model: Any, kind: str, context: int, steps: int) -> Any:
    """Random keys and values take as long as real ones, and need no prefill."""
    config = model.config
    static = kind == "static"
    cache = StaticCache(config, context + steps) if static else DynamicCache(config=config)
    for layer in range(config.num_hidden_layers):
        shape = 2, 1, config.num_key_value_heads, context, config.head_dim
        k, v = torch.randn(shape, dtype=model.dtype)
        cache.update(k, v, layer)
    return cache


def step_seconds(model: Any, backend: str, cache: Any) -> float:
    model.set_attn_implementation(backend)
    start = time.perf_counter()
    model(torch.tensor([[1]]), past_key_values=cache)
    return time.perf_counter() - start


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    attnkit.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(f"{args.model}, fp32, {args.context} tokens, CPU, {torch.get_num_threads()} threads")
    for kind in ("dynamic", "static"):
        cache = filled_cache(model, kind, args.context, args.steps * len(BACKENDS))
        turns = [[step_seconds(model, name, cache) for name in BACKENDS] for _ in range(args.steps)]
        for name, seconds in zip(BACKENDS, zip(*turns, strict=True), strict=True):
            print(f"{kind:8} cache  {name:8} {1 / statistics.median(seconds):6.1f} tokens/s")


if __name__ == "__main__":
    main()
