"""Trains a small byte-level transformer in bf16, with attnkit and with PyTorch's attention.

On a CPU, try --layers 1 --width 128 --length 128 --batch 2.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnkit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEAD_SIZE = 64
Attention = Callable[[Tensor], Tensor]  # from (B, L, 3, H, D) to (B, L, H, D)


def with_attnkit(qkv: Tensor) -> Tensor:
    return attnkit.attention(qkv, causal=True)


def with_sdpa(qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, attend: Attention) -> None:
        super().__init__()
        self.attend = attend
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.to_qkv(x).unflatten(2, (3, -1, HEAD_SIZE))
        x = x + self.project(self.attend(qkv).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


def train(args: argparse.Namespace, attend: Attention, compiled: bool) -> tuple[list[float], float]:
    """The loss at each step, and the median time of a step."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()), device=DEVICE)
    windows = text.unfold(0, args.length + 1, 1)
    with torch.device(DEVICE):
        embed = nn.Embedding(256, args.width)
        positions = nn.Parameter(0.02 * torch.randn(args.length, args.width))
        blocks = [Block(args.width, attend) for _ in range(args.layers)]
        model = nn.Sequential(*blocks, nn.LayerNorm(args.width), nn.Linear(args.width, 256))
    for block in blocks if compiled else []:
        block.compile(fullgraph=True)  # they share one compilation
    parameters = [positions, *embed.parameters(), *model.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, fused=True)
    losses, seconds = [], []
    for _ in range(args.steps):
        tokens = windows[torch.randint(len(windows), (args.batch,), device=DEVICE)]
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(embed(tokens[:, :-1]) + positions)
            loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the whole step
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 6, "width": 768, "length": 4096, "batch": 4, "steps": 30}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    modes = ["eager", "compiled"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    args = parser.parse_args()
    followed = True
    for mode in args.modes:
        ours, our_time = train(args, with_attnkit, mode == "compiled")
        theirs, their_time = train(args, with_sdpa, mode == "compiled")
        print(f"{mode:8}  attnkit     sdpa   ({attnkit.last_kernel()})")
        for step in range(0, args.steps, max(1, args.steps // 10)):
            print(f"{step:8} {ours[step]:8.4f} {theirs[step]:8.4f}")
        print(f"ms/step  {our_time * 1e3:8.2f} {their_time * 1e3:8.2f}")
        gap = float((torch.tensor(ours) / torch.tensor(theirs) - 1).abs().max())
        print(f"the losses differ by at most {gap:.3%}", flush=True)
        followed &= gap <= 0.01
    return not followed


if __name__ == "__main__":
    sys.exit(main())
