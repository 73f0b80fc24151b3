"""Precisions, the unfused baseline layer, two error metrics, and the tolerance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d

# Has the signature of `reference.cin_layer`.
LayerFunction = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_BASELINE_ERROR_FACTOR = 3
_EPSILON_COUNT = 4


class Precision(NamedTuple):
    """The numeric format of a computation: a dtype, optionally under autocast or in TF32."""

    dtype: torch.dtype = torch.float32
    autocast: bool = False  # the tensors are float32, and autocast computes in `dtype`
    tf32: bool = False  # float32 products use TF32

    @property
    def storage_dtype(self) -> torch.dtype:
        """The dtype of the inputs and parameters."""
        return torch.float32 if self.autocast else self.dtype

    @property
    def rounding_dtype(self) -> torch.dtype:
        """The dtype with this precision's machine epsilon. TF32 has the mantissa of float16."""
        return torch.float16 if self.tf32 else self.dtype

    def __str__(self) -> str:
        name = "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")
        return f"{name} autocast" if self.autocast else name


@contextmanager
def set_conv_tf32(allow_tf32: bool) -> Iterator[None]:
    """Temporarily set `torch.backends.cudnn.allow_tf32`, which `conv1d` and the GPU kernels follow."""
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, allow_tf32
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous


def unfused_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `cin_layer` as other libraries do: the full outer product, then a convolution of width 1.

    `x` is [B,P,D], `x0` [B,m,D], `weight` [H,P,m] and `bias` [H]. Returns [B,H,D].
    """
    product = torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2)
    return conv1d(product, weight.flatten(1)[:, :, None], bias)


def tf32_unfused_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `unfused_layer` in emulated TF32. cuDNN ignores `allow_tf32` for some shapes."""
    product = torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2)
    out = conv1d(_round_to_tf32(product), _round_to_tf32(weight.flatten(1)[:, :, None]))
    if out.requires_grad:
        out.register_hook(_round_to_tf32)
    return out if bias is None else out + bias[:, None]


def _round_to_tf32(tensor: Tensor) -> Tensor:
    """Round to 10 bits of mantissa, with a straight-through gradient."""
    rounded = ((tensor.detach().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return tensor + (rounded - tensor.detach())


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual - expected‖ / ‖expected‖, computed in float64. NaN if `actual` contains a NaN."""
    expected = expected.detach().double()
    difference = (actual.detach().to(expected) - expected).norm()
    return 0.0 if difference == 0 else (difference / expected.norm()).item()


def compute_max_sample_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any sample, where dimension 0 indexes samples.

    A sample whose norm is below the root mean square of all norms is divided by that value instead.
    """
    expected = expected.detach().double().reshape(len(expected), -1)
    differences = (actual.detach().to(expected).reshape(expected.shape) - expected).norm(dim=1)
    norms = expected.norm(dim=1)
    errors = differences / norms.clamp(min=norms.square().mean().sqrt())
    return errors.where(differences != 0, 0).max().item()


def compute_tolerance(baseline_error: float, dtype: torch.dtype) -> float:
    """Return the largest acceptable relative error, given the unfused layer's error in `dtype`.

    Compare as `error <= tolerance`, so that a NaN fails.
    """
    return _BASELINE_ERROR_FACTOR * baseline_error + _EPSILON_COUNT * torch.finfo(dtype).eps
