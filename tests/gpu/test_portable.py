"""The portable backend on GPUs that the kernels do not support, such as a T4, AMD's and Apple's."""

from unittest import mock

import pytest
import torch
from contract import poison_buffers
from counts import AtenLaunchCounter
from plan_overrides import force_rewrites
from torch.utils._python_dispatch import TorchDispatchMode

from xdeepfm_kernels import CIN, available_backends, use_backend
from xdeepfm_kernels.backends import chunked, select_backend
from xdeepfm_kernels.backends.interface import POOL_FIRST, Stack
from xdeepfm_kernels.backends.portable import PortableBackend
from xdeepfm_kernels.bench.workloads import WORKLOADS
from xdeepfm_kernels.ops.arguments import flatten, unflatten_needs_grad
from xdeepfm_kernels.ops.plan import ProblemShape, build_layer_steps, make_plan


def run_forward_backward(backend, stack):
    pooled_output, _, saved = backend.forward(stack, save_for_backward=True)
    needs_grad = unflatten_needs_grad([tensor is not None for tensor in flatten(stack)])
    return pooled_output, *[
        tensor
        for tensor in flatten(backend.backward(stack, saved, pooled_output, None, needs_grad))
        if tensor is not None
    ]


def count_gpu_launches(workload):
    """The meta device is not a CPU, so it gets a GPU's chunk size and cost model."""
    backend, device, relu = PortableBackend(), torch.device("meta"), workload.activation == "relu"
    layers = build_layer_steps(workload.fields, workload.layers, relu, workload.split)
    sizes = ProblemShape(workload.batch, workload.fields, workload.dim)
    steps = make_plan(layers, True, sizes, backend.get_cost_model(device, torch.float32)).steps
    weights = [
        torch.empty(step.out_channels, step.in_channels * workload.fields, device=device) for step in steps
    ]
    biases = [torch.empty(step.out_channels, device=device) if relu else None for step in steps]
    with AtenLaunchCounter() as counter:
        run_forward_backward(
            backend, Stack(steps, None, torch.empty(sizes[:3], device=device), weights, biases)
        )
    return counter.counts.total()


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_portable_launch_count_is_bounded_by_layers_and_work(workload):
    assert count_gpu_launches(workload) <= 32 * len(workload.layers) + workload.product_count / 2**22


class EmulateMpsAddmm(TorchDispatchMode):
    """On MPS, a matmul with beta=0 still reads its `input` argument (pytorch/pytorch#187521)."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (kwargs or {}).get("beta") == 0:
            args, kwargs = (args[0].mul_(0), *args[1:]), kwargs | {"beta": 1}
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("pool_first", [False, True])
def test_portable_matmuls_do_not_read_uninitialized_memory(pool_first):
    torch.manual_seed(0)
    cin, x0 = CIN(17, (8, 8)), torch.randn(300, 17, 4, requires_grad=True)
    with (
        use_backend("portable"),
        force_rewrites(symmetric=True, pool_first=pool_first),
        mock.patch.object(chunked, "_CPU_CHUNK_ELEMENTS", 1 << 14),
        mock.patch("xdeepfm_kernels.internals.has_dispatch_mode", return_value=False),
        poison_buffers(),
        EmulateMpsAddmm(),
    ):
        features = cin(x0)
        gradients = torch.autograd.grad(features.sum(), [x0, *cin.parameters()])
    assert all(tensor.isfinite().all() for tensor in (features, *gradients))


@pytest.mark.parametrize("backend", available_backends())
def test_backend_ignores_autocast(backend):
    """As when `backward()` is called inside the autocast block, or a float32 layer runs in it."""
    torch.manual_seed(0)
    first, last = build_layer_steps(9, (6, 5))
    steps = first._replace(symmetric=True), last._replace(kind=POOL_FIRST)
    stack = Stack(steps, None, torch.randn(7, 9, 4), [torch.randn(6, 81), torch.randn(5, 54)], [None, None])
    selected = select_backend(backend, torch.device("cpu"), torch.float32)
    expected = run_forward_backward(selected, stack)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, run_forward_backward(selected, stack), expected))
