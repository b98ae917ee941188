"""Encoders' attention on the CPU, in float32, beside ONNX Runtime's MultiHeadAttention.

q, k and v lie as projections leave them, (B, N, H * D), and every contender writes that layout.
"""

import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from . import attention_rows
from .attention_rows import Shape
from .row import Contender, Row

SHAPES = [
    Shape(samples, length, heads, heads, size, False)
    for samples, length, heads, size in [
        (32, 128, 12, 32),  # MiniLM
        (8, 197, 12, 64),  # ViT-B/16
        (8, 384, 12, 64),  # BERT-base
        (64, 64, 12, 64),
        (4, 512, 16, 64),  # BERT-large
        (8, 257, 16, 80),  # ViT-H/14
    ]
]


def _session(shape: list[int], heads: int, flash: bool) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    import onnxruntime
    from onnx import TensorProto, helper

    onnxruntime.disable_telemetry_events()
    domain, names = "com.microsoft", ["q", "k", "v", "out"]
    node = helper.make_node(
        "MultiHeadAttention", names[:3], names[3:], domain=domain, num_heads=heads
    )
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]
    graph = helper.make_graph([node], "attention", values[:3], values[3:])
    # onnx's default versions can be newer than the runtime accepts.
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its workers spin within a call, as by default, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with patch.dict(os.environ, ORT_DISABLE_FLASH_ATTENTION=str(int(not flash))):
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )


def _ort(flash: bool) -> Contender:
    def prepare(q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, Any, list[Tensor]]:
        shape, out = list(q.flatten(2).shape), torch.empty_like(q)
        session = _session(shape, q.shape[2], flash)
        binding = session.io_binding()
        for name, x in {"q": q, "k": k, "v": v}.items():
            binding.bind_input(name, "cpu", 0, "float32", shape, x.data_ptr())
        binding.bind_output("out", "cpu", 0, "float32", shape, out.data_ptr())
        return session, binding, [q, k, v, out]  # the binding does not keep them alive

    def run(session: Any, binding: Any, tensors: list[Tensor]) -> Tensor:
        session.run_with_iobinding(binding)
        return tensors[-1]

    return Contender(run, prepare=prepare)


def _make_inputs(shape: Shape) -> list[Tensor]:
    size = shape.samples, shape.length, shape.heads, shape.head_size
    return [torch.randn(size) for _ in range(3)]


def rows(device: str, _dtype: torch.dtype) -> Iterator[Row]:
    for shape in SHAPES if device == "cpu" else []:
        found = attention_rows.contenders(shape, device, torch.float32, eager=False)
        if find_spec("onnxruntime") and find_spec("onnx"):
            found |= {"ort": _ort(flash=True), "ort_unfused": _ort(flash=False)}
        samples, length, heads, _kv_heads, size, *_ = shape
        name = f"B{samples} N{length} H{heads} D{size}"
        flops = {"forward": 4 * samples * heads * length**2 * size}
        yield Row("encoders", name, torch.float32, partial(_make_inputs, shape), found, flops)
