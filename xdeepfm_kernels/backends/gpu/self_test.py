"""Compares the kernels with the portable backend, before the first call with each `KernelSpec`.

The kernels run a small batch, which takes the split-K path, and then enough copies of it to expose races.
The portable backend runs only the small batch.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ...accuracy.metrics import compute_max_sample_error, compute_relative_error
from ..interface import NeedsGrad, Stack, Step
from ..portable import PortableBackend
from ..rounding import ceil_div
from .runtime import passes
from .runtime.spec import KernelSpec

_MIN_ROW_COUNT = 65_536  # the race on Hopper has been reported only from this many rows
_BATCH_SIZE, _DIM = 61, 5  # odd, so that no two row tiles are identical
_GRAD_SCALE = 2**-6  # keeps a float16 sum over all rows in range
# One layer's relative error is about eps / 3. In float32, the error of long reductions dominates.
_TOLERANCE_IN_EPS, _MIN_TOLERANCE = 4, 1e-4
_SEED_COUNT = 3


class MismatchError(Exception):
    """The kernels' results are inaccurate or not deterministic."""


def check_kernels(spec: KernelSpec, needs_grad: NeedsGrad | None) -> None:
    """Test the forward pass, and the backward pass unless `needs_grad` is None.

    Raises:
        MismatchError: if a result exceeds the tolerance for every seed, or differs between two runs.
    """
    # Near a ReLU boundary, correct gradients can differ. So one case has no ReLU, and in the other each
    # channel has one nonzero weight and a zero bias, so that rounding cannot change its sign.
    linear_spec = spec._replace(steps=tuple(step._replace(relu=False) for step in spec.steps))
    for case_spec in dict.fromkeys([linear_spec, spec]):
        # A result with few elements can suffer cancellation by chance, but not for every seed.
        for seed in range(_SEED_COUNT):
            mismatch = _RandomCase(case_spec, needs_grad, seed).find_mismatch()
            if mismatch is None:
                break
        else:
            raise MismatchError(mismatch)


class _RandomCase:
    """Random inputs, parameters and output gradients for `spec`, from a private generator."""

    def __init__(self, spec: KernelSpec, needs_grad: NeedsGrad | None, seed: int) -> None:
        self.spec, self.needs_grad, steps = spec, needs_grad, spec.steps
        self.generator = torch.Generator(spec.device).manual_seed(seed)
        self.has_relu = any(step.relu for step in steps)
        self.x0 = self._sample_tensor((_BATCH_SIZE, spec.m, _DIM), spec.dtype)
        x_shape = _BATCH_SIZE, steps[0].in_channels, _DIM
        self.x = self._sample_tensor(x_shape, spec.dtype) if spec.has_x else None
        self.weights = [
            self._sample_weight(step, dtype) for step, dtype in zip(steps, spec.weight_dtypes, strict=True)
        ]
        bias_scale = 0 if self.has_relu else 0.5
        self.biases = [
            None if dtype is None else self._sample_tensor((step.out_channels,), dtype, bias_scale)
            for step, dtype in zip(steps, spec.bias_dtypes, strict=True)
        ]
        pooled_shape = _BATCH_SIZE, sum(step.pooled_channels for step in steps)
        hidden_shape = _BATCH_SIZE, steps[-1].hidden_channels, _DIM
        self.grad_pooled = self._sample_tensor(pooled_shape, torch.float32, _GRAD_SCALE)
        self.grad_hidden = self._sample_tensor(hidden_shape, spec.dtype, _GRAD_SCALE)

    def find_mismatch(self) -> str | None:
        """Describe the first result that exceeds the tolerance, if any."""
        eps = torch.finfo(torch.float16 if self.spec.precision == "tf32" else self.spec.dtype).eps
        tolerance = max(_TOLERANCE_IN_EPS * eps, _MIN_TOLERANCE) * math.sqrt(len(self.spec.steps))
        expected = self._compute_results(1, use_kernels=False)
        for copy_count in (1, ceil_div(_MIN_ROW_COUNT, _BATCH_SIZE * _DIM)):
            actual = self._compute_results(copy_count)
            if not all(map(_is_bitwise_equal, actual.values(), self._compute_results(copy_count).values())):
                raise MismatchError("two runs on the same inputs gave different results")
            for name, tensor in actual.items():
                if name.startswith(("grad_weight", "grad_bias")):  # these are summed over the batch
                    error = compute_relative_error(tensor, expected[name].double() * copy_count)
                else:
                    error = compute_max_sample_error(tensor, _repeat_batch(expected[name], copy_count))
                if not error <= tolerance:
                    return (
                        f"{name} differs from the portable backend's by {error:.1e}; "
                        f"the tolerance is {tolerance:.1e}"
                    )
        return None

    def _sample_tensor(self, shape: tuple[int, ...], dtype: torch.dtype, scale: float = 1) -> Tensor:
        """Return values of random sign, with magnitudes from 0.5 to 1.5 times `scale`."""
        values = torch.empty(shape, dtype=torch.float32, device=self.spec.device)
        values.uniform_(-1, 1, generator=self.generator)
        return values.add_(values.sign(), alpha=0.5).mul_(scale).to(dtype)

    def _sample_weight(self, step: Step, dtype: torch.dtype) -> Tensor:
        pair_count = math.prod(step.get_factor_sizes(self.spec.m))
        if not self.has_relu:
            return self._sample_tensor((step.out_channels, pair_count), dtype, pair_count**-0.5)
        values = self._sample_tensor((step.out_channels, 1), dtype)
        indices = torch.randint(pair_count, values.shape, generator=self.generator, device=values.device)
        return values.new_zeros(step.out_channels, pair_count).scatter_(1, indices, values)

    def _compute_results(self, copy_count: int, use_kernels: bool = True) -> dict[str, Tensor]:
        """Run `copy_count` copies of the batch on the kernels, or else on the portable backend in float32."""
        portable, needs_grad = PortableBackend(), self.needs_grad
        run_forward = partial(passes.run_forward, self.spec) if use_kernels else portable.forward
        run_backward = partial(passes.run_backward, self.spec) if use_kernels else portable.backward
        dtype = self.spec.dtype if use_kernels else torch.float32
        x0 = _repeat_batch(self.x0, copy_count).to(dtype)
        x = None if self.x is None else _repeat_batch(self.x, copy_count).to(dtype)
        stack = Stack(self.spec.steps, x, x0, self.weights, self.biases)
        pooled_output, hidden_output, saved = run_forward(stack, needs_grad is not None)
        results = {"pooled_output": pooled_output, "hidden_output": hidden_output}
        if needs_grad is not None:
            grad_pooled = _repeat_batch(self.grad_pooled, copy_count)
            grad_hidden = (
                None if hidden_output is None else _repeat_batch(self.grad_hidden, copy_count).to(dtype)
            )
            gradients = run_backward(stack, saved, grad_pooled, grad_hidden, needs_grad)
            results |= {"grad_x": gradients.x, "grad_x0": gradients.x0}
            results |= {f"grad_weight[{k}]": gradient for k, gradient in enumerate(gradients.weights)}
            results |= {f"grad_bias[{k}]": gradient for k, gradient in enumerate(gradients.biases)}
        return {name: tensor for name, tensor in results.items() if tensor is not None and tensor.numel()}


def _repeat_batch(batch: Tensor, copy_count: int) -> Tensor:
    return batch.repeat(copy_count, *[1] * (batch.dim() - 1))


def _is_bitwise_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
