"""A GPU's fault reaches the caller that caused it, and nobody else."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
from programs import run

SLOTS = 16


class Step:
    """A decode call. With a length of SLOTS the cache is full."""

    def __init__(self, device, length):
        self.q, self.k, self.v = torch.randn(3, 1, 1, 2, 64).half().to(device)
        self.caches = [torch.zeros(1, SLOTS, 2, 64).half().to(device) for _ in "kv"]
        self.lengths = torch.tensor([length], device=device)

    def __call__(self, **options):
        return attnkit.decode(self.q, *self.caches, self.k, self.v, lengths=self.lengths, **options)

    def has_appended(self):
        return torch.equal(self.caches[0][:, self.lengths.item()], self.k[:, 0])


@pytest.fixture(autouse=True)
def _leaves_no_fault():
    yield
    attnkit.check_faults()


def make_fault(gpu):
    assert Step(gpu, SLOTS)().isnan().all()  # which waits


def expect_one_fault(words="decode call on a GPU failed at sample 0"):
    with pytest.raises(attnkit.FaultError, match=words):
        attnkit.check_faults()
    attnkit.check_faults()


def test_a_refused_call_leaves_no_fault():
    with pytest.raises(ValueError, match="must fit") as caught:
        Step("cpu", SLOTS)()
    assert not isinstance(caught.value, attnkit.FaultError)
    assert issubclass(attnkit.FaultError, ValueError)
    attnkit.check_faults(wait=False)


@pytest.mark.parametrize("return_lse", [False, True])
def test_the_next_call_works_and_then_raises(gpu, return_lse):
    step = Step(gpu, 3)
    version = step.caches[0]._version
    make_fault(gpu)
    with pytest.raises(attnkit.FaultError, match=r"earlier decode call.*has done its own work"):
        step(return_lse=return_lse)
    assert step.has_appended()
    assert step.caches[0]._version > version
    assert step().isfinite().all()


def test_a_call_raises_its_own_error_first(gpu):
    make_fault(gpu)
    with pytest.raises(ValueError, match="softcap"):
        Step(gpu, 3)(softcap=-1.0)
    expect_one_fault()


def test_hard28_no_other_caller_gets_the_fault(gpu):
    def serve(step):
        assert step().isfinite().all()
        assert step.has_appended()

    steps = [Step(device, 3) for device in ("cpu", "cpu", gpu, gpu)]
    make_fault(gpu)
    serve(steps[0])
    with ThreadPoolExecutor(1) as other:
        other.submit(serve, steps[1]).result()
        other.submit(serve, steps[2]).result()
        other.submit(attnkit.check_faults).result()
    with torch.cuda.stream(torch.cuda.Stream()):
        serve(steps[3])
    expect_one_fault()


def test_hard28_a_replay_is_polled(gpu):
    step, graph = Step(gpu, 3), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        make_fault(gpu)
        with torch.cuda.graph(graph, stream=stream):
            out = step()
        expect_one_fault()
        step.lengths.fill_(SLOTS)
        for _ in range(100):
            graph.replay()
        assert out.isnan().all()
        assert Step(gpu, 3)().isfinite().all()
    with ThreadPoolExecutor(1) as other:
        other.submit(expect_one_fault).result()


def test_check_faults_waits_for_every_stream(gpu):
    step = Step(gpu, SLOTS)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        step()
    expect_one_fault()


def test_an_ended_thread_leaves_its_fault_to_any_other(gpu):
    for _ in range(20):
        thread = Thread(target=make_fault, args=(gpu,))
        thread.start()
        thread.join()
        with pytest.raises(attnkit.FaultError):
            attnkit.check_faults(wait=False)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_backward_hands_no_fault_to_the_next(gpu, recompute):
    def gradient(last_offset):
        x = torch.randn(8, 2, 64).half().to(gpu).requires_grad_()
        offsets = torch.tensor([0, 3, last_offset], device=gpu)

        def attend(x):
            return attnkit.attention(x, x, x, q_offsets=offsets, k_offsets=offsets)

        out = checkpoint(attend, x, use_reentrant=False) if recompute else attend(x)
        torch.cuda.synchronize()
        return torch.autograd.grad(out, x, torch.ones_like(out))[0].cpu()

    assert gradient(99).isnan().any()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(gradient, 8).result().isfinite().all()
    expect_one_fault("attention call")


RESET = """
import ctypes, torch, attnkit

def decode(device, length):
    x, cache = torch.ones(1, 1, 2, 64).to(device), torch.ones(1, 16, 2, 64).to(device)
    lengths = torch.tensor([length]).to(device)
    return attnkit.decode(x, cache, cache.clone(), x, x, lengths=lengths).cpu()

def has_fault():
    try:
        attnkit.check_faults()
    except attnkit.FaultError:
        return True
    return False

driver = ctypes.CDLL("libcuda.so.1")
assert decode("cuda", 16).isnan().all()
assert driver.cuDevicePrimaryCtxReset_v2(0) == 0
assert (decode("cpu", 3) - 1).abs().max() < 1e-6
assert has_fault() and not has_fault()
assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
assert (decode("cuda", 3) - 1).abs().max() < 1e-6 and not has_fault()
assert decode("cuda", 16).isnan().all() and has_fault()
"""


def test_hard29_device_reset(gpu):
    run(sys.executable, "-c", RESET, PYTORCH_NO_CUDA_MEMORY_CACHING="1")  # a cache would dangle
