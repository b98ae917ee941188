"""`generate_batch` with real weights. `make test-engines` runs this."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit
from batches import assert_batch_matches_generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_greedy_tokens():
    attnkit.transformers.register()
    story = "The lighthouse keeper climbed the stairs each evening at six, and lit the lamp. " * 3
    texts = ["The capital of France is", story + "One night", "def fibonacci(n):", story + "He"]
    ours, eager = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=name)
        for name in ("attnkit", "eager")
    )
    prompts = AutoTokenizer.from_pretrained(MODEL)(texts).input_ids
    assert assert_batch_matches_generate(ours, eager, prompts) == {"attention", "decode"}
