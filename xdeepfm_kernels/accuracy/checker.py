"""Compares a function with the float64 reference and the unfused layer, on generated inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import reference
from .metrics import (
    LayerFunction,
    Precision,
    compute_max_sample_error,
    compute_relative_error,
    compute_tolerance,
    tf32_unfused_layer,
    unfused_layer,
)
from .relu_boundary import Tensors, avoid_relu_boundary

# Takes the inputs by position and the parameters by name. Returns one output or several.
CheckedFunction = Callable[..., Tensor | tuple[Tensor, ...]]

# Cancellation can dominate the error of a small tensor, so a failure is retested over several seeds.
_MAX_SMALL_NUMEL, _SEED_COUNT = 4096, 8


class ErrorMetric(NamedTuple):
    """The relative error of one output or gradient, and its tolerance."""

    name: str
    error: float
    tolerance: float

    @property
    def passes(self) -> bool:
        """Whether the error is within the tolerance. False for NaN."""
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.name} has relative error {self.error:.1e}; tolerance {self.tolerance:.1e}"


def list_failures(metrics: list[ErrorMetric]) -> list[str]:
    """Return a message for each metric that exceeds its tolerance."""
    return [str(metric) for metric in metrics if not metric.passes]


class _TestData(NamedTuple):
    """The arguments for one seed, with the results of the reference and of the unfused layer."""

    inputs: Tensors
    parameters: Tensors
    grad_outputs: list[Tensor]
    expected: Tensors
    baseline: Tensors


@dataclass
class AccuracyChecker:
    """Checks the outputs, and optionally the gradients, of functions on `batch` generated samples.

    `formula(layer)` returns the function to match, built from a function like `reference.cin_layer`.
    `generate_inputs(sample_count, generator)` returns each input by name. With `relu`, each input must be
    [sample_count, C, D]. `parameters` are passed to the function by name, and determine the device.
    """

    formula: Callable[[LayerFunction], CheckedFunction]
    generate_inputs: Callable[[int, torch.Generator], Tensors]
    parameters: Tensors
    precision: Precision
    batch: int
    relu: bool = False  # whether a ReLU follows each layer
    gradients: bool = True
    # A larger batch repeats this many samples, to bound the reference's cost. One copy gets a gradient.
    distinct_sample_count: int | None = None
    _data_by_seed: dict[int, _TestData] = field(default_factory=dict, init=False)

    def check_function(self, function: CheckedFunction) -> list[ErrorMetric]:
        """Return the error metrics of every output and gradient. A wrong shape has infinite error."""
        metrics: list[ErrorMetric] = []
        runs = [self.run(function)]
        for name, actual in runs[0].items():
            tensor_metrics = self._compare_tensor(name, runs[:1])
            if list_failures(tensor_metrics) and actual.numel() <= _MAX_SMALL_NUMEL:
                runs += [self.run(function, seed) for seed in range(len(runs), _SEED_COUNT)]
                tensor_metrics = self._compare_tensor(name, runs)
            metrics += tensor_metrics
        return metrics

    def run(self, function: CheckedFunction, seed: int = 0) -> Tensors:
        """Return the outputs and gradients of `function` by name, on the inputs for `seed`."""
        data = self._get_test_data(seed)
        return _run_function(function, data.inputs, data.parameters, data.grad_outputs, self.precision)

    def _compare_tensor(self, name: str, runs: list[Tensors]) -> list[ErrorMetric]:
        """Return the metrics of the tensor `name`, concatenated over `runs`, which has one entry per seed."""
        test_data = [self._get_test_data(seed) for seed in range(len(runs))]
        shape, expected_shape = list(runs[0][name].shape), list(test_data[0].expected[name].shape)
        if shape != expected_shape:
            return [ErrorMetric(f"{name}, of shape {shape} for {expected_shape},", math.inf, 1)]
        actual = torch.cat([run[name] for run in runs])
        baseline = torch.cat([data.baseline[name] for data in test_data])
        expected = torch.cat([data.expected[name] for data in test_data])
        error_functions = {name: compute_relative_error}
        if name.removeprefix("gradient of ") not in self.parameters and expected.numel():
            error_functions[f"the worst sample of {name}"] = compute_max_sample_error
        dtype = self.precision.rounding_dtype
        return [
            ErrorMetric(
                label,
                compute_error(actual, expected),
                compute_tolerance(compute_error(baseline, expected), dtype),
            )
            for label, compute_error in error_functions.items()
        ]

    def _get_test_data(self, seed: int) -> _TestData:
        if seed not in self._data_by_seed:
            self._data_by_seed[seed] = self._generate_test_data(torch.Generator().manual_seed(seed))
        return self._data_by_seed[seed]

    def _generate_test_data(self, generator: torch.Generator) -> _TestData:
        sample_count, precision = min(self.batch, self.distinct_sample_count or self.batch), self.precision
        device = next(iter(self.parameters.values())).device

        def generate_inputs(sample_count: int) -> Tensors:
            return _cast_tensors(
                self.generate_inputs(sample_count, generator), precision.storage_dtype, device
            )

        inputs, parameters = (
            generate_inputs(sample_count),
            _cast_tensors(self.parameters, precision.storage_dtype, device),
        )
        if self.relu and self.gradients:
            inputs, parameters = avoid_relu_boundary(
                self.formula, inputs, parameters, generate_inputs, precision.rounding_dtype, generator
            )
        grad_outputs = []
        if self.gradients:
            one_sample = {name: tensor[:1] for name, tensor in inputs.items()}
            for output in _run_function(
                self.formula(unfused_layer), one_sample, parameters, [], precision
            ).values():
                gradient = torch.randn(sample_count, *output.shape[1:], generator=generator)
                grad_outputs.append(gradient.to(device, precision.dtype))
        arguments = inputs, parameters, grad_outputs
        expected = _run_function(self.formula(reference.cin_layer), *arguments, Precision(torch.float64))
        baseline = _run_function(
            self.formula(tf32_unfused_layer if precision.tf32 else unfused_layer), *arguments, precision
        )
        data = _TestData(*arguments, expected, baseline)
        return (
            data if sample_count == self.batch else _repeat_samples(data, sample_count, self.batch, generator)
        )


def _cast_tensors(tensors: Tensors, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensors:
    """Move the tensors to `device`, and cast the floating-point ones to `dtype`."""
    return {
        name: tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        for name, tensor in tensors.items()
    }


def _run_function(
    function: CheckedFunction,
    inputs: Tensors,
    parameters: Tensors,
    grad_outputs: list[Tensor],
    precision: Precision,
) -> Tensors:
    """Return the outputs and, unless `grad_outputs` is empty, the gradients."""
    inputs, parameters = (
        _cast_tensors(inputs, precision.storage_dtype),
        _cast_tensors(parameters, precision.storage_dtype),
    )
    # A compiled function would be recompiled if it received tensors instead of parameters.
    parameters = {name: nn.Parameter(tensor, bool(grad_outputs)) for name, tensor in parameters.items()}
    leaves = inputs | parameters if grad_outputs else {}
    for leaf in leaves.values():
        leaf.requires_grad_()
    device = "cuda" if next(iter(parameters.values())).is_cuda else "cpu"
    autocast = torch.autocast(device, precision.dtype if precision.autocast else None, precision.autocast)
    with torch.set_grad_enabled(bool(grad_outputs)), autocast:
        returned = function(*inputs.values(), **parameters)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    results = {f"output {k}" if k else "the output": output.detach() for k, output in enumerate(outputs)}
    if grad_outputs:
        grad_outputs = [
            gradient.to(output.dtype) for gradient, output in zip(grad_outputs, outputs, strict=True)
        ]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), grad_outputs)
        results |= {f"gradient of {name}": tensor for name, tensor in zip(leaves, gradients, strict=True)}
    return results


def _repeat_samples(data: _TestData, sample_count: int, batch: int, generator: torch.Generator) -> _TestData:
    """Extend `data` to `batch` samples with copies in random order. Samples are independent."""
    order = torch.randperm(batch, generator=generator)

    def repeat(tensor: Tensor) -> Tensor:
        return tensor[order % sample_count]

    def repeat_gradient(gradient: Tensor) -> Tensor:
        gradient = repeat(gradient)
        gradient[order >= sample_count] = 0
        return gradient

    def repeat_results(results: Tensors) -> Tensors:
        outputs = {
            name: repeat(tensor) for name, tensor in results.items() if not name.startswith("gradient")
        }
        names = [f"gradient of {name}" for name in data.inputs] if data.grad_outputs else []
        return results | outputs | {name: repeat_gradient(results[name]) for name in names}

    inputs = {name: repeat(tensor) for name, tensor in data.inputs.items()}
    grad_outputs = [repeat_gradient(gradient) for gradient in data.grad_outputs]
    return _TestData(
        inputs, data.parameters, grad_outputs, repeat_results(data.expected), repeat_results(data.baseline)
    )
