"""Records one layer's q, k and v from a real model on real text; checks and times such a file.

Real scores spread far wider than random normal ones, which bears on both accuracy and speed.
"""

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import attnkit

from . import report
from .attention_rows import Shape, row
from .method import measure, use_device
from .recording import record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal, in the inputs' dtype, a head at a time to save memory."""
    hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).triu(1)
    heads = []
    for head in range(q.shape[2]):
        kv_head = head // (q.shape[2] // k.shape[2])
        scores = q[:, :, head] @ k[:, :, kv_head].mT / math.sqrt(q.shape[3])
        heads.append(scores.masked_fill(hidden, -math.inf).softmax(-1) @ v[:, :, kv_head])
    return torch.stack(heads, 2)


def is_accurate(inputs: list[Tensor]) -> bool:
    """At most twice the error of plain attention in the same dtype; three times for gradients."""
    grad_out = torch.randn_like(inputs[0])

    def results(attend: Any, dtype: torch.dtype) -> list[Tensor]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(dtype))]

    exact = results(plain_attention, torch.float64)
    plain = results(plain_attention, grad_out.dtype)
    ours = results(lambda *x: attnkit.attention(*x, causal=True), grad_out.dtype)
    passed = True
    for i, (name, factor) in enumerate({"out": 2, "grad_q": 3, "grad_k": 3, "grad_v": 3}.items()):
        error, baseline = (float((x[i] - exact[i]).abs().max()) for x in (ours, plain))
        within = error <= factor * baseline
        print(
            f"{name:6} error {error:.2e}, plain {baseline:.2e}: {'ok' if within else 'TOO LARGE'}"
        )
        passed &= within
    return passed


def check(path: Path) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(use_device(device))
    torch.manual_seed(0)
    q, k, v = torch.load(path, map_location=device)
    passed = is_accurate([q, k, v])
    shape = Shape(q.shape[0], q.shape[1], q.shape[2], k.shape[2], q.shape[3], causal=True)
    normal = row("normal", shape, device, q.dtype)
    real = replace(normal, group="real", make_inputs=lambda: [x.clone() for x in (q, k, v)])
    for timed in (real, normal):
        for phase in timed.flops:
            print(f"{timed.group:6}", report.line(measure(timed, phase, ["fa3", "cudnn", "sdpa"])))
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.real_inputs", description=__doc__)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--length", type=int, default=6000)
    args = parser.parse_args()
    if args.action == "record":
        layer = record(MODEL, args.length)[args.layer]
        torch.save([x.bfloat16().contiguous() for x in layer], args.file)
        return 0
    return 0 if check(args.file) else 1


if __name__ == "__main__":
    sys.exit(main())
