"""Tokens per second of transformers' generate_batch, with attnkit, sdpa and FlashAttention-3.

The weights are random, so nothing is downloaded. With --single it times generate() at batch 1 over
a static cache instead, which transformers compiles on a GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    LlamaConfig,
)

import attnkit

BACKENDS = ["attnkit", "sdpa", "flash_attention_3"]
SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
MODELS = {  # those sizes, and the key heads
    "tiny": (256, 64, 64, 2, 4, 2),
    "smollm2-135m": (49152, 576, 1536, 30, 9, 3),
    "llama-1b": (128256, 2048, 8192, 16, 32, 8),
    "llama-8b": (128256, 4096, 14336, 32, 32, 8),
}
PAGE = 256

Generate = Callable[[list[list[int]]], tuple[int, float]]  # from prompts to new tokens and seconds


def build(args: argparse.Namespace, backend: str) -> Any:
    sizes = dict(zip((*SIZES, "num_key_value_heads"), MODELS[args.model], strict=True))
    config = LlamaConfig(**sizes, max_position_embeddings=args.prompt + args.new, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(args.device):
        options = {"attn_implementation": backend, "dtype": torch.bfloat16}
        return AutoModelForCausalLM.from_config(config, **options).eval()


def batched(args: argparse.Namespace, model: Any) -> Generate:
    pages = -(-(args.prompt + args.new) // PAGE) + 1
    options = {"num_blocks": 2 * args.requests * pages, "max_batch_tokens": args.batch_tokens}
    options |= {"max_blocks_per_request": pages}
    # Either release would otherwise replace sdpa with FlashAttention.
    if hasattr(ContinuousBatchingConfig, "auto_switch_to_flash"):
        options["auto_switch_to_flash"] = False
    elif model.config._attn_implementation == "sdpa":
        model.set_attn_implementation("paged|sdpa")
    greedy = GenerationConfig(max_new_tokens=args.new, do_sample=False, eos_token_id=-1)

    def generate(prompts: list[list[int]]) -> tuple[int, float]:
        results = model.generate_batch(
            prompts, greedy, continuous_batching_config=ContinuousBatchingConfig(**options),
            progress_bar=False, persistent_manager=True,
        ).values()  # fmt: skip
        # By the requests' own clocks, since the call also collects garbage for a while.
        seconds = max(x.lifespan[1] for x in results) - min(x.created_time for x in results)
        return sum(len(x.generated_tokens) for x in results), seconds

    return generate


def single(args: argparse.Namespace, model: Any) -> Generate:
    def generate(prompts: list[list[int]]) -> tuple[int, float]:
        start = time.perf_counter()
        tokens = torch.tensor(prompts, device=args.device)
        options = {"max_new_tokens": args.new, "cache_implementation": "static", "pad_token_id": 0}
        result = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return len(result[0].tolist()) - tokens.shape[1], time.perf_counter() - start

    return generate


def rate(args: argparse.Namespace, backend: str) -> float:
    """The first turn compiles and captures. Each has new prompts, so none finds cached pages."""
    torch.compiler.reset()
    model = build(args, backend)
    generate = (single if args.single else batched)(args, model)
    draw, rates = torch.Generator().manual_seed(0), []
    lengths = torch.linspace(args.prompt, args.prompt // 4, 1 if args.single else args.requests)
    for _ in range(1 + args.turns):
        prompts = [torch.randint(1, 256, (int(n),), generator=draw).tolist() for n in lengths]
        tokens, seconds = generate(prompts)
        rates.append(tokens / seconds)
        if tokens != len(prompts) * args.new:
            raise RuntimeError(f"it made {tokens} tokens, not {len(prompts) * args.new}")
    model.destroy_cached_continuous_batching_manager()
    return statistics.median(rates[1:])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.batch_generation", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--model", choices=MODELS, default="smollm2-135m")
    add("--backends", nargs="+", default=BACKENDS)
    add("--requests", type=int, default=64)
    add("--prompt", type=int, default=2048, help="the longest; the shortest has a quarter")
    add("--new", type=int, default=128, help="tokens for each request")
    add("--batch-tokens", type=int, default=2048, help="the most in one step")
    add("--turns", type=int, default=3)
    add("--single", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    attnkit.transformers.register()
    print(", ".join(f"{name} {value}" for name, value in vars(args).items() if name != "backends"))
    for backend in args.backends:
        try:
            print(f"{backend:18} {rate(args, backend):9.1f} new tokens/s", flush=True)
        except Exception as error:
            if backend == "attnkit":
                raise
            print(f"{backend:18} skipped: {type(error).__name__}: {error}".splitlines()[0])


if __name__ == "__main__":
    main()
