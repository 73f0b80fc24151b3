"""Triton chooses between interpreting and compiling at import time, so each mode gets separate processes."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from workers import DeviceRunner, create_worker_pool, get_triton_version

# The Triton of the oldest and of the newest supported PyTorch. `make test` installs them.
OLDEST_TRITON, NEWEST_TRITON = "3.6", "3.9"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("triton") and sys.platform != "linux" and not find_spec("triton"):
        pytest.skip("Triton is for Linux")


@pytest.fixture(scope="session")
def interpreter():
    with create_worker_pool(1, interpret=True) as pool:
        yield DeviceRunner("cpu", pool)


@pytest.fixture(scope="session")
def compilers():
    with create_worker_pool(2) as pool:
        yield pool


def start_compiler_pool(release):
    directory = Path(sys.prefix) / f"triton-{release}"
    assert directory.is_dir(), f"run `pip install --no-deps --target {directory} triton=={release}.0`"
    with create_worker_pool(2, path=str(directory)) as pool:
        assert pool.submit(get_triton_version).result() == f"{release}.0"
        yield pool


@pytest.fixture(scope="session")
def oldest_compilers():
    yield from start_compiler_pool(OLDEST_TRITON)


@pytest.fixture(scope="session")
def newest_compilers():
    yield from start_compiler_pool(NEWEST_TRITON)


@pytest.fixture(
    params=["compilers", "oldest_compilers", "newest_compilers"], ids=["installed", "oldest", "newest"]
)
def compilers_of_each_release(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("interpreter", marks=pytest.mark.triton),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def runner(request):
    return DeviceRunner("cuda", None) if request.param == "cuda" else request.getfixturevalue("interpreter")
