"""Tokens per second of a Hugging Face model at a long context, with attnkit and with sdpa.

With --gguf, llama.cpp's llama-bench runs the same model afterwards.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import attnkit

BACKENDS = ["attnkit", "sdpa"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
GGUF_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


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
    # transformers has renamed it since 5.17.
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    start = time.perf_counter()
    model(torch.tensor([[1]]), **{keyword: cache})
    return time.perf_counter() - start


def llama_bench(gguf: Path, *options: object) -> dict[str, Any]:
    command = ["llama-bench", "-m", gguf, "-t", torch.get_num_threads(), "-ngl", 0, "-p", 0]
    words = [str(word) for word in (*command, "-o", "json", *options)]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    result: dict[str, Any] = json.loads(done.stdout)[0]
    return result


def llama_rates(args: argparse.Namespace) -> Iterator[tuple[str, str, float]]:
    """Each first fills its cache by a real prefill, which takes minutes at a long context."""
    # f16 is its default cache, and llama-bench takes no f32 one.
    for cache in ["bf16", "f16"] if args.dtype == "bf16" else ["f16"]:
        for flash, name in enumerate(["llama.cpp", "llama.cpp, flash"]):
            options = "-ctk", cache, "-ctv", cache, "-fa", flash, "-d", args.context
            result = llama_bench(args.gguf, *options, "-n", args.steps, "-r", 5)
            yield cache, name, statistics.median(result["samples_ts"])


def transformers_rates(args: argparse.Namespace) -> Iterator[tuple[str, str, float]]:
    attnkit.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype])
    for kind in ("dynamic", "static"):
        cache = filled_cache(model, kind, args.context, args.steps * len(BACKENDS))
        turns = [[step_seconds(model, name, cache) for name in BACKENDS] for _ in range(args.steps)]
        for name, seconds in zip(BACKENDS, zip(*turns, strict=True), strict=True):
            yield kind, name, 1 / statistics.median(seconds)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument(
        "--gguf",
        type=Path,
        help="the same weights in the same dtype. llama-bench must be on PATH, and should be built "
        "for this CPU: some packages have no AVX2",
    )
    args = parser.parse_args()
    if args.gguf:
        if not shutil.which("llama-bench"):
            parser.error("--gguf needs llama-bench on PATH")
        weights = llama_bench(args.gguf, "-n", 1, "-r", 1)["model_type"]
        if GGUF_TYPES[args.dtype] not in weights.split():
            parser.error(f"{args.gguf} holds '{weights}', but --dtype is {args.dtype}")
    return args


@torch.inference_mode()
def main() -> None:
    args = parse_arguments()
    threads = torch.get_num_threads()
    print(f"{args.model}, {args.dtype}, {args.context} tokens, CPU, {threads} threads")
    rates = chain(transformers_rates(args), llama_rates(args) if args.gguf else [])
    for cache, name, rate in rates:
        print(f"{cache:8} cache  {name:16} {rate:6.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
