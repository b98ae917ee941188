"""Compares attnkit with eager attention on a tiny version of each architecture of transformers.

    python tests/python/architectures.py [MODEL_TYPE ...]

prints a verdict for each and then the counts, and fails if any is wrong.
"""

import collections
import contextlib
import copy
import gc
import inspect
import os
import resource
import sys
import traceback
import warnings
from collections.abc import Mapping
from functools import partial
from unittest import mock

import torch
import transformers
from transformers import AttentionInterface, PreTrainedModel

import attnkit
import tiny_models as tiny
from attnkit.transformers import _backend

EQUAL, PARTS, REFUSED = "equal", "equal in its parts", "refused by name"
NO_ATTENTION, NOT_RUN, WRONG = "has no attention", "does not run with eager", "WRONG"
DOCUMENTS = (4, 6, 2)


class Mismatch(AssertionError):
    pass


def tensors_in(x):
    """A model's floating-point results."""
    if isinstance(x, torch.Tensor):
        return [x] if x.is_floating_point() and x.numel() else []
    if isinstance(x, Mapping):  # only eager attention has weights to return
        x = [item for name, item in x.items() if "attentions" not in str(name)]
    items = x if isinstance(x, (list, tuple)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def forward(model, inputs, used=None, gradients=True):
    """The results at the positions in use, then all the weights' gradients as one."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(gradients):
        results = tensors_in(model(**tiny.fit(model, inputs)))
    if used is not None:
        results = [x[used] if x.shape[:2] == used.shape else x for x in results]
    losses = [x[x.abs() < 1e30].sin().sum() for x in results if x.requires_grad]
    if losses:
        weights = [x for x in model.parameters() if x.requires_grad]
        grads = torch.autograd.grad(sum(losses), weights, allow_unused=True, materialize_grads=True)
        results.append(torch.cat([x.flatten() for x in grads]))
    return [x.detach() for x in results]


def generate(model, inputs, cache):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"cache_implementation": cache, "disable_compile": True, "use_cache": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, "decoder_start_token_id": 2}
    torch.manual_seed(0)
    return [torch.stack(model.generate(**tiny.fit(model, inputs), **options).logits)]


@contextlib.contextmanager
def reference(documents, zero_empty_rows=False):
    """Eager attention, mended where the other back ends agree against it.

    It adds a boolean mask to the scores, and ignores `documents` where flash is told of them. It
    also lets a query with no keys see them all, which only a model that reads padding can tell.
    """

    def get_interface(_self, _name, eager):
        def attend(module, query, key, value, attention_mask=None, *args, **kwargs):
            mask, lowest = attention_mask, torch.finfo(query.dtype).min
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, 0.0, lowest)
            if documents and is_told(module, kwargs) and key.shape[2] == sum(documents):
                same = torch.block_diag(*(query.new_ones(n, n) for n in documents)).bool()
                mask = torch.where(same[None, None], 0.0 if mask is None else mask, -torch.inf)
            out, weights = eager(module, query, key, value, mask, *args, **kwargs)
            if zero_empty_rows and mask is not None:
                out = out * (mask.amax(3, keepdim=True) > lowest).transpose(1, 2)
            return out, weights

        return attend

    with mock.patch.object(AttentionInterface, "get_interface", get_interface):
        yield


def is_told(layer, keywords):
    """Whether a layer hears of documents. One that builds its own mask needs cu_seq_lens."""
    has_indexer = getattr(layer, "indexer", None) is not None or keywords.get("indices") is not None
    own_mask = has_indexer or type(layer).__name__ == "DogeAttention"
    positions = keywords.get("position_ids")
    restarts = positions is not None and positions.dim() == 2 and not own_mask
    return restarts or keywords.get("cu_seq_lens_q") is not None


def flatten(documents, explicit=False):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=explicit)
    batch = collator([{"input_ids": x} for x in documents])
    del batch["labels"]
    return batch


def trials(model, inputs):
    """Named functions of a model that must not depend on its attention, and their documents."""
    takes = inspect.signature(model.forward).parameters
    yield "forward", partial(forward, inputs=inputs), None
    prompt = inputs
    main = [inputs[x] for x in ("input_ids", "input_values", "input_features") if x in inputs]
    if main and "attention_mask" in takes:
        length = main[0].shape[1]
        keep = torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])
        padded = inputs | {"attention_mask": keep.long()}
        yield "right padding", partial(forward, inputs=padded, used=keep), None
        if "input_ids" in inputs:
            prompt = inputs | {"attention_mask": keep.flip(1).long()}
            yield "left padding", partial(forward, inputs=prompt, used=keep.flip(1)), None
    if "input_ids" in inputs:
        row = {name: x[:1] for name, x in inputs.items()}
        yield "one row", partial(forward, inputs=row, gradients=False), None
    if list(inputs) == ["input_ids"] and "position_ids" in takes:
        documents = inputs["input_ids"][0].split(DOCUMENTS)
        yield "packing", partial(forward, inputs=flatten(documents)), DOCUMENTS
        yield "cu_seq_lens", partial(forward, inputs=flatten(documents, True)), DOCUMENTS
        uncached = flatten(documents) | {"use_cache": False}
        yield "packing without a cache", partial(forward, inputs=uncached), DOCUMENTS
    if (illustrated := tiny.with_images(model, inputs)) is not None:
        yield "images", partial(forward, inputs=illustrated), None
        batch, length = illustrated["input_ids"].shape
        rows = torch.arange(batch + 1, dtype=torch.int32) * length
        offsets = illustrated | {"cu_seq_lens_q": rows, "cu_seq_lens_k": rows}  # for the text only
        yield "images and cu_seq_lens", partial(forward, inputs=offsets, gradients=False), ()
        yield "generation from images", partial(generate, inputs=illustrated, cache=None), None
    if model.can_generate():
        prompt = {name: x for name, x in prompt.items() if name != "decoder_input_ids"}
        yield "generation", partial(generate, inputs=prompt, cache=None), None
        yield "static cache", partial(generate, inputs=prompt, cache="static"), None


def assert_same(trial, actual, expected):
    if [x.shape for x in actual] != [x.shape for x in expected]:
        raise Mismatch(f"{trial}: the results have other shapes")
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        finite = b.abs() < 1e30
        if not finite.any():
            continue
        error, largest = (a - b)[finite].abs().max(), b[finite].abs().max()
        if not error <= 5e-4 * largest + 1e-6:
            raise Mismatch(
                f"{trial}: result {i} of {len(actual)} is off by {error:.2g} in {largest:.2g}"
            )


def explain(mismatch, actual, trial, eager, documents):
    """A note if the fault is eager's: its rows with no keys, or its rounding. Else raises."""
    with contextlib.suppress(Mismatch), reference(documents, zero_empty_rows=True):
        assert_same("", actual, trial(eager))
        return " (reads padded positions)"
    with contextlib.suppress(Mismatch, RuntimeError), reference(documents):
        assert_same("", actual, trial(copy.deepcopy(eager).double()))
        return " (against float64)"
    raise mismatch


def compare(ours, eager):
    """The trials that both models passed. Those that eager attention cannot run are left out."""
    failure = "no inputs are known"
    for inputs in tiny.guess_inputs(eager):
        try:
            forward(eager, inputs, gradients=False)
            break
        except Exception as error:
            failure = describe(error)
    else:
        return [], failure
    passed = []
    for name, trial, documents in trials(eager, inputs):
        try:
            with reference(documents):
                expected = trial(eager)
            assert not any(x.isnan().any() for x in expected), "eager attention gives NaN"
        except Exception as error:
            failure = describe(error)
            continue
        try:
            actual = trial(ours)
        except NotImplementedError as error:
            if documents is None or not is_refusal(error):
                raise
            passed.append(f"refuses {name}")
            continue
        try:
            assert_same(name, actual, expected)
        except Mismatch as mismatch:
            name += explain(mismatch, actual, trial, eager, documents)
        passed.append(name)
    return passed, failure


def describe(error):
    place = traceback.extract_tb(error.__traceback__)
    place = [x for x in place if "/torch/" not in x.filename][-1]
    text = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {text} ({os.path.basename(place.filename)}:{place.lineno})"


def uses_interface(layer):
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def judge_models(ours, eager):
    """Runs the whole model, then each model inside it that has not run."""
    reached, attend = set(), _backend._attend

    def spy(layer, *args, **kwargs):
        reached.add(layer)
        return attend(layer, *args, **kwargs)

    with mock.patch.object(_backend, "_attend", spy):
        passed, failure = compare(ours, eager)
        parts = []
        for name, part in list(ours.named_modules())[1:]:
            if not isinstance(part, PreTrainedModel):
                continue
            layers = set(filter(uses_interface, part.modules()))
            if part.config._attn_implementation == "attnkit" and layers and not layers & reached:
                parts += [name] if compare(part, eager.get_submodule(name))[0] else []
    layers = set(filter(uses_interface, ours.modules()))
    unreached = {type(x).__name__ for x in layers} - {type(x).__name__ for x in reached}
    notes = ", ".join([*passed, *parts]) + "".join(f"; never ran {x}" for x in sorted(unreached))
    if not reached:
        return NOT_RUN, "no layer called attnkit" if passed else failure
    return (EQUAL, notes) if passed else (PARTS, f"{notes}; {failure}")


def judge_config(kind, config, device):
    with torch.device("meta"):
        sketch = tiny.build(kind, config, "eager")
        try:
            tiny.build(kind, config, "attnkit")
        except Exception as error:
            return (REFUSED, str(error)) if is_refusal(error) else (WRONG, describe(error))
    if not any(map(uses_interface, sketch.modules())):
        return NO_ATTENTION, ""
    if (size := sum(x.numel() for x in sketch.parameters())) > 70e6:
        return NOT_RUN, f"still has {size} weights"
    eager = tiny.randomise(tiny.build(kind, config, "eager"))
    try:
        ours = tiny.build(kind, config, "attnkit")
        ours.load_state_dict(eager.state_dict())
        return judge_models(ours.to(device), eager.to(device))
    except Exception as error:
        return (REFUSED, str(error)) if is_refusal(error) else (WRONG, describe(error))


def judge(model_type, device="cpu"):
    """A verdict and its details, from the smallest version of the architecture that runs."""
    attnkit.transformers.register()
    verdicts = []
    for limits in tiny.SHRINKINGS:
        try:
            kind = tiny.model_class(model_type)
            verdicts.append(judge_config(kind, tiny.tiny_config(model_type, limits), device))
        except Exception as error:
            verdicts.append((NOT_RUN, describe(error)))
        if verdicts[-1][0] in (EQUAL, REFUSED, WRONG):
            return verdicts[-1]
    if verdicts[-1][0] == NO_ATTENTION:  # at its full depth
        return verdicts[-1]
    return min(verdicts, key=lambda x: [PARTS, NOT_RUN, NO_ATTENTION].index(x[0]))


def is_refusal(error):
    """An unknown keyword from transformers' own models is no refusal: attnkit must learn it."""
    text = str(error)
    return (
        isinstance(error, NotImplementedError)
        and "attnkit" in text
        and "unknown keyword" not in text
    )


def judge_in_child(model_type):
    """A child of its own bounds each model's time and memory, and shares the imports."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
            resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
            os.write(writer, "\t".join(judge(model_type)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = pipe.read()
    _, status, usage = os.wait4(child, 0)
    if not answer:
        return WRONG, f"its process ended with status {status}"
    verdict, details = answer.split("\t", 1)
    return verdict, f"{details} [{usage.ru_utime + usage.ru_stime:.1f}s]"


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    judge("llama")  # imports what every child needs
    gc.freeze()
    counts = collections.Counter()
    for model_type in model_types or tiny.CLASS_NAMES:
        verdict, details = judge_in_child(model_type)
        counts[verdict] += 1
        print(f"{model_type}: {verdict}: {details}", flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))
    return counts[WRONG] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
