"""Times other libraries' programs end to end, without and with `attnkit.install()`.

python -m bench.install [--device cpu] [--name ViT]
"""

import argparse
import statistics
import time

import torch
from torch import Tensor

import attnkit

from .programs import PROGRAMS, Setting, Step


def _timed(step: Step, repeats: int) -> tuple[float, Tensor]:
    """The seconds of one step, and its result."""
    start = time.perf_counter()
    for _ in range(repeats):
        out = step()
    if out.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats, out


def compare(step: Step, rounds: int) -> str:
    """The two take turns, each after a step that is not timed. A time is the median."""
    _timed(step, 1)
    repeats = max(int(0.05 / _timed(step, 1)[0]), 1)
    times: dict[bool, list[float]] = {False: [], True: []}
    results = {}
    for _ in range(rounds):
        for installed, seconds in times.items():
            (attnkit.install if installed else attnkit.uninstall)()
            results[installed] = _timed(step, 1)[1].float()
            if installed:
                counts = attnkit.call_counts()
            seconds.append(_timed(step, repeats)[0])
    attnkit.uninstall()
    without, within = (statistics.median(seconds) * 1e3 for seconds in times.values())
    difference = (results[True] - results[False]).norm() / results[False].norm()
    went = "; ".join(f"{where}: {count}" for where, count in counts.items())
    return (
        f"{without:.2f} ms | {within:.2f} ms | {without / within:.2f} | {difference:.1e} | {went}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="bfloat16 on a GPU and float32 on the CPU")
    parser.add_argument("--size", choices=["tiny", "small", "real"])
    parser.add_argument("--name", default="", help="only the programs whose name has this")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    size, dtype = ("small", "float32") if args.device == "cpu" else ("real", "bfloat16")
    on = Setting(args.size or size, args.device, getattr(torch, args.dtype or dtype))
    print("| program | PyTorch | installed | ratio | relative difference | calls |")
    print("|---|--:|--:|--:|--:|---|")
    for name, build in PROGRAMS.items():
        if args.name in name:
            print(f"| {name} | {compare(build(on), args.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
