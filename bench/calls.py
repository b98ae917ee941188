"""The host's time for a tiny eager call of each operation and drop-in, beside PyTorch's SDPA.

python -m bench.calls [--device cpu] [--name jagged]

A cell is microseconds, and in brackets SDPA's time over that. "autocast" has inputs of autocast's
dtype, as after a linear layer, and "casting" has float32 ones.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnkit
from attnkit import flash_attn, flash_attn_3, ft_attention, jagged, natten, sll

Call = Callable[[], Any]
SETTINGS = "plain", "autocast", "casting", "inference_mode", "default device", "with backward"
INSTALLED = "sdpa after install()"
WITHOUT_GRADIENT = "decode", "kvcache", "single_query", "cat", "substraction"


def calls(device: str, dtype: torch.dtype, grad: bool, length: int) -> dict[str, "partial[Any]"]:
    """One sequence, with one head of size 64. `length` is a square."""
    side = round(length**0.5)

    def new(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)

    def three(*shape: int) -> list[Tensor]:
        return [new(*shape) for _ in range(3)]

    def integers(*values: Any) -> Tensor:
        return torch.tensor(values, device=device, dtype=torch.int32)

    first, last, packed = three(1, 1, length, 64), three(1, length, 1, 64), three(length, 1, 64)
    grid, rows, blocks = three(1, side, side, 1, 64), three(length, 64), new(length**2)
    ends, block_ends, count = integers(0, length), integers(0, length**2), integers(length)
    varlen = ends, ends, length, length
    q, k, v = three(1, 1, 1, 64)
    step, held = (q, last[1], last[2], k, v), integers(length - 1)
    token, chunk = three(1, 1, 64), 16 // dtype.itemsize
    chunked = new(1, 1, 64 // chunk, length, chunk), new(1, 1, length, 64)
    lse = torch.zeros(1, 1, length, device=device)
    seen = torch.ones(length, length, device=device, dtype=torch.bool).tril()
    x, y, dense = rows[0], rows[1], new(1, length, 64)
    sizes, prepared = (count, ends), attnkit.PreparedMask.from_tensor(seen)
    longer = new(length + 1), integers(0, length + 1)
    listed: list[tuple[Any, ...]] = [
        (attnkit.scaled_dot_product_attention, *first),
        (attnkit.attention, *last),
        (partial(attnkit.flex_attention, block_mask=prepared), *first),
        (attnkit.flash_attn_fwd, *first, 0.125),
        (flash_attn.flash_attn_func, *last),
        (flash_attn.flash_attn_qkvpacked_func, new(1, length, 3, 1, 64)),
        (flash_attn.flash_attn_varlen_func, *packed, *varlen),
        (flash_attn_3.flash_attn_func, *last),
        (flash_attn_3.flash_attn_varlen_func, *packed, *varlen),
        (partial(attnkit.decode, lengths=held), *step),
        (partial(flash_attn.flash_attn_with_kvcache, cache_seqlens=held), *step),
        (partial(flash_attn_3.flash_attn_with_kvcache, cache_seqlens=held), *step),
        (ft_attention.single_query_attention, *token, *chunked, held, None, None, None, 0),
        (attnkit.merge, (last[0], lse), (last[1], lse)),
        (partial(attnkit.window_attention, window=3), *grid),
        (attnkit.packed_window_attention, *first, 1, integers([side] * 4)),
        (natten.na2d, *grid, 2),
        (jagged.pad, x, ends, length),
        (jagged.unpad, dense, ends, length),
        (partial(jagged.dots, total=length**2), x, y, ends, block_ends),
        (sll.jagged_dense_bmm, x, new(1, 64, 16), ends, length, False),
        (sll.jagged_jagged_bmm, x, y, ends, length, False),
        (sll.jagged_softmax, x, ends, length),
        (sll.jagged2_softmax, blocks, ends, block_ends, length, False),
        (sll.jagged2_to_padded_dense, blocks, block_ends, length),
        (sll.jagged_dense_elementwise_add, x, ends, dense, length),
        (sll.jagged_dense_elementwise_mul_jagged_out, blocks, seen, count, block_ends, length),
        (sll.array_jagged_bmm_jagged_out, blocks, y, count, block_ends, *sizes, *sizes, length),
        (sll.dense_jagged_cat_jagged_out, new(1), new(length), ends, length),
        (sll.jagged_jagged_bmm_jagged_out, x, y, *sizes, *sizes, count, block_ends, length),
        (sll.jagged_self_substraction_jagged_out, *longer, block_ends, length + 1),
        (sll.jagged_flash_attention_basic, *rows, ends, length),
        (sll.multi_head_jagged_flash_attention, *three(1, length, 64), ends, length),
        (sll.jagged_dense_flash_attention, x, new(1, 64, 16), y, new(1, length, 16), ends, length),
    ]  # fmt: skip
    found = dict.fromkeys(["sdpa", INSTALLED], partial(sdpa, first[0], first[1], first[2]))
    for function, *args in listed:
        call = partial(function, *args)
        module = call.func.__module__.split(".")[1]
        found[f"{module}." * (module[0] != "_") + call.func.__name__] = call
    return found


def _with_backward(call: "partial[Any]") -> Call:
    given = [x for arg in call.args for x in (arg if isinstance(arg, tuple) else [arg])]
    leaves = [x for x in given if isinstance(x, Tensor) and x.requires_grad]

    def forward() -> Any:
        out = call()
        return out[0] if isinstance(out, tuple) else out

    weights = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, weights)


def _microseconds(call: Call, device: str, repeats: int) -> float:
    call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if device != "cpu":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


def measure(setting: str, args: argparse.Namespace) -> dict[str, float]:
    """The calls take turns, and a time is the median."""
    device, trains = args.device, setting == "with backward"
    dtype = torch.float32 if setting == "casting" else torch.bfloat16
    chosen: dict[str, Call] = {
        name: _with_backward(call) if trains else call
        for name, call in calls(device, dtype, trains, args.length).items()
        if (name == "sdpa" or args.name in name)
        and not (trains and any(word in name for word in WITHOUT_GRADIENT))
    }
    contexts: dict[str, Any] = {
        "autocast": torch.autocast(device, torch.bfloat16),
        "casting": torch.autocast(device, torch.bfloat16),
        "inference_mode": torch.inference_mode(),
        "default device": torch.device(device),
    }
    times: dict[str, list[float]] = {name: [] for name in chosen}
    with contexts.get(setting, contextlib.nullcontext()):
        for _ in range(7):
            for name, call in chosen.items():
                if name == INSTALLED:
                    attnkit.install()
                times[name].append(_microseconds(call, device, 30 if trains else 100))
                attnkit.uninstall()
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--name", default="", help="only the calls whose name has this")
    parser.add_argument("--length", type=int, default=16, choices=[4, 16])
    args = parser.parse_args()
    columns = [measure(setting, args) for setting in SETTINGS]
    print(f"| call | {' | '.join(SETTINGS)} |\n|---|{'--:|' * len(SETTINGS)}")
    for name in columns[0]:
        cells = [f"{c[name]:.1f} ({c['sdpa'] / c[name]:.2f})" if name in c else "" for c in columns]
        print(f"| {name} | {' | '.join(cells)} |")
    ratios = [[c["sdpa"] / t for name, t in c.items() if name != "sdpa"] for c in columns]
    means = [f"{statistics.geometric_mean(each):.2f}" if each else "" for each in ratios]
    print(f"| geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
