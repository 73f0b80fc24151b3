"""Counts the launches, multiply-adds and workspace of a training step, without running a kernel."""

from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from launches import DTYPES, mock_device, record_launches
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from xdeepfm_kernels import internals, use_backend
from xdeepfm_kernels.backends.gpu.kernels.layout import BLOCK_M, BLOCK_PAIRS
from xdeepfm_kernels.backends.gpu.runtime.buffers import ARENA_BUFFERS
from xdeepfm_kernels.backends.gpu.runtime.device import H100
from xdeepfm_kernels.backends.interface import POOL_FIRST
from xdeepfm_kernels.backends.rounding import round_up

_OPS_WITHOUT_LAUNCH = {"_unsafe_view", "empty", "empty_like", "new_empty", "split", "split_with_sizes"}
_OPS_WITH_FILL_LAUNCH = {"eye", "select_backward", "slice_backward"}


class AtenLaunchCounter(TorchDispatchMode):
    """Counts the kernels that ATen ops would launch, including the ops inside this package's custom ops."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self._eager_path_patch = mock.patch.object(internals, "has_dispatch_mode", return_value=False)

    def __enter__(self):
        self._eager_path_patch.start()
        return super().__enter__()

    def __exit__(self, *exception_info):
        self._eager_path_patch.stop()
        return super().__exit__(*exception_info)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if not op.is_view and name not in _OPS_WITHOUT_LAUNCH and result.numel():
            is_padding = name == "constant_pad_nd" and max(args[1]) > 0
            self.counts[name] += 2 if name in _OPS_WITH_FILL_LAUNCH or is_padding else 1
        return result


class TrainingTrace(NamedTuple):
    triton_launches: list
    aten_counts: Counter
    steps: tuple  # of the plan
    workspace_bytes: int  # the peak of one pass, excluding the caller's tensors

    @property
    def launch_count(self):
        return len(self.triton_launches) + self.aten_counts.total()


def trace_training_step(workload, precision, gpu=H100, through_score=False, autocast=False):
    from xdeepfm_kernels.backends.gpu.runtime import passes

    dtype = torch.float32 if autocast else DTYPES[precision]
    cin = workload.build_cin().to(dtype)
    x0 = torch.zeros(workload.batch, workload.fields, workload.dim, dtype=dtype, requires_grad=True)
    head = x0.new_zeros(1, cin.output_dim).requires_grad_()
    grad_score = torch.zeros(workload.batch, 1, dtype=DTYPES[precision])
    with (
        mock_device(gpu, precision),
        record_launches() as records,
        use_backend("gpu"),
        mock.patch.object(passes, "run_forward", wraps=passes.run_forward) as run_forward,
        AtenLaunchCounter() as counter,
    ):
        with torch.autocast("cpu", DTYPES[precision] if autocast else None, enabled=autocast):
            score = cin.score(x0, head) if through_score else linear(cin(x0), head)
        torch.autograd.grad(score, [x0, head, *cin.parameters()], grad_score)
    workspace_bytes = max(
        sum(tensors[buffer].nbytes for buffer in ARENA_BUFFERS if tensors[buffer] is not None)
        for _, tensors in records
    )
    steps = run_forward.call_args.args[0].steps
    return TrainingTrace([launch for launch, _ in records], counter.counts, steps, workspace_bytes)


def count_multiply_adds(launch):
    """Return the multiply-adds that `launch` runs on tensor cores, including padding."""
    name, (grid_size, split_k, _), arguments = launch.kernel.__name__, launch.grid, launch.arguments
    block_n = arguments.get("BLOCK_N")
    if name == "cin_forward_kernel":
        return grid_size * BLOCK_M * block_n * arguments["iteration_count"] * arguments["BLOCK_K"]
    if name == "cin_input_grad_kernel":
        padded_channels = round_up(arguments["H"], block_n)
        zero_dot_count = arguments["LHS_IN_REGISTERS"] * split_k * padded_channels // block_n
        return (
            grid_size
            * BLOCK_M
            * (padded_channels * arguments["tiling"].pair_count + zero_dot_count * 16 * 16)
        )
    if name == "cin_weight_grad_kernel":
        return grid_size * BLOCK_PAIRS * block_n * arguments["row_tile_count"] * BLOCK_M
    if name == "cin_pooled_gemm_kernel":
        return grid_size * BLOCK_M * block_n * round_up(arguments["K"], arguments["BLOCK_K"])
    if name == "cin_pooled_weight_grad_kernel":
        return grid_size * BLOCK_M * block_n * arguments["sample_tile_count"] * BLOCK_M
    return 0


def compute_padding_ratio(workload, trace):
    """Return the multiply-adds of all three GEMMs over those that the plan requires.

    A symmetric step requires only the pairs with i <= j.
    """
    required = sum(
        workload.batch
        * (1 if step.kind == POOL_FIRST else workload.dim)
        * step.count_pairs(workload.fields)
        * step.out_channels
        for step in trace.steps
    )
    return sum(map(count_multiply_adds, trace.triton_launches)) / (3 * required)
