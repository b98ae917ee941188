"""scikit-build-core, which also gets NVIDIA's compiler from its wheels if no toolkit will do."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# One release, since the parts of a compiler must match. The runtime's wheel has cuda.h.
_COMPILER_WHEELS = ["cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2"]
_OLDEST_TOOLKIT = (12, 9)  # 12.8 serialises the Hopper kernels' wgmma


def _has_toolkit() -> bool:
    """Looks where src/cuda/toolkit.cmake does."""
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc")
    text = subprocess.check_output([nvcc, "--version"], text=True) if nvcc else ""
    release = re.search(r"release (\d+)\.(\d+)", text)
    return release is not None and (int(release[1]), int(release[2])) >= _OLDEST_TOOLKIT


_wants_gpu = os.environ.get("AK_CUDA", "ON").upper() not in ("OFF", "0", "FALSE", "NO")
_compiler = _COMPILER_WHEELS if _wants_gpu and not _has_toolkit() else []

if _compiler:
    with suppress(metadata.PackageNotFoundError):  # until the front end has installed it
        _wheel = metadata.distribution("nvidia-cuda-nvcc")
        os.environ["CUDA_HOME"] = str(_wheel.locate_file("nvidia/cu13"))


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _compiler


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _compiler
