"""Fine-tunes SmolLM2 on Python's language reference, with attnkit and with sdpa."""

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # it has no dropout
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def padded_batches(count: int, size: int = 3) -> list[Any]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    paragraphs = [" ".join(text.split()) for text in topics["types"].split("\n\n")]
    paragraphs = [text for text in paragraphs if 150 < len(text) < 400]
    texts = [paragraphs[i % len(paragraphs)] for i in range(count * size)]
    return [
        tokenizer(texts[i : i + size], padding=True, return_tensors="pt").to(DEVICE)
        for i in range(0, len(texts), size)
    ]


def fine_tune(attention: str, batches: list[Any]) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation=attention, dtype=torch.float32
    )
    optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), lr=1e-4, fused=True)
    losses = []
    for batch in batches:
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    attnkit.transformers.register()
    data = padded_batches(parser.parse_args().steps)
    pairs = list(zip(fine_tune("attnkit", data), fine_tune("sdpa", data), strict=True))
    print("step   attnkit      sdpa")
    for step, (ours, theirs) in enumerate(pairs):
        print(f"{step:4} {ours:9.5f} {theirs:9.5f}")
    sys.exit(not all(abs(ours - theirs) <= 1e-3 for ours, theirs in pairs))
