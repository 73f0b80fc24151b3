"""Converts tensors and PyTorch's thread pool to the fields of the structs in `native.STRUCT_FIELDS`."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from ... import internals
from ..interface import Stack, warn_once
from .native import DTYPE_CODES, pack_batch


@cache
def _find_parallel_for() -> int:
    """Return the address of PyTorch's `torch_parallel_for`, or 0 if it cannot be found."""
    try:
        return ctypes.cast(ctypes.CDLL(internals.CPU_LIBRARY).torch_parallel_for, ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        warn_once(
            f"xdeepfm-kernels runs on one thread, since it cannot find PyTorch's thread pool ({error})."
        )
        return 0


def get_threads() -> tuple[int, int]:
    """Return the fields of `Threads` for PyTorch's thread pool: `parallel_for` and `count`."""
    parallel_for = _find_parallel_for()
    return parallel_for, torch.get_num_threads() if parallel_for else 1


def make_contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor` as the library requires it: contiguous, with its negative bit resolved."""
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def make_stack_contiguous(stack: Stack) -> Stack:
    """Apply `make_contiguous` to every tensor of `stack`."""
    steps, x, x0, weights, biases = stack
    return Stack(
        steps,
        None if x is None else make_contiguous(x),
        make_contiguous(x0),
        [*map(make_contiguous, weights)],
        [None if bias is None else make_contiguous(bias) for bias in biases],
    )


def get_address(tensor: Tensor | None) -> int:
    """Return the data pointer of `tensor`, or a null pointer for None."""
    return 0 if tensor is None else tensor.data_ptr()


def get_tensor_ref(tensor: Tensor | None) -> tuple[int, int]:
    """Return the fields of `TensorRef`: `data` and `dtype`."""
    return (0, 0) if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype])


def build_batch(x: Tensor | None, x0: Tensor, pooled_output: Tensor | None = None) -> bytes:
    """Return a `Batch` for contiguous `x` [B,P,D], `x0` [B,m,D] and `pooled_output` [B,column_count]."""
    parallel_for, thread_count = get_threads()
    B, m, D = x0.shape
    # Not stride(0), which is arbitrary in a contiguous tensor with B == 1.
    column_count = 0 if pooled_output is None else pooled_output.shape[1]
    return pack_batch(
        parallel_for,
        thread_count,
        B,
        m,
        D,
        DTYPE_CODES[x0.dtype],
        0 if x is None else x.data_ptr(),
        x0.data_ptr(),
        0 if pooled_output is None else pooled_output.data_ptr(),
        column_count,
    )
