"""A stack in the flat forms that autograd and PyTorch's dispatcher take, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..backends.interface import Gradients, NeedsGrad, Stack, Step

# Exported programs store each step as these integers, in this order. A change needs a new op name.
_ENCODED_FIELDS = (
    "kind",
    "in_channels",
    "out_channels",
    "hidden_channels",
    "pooled_channels",
    "symmetric",
    "relu",
    "field_major",
    "hidden_is_last",
)


def flatten(record: Stack | NeedsGrad | Gradients) -> list[Any]:
    """One item for each tensor: x, x0, the weights, the biases."""
    return [record.x, record.x0, *record.weights, *record.biases]


def _unflatten(items: Sequence[Any]) -> tuple[Any, Any, list[Any], list[Any]]:
    middle = 1 + len(items) // 2
    return items[0], items[1], list(items[2:middle]), list(items[middle:])


def unflatten_stack(steps: tuple[Step, ...], tensors: Sequence[Tensor | None]) -> Stack:
    return Stack(steps, *_unflatten(tensors))


def unflatten_needs_grad(flags: Sequence[bool]) -> NeedsGrad:
    return NeedsGrad(*_unflatten(flags))


def unflatten_gradients(gradients: Sequence[Tensor], needs_grad: NeedsGrad) -> Gradients:
    """Build the record from only the requested gradients, in `flatten` order."""
    remaining = iter(gradients)
    return Gradients(
        *_unflatten([next(remaining) if is_needed else None for is_needed in flatten(needs_grad)])
    )


def differentiate(
    outputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor],
    stack: Stack,
    needs_grad: NeedsGrad,
    create_graph: bool = False,
) -> Gradients:
    """Return autograd's gradients of `outputs` with respect to the tensors of `stack`."""
    inputs = [
        tensor for tensor, is_needed in zip(flatten(stack), flatten(needs_grad), strict=True) if is_needed
    ]
    with internals.without_autocast():
        gradients = torch.autograd.grad(outputs, inputs, grad_outputs, create_graph=create_graph)
    return unflatten_gradients(gradients, needs_grad)


def encode_steps(steps: tuple[Step, ...]) -> list[int]:
    """Return the `steps` argument of the registered ops."""
    return [int(getattr(step, field)) for step in steps for field in _ENCODED_FIELDS]


def decode_steps(integers: Sequence[int]) -> tuple[Step, ...]:
    """The inverse of `encode_steps`."""
    field_count = len(_ENCODED_FIELDS)
    records: list[Any] = [
        integers[start : start + field_count] for start in range(0, len(integers), field_count)
    ]
    return tuple(Step(**dict(zip(_ENCODED_FIELDS, record, strict=True))) for record in records)
