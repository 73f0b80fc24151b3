"""Checks the accuracy and determinism of every backend on this machine."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..accuracy import AccuracyChecker, CheckedFunction, Precision, list_failures, set_conv_tf32
from ..backends import available_backends, backend_for, use_backend
from ..cin import CIN
from ..errors import is_out_of_memory
from .networks import CinWithHead, build_checker, make_functional

# B·D of the large cases. Data races in GPU kernels have been reported only from 65,536 rows up.
_LARGE_ROWS = {"cpu": 8192, "cuda": 131_072}


class CheckCase(NamedTuple):
    """The shape and options of one CIN to check."""

    name: str
    B: int
    m: int
    D: int
    widths: tuple[int, ...]
    relu: bool = False  # also sets `split_half`
    heads: int = 0
    through_score: bool = False
    gradients: bool = True


class CheckResult(NamedTuple):
    """The largest ratio of error to tolerance, and a message for each failure."""

    tolerance_fraction: float
    failures: list[str]


def list_cases(device: torch.device) -> list[CheckCase]:
    """Return the cases to check on `device`."""
    large_batch = _LARGE_ROWS[device.type] // 16
    return [
        CheckCase("one sample", 1, 5, 3, (7, 5)),
        CheckCase("odd sizes", 37, 39, 7, (61, 9)),
        CheckCase("score", 259, 23, 10, (100, 30, 30), heads=1, through_score=True),
        CheckCase("large", large_batch, 17, 16, (20, 9)),
        CheckCase("large, ReLU", large_batch, 10, 16, (48, 120), relu=True),
        CheckCase("ReLU under a head", large_batch // 4, 26, 16, (64, 40), relu=True, heads=1),
        CheckCase("inference", large_batch // 4, 26, 16, (64, 40), relu=True, gradients=False),
    ]


def list_precisions(device: torch.device) -> list[Precision]:
    """Return the precisions to check on `device`."""
    precisions = [Precision(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    precisions.append(Precision(torch.bfloat16, autocast=True))
    return [Precision(tf32=True), *precisions] if device.type == "cuda" else precisions


def list_devices() -> list[torch.device]:
    """Return the CPU and one GPU of each model."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    # The last GPU of each model also tests launches on a device other than the current one.
    gpus_by_name = {torch.cuda.get_device_name(gpu): gpu for gpu in gpus}
    return [torch.device("cpu"), *gpus_by_name.values()]


def get_unavailable_reason(device: torch.device) -> str | None:
    """Return why the fused kernels cannot run on `device`, or None if they can."""
    try:
        with use_backend("gpu" if device.type == "cuda" else "cpu"):
            backend_for(torch.empty(0, device=device))
    except RuntimeError as error:
        return str(error)
    return None


def check_backends(
    cases: Sequence[CheckCase], device: torch.device, precision: Precision, repeats: int
) -> dict[str, CheckResult]:
    """Check every backend that supports `device` and `precision`, and return the results by backend name.

    Each case must meet the accuracy tolerance, and `repeats` further calls must be bitwise identical. An
    exception counts as a failure, except that out-of-memory errors propagate.
    """
    fractions: dict[str, list[float]] = {}
    failures: dict[str, list[str]] = {}
    with set_conv_tf32(precision.tf32):
        for case in cases:
            checker, function = _prepare_case(case, device, precision)
            for backend in available_backends(device, precision.dtype):
                result = _check_backend(checker, function, backend, repeats)
                fractions.setdefault(backend, []).append(result.tolerance_fraction)
                failures.setdefault(backend, []).extend(f"{case.name}: {text}" for text in result.failures)
    return {backend: CheckResult(max(fractions[backend]), failures[backend]) for backend in fractions}


def _prepare_case(
    case: CheckCase, device: torch.device, precision: Precision
) -> tuple[AccuracyChecker, CheckedFunction]:
    cin = CIN(case.m, case.widths, bias=True, activation="relu" if case.relu else None, split_half=case.relu)
    network = CinWithHead(cin, case.heads, case.through_score)
    generator = torch.Generator().manual_seed(1)
    for parameter in network.parameters():
        parameter.data.normal_(std=parameter[0].numel() ** -0.5, generator=generator)

    def generate_inputs(sample_count: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {"x0": torch.randn(sample_count, case.m, case.D, generator=generator)}

    checker = build_checker(network.to(device), generate_inputs, precision, case.B, case.gradients)
    return checker, make_functional(network)


def _check_backend(
    checker: AccuracyChecker, function: CheckedFunction, backend: str, repeats: int
) -> CheckResult:
    try:
        with use_backend(backend):
            metrics = checker.check_function(function)
            expected = checker.run(function).values()
            is_deterministic = all(
                all(map(torch.equal, expected, checker.run(function).values())) for _ in range(repeats)
            )
    except Exception as error:  # such as a compilation error; the other backends are still checked
        if is_out_of_memory(error):
            raise
        return CheckResult(math.inf, [f"{type(error).__name__}: {error}"])
    failures = list_failures(metrics)
    if not is_deterministic:
        failures.append("a repeated call gave different bits")
    return CheckResult(max(metric.error / metric.tolerance for metric in metrics), failures)
