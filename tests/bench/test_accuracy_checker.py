"""`AccuracyChecker` accepts correct results and rejects incorrect ones, in every precision and with ReLU."""

from functools import partial

import pytest
import torch

from xdeepfm_kernels import CIN
from xdeepfm_kernels.accuracy import Precision, list_failures
from xdeepfm_kernels.accuracy.metrics import tf32_unfused_layer
from xdeepfm_kernels.accuracy.relu_boundary import avoid_relu_boundary
from xdeepfm_kernels.bench.networks import CinWithHead, build_checker, build_formula, make_functional

PRECISIONS = [
    Precision(),
    Precision(tf32=True),
    Precision(torch.float16),
    Precision(torch.bfloat16),
    Precision(torch.bfloat16, autocast=True),
]
BATCH, FIELDS, DIM = 100, 7, 4


def generate_inputs(count, generator):
    return {"x0": torch.randn(count, FIELDS, DIM, generator=generator)}


def build_relu_network(widths=(24, 16), heads=1, bias=True):
    torch.manual_seed(0)
    return CinWithHead(CIN(FIELDS, widths, bias=bias, activation="relu", split_half=True), heads)


def scale_gradient(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


def build_row_factors(tensor, factor):
    factors = torch.ones(len(tensor), *[1] * (tensor.dim() - 1), dtype=tensor.dtype)
    factors[len(tensor) // 3] = factor
    return factors


# Each entry corrupts the correct function, and names the metric that must fail.
CORRUPTIONS = {
    "times 1.25": (lambda correct, x0, p: 1.25 * correct(x0, **p), "the output"),
    "one wrong row": (
        lambda correct, x0, p: (
            (out := correct(x0, **p)) + out.detach().std() * build_row_factors(out, 0).eq(0)
        ),
        "the worst sample of the output",
    ),
    "one NaN": (
        lambda correct, x0, p: (out := correct(x0, **p)) * build_row_factors(out, torch.nan),
        "the output",
    ),
    "input gradient": (lambda correct, x0, p: correct(scale_gradient(x0, 1.1), **p), "gradient of x0"),
    "weight gradient": (
        lambda correct, x0, p: correct(x0, **{k: scale_gradient(v, 1.1) for k, v in p.items()}),
        "gradient of cin.layers.0.weight",
    ),
}


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("heads", [0, 1], ids=["general gradient", "rank one"])
@pytest.mark.parametrize("distinct_sample_count", [None, 16])
def test_checker_accepts_correct_and_rejects_corrupted_results(precision, heads, distinct_sample_count):
    network = build_relu_network(heads=heads)
    checker = build_checker(
        network, generate_inputs, precision, BATCH, distinct_sample_count=distinct_sample_count
    )
    correct = make_functional(network)
    assert list_failures(checker.check_function(correct)) == []
    for name, (corrupt, expected) in CORRUPTIONS.items():
        metrics = checker.check_function(
            lambda x0, corrupt=corrupt, **parameters: corrupt(correct, x0, parameters)
        )
        assert expected in [metric.name for metric in metrics if not metric.passes], name


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_checker_rejects_one_scaled_row_in_inference(precision):
    network = build_relu_network(heads=0)
    checker, correct = (
        build_checker(network, generate_inputs, precision, BATCH, gradients=False),
        make_functional(network),
    )
    assert list_failures(checker.check_function(correct)) == []
    assert list_failures(
        checker.check_function(lambda x0, **p: (out := correct(x0, **p)) * build_row_factors(out, 1.25))
    )


def test_checker_rejects_broadcastable_shape():
    network = build_relu_network()
    checker, correct = (
        build_checker(network, generate_inputs, Precision(), 1, gradients=False),
        make_functional(network),
    )
    assert (
        "of shape [1] for [1, 1]"
        in list_failures(checker.check_function(lambda x0, **p: correct(x0, **p)[0]))[0]
    )


def test_checker_rejects_tf32_as_float32():
    network = build_relu_network()
    rounded = build_formula(network, tf32_unfused_layer)
    assert list_failures(build_checker(network, generate_inputs, Precision(), BATCH).check_function(rounded))


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_tolerance_stays_small_for_wide_relu_stack(precision, bias):
    network = build_relu_network((256, 256, 128), bias=bias)
    metrics = build_checker(network, generate_inputs, precision, 40).check_function(make_functional(network))
    assert list_failures(metrics) == []
    max_tolerance = max(
        1e-5, 20 * torch.finfo(precision.rounding_dtype).eps
    )  # float32 has accumulation error
    assert max(metric.tolerance for metric in metrics) < max_tolerance


@pytest.mark.parametrize(
    ("dtype", "min_row_fraction", "min_channel_fraction"),
    [(torch.float32, 0.8, 1), (torch.bfloat16, 0.01, 0.5)],
)
def test_avoid_relu_boundary_keeps_enough_rows_and_channels(dtype, min_row_fraction, min_channel_fraction):
    checker, generator = (
        build_checker(build_relu_network((256, 128)), generate_inputs, Precision(), BATCH),
        torch.Generator(),
    )
    generate = partial(generate_inputs, generator=generator.manual_seed(0))
    inputs, parameters = avoid_relu_boundary(
        checker.formula, generate(BATCH), checker.parameters, generate, dtype, generator
    )
    assert len(inputs["x0"].mT.flatten(0, 1).unique(dim=0)) >= min_row_fraction * BATCH * DIM
    for k in range(2):
        assert parameters[f"cin.layers.{k}.weight"].any(dim=1).float().mean() >= min_channel_fraction
