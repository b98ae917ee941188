"""Compares the Blackwell forward's PTX with Triton's for the same two products. Needs no GPU."""

import re
import shutil
import subprocess
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

triton = pytest.importorskip("triton", minversion="3.9")
tl = triton.language
ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]


@triton.jit
def two_products(q, k, v, out, rows, size: tl.constexpr):
    q = tl.make_tensor_descriptor(q, [rows, size], [size, 1], [256, size]).load([0, 0])
    k = tl.make_tensor_descriptor(k, [rows, size], [size, 1], [128, size]).load([0, 0])
    v = tl.make_tensor_descriptor(v, [rows, size], [size, 1], [128, size]).load([0, 0])
    result = tl.dot(tl.dot(q, k.T).to(v.dtype), v)
    out = tl.make_tensor_descriptor(out, [rows, size], [size, 1], [256, size])
    out.store([0, 0], result.to(v.dtype))


def triton_ptx(dtype, size):
    types = dict.fromkeys(["q", "k", "v", "out"], f"*{dtype}") | {
        "rows": "i32",
        "size": "constexpr",
    }
    source = triton.compiler.ASTSource(two_products, types, {"size": size})
    target = triton.backends.compiler.GPUTarget("cuda", 100, 32)
    return triton.compile(source, target, {"num_warps": 8}).asm["ptx"]


def own_ptx(dtype, size, file):
    math = {"fp16": "MATH_F16", "bf16": "MATH_BF16"}[dtype]
    command = f"""nvcc -ptx -arch=compute_100a -Iinclude -Isrc -DKERNEL_NAME=kernel -DMATH={math}
        -DVARIANT_QK_SIZE={size} -DVARIANT_V_SIZE={size} -DSCORE_MODS=0
        src/cuda/attention/forward/sm100.cu"""
    subprocess.run([*command.split(), "-o", file], cwd=ROOT, check=True)
    return file.read_text()


ARITHMETIC = {
    "mov": lambda low, high=0: low | high << 32,
    "cvt": lambda a: a,
    "add": lambda a, b: a + b,
    "or": lambda a, b: a | b,
    "and": lambda a, b: a & b,
    "shl": lambda a, b: a << b,
    "shr": lambda a, b: a >> b,
    "bfe": lambda a, first, count: a >> first & (1 << count) - 1,
}


def products(ptx):
    """The operands of each tcgen05.mma, if all that is unknown at compile time is 0."""
    registers, found = defaultdict(int), []

    def value(text):
        terms = re.findall(r"[-%\w.]+", text)
        return sum(int(t, 0) if re.fullmatch(r"-?\d+|0x\w+", t) else registers[t] for t in terms)

    for name, operands in re.findall(r"([a-z][\w:]*\.[\w.:]+)\s+([^;\n]+);", ptx):
        operands = operands.split(",")
        if name.startswith("tcgen05.mma"):
            found.append((name, "[" in operands[1], *map(value, operands[:4])))
        elif re.fullmatch(r"\w+(\.[bsu](32|64))+", name) and name.split(".")[0] in ARITHMETIC:
            result = ARITHMETIC[name.split(".")[0]](*map(value, operands[1:]))
            registers[operands[0].strip()] = result
    return found


def steps(ptx, a_in_tensor_memory):
    """One accumulator's products, with addresses counted from those of the first."""
    chosen = [p for p in products(ptx) if p[1] == a_in_tensor_memory]
    _, _, first_d, first_a, first_b, instruction = chosen[0]
    address = 0x3FFF
    # Only an MN-major operand of more than 64 columns has a use for the leading offset.
    leads = a_in_tensor_memory and 8 * (instruction >> 17 & 63) > 64
    used = -1 if leads else ~(0x3FFF << 16)
    return [
        (name, hex(a - (first_a & address) & used), hex(b - (first_b & address) & used), hex(how))
        for name, _, d, a, b, how in chosen
        if d == first_d
    ]


@pytest.fixture(scope="module", params=[("bf16", 128), ("fp16", 64)], ids=str)
def compiled(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("sm100") / "forward.ptx"
    return own_ptx(*request.param, file), triton_ptx(*request.param)


@pytest.mark.parametrize("a_in_tensor_memory", [False, True], ids=["qk", "pv"])
def test_descriptors_are_tritons(compiled, a_in_tensor_memory):
    own, theirs = (steps(ptx, a_in_tensor_memory) for ptx in compiled)
    assert len(own) >= 4
    assert own == theirs


def successions(ptx):
    """Each asynchronous instruction, with the next different one in the text."""
    names = re.findall(r"tcgen05\.(mma|ld|st|commit|wait::\w+|fence)|(mbarrier|bar)\.", ptx)
    names = [tensor or barrier for tensor, barrier in names]
    return {(a, b) for a, b in pairwise(names) if a != b}


def test_completion_is_awaited_as_by_triton(compiled):
    for ptx in compiled:
        pairs = successions(ptx)
        assert {("mma", "commit"), ("ld", "wait::ld")} <= pairs
        assert {b for a, b in pairs if a == "mma"} == {"commit"}
    forms = [set(re.findall(r"tcgen05\.(?!ld|st|fence)[\w.:]+", ptx)) for ptx in compiled]
    assert forms[0] == forms[1]


@pytest.mark.parametrize(("shape", "dtype"), [("16x256b", "float32"), ("16x128b", "bfloat16")])
def test_register_layouts_are_those_of_mma_sync(shape, dtype):
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import blackwell

    memory = blackwell.TensorMemoryLayout((128, 64), col_stride=1)
    tensor = blackwell.tensor_memory_descriptor_type(
        getattr(gl, dtype), [128, 64], memory, [128, 64]
    )
    layout = tensor.get_reg_layout(num_warps=4, instr_variant=shape)
    # The (row, column) that each bit of an element's, a lane's and a warp's index adds.
    assert layout.reg_bases == [[0, 1], [8, 0], [0, 8], [0, 16], [0, 32], [16, 0]]
    assert layout.lane_bases == [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    assert layout.warp_bases == [[32, 0], [64, 0]]
