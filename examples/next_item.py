"""Trains a next-item model on histories of uneven length, without padding, beside a padded copy."""

import argparse
import copy
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnkit
from attnkit import jagged

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ITEMS, LONGEST, WIDTH, HEADS = 200, 50, 64, 2


def draw_histories(users: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each user walks through the items with a stride of their own: items, next items, lengths."""
    lengths = 1 + (LONGEST * torch.rand(users) ** 2).long()
    start, stride = torch.randint(ITEMS, (users, 1)), torch.randint(1, 4, (users, 1))
    steps = torch.arange(LONGEST)
    items, seen = start + stride * steps, steps < lengths[:, None]
    batch = items[seen] % ITEMS, (items + stride)[seen] % ITEMS, lengths
    return batch[0].to(DEVICE), batch[1].to(DEVICE), batch[2].to(DEVICE)


class Model(nn.Module):
    """One block of causal attention. Everything else treats each row by itself."""

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, ITEMS))

    def jagged_loss(self, items: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
        x = jagged.add(self.items(items), self.positions.expand(len(offsets) - 1, -1, -1), offsets)
        qkv = self.qkv(x).unflatten(-1, (3, HEADS, -1))
        mixed = attnkit.attention(qkv, q_offsets=offsets, k_offsets=offsets, causal=True)
        return functional.cross_entropy(self.head(x + mixed.flatten(1)), targets)

    def padded_loss(self, items: Tensor, targets: Tensor) -> Tensor:
        x = self.items(items) + self.positions
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        logits = self.head(x + mixed.flatten(2))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--users", type=int, default=64)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Model().to(DEVICE)
    twin = copy.deepcopy(model)
    optimizer = torch.optim.Adam([*model.parameters(), *twin.parameters()], lr=1e-2)
    widest_gap = 0.0
    print("step   jagged   padded   rows")
    for step in range(1, args.steps + 1):
        items, targets, lengths = draw_histories(args.users)
        offsets = jagged.offsets_from_lengths(lengths)
        padded = jagged.pad(items, offsets, LONGEST), jagged.pad(targets, offsets, LONGEST, -1)
        losses = torch.stack(
            [model.jagged_loss(items, targets, offsets), twin.padded_loss(*padded)]
        )
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        ours, theirs = losses.tolist()
        widest_gap = max(widest_gap, abs(ours - theirs))
        if step == 1 or step % 10 == 0:
            print(f"{step:4} {ours:8.4f} {theirs:8.4f}   {len(items)} of {padded[0].numel()}")
    print(f"the losses differ by at most {widest_gap:.1e}")
    return widest_gap > 0.02


if __name__ == "__main__":
    sys.exit(main())
