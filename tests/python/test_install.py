"""What a user gets from `cmake --install` and from pip."""

import importlib.util
import os
import re
import sys

import pytest

import attnkit
from programs import ROOT, build_c, libdir, run

EXAMPLE = (ROOT / "examples/attention.c").read_text()
EXAMPLE_PRINTS = ": 0 0.5 1 1.5\n"

CPP_PROGRAM = """
#include <attnkit.h>
#include <vector>

int main() {
    float v = 3, out = 0;
    const int64_t shape[] = {1, 1, 1, 1};
    ak_attention_args args{};
    args.size = sizeof args;
    args.q = args.k = args.v = ak_contiguous(&v, AK_F32, 4, shape);
    args.out = ak_contiguous(&out, AK_F32, 4, shape);
    args.scale = AK_SET(0.5F);
    ak_context context{};
    ak_attention_workspace(&args, &context, &context.workspace_bytes);
    std::vector<char> workspace(context.workspace_bytes);
    context.workspace = workspace.data();
    return ak_attention(&args, &context) != AK_OK || out != v;
}
"""

CPP_PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(outside CXX)
find_package(attnkit 0.1 REQUIRED)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
foreach(library attnkit attnkit_static)
  add_executable(${library} main.cpp)
  target_link_libraries(${library} PRIVATE attnkit::${library})
endforeach()
"""

OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 12020; return 0; }
int cuGetProcAddress_v2(void) { return 1; }
"""


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_c_with_pkg_config(prefix, tmp_path, static):
    assert run(build_c(EXAMPLE, prefix, tmp_path, static)).endswith(EXAMPLE_PRINTS)


def test_cpp_with_cmake(prefix, tmp_path):
    (tmp_path / "main.cpp").write_text(CPP_PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(CPP_PROJECT)
    run("cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", tmp_path)
    run(tmp_path / "attnkit")
    run(tmp_path / "attnkit_static")


def symbols(*arguments):
    return set(run("nm", "--defined-only", "--just-symbols", *arguments).split())


def test_symbols(prefix):
    header = (prefix / "include/attnkit.h").read_text()
    declared = set(re.findall(r"^AK_API [^(]*\b(ak_\w+)\(", header, re.MULTILINE))
    assert symbols("--dynamic", libdir(prefix) / "libattnkit.so") == declared
    assert symbols("--dynamic", attnkit._C.__file__) <= declared | {"PyInit__C"}
    archive = symbols("--extern-only", libdir(prefix) / "libattnkit.a")
    assert not [name for name in archive if not name.startswith("ak_")]


def test_old_driver(prefix, tmp_path):
    (tmp_path / "driver.c").write_text(OLD_DRIVER)
    run("cc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1", cwd=tmp_path)
    program = build_c(EXAMPLE.replace("= AK_CPU", "= AK_CUDA"), prefix, tmp_path)
    words = "driver supports CUDA 12.2, but" if attnkit._C.cuda_version else "CPU-only"
    with pytest.raises(AssertionError, match=words):
        run(program, LD_LIBRARY_PATH=tmp_path)


def test_self_check(tmp_path):
    report = run(sys.executable, "-m", "attnkit", cwd=tmp_path, AK_ISA="portable")
    assert report.startswith(f"attnkit {attnkit.__version__}")
    assert re.search(r"attention +\S*portable\S* .* ok", report)


def write_nvcc(folder, release):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}")
    (folder / "nvcc").chmod(0o755)


def test_cmake_refuses_an_old_nvcc_in_cuda_home(tmp_path):
    write_nvcc(tmp_path / "home/bin", "12.8")
    write_nvcc(tmp_path / "other/bin", "13.0")
    places = {"CUDA_HOME": tmp_path / "home", "CMAKE_PREFIX_PATH": tmp_path / "other"}
    with pytest.raises(AssertionError, match=r"12\.8,\s+but\s+attnkit\s+needs\s+12\.9"):
        run("cmake", "-P", ROOT / "src/cuda/toolkit.cmake", **places)


@pytest.mark.parametrize(
    ("release", "switch", "fetches"),
    [("12.9", "ON", False), ("12.8", "ON", True), (None, "ON", True), (None, "OFF", False)],
)
def test_compiler_wheels_only_when_needed(release, switch, fetches, tmp_path, monkeypatch):
    build = pytest.importorskip("scikit_build_core.build")
    monkeypatch.setattr(build, "get_requires_for_build_wheel", lambda _: [])
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "AK_CUDA": switch})
    if release:
        write_nvcc(tmp_path, release)
    spec = importlib.util.spec_from_file_location("backend", ROOT / "python/build_backend.py")
    backend = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(backend)
    assert any("nvcc" in name for name in backend.get_requires_for_build_wheel()) == fetches
