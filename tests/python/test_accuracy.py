"""On real models' sharp heads, the RMS error is at most 1.2 times that of PyTorch's flash kernel.

`pytest -s` prints the ratios. The heads are recorded once, into build/real_heads; with that folder
present, nothing is downloaded.
"""

import math
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import attnkit
from bench.recording import GRID, record

MOST_RATIO = 1.2
LENGTH = GRID * GRID
SCALE = 1 / 8  # every head has size 64
FOLDER = Path(__file__).parents[2] / "build" / "real_heads"

# Each model's name, and its (layer, head) pairs. Most give one key most of a row's weight. GPT-2's
# (5, 1) and SmolLM2's (18, 7) give it to the first token, and pythia's scores reach 10^5.
MODELS = {
    "gpt2": ("openai-community/gpt2", [(4, 11), (0, 3), (2, 2), (5, 1)]),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", [(16, 0), (11, 1), (18, 7)]),
    "pythia": ("EleutherAI/pythia-70m", [(3, 1), (5, 5)]),
    "dinov2": ("facebook/dinov2-small", [(0, 5), (2, 3), (3, 4)]),
}


def each_head(*models):
    heads = [(model, *place) for model in models for place in MODELS[model][1]]
    return pytest.mark.parametrize("head", heads, ids=lambda head: "{}_{}_{}".format(*head))


each_text_head = each_head("gpt2", "smollm2", "pythia")
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@cache
def recorded(model):
    """For each (layer, head), q, k and v stacked as fp16 (3, 1, LENGTH, 1, 64)."""
    name, places = MODELS[model]
    path = FOLDER / f"{model}.pt"
    if path.exists() and list(heads := torch.load(path)) == places:
        return heads
    layers, heads = record(name, LENGTH), {}
    for layer, head in places:
        q, k, v = layers[layer]
        kv_head = head * k.shape[2] // q.shape[2]
        chosen = [q[:, :, [head]], k[:, :, [kv_head]], v[:, :, [kv_head]]]
        heads[layer, head] = torch.stack(chosen).half()
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.save(heads, path)
    return heads


def load(head, device, dtype, length=LENGTH):
    return recorded(head[0])[head[1:]][:, :, :length].to(device, dtype).unbind()


def samples_of(head, device, dtype, length):
    """q, k, v and grad_out. A few rows often hold most of a gradient's error, so one sample's ratio
    is luck. Many have the head's scores, each with its own grad_out and its own multiple of v."""
    count = 256 if device == "cuda" else 2**22 // length**2
    q, k, v = (x.repeat(count, 1, 1, 1) for x in load(head, device, dtype, length))
    return q, k, v * (1 + torch.rand_like(v[:, :1, :, :1])), torch.randn_like(v)


def families(device):
    """The values of AK_KERNEL to try. An empty one leaves the choice to the planner."""
    if device == "cpu":
        return [""]
    return ["", "sm80", "sm90", "short"] if torch.cuda.get_device_capability() == (9, 0) else [""]


def sdpa(backend, q, k, v, **options):
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*heads_first, scale=SCALE, **options).transpose(1, 2)


def results(attend, tensors, grad_out):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(out))]


def rms_errors(got, exact):
    errors = [float((x - y).square().mean().sqrt()) for x, y in zip(got, exact, strict=True)]
    return [math.inf if math.isnan(error) else error for error in errors]


class Yardstick:
    """Float64's results and the flash kernel's errors, for `attend(backend, q, k, v)`."""

    def __init__(self, attend, tensors, grad_out):
        doubles = [x.double() for x in tensors]
        self.exact = results(partial(attend, SDPBackend.MATH), doubles, grad_out)
        self.flash = results(partial(attend, SDPBackend.FLASH_ATTENTION), tensors, grad_out)
        self.failures = []

    def judge(self, label, got, rows=slice(None)):
        exact, flash = ([x[:, rows] for x in xs[: len(got)]] for xs in (self.exact, self.flash))
        pairs = zip(rms_errors(got, exact), rms_errors(flash, exact), strict=True)
        ratios = [ours / theirs if ours else 0.0 for ours, theirs in pairs]
        named = zip(["out", "dq", "dk", "dv"], ratios, strict=False)
        line = f"{label:24}" + "".join(f"  {name} {ratio:.2f}" for name, ratio in named)
        print("\n   ", line, end="")
        if not all(ratio <= MOST_RATIO for ratio in ratios):
            self.failures.append(line)


def attend_alone(q, k, v):
    """One head of one sample would leave a GPU idle, so it takes split-KV."""
    samples = zip(q.split(1), k.split(1), v.split(1), strict=True)
    return torch.cat([attnkit.attention(*sample, causal=True) for sample in samples])


@each_dtype
@pytest.mark.parametrize("length", [LENGTH, 200])
@each_text_head
def test_attention(device, dtype, head, length, monkeypatch):
    *tensors, grad_out = samples_of(head, device, dtype, length)
    yardstick = Yardstick(partial(sdpa, is_causal=True), tensors, grad_out)
    calls = {"batch": partial(attnkit.attention, causal=True)}
    if device == "cuda":
        calls |= {
            "alone": attend_alone,
            "deterministic": partial(calls["batch"], deterministic=True),
        }
    for family in families(device):
        monkeypatch.setenv("AK_KERNEL", family)
        for name, attend in calls.items():
            yardstick.judge(f"{family or device} {name}", results(attend, tensors, grad_out))
    assert not yardstick.failures


@each_text_head
def test_bf16_dot_products(head, monkeypatch):
    """The test build's portable512 emulates them, and so rounds weights to bf16."""
    *tensors, grad_out = samples_of(head, "cpu", torch.bfloat16, 512)
    yardstick = Yardstick(partial(sdpa, is_causal=True), tensors, grad_out)
    monkeypatch.setenv("AK_ISA", "portable512")
    try:
        got = results(partial(attnkit.attention, causal=True), tensors, grad_out)
    except NotImplementedError as error:
        if "AK_ISA" not in str(error):
            raise
        pytest.skip("needs a build with AK_PORTABLE512")
    yardstick.judge("portable512", got)
    assert not yardstick.failures


@each_dtype
@each_text_head
def test_decode(device, dtype, head):
    """Each token of the second half is a sample, and all samples share one page."""
    q, k, v = load(head, device, dtype)
    yardstick = Yardstick(partial(sdpa, is_causal=True), [q, k, v], torch.zeros_like(q))
    rows = slice(LENGTH // 2, LENGTH)
    positions = torch.arange(LENGTH, device=device)[rows]
    for batch in (2, len(positions)):
        outs = [
            attnkit.decode(q[0, at, None], k, v, lengths=at + 1, page_table=torch.zeros_like(at))
            for at in positions.split(batch)
        ]
        yardstick.judge(f"{device} batch of {batch}", [torch.cat(outs).transpose(0, 1)], rows)
    assert not yardstick.failures


@each_dtype
@each_text_head
def test_latent_decode(gpu, dtype, head):
    """The head's keys are the rotary columns, and copies of its values the latent."""
    q, k, v = load(head, gpu, dtype)
    yardstick = Yardstick(partial(sdpa, is_causal=True), [q, k, v], torch.zeros_like(q))
    at, latent = torch.arange(LENGTH, device=gpu), v.repeat(1, 1, 1, 8)
    options = {"lengths": at + 1, "page_table": torch.zeros_like(at), "scale": SCALE}
    qv = torch.zeros_like(latent.transpose(0, 1))
    out = attnkit.decode(q.transpose(0, 1), k, latent, qv=qv, **options)
    yardstick.judge("latent", [out.transpose(0, 1)[..., :64]])
    assert not yardstick.failures


def sdpa_in_windows(radius, backend, q, k, v):
    """The flash kernel takes no mask, so more columns add one: 0 within the window, and far below
    any score outside it."""
    line = torch.arange(GRID, device=q.device)
    y, x = torch.cartesian_prod(line, line)[: q.shape[1], :, None].unbind(1)
    distances = torch.cat([y - line, x - line], 1).abs()[:, None].expand(len(q), -1, -1, -1)
    wide_q = torch.cat([q, (distances > radius).to(q) * -(2**15)], 3)
    wide_k = torch.cat([k, (distances == 0).to(k)], 3)
    return sdpa(backend, wide_q, wide_k, pad(v, (0, 2 * GRID)))[..., : v.shape[3]]


@each_dtype
@pytest.mark.parametrize("radius", [3, 12])
@each_head("dinov2")
def test_window(device, dtype, head, radius, monkeypatch):
    height = GRID if device == "cuda" else 8
    *tensors, grad_out = samples_of(head, device, dtype, height * GRID)
    yardstick = Yardstick(partial(sdpa_in_windows, radius), tensors, grad_out)
    attend = partial(attnkit.window_attention, window=2 * radius + 1, grid=(height, GRID))
    for family in families(device):
        monkeypatch.setenv("AK_KERNEL", family)
        yardstick.judge(family or device, results(attend, tensors, grad_out))
    assert not yardstick.failures
