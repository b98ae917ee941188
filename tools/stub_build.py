"""Builds any revision of attnkit with a stub for nvcc, so that no kernel is compiled.

The stub writes its own command line in place of each kernel's image. So the revision's build system
says which variants exist and how each is compiled, and the tools need not know its layout.
"""

import argparse
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
ROOT = TOOLS.parent

STUB = """#!/bin/sh
for word; do
    case $previous in -o) image=$word ;; -MF) depfile=$word ;; esac
    previous=$word
done
case $image in *.fatbin) ;; *) exec {nvcc} "$@" ;; esac
printf '%s\\n' "$@" > "$image"
[ -z "$depfile" ] || echo "$image: $0" > "$depfile"
"""

# Options for CMake. Of the CPU's kernels, a generic processor has only the portable ones.
GENERIC = (
    "-DCMAKE_BUILD_TYPE=None",
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=generic",
)
LIBRARY_ONLY = ("-DAK_PROGRAMS=OFF", *GENERIC)

DEFAULT_CACHE = Path(os.environ.get("AK_COMPARE_CACHE") or ROOT / "build/compare").resolve()
DEFAULT_JOBS = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or os.cpu_count() or 1)


def fail(message: str) -> SystemExit:
    """An exit with status 2, since 1 means that the sides differ."""
    print(message, file=sys.stderr)
    return SystemExit(2)


def run(*command: str | Path, cwd: Path = ROOT, env: dict[str, str] | None = None) -> str:
    """The command's output, which is shown only if it fails."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
        )
    except FileNotFoundError:
        raise fail(f"{words[0]} is not on the PATH: see CONTRIBUTING.md") from None
    if done.returncode:
        output = done.stdout[-4000:] + done.stderr[-4000:]
        raise fail(f"{output}\n{shlex.join(words)} failed with status {done.returncode}")
    return done.stdout


def digest(*parts: str | bytes) -> str:
    encoded = (part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()[:32]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other threads and processes from working on `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=f"{home}/bin")) or shutil.which("nvcc")
    if not nvcc:
        raise fail("nvcc is neither in CUDA_HOME nor on the PATH")
    return nvcc


def find_cuda_headers() -> Path:
    command = [find_nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return Path(re.findall(r' INCLUDES="-I([^"]+)', steps)[0]).resolve()


def make_parser(description: str | None, side: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", help=side)
    parser.add_argument("new", nargs="?", help="likewise; the working tree by default")
    parser.add_argument(
        "--cache",
        type=lambda text: Path(text).resolve(),
        default=DEFAULT_CACHE,
        help="where builds are kept; worktrees may share it (AK_COMPARE_CACHE, or build/compare)",
    )
    parser.add_argument(
        "-j",
        "--jobs",
        type=int,
        default=DEFAULT_JOBS,
        help="compilers at once (CMAKE_BUILD_PARALLEL_LEVEL, or one for each core)",
    )
    return parser


class StubBuild:
    """A commit, or for None the working tree, with its build folder in the cache."""

    def __init__(
        self,
        revision: str | None,
        cache: Path = DEFAULT_CACHE,
        jobs: int = DEFAULT_JOBS,
        options: tuple[str, ...] = LIBRARY_ONLY,
    ) -> None:
        self.cache, self.jobs, self.options = cache, jobs, ("-GNinja", *options)
        nvcc = find_nvcc()
        stub = STUB.format(nvcc=shlex.quote(nvcc))
        tree = revision and run("git", "rev-parse", "--verify", f"{revision}^{{tree}}").strip()
        self.folder = cache / "builds" / digest(tree or str(ROOT), stub, *self.options)
        self.source = self.folder / "source" if tree else ROOT
        self.build = self.folder / "build"
        with locked(self.folder):
            if not (self.build / "build.ninja").exists():
                self._configure(tree, stub)

    def _configure(self, tree: str | None, stub: str) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        if tree:
            archive = self.folder / "source.tar"
            run("git", "archive", "--prefix=source/", "-o", archive, tree)
            run("tar", "-xmf", archive, cwd=self.folder)
            archive.unlink()
        nvcc = self.folder / "nvcc"
        nvcc.write_text(stub)
        nvcc.chmod(0o755)
        run("cmake", "-S", self.source, "-B", self.build, f"-DAK_NVCC={nvcc}", *self.options)

    def _ninja(self, *arguments: str) -> str:
        with locked(self.folder):
            return run("ninja", "-C", self.build, f"-j{self.jobs}", *arguments)

    def images(self) -> dict[str, str]:
        """Each variant's name, and its image's path within the build folder."""
        self._ninja("build.ninja")
        targets = (line.split(": ")[0] for line in self._ninja("-t", "targets", "all").split("\n"))
        return {Path(t).stem: t for t in targets if t.endswith(".fatbin") and t[0] != "/"}

    def nvcc_arguments(self, images: dict[str, str]) -> dict[str, list[str]]:
        if images:
            self._ninja(*images.values())
        return {name: (self.build / path).read_text().splitlines() for name, path in images.items()}

    def compile_commands(self) -> Path:
        self._ninja("build.ninja")
        return self.build / "compile_commands.json"

    def library(self) -> Path:
        self._ninja("attnkit")
        return self.build / "libattnkit.so"

    def test_program(self) -> Path:
        self._ninja("attnkit_tests")
        return self.build / "attnkit_tests"
