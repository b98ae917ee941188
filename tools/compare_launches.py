#!/usr/bin/env python3
"""Compares what two revisions launch for seeded problems, on several cards and with each AK_KERNEL.

It needs no GPU and compiles no kernel: problems.c calls each library, and mock_driver.c prints the
launches. The exit status is 1 if anything changed but the names of kernels.
"""

import re
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from mock_calls import KERNEL, SETTINGS, build_programs, record_calls
from stub_build import StubBuild, make_parser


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
    # A single score mod follows the head size, while tile_bias is a job.
    size = r"d\d+(v\d+)?(_(bias|alibi|softcap|dropout))?"
    return re.sub(rf"_(b?f16|t?f32|{size}|general|mods)(?=_|$)", "", variant)


def record(program: Path, seed: int, count: int) -> dict[tuple[str, str], str]:
    """What each call printed, by where it was made and its function."""
    calls = {}
    for card, family in SETTINGS:
        setting = f"{card} with AK_KERNEL={family}" if family else card
        for problem, function, lines in record_calls(program, card, family, seed, count):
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
    by_words = defaultdict(list)
    for a, b in sorted(renames.items()):
        old, new = a.split("_"), b.split("_")
        gone, come = (" ".join(w for w in x if w not in y) for x, y in ((old, new), (new, old)))
        by_words[f"{gone} -> {come}"].append(f"{a} -> {b}")
    for words, found in by_words.items():
        print(f"  {len(found)} x {words}, as in {found[0]}" if found[1:] else f"  {found[0]}")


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
