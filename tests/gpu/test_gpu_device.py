"""Tests that need a real GPU: streams, CUDA graphs, races and large tensors."""

import pytest
import torch
from contract import LayerCase
from launches import DTYPES
from test_gpu_accuracy import assert_accurate, parametrize_precision, run_forward_backward, use_kernels

from xdeepfm_kernels import CIN, XDeepFM, backend_for, cin_layer, use_backend
from xdeepfm_kernels.accuracy import compute_relative_error
from xdeepfm_kernels.bench.workloads import WORKLOADS

pytestmark = pytest.mark.gpu

RACE_ROW_COUNT = 131_072  # Hopper's register race has been reported only from 65,536 rows


def build_training_step(batch=512, dtype=torch.float32, widths=(64, 32), relu=True, device="cuda"):
    """Return the input, and a function that returns the score and every gradient."""
    torch.manual_seed(0)
    cin = CIN(26, widths, bias=True, activation="relu" if relu else None, split_half=relu).to(device, dtype)
    x0 = torch.randn(batch, 26, 16, device=device, dtype=dtype, requires_grad=True)
    head, grad_output = (
        x0.new_empty(1, cin.output_dim).normal_(std=0.1),
        x0.new_empty(batch, 1).normal_(std=0.1),
    )

    def run_step():
        score = cin.score(x0, head)
        return score.detach(), *torch.autograd.grad(score, [x0, *cin.parameters()], grad_output)

    return x0.detach(), run_step


def assert_bitwise_equal(actual, expected):
    assert [torch.equal(*pair) for pair in zip(actual, expected, strict=True)] == [True] * len(expected)


def test_cuda_tensor_selects_gpu_backend():
    x0, run_step = build_training_step()
    run_step()
    assert backend_for(x0) == "gpu", "the kernels failed their self-test"


def test_model_step_does_not_synchronize():
    model = XDeepFM([9, 5, 7], 4, (4, 4), (8,), fm=True, cin_fields=[0, 2], mean_fields=[2]).cuda()
    ids, values = torch.ones(6, 3, dtype=torch.long, device="cuda"), torch.ones(6, 3, device="cuda")
    model(ids, values).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(ids, values).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@parametrize_precision
@pytest.mark.parametrize("name", ["paper-criteo", "wide"])
def test_self_test_passes_on_large_model(precision, name):
    workload, dtype = WORKLOADS[name], DTYPES[precision]
    cin = workload.build_cin().to("cuda", dtype)
    x0 = torch.randn(workload.batch, workload.fields, workload.dim, device="cuda", dtype=dtype)
    with use_kernels("cuda", precision):  # forces the kernels, so that a mismatch raises
        features = cin(x0.requires_grad_())
        assert torch.autograd.grad(features.float().mean(), x0)[0].isfinite().all()


@parametrize_precision
@pytest.mark.parametrize("H", [16, 32, 64, 200])
@pytest.mark.parametrize("P", [0, 33], ids=["symmetric", "dense"])
def test_kernels_are_accurate_on_many_rows(precision, H, P):
    assert_accurate("cuda", precision, LayerCase(RACE_ROW_COUNT // 16, P, 26, 16, H))


@parametrize_precision
@pytest.mark.parametrize("widths", [(256, 64), (32, 16)])
@pytest.mark.parametrize("rows", [RACE_ROW_COUNT, 2048], ids=["no_split_k", "split_k"])
def test_repeated_steps_are_bitwise_equal(precision, widths, rows):
    _, run_step = build_training_step(rows // 16, DTYPES[precision], widths)
    with use_kernels("cuda", precision):
        first = run_step()
        for _ in range(50):
            assert_bitwise_equal(run_step(), first)


def test_kernels_run_on_current_stream():
    x0, run_step = build_training_step()
    expected, values, stream = run_step(), x0.clone(), torch.cuda.Stream()
    x0.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A kernel on any other stream would run during this wait, and read zeros.
        torch.cuda._sleep(500_000_000)
        x0.copy_(values)
        actual = run_step()
    stream.synchronize()
    assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize("relu", [False, True], ids=["folded", "relu"])
def test_cuda_graph_captures_training_step(relu):
    x0, run_step = build_training_step(4096, widths=(64, 32) if relu else (200, 200, 200), relu=relu)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with use_backend("gpu"), torch.cuda.stream(stream):
        run_step()  # compiles and self-tests the kernels
    with use_backend("gpu"), torch.cuda.graph(graph, stream=stream):
        actual = run_step()
    for _ in range(2):
        x0.normal_()
        graph.replay()
        # cuBLAS, which applies the head, is bitwise reproducible only on the same stream.
        assert all(compute_relative_error(*pair) < 1e-3 for pair in zip(actual, run_step(), strict=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_non_current_device():
    _, run_step = build_training_step(device="cuda:1")
    actual = run_step()
    with torch.cuda.device(1):
        assert_bitwise_equal(actual, run_step())


def test_kernels_support_tensors_beyond_int32_elements():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GB of free memory")
    B, tail_size = 2**31 // (128 * 16) + 4096, 4096
    shapes = [(B, 128, 16), (B, 3, 16), (128, 128, 3)]
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    grad_output = inputs[0].new_zeros(B, 128, 16)
    grad_output[-tail_size:].normal_()
    *by_sample, grad_weight = run_forward_backward(cin_layer, inputs, grad_output)
    expected = run_forward_backward(
        cin_layer, [inputs[0][-tail_size:], inputs[1][-tail_size:], inputs[2]], grad_output[-tail_size:]
    )
    for actual, expected_result in zip(
        [*(result[-tail_size:] for result in by_sample), grad_weight], expected, strict=True
    ):
        assert compute_relative_error(actual, expected_result) <= torch.finfo(torch.bfloat16).eps
