"""The Triton backend, for NVIDIA GPUs from Ampere on. Triton is imported on first use.

Imports run from `fallback` to `backend`, `self_test`, `runtime` (host code) and `kernels` (device code).
"""

from .backend import GpuBackend

__all__ = ["GpuBackend"]
