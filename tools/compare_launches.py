#!/usr/bin/env python3
"""Compares what two revisions launch for seeded problems, on several cards and with each AK_KERNEL.

It needs no GPU and compiles no kernel: problems.c calls each library, and mock_driver.c prints the
launches. The exit status is 1 if anything changed but the names of kernels.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from stub_build import TOOLS, StubBuild, fail, find_nvcc, make_parser, run

# A card of mock_driver.c, and the values of AK_KERNEL that can make a difference on it.
SETTINGS = {
    "H100": ["", "sm80", "sm90", "short"],
    "H100-MIG": [""],
    "A100": ["", "sm80", "short"],
    "RTX4090": [""],
    "B200": ["", "sm100"],
    "RTX5090": [""],
}

# What came after release 0.1. Problems use such a field only if both sides have it.
LATER_FIELDS = {"HAS_DETERMINISTIC": "ak_attention_args, deterministic"}

CC = os.environ.get("CC", "cc")
KERNEL = re.compile(r"^(launch|main) (\w+)", re.MULTILINE)


@dataclass
class Change:
    """A call, and the lines that each side printed for it."""

    where: str
    function: str
    old: str
    new: str

    @property
    def kind(self) -> str:
        """What differs, without the sizes, so that changes with one cause fall together."""
        old, new = (
            [job_of(name) for word, name in KERNEL.findall(side) if word == "launch"]
            for side in (self.old, self.new)
        )
        if "status" in self.old or "status" in self.new:
            return f"{self.function}: the status"
        if old != new:
            return f"{self.function}: {', '.join(old)} -> {', '.join(new)}"
        differences = set()
        for a, b in zip(self.old.split("\n"), self.new.split("\n"), strict=True):
            for x, y in zip(a.split(), b.split(), strict=True):
                if x != y and a.startswith("launch"):
                    field = x.partition("=")[0] if "=" in x else "variant"
                    differences.add(f"{field} of {job_of(a.split()[1])}")
                elif x != y:
                    differences.add(a.split()[0])
        return f"{self.function}: {', '.join(sorted(differences))}"


def job_of(variant: str) -> str:
    return re.sub(r"_(b?f16|t?f32|d\d+|general|mods)(?=_|$)", "", variant)


def has_field(build: StubBuild, field: str) -> bool:
    program = f"#include <attnkit.h>\nsize_t offset = offsetof({field});"
    command = [CC, "-fsyntax-only", f"-I{build.source}/include", "-xc", "-"]
    return subprocess.run(command, input=program.encode(), capture_output=True).returncode == 0


def build_programs(builds: list[StubBuild], folder: Path) -> list[Path]:
    """The mock driver, and problems.c against each side's header and library."""
    toolkit = subprocess.run(
        [find_nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
    )
    includes = re.findall(r' INCLUDES="(-I[^"]+)', toolkit.stderr)
    run(CC, "-shared", "-fPIC", *includes, TOOLS / "mock_driver.c", "-o", folder / "libcuda.so.1")
    flags = [f"-D{m}" for m, f in LATER_FIELDS.items() if all(has_field(b, f) for b in builds)]
    programs = [folder / "old", folder / "new"]
    for build, program in zip(builds, programs, strict=True):
        source = [*flags, f"-I{build.source}/include", str(TOOLS / "problems.c")]
        run(CC, *source, build.library(), f"-Wl,-rpath,{build.build}", "-o", program)
    return programs


def record(program: Path, seed: int, count: int) -> dict[tuple[str, str], str]:
    """What each call printed, by its problem and function."""
    calls = {}
    for card, families in SETTINGS.items():
        for family in families:
            env = {"LD_LIBRARY_PATH": str(program.parent), "MOCK_CARD": card, "AK_KERNEL": family}
            output = run(program, str(seed), str(count), env=env)
            if trouble := re.search(r"^status 3 (.*)", output, re.MULTILINE):
                raise fail(f"mock_driver.c lacks something: {trouble[1]}")
            output = re.sub(r"^(status \d+).*", r"\1", output, flags=re.MULTILINE)
            setting = f"{card} with AK_KERNEL={family}" if family else card
            for text in output.split("problem ")[1:]:
                problem, *parts = text.split("\ncall ")
                for part in parts:
                    function, _, lines = part.strip().partition("\n")
                    if "launch " not in lines:  # the main kernel may be that of an earlier call
                        lines = KERNEL.sub("", lines).strip()
                    calls[f"{setting}, problem {problem}", function] = lines
    return calls


def find_renames(pairs: list[tuple[str, str]], old: set[str], new: set[str]) -> dict[str, str]:
    """Pairs each name that only the old side has with the new one that most often replaces it.

    A name that both sides have is also free, once its own variant has been renamed or replaced.
    """
    votes: Counter[tuple[str, str]] = Counter()
    for a, b in pairs:
        if KERNEL.sub("", a) == KERNEL.sub("", b):
            names = ([name for _, name in KERNEL.findall(side)] for side in (a, b))
            votes.update(zip(*names, strict=True))
    kept = {a for a, b in votes if a == b}
    renames: dict[str, str] = {}
    for a, b in (names for names, _ in votes.most_common()):
        if a not in renames and b not in renames.values() and not {a, b} & kept:
            renames[a] = b
    while others := [
        a
        for a, b in renames.items()
        if (a in new and a not in renames.values()) or (b in old and b not in renames) or a == b
    ]:
        for a in others:
            del renames[a]
    # Two variants that only exchange their work have kept their names.
    return {a: b for a, b in renames.items() if not leads_back(a, renames)}


def leads_back(start: str, renames: dict[str, str]) -> bool:
    name = renames[start]
    while name in renames and name != start:
        name = renames[name]
    return name == start


def show_renames(renames: dict[str, str]) -> None:
    print(f"renamed: {len(renames)} variants")
    folded = set()
    for a, b in renames.items():
        alike = a.replace(job_of(a), "") == b.replace(job_of(b), "") and a != job_of(a)
        folded.add(f"{job_of(a)}_* -> {job_of(b)}_*" if alike else f"{a} -> {b}")
    for line in sorted(folded):
        print(f"  {line}")


def show_changes(changes: list[Change], examples: int) -> None:
    kinds = defaultdict(list)
    for change in changes:
        kinds[change.kind].append(change)
    print(f"changed: {len(changes)} calls, in {len(kinds)} ways")
    for kind, found in sorted(kinds.items(), key=lambda item: -len(item[1])):
        print(f"  {len(found)} x {kind}")
        for change in found[:examples]:
            print(f"      {change.where}")
            old, new = change.old.split("\n"), change.new.split("\n")
            for sign, lines, others in (("-", old, new), ("+", new, old)):
                for line in lines:
                    if line not in others:
                        print(f"      {sign} {line}")


def main() -> int:
    parser = make_parser(__doc__, "a commit")
    parser.add_argument("--problems", type=int, default=5000, help="for each card and AK_KERNEL")
    parser.add_argument("--seed", type=int, default=0, help="of the first problem")
    parser.add_argument("--examples", type=int, default=1, help="of each way that calls changed")
    options = parser.parse_args()
    if options.problems < 1:
        parser.error("--problems must be at least 1")
    builds = [StubBuild(side, options.cache, options.jobs) for side in (options.old, options.new)]
    with tempfile.TemporaryDirectory() as folder:
        programs = build_programs(builds, Path(folder))
        old, new = (record(program, options.seed, options.problems) for program in programs)
    old_names, new_names = (set(build.images()) for build in builds)

    pairs = [(lines, new[call]) for call, lines in old.items()]
    renames = find_renames(pairs, old_names, new_names) if old_names != new_names else {}
    changes = []
    for call, lines in old.items():
        renamed = KERNEL.sub(lambda m: f"{m[1]} {renames.get(m[2], m[2])}", lines)
        if renamed != new[call]:
            changes.append(Change(*call, renamed, new[call]))

    launched = {name for lines in new.values() for _, name in KERNEL.findall(lines)}
    refused = sum("status" in lines for lines in new.values())
    print(f"calls: {len(new)}, of which {refused} were refused")
    print(f"launched: {len(launched)} of {len(new_names)} variants")
    if len(new_names - launched) <= len(launched) / 10:
        for name in sorted(new_names - launched):
            print(f"  not {name}")
    show_renames(renames)
    show_changes(changes, options.examples)
    return int(bool(changes))


if __name__ == "__main__":
    sys.exit(main())
