"""`python -m attnkit` describes this installation, and checks each operation on each device."""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import attnkit

SIDE, HEADS, HEAD_SIZE = 12, 2, 64
TOKENS = SIDE * SIDE


class Check(NamedTuple):
    """Two functions of q, k and v, each (1, TOKENS, HEADS, HEAD_SIZE), that should agree."""

    name: str
    ours: Callable[[Tensor, Tensor, Tensor], Tensor]
    plain: Callable[[Tensor, Tensor, Tensor], Tensor]


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * HEAD_SIZE**-0.5
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(3), v)


def backward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out, lse = attnkit.attention(q, k, v, return_lse=True)
    return torch.cat(attnkit.attention_backward(q, q, k, v, out, lse)[:3])


def plain_backward(*inputs: Tensor) -> Tensor:
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.cat(torch.autograd.grad((plain(*leaves) * inputs[0]).sum(), leaves))


def in_halves(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    return attnkit.merge(*(attnkit.attention(q, *kv, return_lse=True) for kv in halves))[0]


def decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attnkit.decode(q[:, :1], k, v)


def window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attnkit.window_attention(q, k, v, window=SIDE, grid=(SIDE, SIDE), border="shift")


def jagged(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The first head, from a product, a softmax and another product."""
    q, k, v = (x[0, :, 0] for x in (q * HEAD_SIZE**-0.5, k, v))
    rows, blocks = torch.tensor([[0, TOKENS], [0, TOKENS**2]], device=q.device)
    weights = attnkit.jagged.block_softmax(attnkit.jagged.dots(q, k, rows, blocks), blocks)
    return attnkit.jagged.block_bmm(weights, v, rows, blocks)


CHECKS = [
    Check("attention", attnkit.attention, plain),
    Check("backward", backward, plain_backward),
    Check("merge", in_halves, plain),
    Check("decode", decode, lambda *x: plain(*x)[:, :1]),
    Check("window", window, plain),
    Check("jagged", jagged, lambda *x: plain(*x)[0, :, 0]),
]


def devices() -> Iterator[tuple[str, str, torch.dtype]]:
    yield "cpu", f"{torch.get_num_threads()} threads", torch.float32
    if not torch.cuda.is_available():
        print("cuda: torch sees no GPU")
    elif attnkit._C.cuda_version:
        for index in range(torch.cuda.device_count()):
            yield f"cuda:{index}", torch.cuda.get_device_name(index), torch.bfloat16


def passes(check: Check, device: str, dtype: torch.dtype) -> bool:
    inputs = torch.randn(3, 1, TOKENS, HEADS, HEAD_SIZE).to(dtype)
    try:
        actual = check.ours(*inputs.to(device)).cpu()
    except RuntimeError as refusal:  # such as an old driver
        print(f"  {check.name:12} FAILED: {refusal}")
        return False
    expected = check.plain(*inputs.double())
    error = float((actual - expected).abs().max() / expected.abs().max())
    passed = error < max(3 * torch.finfo(dtype).eps, 3e-5)
    verdict = "ok" if passed else "FAILED"
    print(f"  {check.name:12} {attnkit.last_kernel():36} error {error:.0e}  {verdict}")
    return passed


def main() -> int:
    torch.manual_seed(0)
    cuda = attnkit._C.cuda_version
    build = f"GPU kernels by CUDA {cuda}" if cuda else "CPU only"
    print(f"attnkit {attnkit.__version__} ({build}), torch {torch.__version__}")
    failures = 0
    for device, description, dtype in devices():
        print(f"{device}: {description}, {dtype}")
        failures += sum(not passes(check, device, dtype) for check in CHECKS)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
