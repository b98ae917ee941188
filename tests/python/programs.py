"""Builds and runs programs outside the checkout."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def libdir(prefix):
    return next(prefix.rglob("libattnkit.a")).parent


def build_c(source, prefix, folder, static=False):
    """With the flags that pkg-config gives."""
    query = ["pkg-config", "--cflags", "--libs", "attnkit", *["--static"] * static]
    flags = run(*query, PKG_CONFIG_PATH=libdir(prefix) / "pkgconfig").split()
    flags.append("-static" if static else f"-Wl,-rpath,{libdir(prefix)}")
    (folder / "main.c").write_text(source)
    run("cc", "-std=c11", "-Wall", "-Wextra", "-Werror", "main.c", *flags, "-lm", cwd=folder)
    return folder / "a.out"
