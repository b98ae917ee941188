"""Runs Hugging Face models on a padded batch, with attnkit and with PyTorch's attention."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import attnkit

SENTENCES = [
    "It was the best of times, it was the worst of times, it was the age of",
    "Call me Ishmael.",
    "Four score and seven years ago our fathers brought forth",
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having",
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(kind: Any, name: str, attention: str) -> Any:
    return kind.from_pretrained(name, attn_implementation=attention, dtype=torch.float32).to(DEVICE)


def generates_the_same(name: str) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(DEVICE)
    ours, theirs = (
        load(AutoModelForCausalLM, name, attention).generate(
            **batch, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        for attention in ("attnkit", "sdpa")
    )
    same = torch.equal(ours, theirs)
    print(f"{name} on {attnkit.last_kernel()}: {'the same' if same else 'DIFFERENT'} tokens")
    for text in tokenizer.batch_decode(ours, skip_special_tokens=True):
        print(f"    {text!r}")
    return same


def embeds_the_same(name: str) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(DEVICE)

    def embed(attention: str) -> Tensor:
        states = load(AutoModel, name, attention)(**batch).last_hidden_state
        return torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))

    difference = float((embed("attnkit") - embed("sdpa")).abs().max())
    print(f"{name} on {attnkit.last_kernel()}: embeddings differ by {difference:.1e}")
    return difference <= 1e-4


if __name__ == "__main__":
    attnkit.transformers.register()
    with torch.no_grad():
        agreed = [
            generates_the_same("openai-community/gpt2"),
            generates_the_same("HuggingFaceTB/SmolLM2-135M-Instruct"),
            embeds_the_same("sentence-transformers/all-MiniLM-L6-v2"),
        ]
    sys.exit(not all(agreed))
