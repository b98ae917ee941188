"""Compiles the peers in several processes at once. Each then times its rows while the rest wait."""

import gc
import multiprocessing
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

import torch
import torch._inductor.config

from .method import Result, measure, use_device, warm_up
from .row import Row

FindWork = Callable[[], list[tuple[Row, str]]]


def _serve(
    pipe: Connection, find_work: FindWork, share: slice, device: str, peers: Sequence[str] | None
) -> None:
    warnings.simplefilter("ignore", UserWarning)
    torch._inductor.config.compile_threads = 1
    use_device(device)
    work = find_work()[share]
    for row, phase in work:
        warm_up(row, phase, peers)
        torch.cuda.empty_cache()  # the processes share the memory
    gc.freeze()  # each capture of a graph would collect
    pipe.send(None)
    for row, phase in work:
        pipe.recv()
        result = measure(row, phase, peers)
        torch.cuda.empty_cache()
        pipe.send(result)
    pipe.recv()  # an exit would disturb the next row


def measure_all(
    find_work: FindWork, device: str, peers: Sequence[str] | None, jobs: int
) -> Iterator[Result]:
    """In the order of the work. A process that fails loses only its own rows."""
    context = multiprocessing.get_context("spawn")
    pipes, workers, lost = [], [], []
    for job in range(jobs):
        pipe, theirs = context.Pipe()
        args = theirs, find_work, slice(job, None, jobs), device, peers
        workers.append(context.Process(target=_serve, args=args))
        workers[-1].start()
        theirs.close()
        pipes.append(pipe)
    try:
        for pipe in pipes:
            pipe.poll(None)
        for index, (row, phase) in enumerate(find_work()):
            pipe = pipes[index % jobs]
            try:
                if index < jobs:
                    pipe.recv()
                pipe.send(None)
                yield pipe.recv()
            except (EOFError, OSError):
                lost.append(f"{row.name} {phase}")
    finally:
        for worker in workers:
            worker.kill()
    if lost:
        raise RuntimeError(f"the processes of these rows failed: {'; '.join(lost)}")
