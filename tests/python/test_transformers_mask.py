"""The mask that a model gets is eager attention's, whatever the model does with it."""

import copy

import pytest
import torch
from transformers import masking_utils as stock

import attnkit
from attnkit.transformers import _backend, _masks
from reference import assert_near

attnkit.transformers.register()

KEEP = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0]]).bool()
HOLES = torch.tensor([[1, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 1, 1, 0]]).bool()
NUMBERS = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2], [0, 0, 0, 0, 0, 1, 1, 1]])
CASES = {
    "causal": lambda _: {},
    "padded": lambda device: {"attention_mask": KEEP.to(device)},
    "holes": lambda device: {"attention_mask": HOLES.to(device)},
    "window in a cache": lambda _: {
        "mask_function": stock.sliding_window_causal_mask_function(3),
        **{"q_length": 4, "q_offset": 6, "kv_offset": 2},
    },
    "static cache": lambda device: {"q_length": 4, "q_offset": torch.tensor(1, device=device)},
    "both ways": lambda _: {"mask_function": stock.sliding_window_bidirectional_mask_function(2)},
    "packed": lambda device: {
        "mask_function": stock.and_masks(
            stock.causal_mask_function, stock.packed_sequence_mask_function(NUMBERS.to(device))
        )
    },
    "no rule": lambda _: {"mask_function": lambda b, h, i, j: (i + j) % 3 > 0},
}


def written(mask):
    mask[:, :, :, 2] = -1.0
    return mask


def written_through_a_view(mask):
    mask[0].fill_(0)
    return mask


USES = {
    "add": lambda x: torch.ones_like(x) + x,
    "concatenate": lambda x: torch.cat(tensors=[x, x], dim=3),
    "compare": lambda x: (x == 0).float(),
    "slice keys": lambda x: x[..., :5],
    "first queries": lambda x: x[:, :, :2],
    "last queries": lambda x: x[:, :, -2:, :],
    "transpose": lambda x: x.mT,
    "convert": lambda x: x.double().float(),
    "move": lambda x: x.to(x.device).detach().contiguous(),
    "write": written,
    "write through a view": written_through_a_view,
    "write to a clone": lambda x: written(x.clone()) + x / 2,
}


def both_masks(case, device):
    arguments = {"batch_size": 2, "q_length": 8, "kv_length": 8, "device": device}
    arguments |= CASES[case](device)
    return _masks.make_mask(**arguments), stock.eager_mask(**arguments).clone()


def attend(mask):
    """With queries of 0, and values that spell out the weights. Rows with no key are left out."""
    batch, _, q_length, kv_length = mask.shape
    q = torch.zeros(batch, 1, q_length, kv_length, device=mask.device)
    v = torch.eye(kv_length, device=mask.device).expand(batch, 1, -1, -1)
    return _backend.attend(torch.nn.Module(), q, v, v, mask)[0].transpose(1, 2)


def assert_attends_as(mask, expected):
    has_keys = expected.amax(3) > -1e30
    assert_near(attend(mask)[has_keys], expected.softmax(3)[has_keys])


@pytest.mark.parametrize("case", CASES)
def test_mask_is_eagers(device, case):
    for use in USES.values():
        ours, eager = map(use, both_masks(case, device))
        assert_attends_as(ours, eager)
        assert torch.equal(ours, eager)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("made_inside", [False, True])
def test_compiled_mask_is_eagers(use, made_inside):
    def run(mask):
        mask = USES[use](_masks.make_mask(2, 8, 8, attention_mask=KEEP) if made_inside else mask)
        return attend(mask), mask + 0

    ours, eager = both_masks("padded", "cpu")
    torch.compiler.reset()
    try:
        weights, values = torch.compile(run, fullgraph=True, backend="aot_eager")(ours)
    except torch._dynamo.exc.TorchDynamoException as error:
        if use == "write" and "must clone" in str(error):  # some versions of torch hide the write
            return
        raise
    eager = USES[use](eager)
    assert torch.equal(values, eager)
    has_keys = eager.amax(3) > -1e30
    assert_near(weights[has_keys], eager.softmax(3)[has_keys])


def test_writes_count_in_inference_mode():
    with torch.inference_mode():
        assert_attends_as(*map(written_through_a_view, both_masks("causal", "cpu")))


def test_copies_are_eagers():
    ours, eager = both_masks("padded", "cpu")
    assert torch.equal(copy.deepcopy(ours), eager)
    assert ours.tolist() == eager.tolist()


@pytest.mark.parametrize("case", CASES)
def test_moving_builds_nothing(device, case):
    mask, eager = both_masks(case, "cpu")
    moved = mask.to(device, non_blocking=True)[:, :, :, :8].float()
    assert (moved.shape, moved.dtype, moved.device.type) == (eager.shape, eager.dtype, device)
    assert_attends_as(moved, eager.to(device))
    assert mask.rule.dense is None
    assert moved.rule.dense is None
    assert mask.to("meta").rule.options.keys() == mask.rule.options.keys()


def test_reading_keeps_the_rule():
    mask, _ = both_masks("causal", "cpu")
    assert mask.amax() == 0
    assert mask.rule.holds()
