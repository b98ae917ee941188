"""Times other libraries' programs end to end, without and with `attnkit.install()`.

python -m bench.install [--device cpu] [--name ViT]
"""

import argparse
import math
import statistics
import time

import torch
from torch import Tensor

import attnkit

from .programs import PROGRAMS, Setting, Step

HEADER = """| program | PyTorch | installed | ratio | its quartiles | relative difference | calls |
|---|--:|--:|--:|--:|--:|---|"""


def _timed(step: Step, repeats: int) -> tuple[float, Tensor]:
    """The seconds of one step, and its result."""
    start = time.perf_counter()
    for _ in range(repeats):
        out = step()
    if out.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats, out


def _difference(actual: Tensor, expected: Tensor) -> float:
    for side, result in ("PyTorch's", expected), ("attnkit's", actual):
        if not result.isfinite().all():
            raise FloatingPointError(f"{side} result is not finite")
    difference = float((actual - expected).norm() / expected.norm())
    if not math.isfinite(difference):
        raise FloatingPointError(f"the relative difference is {difference}")
    return difference


def compare(step: Step, rounds: int) -> str:
    """A round times both sides, and starts with the one that ended the round before.

    The ratio is the median of the rounds' own, so a drift in the host's speed favours neither.
    """
    _timed(step, 1)
    seconds, expected = _timed(step, 1)
    repeats, installed = max(int(0.05 / seconds), 1), False
    times: dict[bool, list[float]] = {False: [], True: []}
    try:
        for _ in range(rounds):
            times[installed].append(_timed(step, repeats)[0])
            installed = not installed
            (attnkit.install if installed else attnkit.uninstall)()
            result = _timed(step, 1)[1]  # may import, and so is not timed
            if installed:
                actual, counts = result, attnkit.call_counts()
            times[installed].append(_timed(step, repeats)[0])
    finally:
        attnkit.uninstall()
    difference = _difference(actual.float(), expected.float())
    without, within = (statistics.median(each) * 1e3 for each in times.values())
    ratios = [a / b for a, b in zip(*times.values(), strict=True)]
    low, ratio, high = statistics.quantiles(ratios, method="inclusive")
    went = "; ".join(f"{where}: {count}" for where, count in counts.items())
    return (
        f"{without:.2f} ms | {within:.2f} ms | {ratio:.2f} | {low:.2f} to {high:.2f} | "
        f"{difference:.1e} | {went}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="bfloat16 on a GPU and float32 on the CPU")
    parser.add_argument("--size", choices=["tiny", "small", "real"])
    parser.add_argument("--name", default="", help="only the programs whose name has this")
    parser.add_argument("--rounds", type=int, default=10, help="at least 2")
    args = parser.parse_args()
    size, dtype = ("small", "float32") if args.device == "cpu" else ("real", "bfloat16")
    on = Setting(args.size or size, args.device, getattr(torch, args.dtype or dtype))
    print(HEADER)
    for name, build in PROGRAMS.items():
        if args.name in name:
            print(f"| {name} | {compare(build(on), args.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
