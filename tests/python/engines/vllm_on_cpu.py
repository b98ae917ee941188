"""Starts the real vLLM on the CPU from PyPI's CUDA wheel, without its compiled parts.

Run as a program, it records the scheduler's steps for test_vllm_steps.py.
"""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

# Before vLLM or Triton is imported. The first five keep it quiet and on loopback.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)

import torch
import vllm
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE, MOST_TOKENS, MOST_REQUESTS, NEW_TOKENS = 16, 48, 4, 8
REPLACEMENTS = {"CPU_ATTN": "ATTNKIT", "CPU_MLA": "ATTNKIT_MLA", "AMX_MLA": "ATTNKIT_MLA"}
STORY = (
    "The lighthouse keeper climbed the stairs each evening at six. He trimmed the wick, polished "
    "the lens and wrote the weather in a green book, as his father had done before him. "
)
# In two rounds, so that the second finds the first one's pages.
ROUNDS = [
    ["The capital of France is", STORY + "One night", STORY + "In winter", STORY * 2 + "He"],
    [STORY * 2 + "His daughter", "def fibonacci(n):", STORY.upper()],
]


@contextlib.contextmanager
def engine(model=MODEL, backend="ATTNKIT", **options):
    """On the CPU vLLM ignores --attention-backend, so the plug-in's takes the place of its own."""
    load_general_plugins()
    for own, ours in REPLACEMENTS.items():
        register_backend(AttentionBackendEnum[own], AttentionBackendEnum[ours].get_path())
    with mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True):
        llm = vllm.LLM(
            model, attention_backend=backend, dtype="float32", enforce_eager=True,
            compilation_config={"custom_ops": ["none"]}, kv_cache_memory_bytes=32 << 20,
            block_size=PAGE, max_model_len=128, max_num_seqs=MOST_REQUESTS,
            max_num_batched_tokens=MOST_TOKENS, enable_chunked_prefill=True,
            enable_prefix_caching=True, **options,
        )  # fmt: skip
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def greedy(llm, prompts):
    options = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    return llm.generate(prompts, options, use_tqdm=False)


def run_rounds():
    """Each request's result, and the integers of each step."""
    from attnkit.vllm.backend import Builder

    steps, build = [], Builder.build

    def recording(*args, **kwargs):
        step = build(*args, **kwargs)
        names = "q_offsets", "lengths", "page_table", "slots"
        steps.append({name: getattr(step, name).tolist() for name in names})
        return step

    with engine() as llm, mock.patch.object(Builder, "build", recording):
        return [result for prompts in ROUNDS for result in greedy(llm, prompts)], steps


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(step, separators=(",", ":")) for step in run_rounds()[1])
    (Path(__file__).parents[1] / "vllm_steps.json").write_text(f"[\n{lines}\n]\n")
