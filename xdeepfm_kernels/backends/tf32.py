"""The cuDNN convolution flag decides whether a CIN may multiply float32 in TF32, as in an unfused layer."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from .. import internals


def is_disabled_by_environment() -> bool:
    """cuDNN and cuBLAS then use no TF32, whatever PyTorch's flags say."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def is_allowed() -> bool:
    """`cudnn.allow_tf32` sets this too, but cannot be read once a program has used the newer switches."""
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return precision == "tf32" and not is_disabled_by_environment()


@internals.constant_when_compiled
def _is_matmul_tf32_disallowed() -> bool:
    matmul_uses_tf32 = (
        torch.backends.cuda.matmul.fp32_precision == "tf32" and not is_disabled_by_environment()
    )
    return matmul_uses_tf32 and not is_allowed()


def _has_tf32(tensor: Tensor) -> bool:
    return tensor.is_cuda


def upcast_for_matmul(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64 if a matmul would use TF32 although the convolution flag forbids it.

    PyTorch's matmul flag is process-wide, so switching it would race with other threads.
    """
    if _has_tf32(tensor) and tensor.dtype == torch.float32 and _is_matmul_tf32_disallowed():
        return tensor.double()
    return tensor


def run_matmul(multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    """Return `multiply(left, right)`. Both passes use TF32 only if the convolution flag allows it."""
    upcast = upcast_for_matmul(left)
    return multiply(left, right) if upcast is left else multiply(upcast, right.double()).float()
