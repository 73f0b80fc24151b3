"""Lets Triton compile, load and launch as it would on an H100, with only NVIDIA's driver mocked."""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from xdeepfm_kernels import backends
from xdeepfm_kernels.backends.gpu import backend as gpu_backend


class _CuLaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


_LaunchCallback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_CuLaunchConfig), ctypes.POINTER(ctypes.c_void_p)
)


class _Driver(NamedTuple):
    library: ctypes.CDLL
    directory: tempfile.TemporaryDirectory


@cache
def build_library():
    """Compile the mock library. For the rest of this process, Triton loads it instead of libcuda."""
    import triton
    from triton.backends.nvidia.driver import include_dirs

    directory = tempfile.TemporaryDirectory()
    path, source = Path(directory.name) / "libcuda.so.1", Path(__file__).with_suffix(".c")
    options = "-shared", "-fPIC", f"-I{include_dirs[0]}", f"-Wl,-soname,{path.name}"
    subprocess.run(["cc", *options, source, "-o", path], check=True)
    triton.knobs.nvidia.libcuda_path = directory.name
    return _Driver(ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL), directory)


@cache
def install_driver():
    """Make the mock Triton's active driver. The current stream of device n is 100 + n."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    build_library()
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 100 + (device or 0)
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)


@contextmanager
def intercept_launches(function):
    """Call `function(config, parameter_pointers)` for each launch. It returns the status; 0 is success."""
    hook = ctypes.c_void_p.in_dll(build_library().library, "on_launch")
    callback = _LaunchCallback(lambda config, parameters: function(config.contents, parameters))
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None


@contextmanager
def mock_cpu_as_gpu(runs_self_test=True):
    """Give CPU tensors a new instance of the default backend for CUDA tensors."""

    def clear_caches():
        for cached in (backends.select_backend, backends._load, gpu_backend.warn_once):
            cached.cache_clear()

    clear_caches()
    try:
        with (
            mock.patch.dict(backends._KERNELS_BY_DEVICE, cpu=backends._KERNELS_BY_DEVICE["cuda"]),
            mock.patch.object(gpu_backend.GpuBackend, "get_unsupported_reason", return_value=None),
            # Device -1 has the host cost of a real device guard, and switches nothing.
            mock.patch.object(torch.cuda, "device", lambda _, real=torch.cuda.device: real(-1)),
            mock.patch.object(gpu_backend, "needs_self_test", return_value=runs_self_test),
        ):
            yield
    finally:
        clear_caches()
