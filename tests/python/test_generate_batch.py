"""transformers' continuous batching, on tiny models with random weights."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig

from attnkit.transformers import _masks, _paged
from batches import assert_batch_matches_generate
from test_transformers import build


def prompts():
    shared = torch.randint(2, 50, (40,)).tolist()
    return [shared, [7, 8, 9], [5], [*shared[:35], 3], torch.randint(2, 50, (17,)).tolist()]


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_greedy_tokens(device, name):
    """transformers has no table of pages for a model with a window."""
    changes = {"use_cuda_graph": False} if name == "gpt_oss" else {}  # its experts wait for the GPU
    models = build(name, device, AutoModelForCausalLM)
    called = assert_batch_matches_generate(*models, prompts(), **changes)
    assert called == ({"attention", "decode"} if name == "llama" else {"attention"})


def test_compiled_steps_are_padded():
    """As they are for CUDA graphs."""
    torch.compiler.reset()
    config = CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    changes = {"decode_compile_config": config, "q_padding_interval_size": 16}
    changes |= {"kv_padding_interval_size": 64, "max_blocks_per_request": 4}
    models = build("llama", "cpu", AutoModelForCausalLM)
    assert assert_batch_matches_generate(*models, prompts(), **changes) == {"attention", "decode"}


def test_other_back_ends_are_left_alone():
    _, eager = build("llama", "cpu", AutoModelForCausalLM)
    eager.set_attn_implementation("sdpa")
    assert assert_batch_matches_generate(eager, eager, prompts()) == set()


def test_a_repeated_forward_reads_the_lengths_again():
    """A graph is captured on the tensors of its warm-up."""
    offsets, table, pages = torch.tensor([0, 3]), torch.zeros(1, 1).int(), torch.zeros(1, 4, 1, 8)

    def lengths(index):
        layer = SimpleNamespace(layer_idx=index)
        return _paged._pages(layer, offsets, table, pages, pages)["lengths"]

    first = lengths(0)
    assert lengths(1) is first
    offsets[1] = 4
    assert [lengths(0).item(), lengths(1).item()] == [4, 4]


def test_another_mask_is_refused():
    mask = _masks.make_mask(1, 4, 4, mask_function=lambda b, h, i, j: (i + j) % 2 == 0)
    q = torch.randn(1, 2, 4, 16)
    with pytest.raises(NotImplementedError, match="needs a causal mask"):
        _paged.attend(None, q, q, q, mask, cu_seq_lens_q=torch.tensor([0, 4]))
