"""The arguments that a compiled graph accepts: tensors [B, ..., D], lists of them, and constants."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from ... import internals
from ...ops.hooks import is_strided_base_tensor

# For each argument: its keyword or None, a type tag, and the length of a list or the value of a constant.
# Pickles store these tuples, so their layout and the tags must not change.
ArgumentStructure = tuple[tuple[str | None, str, Any], ...]
Shapes = list[torch.Size]

_TENSOR = (None, "tensor", None)
_SAME_TENSOR = (None, "same tensor", None)  # an alias of the first tensor


class InputSignature(NamedTuple):
    """The structure and shapes of a call's arguments, for any batch size."""

    structure: ArgumentStructure
    inner_shapes: tuple[tuple[int, ...], ...]  # each tensor's shape without its first and last axes
    dim: int | None = None  # the embedding dim; None accepts any dim above 1

    @classmethod
    def from_call(cls, structure: ArgumentStructure, shapes: Shapes) -> "InputSignature":
        inner_shapes = tuple(tuple(shape[1:-1]) for shape in shapes)
        return cls(structure, inner_shapes, shapes[0][-1] if shapes[0] else 0)

    @classmethod
    def enumerate_for_channels(cls, channel_counts: Sequence[int]) -> list["InputSignature"]:
        """Return the signatures of one tensor [B, count, D] for each of `channel_counts`.

        Two tensors with equal counts may be the same object, as in a first layer.
        """
        signatures = [cls((_TENSOR,) * len(channel_counts), tuple((count,) for count in channel_counts))]
        if len(channel_counts) == 2 and channel_counts[0] == channel_counts[1]:
            signatures.append(cls((_TENSOR, _SAME_TENSOR), ((channel_counts[0],),)))
        return signatures

    @classmethod
    def enumerate_for_fields(cls, m: int) -> list["InputSignature"]:
        """Return the usual signatures of m embeddings: [B,m,D], [B,1,m,D], a list of [B,1,D] or of [B,D]."""
        single_tensor = [cls((_TENSOR,), (shape,)) for shape in ((m,), (1, m))]
        tensor_list = [cls(((None, "list", m),), (shape,) * m) for shape in ((1,), ())]
        return single_tensor + tensor_list

    def matches(self, structure: ArgumentStructure, shapes: Shapes | None) -> bool:
        """Whether a call has this signature. `shapes` is None under `torch.fx`."""
        if structure != self.structure:
            return False
        if shapes is None:
            return self.dim is None and len(self.inner_shapes) == 1
        if not shapes[0]:
            return False
        batch, dim = shapes[0][0], shapes[0][-1]
        for index, inner_shape in enumerate(self.inner_shapes):
            if shapes[index] != (batch, *inner_shape, dim):
                return False
        return dim > 1 if self.dim is None else dim == self.dim

    def unflatten_arguments(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Return the `args` and `kwargs` of a call on `tensors`: the inverse of `flatten_arguments`."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        remaining = iter(tensors)
        for keyword, tag, value in self.structure:
            if tag == "tensor":
                value = next(remaining)
            elif tag == "same tensor":
                value = tensors[0]
            elif tag in ("list", "tuple"):
                items = [next(remaining) for _ in range(value)]
                value = items if tag == "list" else tuple(items)
            if keyword is None:
                args.append(value)
            else:
                kwargs[keyword] = value
        return args, kwargs


def get_shapes(tensors: list[Any]) -> Shapes | None:
    """Return the shapes of `tensors`, or None under `torch.fx`, whose proxies have none."""
    if isinstance(tensors[0], Proxy):
        return None
    if torch.jit.is_tracing():
        with internals.pause_tracing():
            return [tensor.shape for tensor in tensors]
    return [tensor.shape for tensor in tensors]


def flatten_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ArgumentStructure, list[Any]] | None:
    """Return the structure and the tensors of a call of `function`, or None for unsupported arguments."""
    if len(args) == 1 and not kwargs and _is_supported_tensor(args[0]):  # fast path
        return (_TENSOR,), [args[0]]
    structure: list[tuple[str | None, str, Any]] = []
    tensors: list[Any] = []
    for keyword, value in _normalize_arguments(function, args, kwargs):
        if isinstance(value, (Tensor, Proxy)):
            if tensors and value is tensors[0]:  # the method may test `x is x0`
                structure.append((keyword, "same tensor", None))
            else:
                structure.append((keyword, "tensor", None))
                tensors.append(value)
        elif type(value) in (list, tuple):
            structure.append((keyword, type(value).__name__, len(value)))
            tensors += value
        elif value is None or type(value) in (bool, int, str):
            structure.append((keyword, type(value).__name__, value))
        else:
            return None
    return (tuple(structure), tensors) if tensors and all(map(_is_supported_tensor, tensors)) else None


def _is_supported_tensor(value: Any) -> bool:
    if isinstance(value, Proxy):
        return True
    return is_strided_base_tensor(value) and value.dtype.is_floating_point


def _normalize_arguments(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[str | None, Any]]:
    """Make keyword arguments positional where possible, so `layer(x0)` and `layer(x0=x0)` are equivalent."""
    arguments: list[tuple[str | None, Any]] = [(None, value) for value in args]
    if not kwargs:
        return arguments
    kwargs, code = dict(kwargs), getattr(function, "__code__", None)
    if code is not None and code.co_posonlyargcount <= 1:
        for name in code.co_varnames[1 + len(args) : code.co_argcount]:
            if name not in kwargs:
                break
            arguments.append((None, kwargs.pop(name)))
    return arguments + list(kwargs.items())
