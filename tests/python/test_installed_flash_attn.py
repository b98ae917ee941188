"""`import flash_attn` and `import flash_attn_interface` after `attnkit.install()`."""

import importlib
import importlib.metadata
import inspect
import pickle
import sys
from functools import partial

import pytest
import torch

import attnkit
from attnkit._install import _choice
from reference import assert_matches, assert_near, inputs, plain, plain_packed

pytestmark = pytest.mark.skipif(
    any(map(importlib.util.find_spec, ["flash_attn", "flash_attn_interface"])),
    reason="the real flash-attn is installed",
)


@pytest.fixture
def load(install):
    install()
    return importlib.import_module


def test_the_packages(load):
    flash_attn = load("flash_attn")
    assert flash_attn.__version__ == importlib.metadata.version("flash-attn") == "2.8.3"
    for module in flash_attn, flash_attn.flash_attn_interface:
        assert module.flash_attn_varlen_func is attnkit.flash_attn.flash_attn_varlen_func
    assert load("flash_attn_interface").flash_attn_func is attnkit.flash_attn_3.flash_attn_func
    assert importlib.metadata.version("flash_attn_3") == "3.0.0"
    attnkit.install(flash_attn=False)
    for name in "flash_attn", "flash_attn_interface":
        with pytest.raises(ModuleNotFoundError):
            load(name)


def test_no_stand_in_beside_xformers(install, tmp_path, monkeypatch):
    (tmp_path / "xformers.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    install()
    assert importlib.util.find_spec("flash_attn") is None
    install(flash_attn=True)
    assert importlib.util.find_spec("flash_attn") is not None


def test_a_real_package_keeps_what_attnkit_cannot_take(install, tmp_path, monkeypatch):
    if reason := _choice.why_not_on(-1, torch.float32):
        pytest.skip(reason)
    (tmp_path / "flash_attn").mkdir()
    options = "dropout_p=0.0, causal=False, novel=None, return_attn_probs=False"
    source = f"def flash_attn_func(q, k, v, {options}): return 'real'"
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text(source)
    (tmp_path / "flash_attn/__init__.py").write_text("from .flash_attn_interface import *")
    (tmp_path / "flash_attn/losses.py").write_text("name = 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    tensors = inputs("cpu")
    for _ in "imported after install", "and before":
        install()
        attend = importlib.import_module("flash_attn").flash_attn_func
        assert_near(attend(*tensors, 0.0, True), plain(*tensors, causal=True))
        assert pickle.loads(pickle.dumps(attend)) is attend
        others = (
            attend(*tensors, 0.1),
            attend(*tensors, novel=1),
            attend(*inputs("cpu", torch.float64)),
        )
        assert others == ("real",) * 3
        assert list(attnkit.call_counts().values()) == [1] * 4
    assert importlib.import_module("flash_attn.losses").name == "real"
    attnkit.uninstall()
    del sys.modules["flash_attn.losses"], sys.modules["flash_attn.flash_attn_interface"]
    assert sys.modules.pop("flash_attn").flash_attn_func(*tensors) == "real"


def test_an_early_flash_attention_3_is_left_alone(install, tmp_path, monkeypatch):
    source = "def flash_attn_func(q, k, v): return 'out', 'lse'"
    (tmp_path / "flash_attn_interface.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    install()
    attend = importlib.import_module("flash_attn_interface").flash_attn_func
    del sys.modules["flash_attn_interface"]
    assert attend(*inputs("cpu")) == ("out", "lse")


def test_no_stand_in_without_kernels_for_the_gpu(install, monkeypatch):
    monkeypatch.setattr(attnkit._C, "cuda_version", 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    install()
    assert importlib.util.find_spec("flash_attn") is None


def by_name(function, **given):
    """As ring-flash-attn calls them: None for each argument that it does not know."""
    spec = inspect.getfullargspec(function)
    defaults = dict(zip(reversed(spec.args), reversed(spec.defaults or ()), strict=False))
    known = {name: value for name, value in given.items() if name in spec.args}
    return function(**dict.fromkeys(spec.args) | defaults | known)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_a_ring_of_two_blocks(device, load, version, packed):
    module = load("flash_attn.flash_attn_interface" if version == 2 else "flash_attn_interface")
    prefix = "_flash_attn_varlen" if packed and version == 2 else "_flash_attn"
    forward, backward = (getattr(module, f"{prefix}_{name}") for name in ("forward", "backward"))
    options = {"dropout_p": 0.0, "softmax_scale": 0.2, "softcap": 0.0, "deterministic": False}
    options |= {"window_size_left": -1, "window_size_right": -1}
    if packed:
        offsets = torch.tensor([0, 8], device=device, dtype=torch.int32)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}

    def blocks(k, v):
        for index, (k_block, v_block) in enumerate(
            zip(k.chunk(2, -3), v.chunk(2, -3), strict=True)
        ):
            yield {
                "k": k_block,
                "v": v_block,
                "causal": index == 1,
                "is_causal": index == 1,
                **options,
            }

    class Ring(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            out, lse = attnkit.merge(*(by_name(forward, q=q, **x)[:2] for x in blocks(k, v)))
            ctx.save_for_backward(q, k, v, out, lse)
            return out

        @staticmethod
        def backward(ctx, dout):
            q, k, v, out, lse = ctx.saved_tensors
            dqs, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
            for block, dq, part in zip(blocks(k, v), dqs, blocks(dk, dv), strict=True):
                grads = {"dq": dq, "dk": part["k"], "dv": part["v"]}
                by_name(backward, dout=dout, q=q, out=out, softmax_lse=lse, **grads, **block)
            return dqs.sum(0), dk, dv

    tensors, meant = inputs(device, lq=8, lk=16), partial(plain, causal=True, scale=0.2)
    if packed:
        tensors = [x[0] for x in tensors]
        meant = partial(plain_packed, q_offsets=[0, 8], k_offsets=[0, 16], causal=True, scale=0.2)
    assert_matches(Ring.apply, meant, tensors)


def test_the_private_passes_share_their_dropout(device, load):
    module, (q, k, v) = load("flash_attn.flash_attn_interface"), inputs(device)
    rule = 0.5, None, False, -1, -1, 0.0, None
    out, lse, _, state = module._flash_attn_forward(q, k, v, *rule, False)
    dv = torch.empty_like(v)
    module._flash_attn_backward(out, q, k, v, out, lse, None, None, dv, *rule, False, state)
    assert_near((dv * v).sum(), out.square().sum())  # since out is linear in v
    with pytest.raises(ValueError, match="dropout_seed"):
        module._flash_attn_backward(out, q, k, v, out, lse, None, None, dv, *rule, False)


def test_padding(device, load):
    padding, x = load("flash_attn.bert_padding"), torch.randn(2, 4, 3, device=device)
    mask = torch.tensor([[0, 1, 1, 1], [1, 0, 0, 0]], device=device)
    unused = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], device=device)
    rows, indices, offsets, longest, used = padding.unpad_input(x, mask, unused)
    assert (offsets.tolist(), offsets.dtype, longest, used.tolist()) == (
        [0, 3, 5],
        torch.int32,
        3,
        [3, 1],
    )
    assert torch.equal(padding.pad_input(rows, indices, 2, 4), x * (mask + unused)[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]], device=device)
    rows, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    assert torch.equal(rows, padding.index_first_axis_residual(x.flatten(0, 1), indices)[0])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["int", "tensor", "packed", "in place"])
def test_rotary(device, load, interleaved, form):
    apply = load("flash_attn.layers.rotary").apply_rotary_emb
    angles, starts = torch.randn(9, 3, device=device), torch.tensor([2, 4], device=device)
    if form in ("int", "in place"):
        starts[1] = 2

    def ours(x):
        rotate = partial(apply, cos=angles.cos(), sin=angles.sin(), interleaved=interleaved)
        if form == "packed":
            offsets = torch.tensor([0, 5, 10], device=device)
            return rotate(x.flatten(0, 1), seqlen_offsets=starts, cu_seqlens=offsets).view_as(x)
        if form == "in place":
            rotate(x := x.clone(), inplace=True, seqlen_offsets=2)
            return x
        return rotate(x, seqlen_offsets=starts if form == "tensor" else 2)

    def meant(x):
        real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
        positions = starts[:, None, None] + torch.arange(5, device=device)[:, None]
        turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[positions]).exp()
        out = x.clone()
        out[..., real], out[..., imaginary] = turned.real, turned.imag
        return out

    assert_matches(ours, meant, [torch.randn(2, 5, 2, 8, device=device)])
