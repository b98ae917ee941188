"""How a row is checked and timed."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

import attnkit

from . import limits
from .row import OURS, Contender, Row

TURNS = 7
GRAPH_SECONDS = 1e-3
PAUSE_SECONDS = 10e-3  # lets the GPU's clock recover
MOST_PAUSES = 50  # threads that are told to spin never go idle
EAGER_CALLS = 500

Step = Callable[[], Sequence[Tensor]]
Timer = Callable[[], float]  # seconds per step


@dataclass
class Result:
    group: str
    name: str
    dtype: str
    phase: str
    flops: float
    tolerance: float = 0.0
    counts_bytes: bool = False
    floor: float = 0.0  # seconds
    kernel: str = ""
    seconds: dict[str, list[float]] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)  # from attnkit's, over the largest
    failures: dict[str, str] = field(default_factory=dict)

    def median(self, contender: str) -> float:
        return statistics.median(self.seconds[contender])

    def ratio(self) -> float | None:
        """The best peer's time over attnkit's."""
        peers = [self.median(name) for name in self.seconds if name != OURS]
        return min(peers) / self.median(OURS) if peers and OURS in self.seconds else None

    def disagreeing(self) -> list[str]:
        # A few roundings in the dtype; in float32 the order of the sums matters more.
        limit = max(4 * torch.finfo(getattr(torch, self.dtype)).eps, 1e-4, self.tolerance)
        return [name for name, difference in self.differences.items() if not difference <= limit]


def use_device(device: str) -> str:
    """Prepares this thread for `measure`, and names the hardware."""
    if device == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    return torch.cuda.get_device_name()


def _step(contender: Contender, inputs: list[Tensor], grad_out: Tensor | None) -> Step:
    run, args = contender.run, contender.arguments(inputs)
    if grad_out is None:
        return lambda: (run(*args),)
    leaves = [x.requires_grad_() for x in args if x.is_floating_point()]
    grad = contender.arrange(grad_out)
    return lambda: torch.autograd.grad(run(*args), leaves, grad)


def _pause(on_gpu: bool) -> None:
    """On the CPU it lasts until the last contender's threads stop spinning.

    Contenders have different thread pools. So each keeps its own way of waiting, has the cores to
    itself, and starts with its threads asleep.
    """
    for _ in range(MOST_PAUSES):
        start = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if on_gpu or time.process_time() - start < PAUSE_SECONDS / 10:
            return


def _wall_timer(steps: list[Step], on_gpu: bool) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        for step in steps:
            step()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / len(steps)

    return timer


def _capture(steps: list[Step], rounds: int) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(rounds):
            outputs = [step() for step in steps]  # all alive at once, so that they rotate too
            del outputs
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / (rounds * len(steps))

    return timer


def _graph_timer(steps: list[Step]) -> Timer:
    rounds = 1
    while True:
        timer = _capture(steps, rounds)
        seconds = timer() * rounds * len(steps)
        if seconds < 2 * GRAPH_SECONDS:  # the first replay also uploads the graph
            seconds = timer() * rounds * len(steps)
        if seconds >= GRAPH_SECONDS:
            return timer
        rounds = math.ceil(1.25 * rounds * GRAPH_SECONDS / seconds)


def _difference(results: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(results, expected, strict=True)
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max())


def _floor(row: Row, phase: str, footprint: int, device: str) -> float:
    used = row.fill * footprint
    uncached = 1.0  # the share of the bytes that must come from memory
    if device == "cpu" and not row.cold:
        uncached = max(0.0, 1 - limits.cpu_cache_bytes() / used)
    if row.counts_bytes:
        return limits.floor(0, uncached * row.flops[phase], device, row.dtype)
    # The backward reads everything again, and reads or writes a gradient of each.
    moved = uncached * used * (3 if phase == "training" else 1)
    return limits.floor(row.flops[phase], moved, device, row.dtype)


def extra_bytes(row: Row, phase: str) -> int:
    """The most GPU memory in use at once, beyond the inputs, the output and the gradients."""
    ours, inputs = row.contenders[OURS], row.make_inputs()
    out = ours.run(*inputs)
    step = _step(ours, inputs, out if phase == "training" else None)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = (*step(), out) if phase == "training" else step()
    peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return peak - sum(x.nbytes for x in results)


def _chosen(row: Row, peers: Sequence[str] | None) -> dict[str, Contender]:
    return {
        name: x for name, x in row.contenders.items() if peers is None or name in (OURS, *peers)
    }


def warm_up(row: Row, phase: str, peers: Sequence[str] | None = None) -> None:
    """Runs each contender once, so that `measure` has nothing left to compile."""
    inputs, ours = row.make_inputs(), row.contenders[OURS]
    grad_out = None
    if phase == "training":
        grad_out = torch.randn_like(ours.run(*ours.arguments(inputs)))
    for contender in _chosen(row, peers).values():
        with contextlib.suppress(Exception):  # `measure` reports it
            _step(contender, inputs, grad_out)()
    if inputs[0].is_cuda:
        torch.cuda.synchronize()


def measure(row: Row, phase: str, peers: Sequence[str] | None = None) -> Result:
    dtype = str(row.dtype).removeprefix("torch.")
    result = Result(
        row.group, row.name, dtype, phase, row.flops[phase], row.tolerance, row.counts_bytes
    )
    torch.manual_seed(0)
    copies = [row.make_inputs()]
    on_gpu = copies[0][0].is_cuda
    ours = row.contenders[OURS]
    out = ours.run(*ours.arguments(copies[0]))
    result.kernel = attnkit.last_kernel()
    footprint = sum(x.nbytes for x in (out, *copies[0]))
    result.floor = _floor(row, phase, footprint, out.device.type)
    if on_gpu and not row.eager:
        cache = torch.cuda.get_device_properties(out.device).L2_cache_size
        copies += [row.make_inputs() for _ in range(2 * cache // footprint)]
    elif row.cold:
        count = int(limits.cpu_cold_bytes() / (row.fill * footprint))
        copies += [[x.clone() for x in copies[0]] for _ in range(count)]
    grads = [torch.randn_like(out) if phase == "training" else None for _ in copies]

    timers: dict[str, Timer] = {}
    kept = []  # a graph holds only the addresses of its steps' arguments
    for name, contender in _chosen(row, peers).items():
        try:
            steps = [_step(contender, *pair) for pair in zip(copies, grads, strict=True)]
            kept.append(steps)
            values = [contender.arrange(x) for x in steps[0]()]  # also the only warm-up
            if row.eager or not on_gpu:
                timers[name] = _wall_timer(steps * (EAGER_CALLS if row.eager else 1), on_gpu)
            else:
                timers[name] = _graph_timer(steps)
        except Exception as error:
            if name == OURS:
                raise
            result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            if not on_gpu:  # FlexAttention's refused backward would spoil every later compilation
                torch.compiler.reset()
            continue
        if name == OURS:
            expected = values
        else:
            result.differences[name] = _difference([x * contender.factor for x in values], expected)

    for _ in range(TURNS):
        for name, timer in timers.items():
            _pause(on_gpu)
            result.seconds.setdefault(name, []).append(timer())
    return result
