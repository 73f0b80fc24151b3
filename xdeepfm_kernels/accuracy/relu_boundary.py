"""Keeps pre-activations away from the ReLU boundary, so that gradients can meet the usual tolerance.

A pre-activation within rounding error of zero can have either sign, and the gradient is discontinuous there.
Rows (b, d) are independent, so a row with such a value is replaced by a safe row. If too few rows would
remain, the channel's weights are zeroed instead. The output gradient is never modified.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import reference
from .metrics import LayerFunction

Tensors = dict[str, Tensor]

# The margin around zero, relative to the norm of a sum's terms. One rounding is about 0.2 epsilons.
_MARGIN_EPSILONS = 3
_MIN_MARGIN = 1e-4  # in float32, accumulation error exceeds the rounding error of the terms
_EXTRA_ROW_COUNT = 64
_MIN_SAFE_ROW_COUNT = 16


def avoid_relu_boundary(
    formula: Callable[[LayerFunction], Callable[..., object]],
    inputs: Tensors,
    parameters: Tensors,
    generate_inputs: Callable[[int], Tensors],
    dtype: torch.dtype,
    generator: torch.Generator,
) -> tuple[Tensors, Tensors]:
    """Return new inputs [B,C,D] and parameters for which no pre-activation is near zero in `dtype`.

    `formula` is as in `AccuracyChecker`. `generate_inputs(sample_count)` supplies replacement rows.
    """
    B, _, D = next(iter(inputs.values())).shape
    extra_inputs = generate_inputs(math.ceil(_EXTRA_ROW_COUNT / D))
    rows = {name: torch.cat([tensor, extra_inputs[name]]).mT.flatten(0, 1) for name, tensor in inputs.items()}
    float64_parameters = {name: tensor.to(torch.float64, copy=True) for name, tensor in parameters.items()}
    detector = _BoundaryDetector(max(_MARGIN_EPSILONS * torch.finfo(dtype).eps, _MIN_MARGIN))
    with torch.no_grad():
        formula(detector.run_layer)(
            *(tensor.double()[:, :, None] for tensor in rows.values()), **float64_parameters
        )
    safe_indices = detector.is_safe.nonzero()[:, 0]
    replacement_indices = safe_indices[torch.randint(len(safe_indices), (B * D,), generator=generator)]
    row_indices = torch.arange(B * D).where(detector.is_safe[: B * D], replacement_indices)
    return (
        {name: tensor[row_indices].unflatten(0, (B, D)).mT.contiguous() for name, tensor in rows.items()},
        {name: float64_parameters[name].to(tensor.dtype) for name, tensor in parameters.items()},
    )


class _BoundaryDetector:
    """Runs the reference layers on rows, as samples with D = 1, and marks the rows near the boundary."""

    def __init__(self, margin: float) -> None:
        self.margin = margin
        self.is_safe = torch.tensor(True)  # for each row
        self._previous_squared_scale: Tensor | float = 0.0  # its error propagates

    def run_layer(self, x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Run `reference.cin_layer`. May zero channels of `weight` and `bias` in place."""
        out = reference.cin_layer(x, x0, weight, bias)
        x_squared = x.square() + (x != 0) * self._previous_squared_scale
        squared_scale = reference.cin_layer(
            x_squared, x0.square(), weight.square(), None if bias is None else bias.square()
        )
        self._previous_squared_scale = squared_scale.amax(dim=1, keepdim=True)
        is_near = (out.abs() < self.margin * squared_scale.sqrt())[:, :, 0].cpu()
        for channel in is_near.any(dim=0).nonzero()[:, 0].tolist():
            remains_safe = self.is_safe & ~is_near[:, channel]
            if remains_safe.sum() >= _MIN_SAFE_ROW_COUNT:
                self.is_safe = remains_safe
                continue
            weight[channel] = out[:, channel] = 0  # exactly zero, in any precision
            if bias is not None:
                bias[channel] = 0
        self.is_safe = self.is_safe.expand(len(out))
        return out
