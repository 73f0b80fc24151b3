"""Classifies tensor ops by how the matcher can evaluate them."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

LAYOUT_OPS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    *("contiguous", "clone", "permute", "transpose", "swapaxes", "movedim", "t", "T", "mT"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile"),
    *("split", "chunk", "tensor_split", "split_with_sizes", "unbind", "narrow", "select", "__getitem__"),
}
CONCAT_OPS = {"cat", "concat", "concatenate", "stack", "hstack"}
PRODUCT_OPS = {"mul", "multiply", "einsum", "matmul", "__matmul__", "mm", "bmm", "tensordot"}
CONTRACTION_OPS = {"linear", "bilinear", "conv1d", "conv2d", "addmm", "sum"}
_POLYNOMIAL_OPS = LAYOUT_OPS | CONCAT_OPS | PRODUCT_OPS | CONTRACTION_OPS


class OpKind(Enum):
    LEAF = auto()  # an input, a weight, or the new value of a tensor after an in-place op
    METADATA = auto()  # not a tensor: a size, a device or a submodule
    POLYNOMIAL = auto()  # only copies, multiplies and adds tensor elements
    RELU = auto()
    OPAQUE = auto()  # any other op; the compiled graph runs it unchanged


def classify_op(name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> OpKind:
    """Classify a call of the op `name`. `tensors` lists the tensors in `args` and `kwargs`.

    An op with a scalar operand, such as `x * 0.5`, is opaque, so that polynomials have integer coefficients.
    """
    if name in ("relu", "relu_"):
        return OpKind.RELU
    changes_dtype = any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values()))
    if changes_dtype or kwargs.keys() & {"out", "alpha", "beta"}:
        return OpKind.OPAQUE
    if not all(tensor.is_floating_point() for tensor in tensors):
        return OpKind.OPAQUE
    if name in ("mul", "multiply", "add"):
        return OpKind.POLYNOMIAL if len(tensors) == len(args) + len(kwargs) == 2 else OpKind.OPAQUE
    return OpKind.POLYNOMIAL if name in _POLYNOMIAL_OPS else OpKind.OPAQUE
