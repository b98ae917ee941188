"""`torch.nn.attention.varlen`, whose operators gain arguments with each release."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._attention import attention_backward
from .._errors import ArgumentError
from .._imports import Watch
from ..flash_attn_3 import flash_attn_varlen_func
from ._choice import REFUSED, why_not_on
from ._kernels import override

_INPUTS = "query key value cu_seq_q cu_seq_k max_q max_k is_causal scale window_size"
# These choose among PyTorch's kernels, or say what the shapes do.
_HINTS = "backend enable_gqa num_splits return_lse rng_state"


def _rule(args: dict[str, Any]) -> tuple[bool, tuple[int, int]]:
    left, right = args.get("window_size") or (-1, -1)
    return args.get("is_causal", False), (left, right)


def _attend(args: dict[str, Any]) -> tuple[Tensor, Tensor]:
    (causal, window), table = _rule(args), args.get("block_table")
    out, lse = flash_attn_varlen_func(
        args["query"],
        args["key"],
        args["value"],
        args["cu_seq_q"],
        args["cu_seq_k"] if table is None else None,
        args["max_q"],
        seqused_k=args.get("seqused_k"),
        softmax_scale=args.get("scale"),
        causal=causal,
        window_size=window,
        deterministic=args.get("num_splits") == 1,
        block_table=table,
        out=args.get("out"),
        return_softmax_lse=True,
    )
    return out, lse


def _forward(args: dict[str, Any]) -> tuple[Tensor, ...]:
    out, lse = _attend(args)
    return (
        out,
        lse,
        lse.new_empty(2, dtype=torch.uint64),
    )  # the state of a dropout that is not offered


def _backward(args: dict[str, Any]) -> tuple[Tensor, ...]:
    causal, (left, right) = _rule(args)
    return attention_backward(
        *(args[name] for name in ("grad_out", "query", "key", "value", "out", "lse")),
        grad_lse=args.get("grad_lse"),
        q_offsets=args["cu_seq_q"],
        k_offsets=args["cu_seq_k"],
        scale=args.get("scale"),
        causal=causal,
        window_left=left if left >= 0 else None,
        window_right=right if right >= 0 else None,
    )[:3]


_OPERATORS: dict[str, tuple[Callable[[dict[str, Any]], Any], str]] = {
    "_varlen_attn": (_forward, "seqused_k block_table"),
    "_varlen_attn_out": (lambda args: _attend(args)[1], "seqused_k block_table out"),
    "_varlen_attn_backward": (_backward, "grad_out grad_lse out lse"),
}


def _attempter(names: list[str], run: Callable[[dict[str, Any]], Any], own: str) -> Any:
    known = set(f"{_INPUTS} {_HINTS} {own}".split())

    def attempt(*values: Any, **keywords: Any) -> Any:
        # The dispatcher leaves out the last arguments if they have their defaults.
        args = dict(zip(names, values, strict=False), **keywords)
        if not args.keys() <= known:
            return REFUSED
        query = args["query"]
        try:
            return why_not_on(query.get_device(), query.dtype) or run(args)
        except (ArgumentError, NotImplementedError):
            return REFUSED

    return attempt


def install(undo: ExitStack) -> None:
    """The module imports the compiler, so this waits until the program asks for it."""

    def override_all(_module: ModuleType) -> None:
        for name, (run, own) in _OPERATORS.items():
            op = getattr(getattr(torch.ops.torch_attn, name, None), "default", None)
            if schema := getattr(op, "_schema", None):
                attempt = _attempter([argument.name for argument in schema.arguments], run, own)
                override(undo, f"torch_attn::{name}", ("CPU", "CUDA"), attempt)

    undo.callback(Watch("torch.nn.attention.varlen", override_all).cancel)
