"""Replays steps of vLLM's scheduler, which engines/vllm_on_cpu.py recorded, on random tokens."""

import json
import sys
from itertools import pairwise, permutations
from pathlib import Path

import pytest
import torch

import attnkit
import attnkit.vllm
from paged import plain_paged
from reference import assert_near

STEPS = json.loads(Path(__file__).with_name("vllm_steps.json").read_text())
PAGES, PAGE = 1 + max(page for x in STEPS for row in x["page_table"] for page in row), 16
# A graph's sizes, which are larger than any step's.
REQUESTS, TOKENS, COLUMNS = 6, 64, len(STEPS[0]["page_table"][0])


def padded(step):
    """As for a graph: a spare request has no rows, length 0 and page 0, and a spare row no slot."""
    spare = REQUESTS - len(step["lengths"])
    return {
        "q_offsets": step["q_offsets"] + step["q_offsets"][-1:] * spare,
        "lengths": step["lengths"] + [0] * spare,
        "page_table": step["page_table"] + [[0] * COLUMNS] * spare,
        "slots": step["slots"] + [-1] * (TOKENS - len(step["slots"])),
    }


def tensors(step, device):
    dtypes = dict.fromkeys(step, torch.int32) | {"slots": torch.int64}
    return {name: torch.tensor(x, dtype=dtypes[name], device=device) for name, x in step.items()}


def captured(call):
    call()  # vLLM also warms up
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "e4m3"])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (32, 8, 128)])
def test_replay(device, heads, kv_heads, size, window, cache_dtype):
    """On a GPU one graph, captured on a batch of padding alone, serves every step."""
    qkv = torch.zeros(TOKENS, heads + 2 * kv_heads, size, device=device, dtype=torch.bfloat16)
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    expected = torch.full((PAGES, PAGE, kv_heads, 2 * size), torch.nan, device=device)
    cache, out = expected.to(cache_dtype), torch.empty_like(q)
    where = tensors(
        padded({"q_offsets": [0], "lengths": [], "page_table": [], "slots": []}), device
    )
    options = {"causal": True, "window_left": window}

    def call():
        attnkit.decode(
            q, *cache.chunk(2, -1), k, v, **where, **options, lengths_include_new=True,
            max_queries=TOKENS, out=out,
        )  # fmt: skip

    run = captured(call) if device == "cuda" else call
    for step in STEPS:
        for name, values in tensors(padded(step), device).items():
            where[name].copy_(values)
        real = tensors(step, device)
        slots, rows = real.pop("slots"), step["q_offsets"][-1]
        qkv.normal_()[rows:] = torch.nan
        out.fill_(torch.nan)
        run()
        expected.flatten(0, 1)[slots] = torch.cat([k, v], -1)[:rows].to(cache_dtype).float()
        torch.testing.assert_close(cache.float(), expected, rtol=0, atol=0, equal_nan=True)
        assert_near(out, plain_paged(q, *expected.chunk(2, -1), **real, **options))
    attnkit.check_faults()


def test_the_steps_are_varied():
    counts = [torch.tensor(x["q_offsets"]).diff().tolist() for x in STEPS]
    assert any(1 in x and max(x) > PAGE for x in counts), "a decode beside a chunk"
    assert any(x == [1] * 4 for x in counts)

    def reads_anothers_new_key(step):
        slots, bounds = step["slots"], step["q_offsets"]
        written = [{s // PAGE for s in slots[a:b]} for a, b in pairwise(bounds)]
        read = [
            set(row[: n // PAGE])
            for row, n in zip(step["page_table"], step["lengths"], strict=True)
        ]
        return any(written[a] & read[b] for a, b in permutations(range(len(read)), 2))

    assert any(map(reads_anothers_new_key, STEPS))


def test_the_plug_in_only_warns_under_an_unknown_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    with pytest.warns(UserWarning, match="lacks attnkit's"):
        attnkit.vllm.register()
