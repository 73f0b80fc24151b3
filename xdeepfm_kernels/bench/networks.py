"""The modules that are timed and checked: a CIN with its head, and a baseline that replaces the CIN."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear

from ..accuracy import AccuracyChecker, CheckedFunction, LayerFunction, Precision
from ..cin import CIN
from ..reference import cin_stack

# Has the signature of `reference.cin_stack`, but takes the convolutions' weights, [H,P·m,1].
Stack = Callable[..., Tensor]
Network = TypeVar("Network", bound=nn.Module)


class CinWithHead(nn.Module):
    """Maps x0 [B,m,D] to `cin_head(cin(x0))` [B,heads], through `cin.score` if `through_score`.

    With `heads=0` it returns `cin(x0)`.
    """

    def __init__(self, cin: CIN, heads: int = 1, through_score: bool = False) -> None:
        super().__init__()
        self.cin, self.through_score = cin, through_score
        self.cin_head = nn.Linear(cin.output_dim, heads, bias=False) if heads else None

    def forward(self, x0: Tensor) -> Tensor:
        head = self.cin_head
        if head is None:
            return self.cin(x0)
        return self.cin.score(x0, head.weight) if self.through_score else head(self.cin(x0))


class BaselineCin(nn.Module):
    """Has the interface and the parameters of `cin`, but computes with `stack`."""

    def __init__(self, cin: CIN, stack: Stack) -> None:
        super().__init__()
        self.layers, self.stack, self.split_half = cin.layers, stack, cin.split_half
        self._convolutions = tuple(cin.layers)  # faster to iterate than a ModuleList
        self.activation = torch.relu if _has_relu(cin) else cin.activation

    def forward(self, x0: Tensor) -> Tensor:
        weights = [convolution.weight for convolution in self._convolutions]
        biases = [convolution.bias for convolution in self._convolutions]
        return self.stack(x0, weights, biases, self.activation, self.split_half)

    def score(self, x0: Tensor, head_weight: Tensor) -> Tensor:
        return linear(self(x0), head_weight)


def _has_relu(cin: Any) -> bool:
    return cin.activation == "relu" or isinstance(cin.activation, nn.ReLU)


def build_baseline_network(network: Network, stack: Stack) -> Network:
    """Return a copy of `network` that shares its parameters, and runs `stack` instead of `network.cin`."""
    cin: Any = network.cin
    shared: dict[int, object] = {id(parameter): parameter for parameter in network.parameters()}
    return copy.deepcopy(network, shared | {id(cin): BaselineCin(cin, stack)})


def make_functional(network: nn.Module) -> CheckedFunction:
    """Return `network` as a function that takes its inputs by position and its parameters by name."""
    return lambda *inputs, **parameters: functional_call(network, parameters, inputs)


def build_formula(network: nn.Module, layer: LayerFunction) -> CheckedFunction:
    """Return the function that `network` computes, with `layer` as each CIN layer."""

    def run_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return layer(x, x0, weight.view(len(weight), -1, x0.shape[1]), bias)

    return make_functional(build_baseline_network(network, partial(cin_stack, layer=run_layer)))


def build_checker(
    network: nn.Module,
    generate_inputs: Callable[[int, torch.Generator], dict[str, Tensor]],
    precision: Precision,
    batch: int,
    gradients: bool = True,
    distinct_sample_count: int | None = None,
) -> AccuracyChecker:
    """Return an `AccuracyChecker`, which documents the arguments, for a module whose `cin` is a `CIN`.

    `gradients` requires that the module's input is x0.
    """

    parameters: dict[str, Tensor] = dict(network.named_parameters())
    relu = _has_relu(network.cin)
    return AccuracyChecker(
        partial(build_formula, network),
        generate_inputs,
        parameters,
        precision,
        batch,
        relu,
        gradients,
        distinct_sample_count,
    )
