"""A mask's compact form, and the tensor that carries it through a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._attention import Options
from .._mask import PreparedMask


def hide(options: Options, keep: Tensor) -> None:
    """Also hides the pairs where `keep` is False."""
    mask: Any = options.get("mask")
    options["mask"] = keep if mask is None else mask & keep


def same_sequence(offsets: Tensor, batch: int, length: int) -> Tensor:
    """(B, 1, L, L): which tokens share a sequence, for offsets into the rows laid end to end."""
    tokens = torch.arange(batch * length, device=offsets.device)
    numbers = torch.searchsorted(offsets, tokens, right=True).view(batch, 1, length, 1)
    return numbers == numbers.transpose(2, 3)


class Rule:
    """Which keys each query sees, as options of `attention`.

    `shape` is the mask's, (B, 1, Lq, Lk). `padded` says whether the batch has padding, and is a
    tensor where the host has not read it. If the mask option is prepared, `pairs` gives its bools.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        options: Options,
        padded: bool | Tensor,
        pairs: Callable[[], Tensor] | None = None,
    ) -> None:
        self.shape, self.options, self.padded, self.pairs = shape, options, padded, pairs
        self.dense: Tensor | None = None  # built when model code first needs the mask's values
        self.restarts: tuple[Tensor, Tensor | None] | None = None  # position_ids, and its offsets

    def holds(self) -> bool:
        """False once model code has written to the mask, or may have in a trace."""
        return self.dense is None or (not is_dynamo_compiling() and self.dense._version == 0)

    def unprepared(self) -> Options:
        """A copy of the options in which a mask is a tensor."""
        return self.options.copy() if self.pairs is None else {**self.options, "mask": self.pairs()}

    def to(self, device: torch.device) -> "Rule":
        def move(x: Any) -> Any:
            return x.to(device) if isinstance(x, (Tensor, PreparedMask)) else x

        options: Any = {name: move(x) for name, x in self.options.items()}
        pairs = self.pairs
        return Rule(self.shape, options, move(self.padded), pairs and (lambda: move(pairs())))

    def last_queries(self, count: int) -> "Rule":
        batch, heads, q_length, kv_length = self.shape
        options: Any = self.unprepared()
        if "diagonal" in options:
            options["diagonal"] = options["diagonal"] + (q_length - count)
        if "mask" in options and options["mask"].shape[2] > 1:
            options["mask"] = options["mask"][:, :, q_length - count :]
        return Rule((batch, heads, count, kv_length), options, self.padded)

    def visible(self, device: torch.device) -> Tensor:
        """The rule as booleans."""
        batch, _, q_length, kv_length = self.shape
        options: Any = self.unprepared()
        keys = torch.arange(kv_length, device=device)
        first = kv_length - q_length
        if "diagonal" in options:
            first = options["diagonal"].view(-1, 1, 1, 1)
        position = torch.arange(q_length, device=device)[:, None] + first
        keep = torch.ones((), dtype=torch.bool, device=device)
        if "causal" in options:
            keep = keep & (keys <= position)
        if "window_left" in options:
            keep = keep & (keys >= position - options["window_left"])
        if "window_right" in options:
            keep = keep & (keys <= position + options["window_right"])
        if "key_begin" in options:
            keep = keep & (keys >= options["key_begin"].view(-1, 1, 1, 1))
            keep = keep & (keys < options["key_end"].view(-1, 1, 1, 1))
        if "q_offsets" in options:
            keep = keep & same_sequence(options["q_offsets"], batch, q_length)
        if "mask" in options:
            keep = keep & options["mask"]
        return keep.expand(self.shape)

    def materialise(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Eager attention's mask: 0, or the dtype's minimum where a key is hidden."""
        if self.dense is None:
            zero = torch.zeros((), dtype=dtype, device=device)
            mask = torch.where(self.visible(device), zero, torch.finfo(dtype).min).contiguous()
            if not is_dynamo_compiling() and mask.is_inference():  # which counts no writes
                with torch.inference_mode(False):
                    mask = mask.clone()
            self.dense = mask
        return self.dense


_METADATA = ("__get__", "__len__", "size", "dim", "numel", "get_device")
_LAYOUT = ("stride", "storage_offset", "untyped_storage", "data_ptr")  # torch.compile reads these
_MOVES = ("to", "cpu", "cuda", "float", "half", "bfloat16", "contiguous", "detach")


class RuleMask(Tensor):
    """Eager attention's mask to any code that reads it, and a `rule` to attnkit.

    Its own memory is a single NaN. A function that only inspects or moves it keeps the rule, and
    any other function is given the dense mask instead.
    """

    rule: Rule

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "tag_activation_checkpoint":
            # Dynamo asks about a checkpointed layer as a whole. A closure takes the mask inside.
            return func(lambda: args[0](*args[1:]), **_dense_values(kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            if args and isinstance(args[0], RuleMask):
                result = _without_values(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            return func(*dense(args), **_dense_values(kwargs))


def carry(rule: Rule, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A mask that stands for `rule`."""
    blank = torch.full((), torch.nan, dtype=dtype, device=device).expand(rule.shape)
    mask: Any
    if is_dynamo_compiling() or type(blank) is Tensor:
        mask = blank.as_subclass(RuleMask)
    else:  # torch.export's fake tensors cannot change class
        mask = rule.materialise(dtype, device)
    mask.rule = rule
    return mask  # type: ignore[no-any-return]


def _refuse_lost_write(context: Any) -> None:
    """Dynamo of torch 2.16 runs `mask[...] = x` without asking the subclass."""
    blank = context.get_local("mask").as_fake()
    if not blank.is_inference() and blank._version:
        raise NotImplementedError("compiled code must clone attnkit's mask before assigning to it")


def rule_of(mask: Tensor | None) -> Rule | None:
    if is_dynamo_compiling() and isinstance(mask, RuleMask):
        from torch._dynamo.comptime import comptime  # private, so only compiling needs it

        comptime(_refuse_lost_write)
    return getattr(mask, "rule", None)


def dense(x: Any) -> Any:
    """`x`, with plain tensors for the masks in it."""
    if isinstance(x, RuleMask) and (rule := rule_of(x)) is not None:
        return rule.materialise(x.dtype, x.device)
    return type(x)([dense(item) for item in x]) if type(x) in (list, tuple) else x


def _dense_values(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: dense(x) for name, x in kwargs.items()}


def _without_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What `func` makes of the mask `args[0]`, if that needs no dense mask."""
    mask, name = args[0], getattr(func, "__name__", "")
    is_question = name.startswith(("is_", "_is_")) and name != "is_nonzero"
    if name in _METADATA or name in _LAYOUT or is_question:
        result = func(*args, **kwargs)
        has_values = isinstance(result, Tensor) and result.dim() == 4  # as mask.mT has
        return NotImplemented if has_values else result
    if name == "__set__" and args[1] is False:  # reentrant checkpoints set requires_grad
        return None
    rule = rule_of(mask)
    if rule is None or not rule.holds():
        return NotImplemented
    if name in _MOVES:
        empty = torch.empty(0, 0, 0, 0, dtype=mask.dtype, device=mask.device)
        probe = func(empty, *args[1:], **kwargs)
        if probe.dtype != mask.dtype or kwargs.get("copy"):
            return NotImplemented
        if probe.device == mask.device:
            return mask
        return carry(rule.to(probe.device), mask.dtype, probe.device)
    if name == "__getitem__":
        count = _last_queries(rule.shape, args[1])
        if count == rule.shape[2]:
            return mask
        if count and "q_offsets" not in rule.options:
            return carry(rule.last_queries(count), mask.dtype, mask.device)
    return NotImplemented


def _last_queries(shape: tuple[int, ...], index: Any) -> int:
    """n if `index` is slices that select the last n queries and all of every other axis, else 0."""
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return 0
    if not all(isinstance(x, slice) and x.step is None for x in index):
        return 0
    view = torch.empty(shape, device="meta")[index]
    count: int = view.shape[2]
    whole = view.shape[0] == shape[0] and view.shape[1] == shape[1] and view.shape[3] == shape[3]
    return count if whole and (index[2].stop is None or count == shape[2]) else 0
