#!/usr/bin/env python3
"""Compiles one kernel variant, prints its resource report, and with a GPU, runs its tests.

The test program is linked without kernels, and loads this one and the few that calls launch beside
it. So an edit costs one compilation and no link. Other arguments go to attnkit_tests.
"""

import argparse
import difflib
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from mock_calls import KERNEL, SETTINGS, build_programs, record_calls
from stub_build import DEFAULT_JOBS, GENERIC, ROOT, StubBuild, fail, run

BUILD = ROOT / "build/kernel"
PROBLEMS = 5000


@dataclass(frozen=True)
class Selection:
    """Some of attnkit_tests's tests."""

    family: str
    folder: str
    dtype: str


def compile_images(names: list[str]) -> list[Path]:
    targets = [f"kernels/{name}.fatbin" for name in names]
    run("ninja", "-C", BUILD, f"-j{DEFAULT_JOBS}", *targets)
    return [BUILD / target for target in targets]


def check_name(variant: str) -> None:
    run("ninja", "-C", BUILD, "build.ninja")
    targets = run("ninja", "-C", BUILD, "-t", "targets", "all")
    names = re.findall(r"^kernels/(\w+)\.fatbin:", targets, re.MULTILINE)
    if not names:
        raise fail(f"{BUILD} has no kernels, since CMake found no nvcc")
    if variant not in names:
        close = difflib.get_close_matches(variant, names, n=6, cutoff=0)
        raise fail(f"there is no variant '{variant}'; the closest are {', '.join(close)}")


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and (
        subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def selection_of(problem: str, family: str) -> Selection:
    _, operation, dtype, *options = problem.split()
    precision = "tf32" if "tf32" in options else {"f16": "fp16", "bf16": "bf16"}.get(dtype, "fp32")
    return Selection(family or "default", operation.split("_")[0], precision)


def find_uses(variant: str, program: Path) -> dict[Selection, list[frozenset[str]]]:
    """For each problem that launches the variant, all that it launched up to that call's end."""
    uses = defaultdict(list)
    card = "B200" if variant.startswith("sm100") else "H100"
    for family in (family for c, family in SETTINGS if c == card):
        launched: dict[str, set[str]] = defaultdict(set)
        for problem, _, lines in record_calls(program, card, family, 0, PROBLEMS):
            names = {name for _, name in KERNEL.findall(lines)}
            launched[problem] |= names
            if variant in names:
                uses[selection_of(problem, family)].append(frozenset(launched[problem]))
    return uses


def find_companions(uses: list[frozenset[str]]) -> list[str]:
    """The commonest set of launches, and whatever else is in a tenth of them."""
    counts = Counter(name for use in uses for name in use)
    frequent = {name for name, count in counts.items() if 10 * count >= len(uses)}
    return sorted(frequent | Counter(uses).most_common(1)[0][0])


def run_tests(variant: str, test_arguments: list[str], folder: Path) -> int:
    print("building the tests", flush=True)
    build = StubBuild(None, options=(*GENERIC, "-DCMAKE_C_FLAGS=-O2"))
    uses = find_uses(variant, *build_programs([build], folder))
    if not uses:
        raise fail(f"no problem of tools/problems.c launches {variant}")
    chosen = max(uses, key=lambda selection: len(uses[selection]))
    needed = find_companions(uses[chosen])
    print(f"testing {chosen.folder} in {chosen.dtype} with {', '.join(needed)}", flush=True)
    for image in compile_images(needed):
        (folder / image.name).symlink_to(image)
    coverage = folder / "coverage"
    command = [str(build.test_program()), "--device=gpu", f"--family={chosen.family}"]
    command += [f"--dtype={chosen.dtype}", f"--name={chosen.folder}/", *test_arguments]
    status = subprocess.run([*command, f"--images={folder}", f"--coverage={coverage}"]).returncode
    if status == 0 and variant not in coverage.read_text().split():
        raise fail(f"none of these tests launched {variant}")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("variant", help="such as sm90_forward_bf16_d128")
    parser.add_argument("--nvcc-flags", default="", help="such as -DBOUNDED_WAITS")
    options, test_arguments = parser.parse_known_args()
    settings = ["-DAK_STRICT=ON", "-DAK_PROGRAMS=OFF", f"-DAK_NVCC_FLAGS={options.nvcc_flags}"]
    run("cmake", "-GNinja", "-B", BUILD, *settings)
    check_name(options.variant)
    (image,) = compile_images([options.variant])
    print(Path(f"{image}.log").read_text(), end="")
    if not has_gpu():
        print(f"{options.variant} compiled, but did not run: this machine has no GPU")
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return run_tests(options.variant, test_arguments, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
