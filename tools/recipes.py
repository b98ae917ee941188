"""How a revision compiles each kernel variant, and a cache of the images."""

import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from stub_build import StubBuild, digest, fail, find_nvcc, locked, run

LITERAL_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\')|//.*|/\*(?s:.*?)\*/')
INCLUDE = re.compile(r'^# ?include ?("[^"]+"|<[^>]+>|\w+)', re.MULTILINE)


@cache
def read_code(path: Path) -> str:
    """A file without its comments, indentation and empty lines."""
    text = path.read_text().replace("\\\n", "")
    text = LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", text)
    return "\n".join(filter(None, map(str.strip, text.split("\n"))))


@cache
def find_file(name: str, folders: tuple[Path, ...]) -> Path | None:
    return next(((f / name).resolve() for f in folders if (f / name).is_file()), None)


@cache
def nvcc_version() -> str:
    return run(find_nvcc(), "--version")


class Recipe:
    """How a revision compiles one variant."""

    def __init__(self, name: str, arguments: list[str], build: StubBuild) -> None:
        self.name, self.build = name, build
        self.arguments = [
            word
            for previous, word in zip(["", *arguments], arguments, strict=False)
            if not {previous, word} & {"-o", "-MF"}
        ]
        self.files: list[Path] = []
        self.folders = tuple(Path(word[2:]) for word in self.arguments if word.startswith("-I"))
        self.macros = dict(word[2:].partition("=")[::2] for word in arguments if word[:2] == "-D")
        self.path = build.cache / "images" / f"{digest(nvcc_version(), *self._inputs())}.fatbin"

    def _inputs(self) -> Iterable[str]:
        """All that decides the code, and no path, so that a file may move."""
        for word in self.arguments:
            if not word.startswith("-") and (file := find_file(word, self.folders)):
                yield self._expand(file)
            elif not word.startswith("-I"):
                yield word.replace(str(self.build.build), "").replace(str(self.build.source), "")

    def _expand(self, file: Path) -> str:
        """Follows includes under every #if, which is far quicker than a preprocessor."""
        if file in self.files:
            return f"#include {self.files.index(file)}"
        self.files.append(file)

        def include(match: re.Match[str]) -> str:
            name = self.macros.get(match[1], match[1])[1:-1]
            found = find_file(name, (file.parent, *self.folders))
            return self._expand(found) if found else match[0]

        return digest(INCLUDE.sub(include, read_code(file)))

    def compile(self) -> None:
        with locked(self.path):
            if not self.path.exists():
                print(f"compiling {self.name}", file=sys.stderr)
                draft, depfile = self.path.with_suffix(".draft"), self.path.with_suffix(".d")
                run(find_nvcc(), *self.arguments, "-MF", depfile, "-o", draft, cwd=self.build.build)
                self._check_files(depfile)
                depfile.unlink()
                draft.rename(self.path)

    def _check_files(self, depfile: Path) -> None:
        """The cache must not keep an image under a key that misses some of what made it."""
        for word in depfile.read_text().partition(" : ")[2].split():
            file = Path(word).resolve()
            ours = any(file.is_relative_to(f) for f in (self.build.build, *self.folders))
            if ours and file not in self.files:
                raise fail(f"{self.name} includes {file} in a way that this tool cannot follow")
        if any(read_code.__wrapped__(file) != read_code(file) for file in self.files):
            raise fail(f"a source of {self.name} changed while it was compiled")


def find_recipes(build: StubBuild, pattern: str = "") -> list[Recipe]:
    images = {name: path for name, path in build.images().items() if re.search(pattern, name)}
    return [Recipe(*variant, build) for variant in sorted(build.nvcc_arguments(images).items())]
