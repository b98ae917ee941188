"""Other libraries' programs, unedited, after `attnkit.install()`."""

import pytest
import torch

import attnkit
from attnkit._install._choice import why_not_on
from bench.programs import PROGRAMS, Setting


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(device, install, name, monkeypatch):
    if reason := why_not_on(0 if device == "cuda" else -1, torch.float32):
        pytest.skip(reason)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    install()  # a library may look for flash-attn as it is imported
    step = PROGRAMS[name](Setting("tiny", device, torch.float32))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert "attnkit::attention" in {event.name for event in profile.events()}
    actual = step()
    assert attnkit.call_counts().keys() <= {"attnkit"}
    attnkit.uninstall()
    expected = step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def test_transformers_on_flash_attention_2(gpu, install):
    """transformers offers it only on a GPU."""
    install()
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=128,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=2,
        vocab_size=9,
    )
    model = transformers.LlamaForCausalLM(config).to(gpu, torch.float16)
    tokens = torch.randint(9, (2, 20), device=gpu)
    kept = torch.arange(20, device=gpu) < torch.tensor([[20], [7]], device=gpu)
    logits = []
    for name in "eager", "flash_attention_2", "flash_attention_3":
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        logits.append(model(tokens, kept).logits[kept])
    for found in logits[1:]:
        torch.testing.assert_close(found, logits[0], rtol=0, atol=4e-3)
