"""Limits on a training step's launches and multiply-adds. Loop limits are in `test_gpu_compiled.py`."""

from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from counts import AtenLaunchCounter, compute_padding_ratio, trace_training_step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xdeepfm_kernels import XDeepFM, internals
from xdeepfm_kernels.backends.interface import FOLDED_TAIL, LAYER, POOL_FIRST
from xdeepfm_kernels.bench.workloads import CORE_WORKLOADS, WORKLOADS, Workload

pytestmark = pytest.mark.triton

RELU_WORKLOADS = [workload for workload in WORKLOADS.values() if workload.activation == "relu"]
RELU_WORKLOADS += [
    Workload("deep", 512, 20, 8, (32,) * 6, "relu"),
    Workload("one-sample", 1, 39, 10, (200, 200), "relu"),
]
LINEAR_WORKLOADS = [workload for workload in WORKLOADS.values() if workload.activation == "none"]
OPTIONS_BY_PRECISION = {"tf32": {}, "strict": {}, "bfloat16": {}, "float16": {"autocast": True}}

get_cached_trace = cache(trace_training_step)


def parametrize_workloads(workloads):
    return pytest.mark.parametrize("workload", workloads, ids=lambda workload: workload.name)


@parametrize_workloads(RELU_WORKLOADS)
@pytest.mark.parametrize("precision", OPTIONS_BY_PRECISION)
def test_relu_stack_launch_count_is_bounded(workload, precision):
    trace = get_cached_trace(workload, precision, **OPTIONS_BY_PRECISION[precision])
    assert len(trace.triton_launches) == 3 * len(workload.layers) + 4
    assert 3 <= trace.aten_counts.total() <= 12, trace.aten_counts  # the head takes three


@parametrize_workloads(LINEAR_WORKLOADS)
@pytest.mark.parametrize("precision", OPTIONS_BY_PRECISION)
def test_linear_stack_launch_count_is_bounded(workload, precision):
    assert get_cached_trace(workload, precision, **OPTIONS_BY_PRECISION[precision]).launch_count <= 30
    assert (
        get_cached_trace(
            workload, precision, through_score=True, **OPTIONS_BY_PRECISION[precision]
        ).launch_count
        <= 40
    )


@parametrize_workloads([WORKLOADS[name] for name in CORE_WORKLOADS])
@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_padding_adds_at_most_20_percent_to_multiply_adds(workload, precision):
    assert 1 <= compute_padding_ratio(workload, get_cached_trace(workload, precision)) <= 1.2


def test_planner_rewrites_only_when_savings_exceed_launch_cost():
    def get_step_kinds(workload, **options):
        return [step.kind for step in get_cached_trace(workload, "tf32", **options).steps]

    large, small = WORKLOADS["paper-criteo"], replace(WORKLOADS["paper-criteo"], batch=64)
    assert get_step_kinds(large) == [LAYER, LAYER, POOL_FIRST]
    assert get_step_kinds(large, through_score=True) == [LAYER, FOLDED_TAIL]
    assert get_step_kinds(small, through_score=True) == [LAYER] * 3


def test_aten_launch_counter_skips_views_and_allocations():
    tensor = torch.ones(3, 4)
    with AtenLaunchCounter() as counter:
        torch.nn.functional.pad(tensor.t()[1:].contiguous() + 1, (0, 1)).new_empty(5).view(5, 1)
    assert counter.counts == {"clone": 1, "add": 1, "constant_pad_nd": 2}


class CpuTensorRecorder(TorchDispatchMode):
    """Records the ops that receive a CPU tensor other than a scalar."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            self.ops.append(op)
        return op(*args, **(kwargs or {}))


def count_host_copies(run_step):
    """`run_step` uses the meta device, where reading a value on the host is an error."""
    run_step()
    list_indices, get_item = [], torch.Tensor.__getitem__

    def record_list_indices(tensor, index):
        list_indices.extend(
            item
            for item in (index if isinstance(index, tuple) else [index])
            if isinstance(item, list | tuple)
        )
        return get_item(tensor, index)

    with (
        mock.patch.object(internals, "has_dispatch_mode", return_value=False),
        mock.patch.object(torch.Tensor, "__getitem__", record_list_indices),
        mock.patch.object(torch, "tensor", wraps=torch.tensor) as tensor_constructor,
        CpuTensorRecorder() as mode,
    ):
        run_step()
    return len(mode.ops) + len(list_indices) + tensor_constructor.call_count


@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_model_step_has_no_host_copy_or_synchronization(ragged):
    with torch.device("meta"):
        model = XDeepFM(
            [9, 5, 7], 4, (4, 4), (8,), fm=True, cin_fields=[0, 2], deep_fields=[1], mean_fields=[2]
        )
        bag_ids = torch.zeros(6, 3, dtype=torch.long)
        inputs = (
            (torch.zeros(20, dtype=torch.long), torch.ones(20), bag_ids)
            if ragged
            else (bag_ids, torch.ones(6, 3))
        )
    assert count_host_copies(lambda: model(*inputs).sum().backward()) == 0


def test_host_copy_counter_detects_python_lists():
    tensor = torch.ones(3, 4, device="meta")
    assert count_host_copies(lambda: tensor[:, [0, 2]]) > 0
    assert count_host_copies(lambda: torch.tensor([0, 2], device="meta")) > 0
