"""Trains on one prompt that several answers share, beside a batch that repeats the prompt."""

import argparse
import copy
import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnkit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, HEAD_SIZE, LAYERS = 100, 64, 2


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE))
        x = x + attnkit.attention(qkv, **options).flatten(2)
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Model(nn.Module):
    def __init__(self, width: int, positions: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(positions, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor, prompt: int, **options: Any) -> Tensor:
        """The logits of the tokens after the prompt, end to end."""
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, **options)
        return self.head(x[:, prompt:]).flatten(0, 1)  # type: ignore[no-any-return]


def shared_logits(model: Model, prompt: Tensor, answers: Tensor) -> Any:
    """One row: the prompt, then each answer. A token sees the prompt and its own answer's past."""
    tokens = torch.cat([prompt, answers.flatten()])
    i = torch.arange(len(tokens), device=DEVICE)
    within = (i - len(prompt)) % answers.shape[1]
    start = torch.where(i < len(prompt), 0, i - within)
    key_begin = torch.stack([torch.zeros_like(i), start], 1)
    key_end = torch.stack([(i + 1).clamp(max=len(prompt)), i + 1], 1)
    mask = attnkit.PreparedMask.from_intervals(key_begin, key_end, len(tokens))
    positions = torch.where(i < len(prompt), i, len(prompt) + within)
    return model(tokens[None], positions, len(prompt), mask=mask)


def unshared_logits(model: Model, prompt: Tensor, answers: Tensor) -> Any:
    """A row for each answer, each with its own copy of the prompt."""
    tokens = torch.cat([prompt.expand(len(answers), -1), answers], 1)
    return model(tokens, torch.arange(tokens.shape[1], device=DEVICE), len(prompt), causal=True)


def draw(prompt: int, answers: int, length: int) -> tuple[Tensor, Tensor]:
    """The prompt keeps naming a stride, and each answer counts by it from a start of its own."""
    stride = torch.randint(1, 4, ())
    text = torch.where(torch.rand(prompt) < 0.5, stride, torch.randint(4, VOCABULARY, (prompt,)))
    counts = torch.randint(VOCABULARY, (answers, 1)) + stride * torch.arange(length + 1)
    return text.to(DEVICE), (counts % VOCABULARY).to(DEVICE)


def main() -> int:
    on_gpu = DEVICE == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--prompt", type=int, default=8000 if on_gpu else 600)
    parser.add_argument("--answers", type=int, default=8)
    parser.add_argument("--answer-length", type=int, default=500 if on_gpu else 50)
    parser.add_argument("--heads", type=int, default=16 if on_gpu else 2)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Model(args.heads * HEAD_SIZE, args.prompt + args.answer_length).to(DEVICE)
    runs = [(shared_logits, model), (unshared_logits, copy.deepcopy(model))]
    optimizers = [torch.optim.Adam(x.parameters(), lr=4e-3 / args.heads) for _, x in runs]
    seconds: list[list[float]] = [[], []]
    widest_gap = 0.0
    print("step   shared unshared")
    for step in range(1, args.steps + 1):
        prompt, answers = draw(args.prompt, args.answers, args.answer_length)
        losses = []
        for (logits_of, trained), optimizer, times in zip(runs, optimizers, seconds, strict=True):
            start = time.perf_counter()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=on_gpu):
                logits = logits_of(trained, prompt, answers[:, :-1])
                loss = functional.cross_entropy(logits, answers[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())  # which waits for the step
            times.append(time.perf_counter() - start)
        widest_gap = max(widest_gap, abs(losses[0] - losses[1]))
        if step == 1 or step % 5 == 0:
            print(f"{step:4} {losses[0]:8.4f} {losses[1]:8.4f}")
    shared, unshared = (1e3 * statistics.median(times) for times in seconds)
    print(f"the losses differ by at most {widest_gap:.1e}")
    print(f"a step: {shared:.1f} ms against {unshared:.1f}, {unshared / shared:.1f} times as fast")
    return not widest_gap <= (0.02 if on_gpu else 1e-3)


if __name__ == "__main__":
    sys.exit(main())
