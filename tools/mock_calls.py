"""Runs the seeded problems of problems.c against mock_driver.c, and reads what they launched."""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from stub_build import TOOLS, StubBuild, fail, find_cuda_headers, run

# A card of mock_driver.c, and a value of AK_KERNEL.
SETTINGS = [
    *(("H100", family) for family in ("", "sm80", "sm90", "short")),
    *(("A100", family) for family in ("", "sm80", "short")),
    *(("B200", family) for family in ("", "sm100")),
    *((card, "") for card in ("H100-MIG", "RTX4090", "RTX5090")),
]

# What came after release 0.1. Problems use such a field only if both sides have it.
LATER_FIELDS = {
    "HAS_DETERMINISTIC": "ak_attention_args, deterministic",
    "HAS_PREPARED_MASK": "ak_attention_args, prepared_mask",
    "HAS_BIAS_BY_DISTANCE": "ak_attention_args, bias_by_distance",
    "HAS_SERVING": "ak_decode_args, q_offsets",
}

CC = os.environ.get("CC", "cc")
KERNEL = re.compile(r"^(launch|main) (\w+)", re.MULTILINE)


def has_field(build: StubBuild, field: str) -> bool:
    program = f"#include <attnkit.h>\nsize_t offset = offsetof({field});"
    command = [CC, "-fsyntax-only", f"-I{build.source}/include", "-xc", "-"]
    return subprocess.run(command, input=program.encode(), capture_output=True).returncode == 0


def build_programs(builds: list[StubBuild], folder: Path) -> list[Path]:
    """The mock driver, and problems.c against each side's header and library."""
    run(
        CC,
        "-shared",
        "-fPIC",
        f"-I{find_cuda_headers()}",
        TOOLS / "mock_driver.c",
        "-o",
        folder / "libcuda.so.1",
    )
    flags = [f"-D{m}" for m, f in LATER_FIELDS.items() if all(has_field(b, f) for b in builds)]
    programs = [folder / f"problems{i}" for i in range(len(builds))]
    for build, program in zip(builds, programs, strict=True):
        source = [*flags, f"-I{build.source}/include", str(TOOLS / "problems.c")]
        run(CC, *source, build.library(), f"-Wl,-rpath,{build.build}", "-o", program)
    return programs


def record_calls(
    program: Path, card: str, family: str, seed: int, count: int
) -> Iterator[tuple[str, str, str]]:
    """Each call's problem, its function, and its lines: the workspace, launches and status."""
    env = {"LD_LIBRARY_PATH": str(program.parent), "MOCK_CARD": card, "AK_KERNEL": family}
    output = run(program, str(seed), str(count), env=env)
    if trouble := re.search(r"^status 3 (.*)", output, re.MULTILINE):  # AK_DEVICE_ERROR
        raise fail(f"mock_driver.c lacks something: {trouble[1]}")
    output = re.sub(r"^(status \d+).*", r"\1", output, flags=re.MULTILINE)  # wording may change
    for text in output.split("problem ")[1:]:
        problem, *calls = text.split("\ncall ")
        for call in calls:
            function, _, lines = call.strip().partition("\n")
            # Without a launch, the main kernel may be that of an earlier call.
            yield problem, function, lines if "launch " in lines else KERNEL.sub("", lines).strip()
