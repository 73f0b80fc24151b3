"""Symbolic sizes and devices, which vary between calls.

Traced code may pass one to a tensor op, but must not branch on it.
"""

import operator
import sys
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np
from torch.fx import Node

from .errors import InputMismatchError, UnsupportedError
from .graph import TRACE_BATCH, is_symbolic


class SymbolicDevice:
    """The device of the tensor that `node` computes."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def _raise_unsupported(self, *_: object) -> NoReturn:
        raise UnsupportedError("depends on the device of its input")

    __eq__ = __str__ = _raise_unsupported
    type = index = property(_raise_unsupported)

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:  # makes PyTorch's argument parser accept it as a device
        return NotImplemented


class SizeTracker:
    """Creates the symbolic sizes of one trace, and detects their specialization to an `int`.

    PyTorch calls `__index__` while it parses an op's arguments, which is safe because the recorder then
    receives the symbolic size. Any other caller, such as `range`, would make the graph size-specific.
    """

    def __init__(self) -> None:
        self._specializations: dict[tuple[CodeType, int], int] = {}  # keyed by code and bytecode offset

    def wrap_size(self, size: int) -> "SymbolicSize | int":
        return SymbolicSize(size, self) if is_symbolic(size) else size

    def record_specialization(self, size: int, frame: FrameType) -> None:
        self._specializations[frame.f_code, frame.f_lasti] = size

    def discard_specialization(self, frame: FrameType) -> None:
        """Call this when the current instruction of `frame` proves to be a tensor op."""
        self._specializations.pop((frame.f_code, frame.f_lasti), None)

    def raise_if_specialized(self) -> None:
        if self._specializations:
            raise build_size_dependence_error(max(self._specializations.values()))


class SymbolicSize:
    """A multiple of the batch size or of the embedding dim. `value` is its value in the trace."""

    def __init__(self, value: int, tracker: SizeTracker) -> None:
        self.value, self._tracker = value, tracker

    def _raise_unsupported(self, *_: object) -> NoReturn:
        raise build_size_dependence_error(self.value)

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __int__ = __float__ = __str__ = _raise_unsupported
    __add__ = __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = _raise_unsupported
    __mod__ = __pow__ = __round__ = __abs__ = __neg__ = _raise_unsupported

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance(size, int)`
        return int

    def __eq__(self, other: object) -> bool:
        if type(other) is not SymbolicSize or self.value != other.value:
            self._raise_unsupported()
        return True

    def __mul__(self, other: Any) -> "SymbolicSize | int":
        if not isinstance(other, int | np.integer):
            self._raise_unsupported()
        return self._tracker.wrap_size(self.value * _unwrap_size(other))

    __rmul__ = __mul__
    __array_ufunc__ = None  # makes a NumPy integer defer to `__rmul__`

    def __floordiv__(self, other: Any) -> "SymbolicSize | int":
        quotient, remainder = divmod(self.value, _unwrap_size(other))
        if remainder:
            self._raise_unsupported()
        return self._tracker.wrap_size(quotient)

    def __index__(self) -> int:
        self._tracker.record_specialization(self.value, sys._getframe(1))
        return self.value


def build_size_dependence_error(traced_size: int) -> UnsupportedError:
    """Dependence on the embedding dim is recoverable: the method can be traced once for each dim."""
    if traced_size % TRACE_BATCH == 0:
        return UnsupportedError("depends on the batch size")
    return InputMismatchError("depends on the embedding size")


def _unwrap_size(size: Any) -> int:
    return size.value if type(size) is SymbolicSize else operator.index(size)
