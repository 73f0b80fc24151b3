"""Which backend serves a tensor, and how to force one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import internals
from .cpu import INSTRUCTION_SETS, CpuBackend
from .interface import Backend
from .interface import is_capturing as is_capturing
from .portable import PortableBackend

AUTO = "auto"

NAMES = ("cpu", *(f"cpu:{name}" for name in INSTRUCTION_SETS), "gpu", "portable")
_GPU_OR_PORTABLE = "gpu-or-portable"
_KERNELS_BY_DEVICE = {"cpu": "cpu", "cuda": _GPU_OR_PORTABLE}


class _Request(threading.local):
    def __init__(self) -> None:
        self.name = AUTO


_request = _Request()


def get_requested_name() -> str:
    """The backend that this thread has forced, or `AUTO`. Ops take it as an argument, since their
    backward pass may run on another thread or after the `with` block."""
    return _request.name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a backend for the calls that this thread makes in the block, and for their backward passes.

    Args:
        name: "auto", "cpu", "gpu", "portable", or another name from `available_backends`.

    Raises:
        ValueError: `name` is unknown. A call that the backend does not support raises RuntimeError.
    """
    if name != AUTO and name not in NAMES:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join((AUTO, *NAMES))}")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


@cache
def _load(name: str) -> Backend:
    if name == "portable":
        return PortableBackend()
    if name == "gpu":
        from .gpu import GpuBackend

        return GpuBackend()
    if name == _GPU_OR_PORTABLE:
        from .gpu.fallback import GpuOrPortableBackend

        return GpuOrPortableBackend()
    return CpuBackend(name.partition(":")[2] or None)


@internals.constant_when_compiled
def resolve_name(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Replace `AUTO` with the name of the backend that it selects in this process."""
    if name != AUTO:
        return name
    name = _KERNELS_BY_DEVICE.get(device.type, "portable")
    return name if _load(name).get_unsupported_reason(device, dtype) is None else "portable"


@cache
def select_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the backend for `name`. Raises RuntimeError if it does not support `device` and `dtype`."""
    backend = _load(resolve_name(name, device, dtype))
    if reason := backend.get_unsupported_reason(device, dtype):
        raise RuntimeError(f"backend {name!r} cannot run {dtype} on {device}: {reason}")
    return backend


@internals.constant_when_compiled
def get_cost_coefficients(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    """The `CostModel` of the backend that serves a request."""
    return tuple(select_backend(name, device, dtype).get_cost_model(device, dtype))


def backend_for(tensor: Tensor) -> str:
    """Return the backend that would run on `tensor` now: "cpu" (C++), "gpu" (Triton) or "portable".

    Raises:
        RuntimeError: The backend that `use_backend` forces does not support the tensor's device or dtype.
    """
    return select_backend(get_requested_name(), tensor.device, tensor.dtype).get_active_name(tensor.device)


def available_backends(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> list[str]:
    """Return the name of every backend that `use_backend` can force, fastest first.

    Args:
        device: The device of the inputs.
        dtype: Their dtype.
    """
    device = torch.device(device)
    kernels = {"cpu": [f"cpu:{name}" for name in INSTRUCTION_SETS], "cuda": ["gpu"]}.get(device.type, [])
    return [
        name for name in (*kernels, "portable") if _load(name).get_unsupported_reason(device, dtype) is None
    ]
