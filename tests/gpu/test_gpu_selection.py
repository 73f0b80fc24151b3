"""Which devices and dtypes select the GPU backend, and when Triton is imported."""

import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from xdeepfm_kernels import backends
from xdeepfm_kernels.backends.gpu import backend as gpu_backend

pytestmark = pytest.mark.triton

CUDA = torch.device("cuda", 0)


@pytest.fixture
def mock_capability(monkeypatch):
    """Mock a GPU. The test can set its compute capability through `return_value`."""
    capability = mock.Mock(return_value=(9, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    monkeypatch.setattr(backends, "select_backend", backends.select_backend.__wrapped__)
    gpu_backend.warn_once.cache_clear()
    return capability


@pytest.mark.parametrize(
    ("capability", "rocm", "dtype", "reason"),
    [
        ((7, 5), None, torch.float32, "capability 7.5"),
        ((9, 4), "6.4", torch.float32, "ROCm"),
        ((9, 0), None, torch.float64, "take float32"),
    ],
)
def test_select_uses_portable_backend_for_unsupported_tensors(
    mock_capability, monkeypatch, capability, rocm, dtype, reason
):
    assert backends.select_backend("auto", CUDA, torch.float32).name == "gpu"
    mock_capability.return_value = capability
    monkeypatch.setattr(torch.version, "hip", rocm)
    assert backends.select_backend("auto", CUDA, dtype).name == "portable"
    with pytest.raises(RuntimeError, match=reason):
        backends.select_backend("gpu", CUDA, dtype)


def test_select_warns_once_without_triton(mock_capability, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = {
            backends.select_backend("auto", CUDA, dtype).name for dtype in (torch.float32, torch.float16)
        }
    assert names == {"portable"}
    assert ["pip install triton" in str(warning.message) for warning in caught] == [True]


def test_select_requires_interpreter_for_cpu_tensors():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        backends.select_backend("gpu", torch.device("cpu"), torch.float32)


def test_import_and_cpu_step_do_not_import_triton():
    script = (
        "import sys, torch, xdeepfm_kernels, xdeepfm_kernels.backends.gpu.fallback;"
        "xdeepfm_kernels.CIN(3)(torch.randn(2, 3, 4)).sum().backward();"
        "assert 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
