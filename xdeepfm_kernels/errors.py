"""Detects out-of-memory errors, which each library reports differently."""

import errno
import re

import torch

# PyTorch's CPU allocator, its GPU libraries and C++ itself give a plain RuntimeError, and ONNX Runtime
# a class of its own, so only the message identifies them.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "out of memory|not enough memory|(can't|cannot|failed to) allocate memory|bad_alloc|_ALLOC(ATION)?_FAILED"
    "|storage size calculation overflowed",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an exception in its `__context__` chain, reports a failed allocation."""
    return _reports_out_of_memory(error) or (
        error.__context__ is not None and is_out_of_memory(error.__context__)
    )


def _reports_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime"):
        return _OUT_OF_MEMORY_PATTERN.search(str(error)) is not None
    return False
