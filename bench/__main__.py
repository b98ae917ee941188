"""Times attnkit beside every installed peer. A ratio is the best peer's time over attnkit's."""

import argparse
import json
import math
import sys
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

import attnkit

from . import growth, limits, parallel, report, selection
from .method import Result, measure, use_device

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PHASES = ["forward", "training"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    add("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on the CPU")
    add(
        "--groups",
        nargs="+",
        help="such as dense, short, jagged, sll, decode, window, natten, masks, mask_tensors, "
        "biases, options, call, uneven, paged_decode, chunks, mixed, shared_prefix, decode_e4m3, "
        "chunks_e4m3, wide, wider, mla or mla_e4m3; "
        "paged_decode_first and its like also time the schedule, and "
        "paged_decode_dense gives decode no offsets; on the CPU also "
        "encoders, grouped_decode, decode_layouts or decode_8_bit",
    )
    add(
        "--sweep",
        type=int,
        metavar="SEED",
        help="time random rows instead, and list the worst first",
    )
    add("--count", type=int, default=40, help="of a sweep's rows")
    add("--growth", action="store_true", help="time attnkit alone as its inputs grow tenfold")
    add("--rows", default="", metavar="REGEX", help="such as 'N2048.*causal'")
    add("--phases", nargs="+", choices=PHASES, default=PHASES, help="training adds the backward")
    add(
        "--peers",
        nargs="*",
        help="fa3 cudnn fa2 efficient sdpa flex flex_tma flex_64 flex_64tma compiled packed natten "
        "fbgemm bucketed loop gather unfused ort ort_unfused ggml ggml_unfused ggml_f16 "
        "ggml_f16_unfused; default: all; with no names, attnkit alone",
    )
    add(
        "--jobs",
        type=int,
        default=1,
        help="processes that compile the peers at once, and then take turns to be timed",
    )
    add("--json", type=Path, help="save the raw results, after each row")
    add("--load", type=Path, help="report saved results, and time nothing")
    add("--markdown", type=Path, help="write the tables")
    add("--chart", type=Path, help="write the chart, as .svg or .png")
    return parser.parse_args()


def start(args: argparse.Namespace) -> tuple[str, torch.dtype, str]:
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = DTYPES[args.dtype or ("bf16" if device == "cuda" else "fp32")]
    machine = f"{use_device(device)}, torch {torch.__version__}, attnkit {attnkit.__version__}"
    if device == "cpu":  # on a busy machine they come out low, which should show
        flop_rate, byte_rate = limits.cpu_rates(dtype)
        machine += f", limits {flop_rate / 1e9:.0f} GFLOP/s and {byte_rate / 1e9:.0f} GB/s"
    print(machine)
    return device, dtype, machine


def run(args: argparse.Namespace) -> tuple[str, list[Result]]:
    device, dtype, machine = start(args)
    find_work = partial(selection.work, args, device, dtype)
    work = find_work()
    if not work:
        sys.exit("no row matches")
    measured = (
        parallel.measure_all(find_work, device, args.peers, min(args.jobs, len(work)))
        if args.jobs > 1
        else (measure(row, phase, args.peers) for row, phase in work)
    )
    results = []
    for result in measured:
        results.append(result)
        print(report.line(results[-1]), flush=True)
        if args.json:
            saved = {"machine": machine, "results": [asdict(result) for result in results]}
            args.json.write_text(json.dumps(saved, indent=1))
    return machine, results


def main() -> int:
    args = parse_arguments()
    warnings.simplefilter("ignore", UserWarning)  # SDPA's, for each back end that declines a row
    if args.growth:
        device, dtype, _machine = start(args)
        print(*growth.table(device, dtype, args.phases), sep="\n")
        return 0
    if args.load:
        saved = json.loads(args.load.read_text())
        machine, results = saved["machine"], [Result(**fields) for fields in saved["results"]]
    else:
        machine, results = run(args)
    if args.sweep is not None:
        print("\nWorst first:")
        for result in sorted(results, key=lambda result: result.ratio() or math.inf):
            print(report.line(result))
        print(f"sweep: geometric mean {report.geomean(results)}")
    for title, group in report.grouped(results).items():
        print(f"{title}: geometric mean {report.geomean(group)}")
    if args.markdown:
        args.markdown.write_text(f"{machine}\n\n{report.markdown(results)}")
    if args.chart:
        report.chart(results, machine, args.chart)
    return any(result.disagreeing() for result in results)


if __name__ == "__main__":
    sys.exit(main())
