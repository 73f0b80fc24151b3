"""The tensors that the forward pass saves for the backward pass.

Outside this package they are an opaque flat list, since a custom op cannot return records.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import FOLDED_TAIL, Stack
from ..rounding import ceil_div
from . import cubic
from .native import MASK_BITS


class SavedStep(NamedTuple):
    """One step's saved tensors. A tensor that the step does not need has 0 channels."""

    activation: Tensor  # [B,hidden_channels,D], or a FOLDED_TAIL's full output [B,H,D]
    relu_mask: Tensor  # int32 [B,ceil(pooled_channels / 32),D]: one bit for each nonzero pooled ReLU output


def allocate_saved_steps(stack: Stack) -> list[SavedStep]:
    """Return uninitialized tensors for each step of `stack`."""
    x0 = stack.x0
    B, _, D = x0.shape
    saved_steps = []
    for k, step in enumerate(cubic.get_training_steps(stack)):
        if step.kind == FOLDED_TAIL:
            channel_count = step.out_channels
        else:  # the last step's hidden output is returned to the caller instead
            channel_count = step.hidden_channels if k < len(stack.steps) - 1 else 0
        word_count = ceil_div(step.pooled_channels, MASK_BITS) if step.relu else 0
        activation = x0.new_empty((B, channel_count, D))
        relu_mask = x0.new_empty((B, word_count, D), dtype=torch.int32)
        saved_steps.append(SavedStep(activation, relu_mask))
    return saved_steps


def flatten_saved_steps(saved_steps: Sequence[SavedStep]) -> list[Tensor]:
    """Return the flat list that crosses the op boundary: each step's fields in order."""
    return [tensor for saved_step in saved_steps for tensor in saved_step]


def unflatten_saved_steps(saved: Sequence[Tensor]) -> list[SavedStep]:
    """Invert `flatten_saved_steps`."""
    activations, relu_masks = saved[0::2], saved[1::2]
    return list(map(SavedStep, activations, relu_masks))
