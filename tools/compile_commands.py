#!/usr/bin/env python3
"""Writes compile_commands.json in the repository's root, for clangd. It compiles nothing.

CMake lists only the C files. Each .cu and .cuh file gets the macros of a variant that includes it.
"""

import json
from pathlib import Path

from recipes import Recipe, find_recipes
from stub_build import ROOT, TOOLS, StubBuild, find_cuda_headers, find_nvcc

CLANG_FLAGS = [
    "-xcuda",
    "-std=c++17",
    "--cuda-device-only",
    "--cuda-gpu-arch=sm_80",  # which every clang knows; it does not read inline PTX
    "-D__CLANG_CUDA_TEXTURE_INTRINSICS_H__",  # an older clang's needs CUDA 11
    f"-idirafter{TOOLS}/clangd",
    f"-include{TOOLS}/clangd/intrinsics.cuh",
    "-Wno-unknown-cuda-version",
    "-Wno-unknown-attributes",  # __grid_constant__
    "-Wno-parentheses",
    "-Wno-undefined-internal",  # a header that the .cu file completes
    "-Wno-pragma-once-outside-header",
]


def is_typical(recipe: Recipe) -> tuple[bool, ...]:
    return tuple(part in recipe.name for part in ("_bf16", "_mods", "_d128"))


def main() -> None:
    build = StubBuild(None)
    toolkit = [f"--cuda-path={Path(find_nvcc()).resolve().parents[1]}"]
    toolkit += [f"-isystem{find_cuda_headers()}"]
    commands = {}
    for recipe in sorted(find_recipes(build), key=is_typical):
        own_flags = [word for word in recipe.arguments if word[:2] in ("-D", "-I")]
        for file in (str(f) for f in recipe.files if f.suffix in (".cu", ".cuh")):
            arguments = ["clang++", *CLANG_FLAGS, *toolkit, *own_flags, "-c", file]
            commands[file] = {"directory": str(build.build), "file": file, "arguments": arguments}
    of_c = json.loads(StubBuild(None, options=()).compile_commands().read_text())
    text = json.dumps([*of_c, *commands.values()], indent=2)
    (ROOT / "compile_commands.json").write_text(text + "\n")
    print(f"compile_commands.json covers {len(of_c)} C files and {len(commands)} CUDA files")


if __name__ == "__main__":
    main()
