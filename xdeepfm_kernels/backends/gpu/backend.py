"""`GpuBackend`: decides which tensors the kernels support, and self-tests them before first use."""

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...errors import is_out_of_memory
from ..interface import (
    Backend,
    CostModel,
    ForwardResult,
    Gradients,
    NeedsGrad,
    Stack,
    apply_head,
    is_capturing,
    warn_once,
)
from .runtime import buffers
from .runtime.spec import KernelSpec, build_kernel_spec

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MIN_CAPABILITY = (8, 0)  # the first with TF32 and bfloat16

# Estimated for an H100 in TF32: 1.6·10¹⁴ multiply-adds and 2.5·10¹² bytes per second, and 6 µs per launch.
_COST_MODEL = CostModel(
    product=40,
    move=250,
    weight=500,
    symmetrized_weight=400,
    pooled_term=30,
    pooled_product=500,
    layer_step=1e9,
    pool_step=2e9,
    folded_weight=500,
    tensor_op=1e9,
    row_block_size=128,
)


class SelfTestUnavailableError(RuntimeError):
    """The self-test could not run for one stack. The kernels may still work on the device."""


def _get_unsupported_gpu_reason(device: torch.device) -> str | None:
    if torch.version.hip:
        return "the Triton kernels need an NVIDIA GPU, and this PyTorch is built for ROCm"
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _MIN_CAPABILITY:
        return f"the GPU has compute capability {major}.{minor}; expected 8.0 or later"
    return None


def needs_self_test(device: torch.device) -> bool:
    """Other devices run Triton's interpreter, which is too slow for the self-test."""
    return device.type == "cuda"


class GpuBackend(Backend):
    """Runs the Triton kernels. `Backend` documents each method's arguments and shapes.

    CUDA tensors get `fallback.GpuOrPortableBackend` by default, which catches the errors below.

    Raises:
        SelfTestUnavailableError: if a stack's first call comes during CUDA graph capture, or the self-test
            runs out of memory.
        MismatchError: if the kernels fail the self-test.
        OverflowError: if a size reaches 2^31.
        Exception: whatever Triton raises when it cannot compile or launch.
    """

    name = "gpu"

    def __init__(self) -> None:
        # `NeedsGrad` is None for the forward pass.
        self._tested: set[tuple[KernelSpec, NeedsGrad | None]] = set()

    def get_unsupported_reason(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in _DTYPES:
            return "the Triton kernels take float32, bfloat16 and float16"
        if device.type not in ("cuda", "cpu"):
            return "the Triton kernels run on CUDA devices"
        if device.type == "cuda" and (reason := _get_unsupported_gpu_reason(device)):
            return reason
        try:
            import triton
        except ImportError as error:
            reason = f"Triton cannot be imported ({error}); install it with `pip install triton`"
            if device.type == "cuda":
                warn_once(f"xdeepfm_kernels runs the slower portable backend on this GPU: {reason}")
            return reason
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            return "the Triton kernels run on a CPU only under TRITON_INTERPRET=1"
        return None

    def get_cost_model(self, device: torch.device, dtype: torch.dtype) -> CostModel:
        return _COST_MODEL

    def allocate_saved(self, stack: Stack) -> list[Tensor]:
        return buffers.allocate_saved(stack)

    def forward(self, stack: Stack, save_for_backward: bool) -> ForwardResult:
        return self._passes.run_forward(self._get_tested_spec(stack, None), stack, save_for_backward)

    def backward(
        self,
        stack: Stack,
        saved: Sequence[Tensor],
        grad_pooled: Tensor,
        grad_hidden: Tensor | None,
        needs_grad: NeedsGrad,
    ) -> Gradients:
        # With tuples, so that it can be a cache key.
        needs_grad = NeedsGrad(
            needs_grad.x, needs_grad.x0, tuple(needs_grad.weights), tuple(needs_grad.biases)
        )
        spec = self._get_tested_spec(stack, needs_grad)
        return self._passes.run_backward(spec, stack, saved, grad_pooled, grad_hidden, needs_grad)

    def prepack(self, stack: Stack) -> Callable[[Tensor, Tensor | None], Tensor]:
        steps, _, _, weights, biases = stack
        packed_by_spec: dict[KernelSpec, Tensor] = {}  # the precision can change between calls

        def run_frozen(x0: Tensor, head: Tensor | None) -> Tensor:
            call = Stack(steps, None, x0, weights, biases)
            spec = self._get_tested_spec(call, None)
            pooled_output, packed = self._passes.run_frozen(spec, call, packed_by_spec.get(spec))
            if spec not in packed_by_spec:
                if spec.device.type == "cuda":  # the next call may use another stream
                    torch.cuda.current_stream(spec.device).synchronize()
                packed_by_spec[spec] = packed
            return apply_head(pooled_output, head)

        return run_frozen

    @cached_property
    def _passes(self) -> Any:
        """Imported on first use, because it imports Triton."""
        return import_module(".runtime.passes", __package__)

    def _get_tested_spec(self, stack: Stack, needs_grad: NeedsGrad | None) -> KernelSpec:
        spec = build_kernel_spec(stack)
        if (spec, needs_grad) not in self._tested:
            if needs_self_test(spec.device):
                _run_self_test(spec, needs_grad)
            self._tested.add((spec, needs_grad))
        return spec


def _run_self_test(spec: KernelSpec, needs_grad: NeedsGrad | None) -> None:
    from . import self_test

    if is_capturing(spec.device):
        raise SelfTestUnavailableError(
            "the kernels' self-test cannot run during CUDA graph capture; run one step before the capture"
        )
    try:
        self_test.check_kernels(spec, needs_grad)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise SelfTestUnavailableError(
                f"the kernels' self-test ran out of memory on {spec.device}"
            ) from error
        raise
