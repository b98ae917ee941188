#!/usr/bin/env python3
"""Compares every GPU kernel variant's machine code between two revisions. Needs no GPU.

A variant is compiled only if its flags or sources, comments apart, differ between the two, and
never twice. The exit status is 1 if a variant changed, was added or was removed.
"""

import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from pathlib import Path

from machine_code import Image
from recipes import Recipe, find_recipes
from stub_build import StubBuild, fail, make_parser


class Variant:
    """An image, and how to make it if it may not exist yet."""

    def __init__(self, origin: Recipe | Path) -> None:
        self.recipe = origin if isinstance(origin, Recipe) else None
        self.image = Image(origin.path if isinstance(origin, Recipe) else origin)


Side = dict[str, Variant]


def find_variants(given: str | None, pattern: str, cache_folder: Path, jobs: int) -> Side:
    if given and os.path.isdir(given):
        found = sorted(Path(given).resolve().rglob("*.fatbin"))
        if not found:
            raise fail(f"{given} is a folder, but holds no .fatbin")
        tests_own = "emulator_"
        ours = (path for path in found if not path.name.startswith(tests_own))
        return {path.stem: Variant(path) for path in ours if re.search(pattern, path.stem)}
    recipes = find_recipes(StubBuild(given, cache_folder, jobs), pattern)
    return {recipe.name: Variant(recipe) for recipe in recipes}


def same_sources(old: Variant, new: Variant) -> bool:
    return old.image.path == new.image.path


def same_code(old: Variant, new: Variant) -> bool:
    return old.image.cubins == new.image.cubins


def same_but_offsets(old: Variant, new: Variant) -> bool:
    a, b = old.image, new.image
    return a.outline == b.outline and a.listing_without_offsets == b.listing_without_offsets


Pairs = list[tuple[str, str]]


def take_namesakes(old: Side, new: Side, match: Callable[[Variant, Variant], bool]) -> Pairs:
    """Removes the variants that match under one name from both sides."""
    names = [name for name in old if name in new and match(old[name], new[name])]
    for name in names:
        del old[name], new[name]
    return [(name, name) for name in names]


def take_matches(old: Side, new: Side, match: Callable[[Variant, Variant], bool]) -> Pairs:
    """Likewise under any names. Where several have the same code, the closest names pair up."""
    pairs = take_namesakes(old, new, match)
    candidates = [(a, b) for a in old for b in new if match(old[a], new[b])]
    for a, b in sorted(candidates, key=lambda names: -SequenceMatcher(None, *names).ratio()):
        if a in old and b in new:
            del old[a], new[b]
            pairs.append((a, b))
    return pairs


def describe_change(old: Image, new: Image) -> str:
    before, after = ({cubin.arch: cubin for cubin in image.cubins} for image in (old, new))
    lines = []
    for arch in before | after:
        a, b = before.get(arch), after.get(arch)
        if not a or not b:
            lines.append(f"{arch}: {'removed' if a else 'added'}")
        elif a != b:
            figures = [
                f"{figure} {count} -> {b.figures[figure]}"
                for figure, count in a.figures.items()
                if count != b.figures[figure] or figure == "instructions"
            ]
            lines.append(f"{arch}: {', '.join(figures)}")
    if old.outline == new.outline and old.listing_without_numbers == new.listing_without_numbers:
        lines.append("only offsets and immediates differ")
    return "; ".join(lines)


def describe_size(image: Image) -> str:
    return "; ".join(f"{c.arch}: instructions {c.figures['instructions']}" for c in image.cubins)


def show(title: str, lines: list[str], count: int | None = None) -> None:
    print(f"{title}: {len(lines) if count is None else count}")
    for line in lines:
        print(f"  {line}")


def label(pairs: Pairs) -> list[str]:
    return sorted(a if a == b else f"{a} -> {b}" for a, b in pairs)


def main() -> int:
    parser = make_parser(__doc__, "a commit, or a folder that holds a build's .fatbin files")
    parser.add_argument("--filter", default="", type=re.compile, help="a regex for the names")
    parser.add_argument("--all", action="store_true", help="name the identical variants too")
    parser.add_argument("--listings", type=Path, help="a folder for changed variants' disassembly")
    options = parser.parse_args()
    old, new = (
        find_variants(side, options.filter.pattern, options.cache, options.jobs)
        for side in (options.old, options.new)
    )
    if not old and not new:
        raise fail(f"no variant matches {options.filter.pattern}")

    identical = take_namesakes(old, new, same_sources)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(
            pool.map(Recipe.compile, [v.recipe for v in (*old.values(), *new.values()) if v.recipe])
        )
    identical += take_matches(old, new, same_code)
    moved = take_matches(old, new, same_but_offsets)
    changed = {name: (old.pop(name).image, new.pop(name).image) for name in [*old] if name in new}

    named = [(a, b) for a, b in identical if a != b or options.all]
    show("identical", label(named), len(identical))
    show("only parameter offsets differ", label(moved))
    show("changed", [f"{name}  {describe_change(*images)}" for name, images in changed.items()])
    show("added", [f"{name}  {describe_size(v.image)}" for name, v in new.items()])
    show("removed", [f"{name}  {describe_size(v.image)}" for name, v in old.items()])
    if options.listings:
        options.listings.mkdir(parents=True, exist_ok=True)
        for name, images in changed.items():
            for side, image in zip(("old", "new"), images, strict=True):
                (options.listings / f"{name}.{side}").write_text("\n".join(image.listing) + "\n")
    return int(bool(changed or old or new))


if __name__ == "__main__":
    sys.exit(main())
