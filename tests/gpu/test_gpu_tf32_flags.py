"""The cuDNN flag alone decides whether float32 may use TF32, in the kernels and in the ATen matmuls."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from counts import trace_training_step
from launches import POOLED_GEMM_KERNEL_NAMES
from plan_overrides import force_rewrites
from torch.utils._python_dispatch import TorchDispatchMode

from xdeepfm_kernels import CIN, internals, use_backend
from xdeepfm_kernels.accuracy import compute_relative_error, set_conv_tf32
from xdeepfm_kernels.backends import tf32
from xdeepfm_kernels.backends.gpu.runtime.spec import get_dot_precision
from xdeepfm_kernels.bench.environment import enable_matmul_tf32
from xdeepfm_kernels.bench.workloads import WORKLOADS

MATMUL_OPS = {"addmm", "addmm_", "addmv", "baddbmm", "baddbmm_", "bmm", "mm", "mv"}


def test_kernels_follow_only_cudnn_tf32_flag():
    tensor = mock.Mock(dtype=torch.float32, is_cuda=True)
    assert get_dot_precision(tensor) == "tf32"
    with set_conv_tf32(False), enable_matmul_tf32():
        assert get_dot_precision(tensor) == "strict"


@pytest.mark.parametrize(("override", "expected"), [("0", "strict"), ("1", "tf32")])
def test_kernels_follow_nvidia_tf32_override(monkeypatch, override, expected):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert get_dot_precision(mock.Mock(dtype=torch.float32, is_cuda=True)) == expected
    with mock_cpu_tf32_support(), enable_matmul_tf32():
        assert tf32.upcast_for_matmul(torch.ones(1)).dtype == torch.float32, (
            "cuBLAS follows the variable itself"
        )


@pytest.mark.triton
@pytest.mark.parametrize("precision", ["tf32", "strict"])
def test_pool_first_gemms_use_kernel_precision(precision):
    trace = trace_training_step(WORKLOADS["bars-avazu"], precision)
    gemms = [launch for launch in trace.triton_launches if launch.kernel.__name__ in POOLED_GEMM_KERNEL_NAMES]
    assert [launch.arguments["PRECISION"] for launch in gemms] == [precision] * 3
    assert trace.aten_counts == {"mm": 3}, "only the head should use ATen"


class MatmulRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in MATMUL_OPS:
            self.dtypes.add(args[0].dtype)
            assert torch.backends.cuda.matmul.allow_tf32, "switching the flag would race with other threads"
        return op(*args, **(kwargs or {}))


@contextmanager
def mock_cpu_tf32_support():
    with (
        mock.patch.object(tf32, "_has_tf32", return_value=True),
        mock.patch.object(internals, "has_dispatch_mode", return_value=False),
    ):
        yield


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("rewrite", ["pool_first", "fold_head", "folded_tail"])
def test_aten_matmuls_respect_cudnn_tf32_flag(rewrite, allowed):
    torch.manual_seed(0)
    cin = CIN(5, (6, 4, 3), bias=True, split_half=True)
    x0, head = torch.randn(7, 5, 3, requires_grad=True), torch.randn(2, cin.output_dim, requires_grad=True)

    def run_step():
        score = cin.score(x0, head)
        return score, *torch.autograd.grad(score.sum(), [x0, head, *cin.parameters()])

    expected = run_step()
    with (
        use_backend("portable"),
        force_rewrites(**{rewrite: True}),
        mock_cpu_tf32_support(),
        set_conv_tf32(allowed),
        enable_matmul_tf32(),
        MatmulRecorder() as recorder,
    ):
        actual = run_step()
    assert recorder.dtypes == {torch.float32 if allowed else torch.float64}
    assert all(result.dtype == torch.float32 for result in actual)
    assert max(map(compute_relative_error, actual, expected)) < 1e-5


def test_export_works_with_tf32_disabled():
    cin, x0 = CIN(3, (4,)), torch.randn(2, 3, 4)
    with set_conv_tf32(False):
        assert not tf32.is_allowed()
        torch.testing.assert_close(torch.export.export(cin, (x0,)).module()(x0), cin(x0))
