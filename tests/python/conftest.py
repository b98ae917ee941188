import subprocess

import pytest
import torch

import attnkit

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--c-build", help="a finished CMake build, for the tests of C programs")


@pytest.fixture(scope="session")
def prefix(request, tmp_path_factory):
    """The C library, installed and then moved."""
    build = request.config.getoption("--c-build") or pytest.skip("needs --c-build")
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(["cmake", "--install", build, "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def install():
    """`attnkit.install`, undone after the test."""
    yield attnkit.install
    attnkit.uninstall()
