"""Derivatives of every kind, and the modes that a model may be called in."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import pytest
import torch
from subjects import (
    BATCH,
    DIM,
    FIELDS,
    LINEAR_WIDTHS,
    SUBJECT_NAMES,
    assert_all_close,
    assert_uses_fused_op,
    build_pair,
    get_trainable_parameters,
    make_grad_output,
    make_input,
    run_training_step,
)
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from xdeepfm_kernels import backends
from xdeepfm_kernels.accuracy import compute_relative_error, compute_tolerance
from xdeepfm_kernels.backends.interface import FOLDED_TAIL, LAYER, POOL_FIRST, CostModel, Step
from xdeepfm_kernels.ops.arguments import encode_steps, unflatten_stack
from xdeepfm_kernels.ops.autograd import run_steps
from xdeepfm_kernels.ops.modes import ExecutionPath
from xdeepfm_kernels.ops.plan import ProblemShape, build_layer_steps, make_plan

parametrize_subjects = pytest.mark.parametrize("name", SUBJECT_NAMES)
OPS = torch.ops.xdeepfm_kernels


def assert_matches_baseline(name, compute_results):
    fused, baseline = build_pair(name)
    assert_all_close(compute_results(fused), compute_results(baseline))


@parametrize_subjects
def test_training_step_uses_kernels(name):
    assert_matches_baseline(name, lambda model: run_training_step(model, make_input()))
    fused = build_pair(name).fused
    assert_uses_fused_op(lambda: run_training_step(fused, make_input()))


def test_modules_use_rewrites():
    costs = CostModel(*backends.get_cost_coefficients("auto", torch.device("cpu"), torch.float32))
    for heads, kind in ((0, POOL_FIRST), (1, FOLDED_TAIL)):
        plan = make_plan(
            build_layer_steps(FIELDS, LINEAR_WIDTHS), True, ProblemShape(BATCH, FIELDS, DIM, heads), costs
        )
        assert plan.steps[-1].kind == kind


@parametrize_subjects
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_matches_baseline(name, input_dtype):
    fused, baseline = build_pair(name)
    x0 = make_input(24).to(input_dtype)
    float64_results = run_training_step(deepcopy(baseline).double(), x0.double())
    actual, expected = (
        run_training_step(model, x0, torch.autocast("cpu")(model.__call__)) for model in (fused, baseline)
    )
    if name == "score":  # `ScoringCIN` adds a float32 bias outside the CIN
        expected[0] = expected[0].float()
    for fused_tensor, baseline_tensor, float64_tensor in zip(actual, expected, float64_results, strict=True):
        assert fused_tensor.dtype == baseline_tensor.dtype
        tolerance = compute_tolerance(compute_relative_error(baseline_tensor, float64_tensor), torch.bfloat16)
        assert compute_relative_error(fused_tensor, float64_tensor) <= tolerance


@parametrize_subjects
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_matches_baseline(name, reentrant):
    def compute_results(model):
        x0 = make_input(requires_grad=True)
        output = checkpoint(model, x0, use_reentrant=reentrant)
        output.backward(make_grad_output(output))
        return [output, x0.grad, *(parameter.grad for parameter in get_trainable_parameters(model))]

    assert_matches_baseline(name, compute_results)


@parametrize_subjects
def test_second_derivatives_match_baseline(name):
    def compute_results(model):
        inputs = [
            make_input(dtype=torch.float64, requires_grad=True),
            *get_trainable_parameters(model.double()),
        ]
        gradients = torch.autograd.grad(model(inputs[0]).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    assert_matches_baseline(name, compute_results)


@parametrize_subjects
def test_per_sample_gradients_match_baseline(name):
    def compute_results(model):
        def compute_loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample[None]).square().sum()

        parameters = {key: value.detach() for key, value in model.named_parameters()}
        actual = torch.vmap(torch.func.grad(compute_loss), in_dims=(None, 0))(parameters, make_input(4))
        return [actual[key] for key in sorted(actual, key=lambda key: key.removeprefix("cin."))]

    assert_matches_baseline(name, compute_results)


@parametrize_subjects
def test_vmap_matches_baseline(name):
    assert_matches_baseline(name, lambda model: torch.vmap(model)(make_input(6).unflatten(0, (2, 3))))


@parametrize_subjects
def test_jvp_matches_baseline(name):
    assert_matches_baseline(
        name, lambda model: torch.func.jvp(model, (make_input(5),), (make_input(5, seed=3),))
    )


@parametrize_subjects
def test_dual_tensors_match_baseline(name):
    def compute_results(model):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(make_input(5), make_input(5, seed=3))))

    assert_matches_baseline(name, compute_results)


@parametrize_subjects
@pytest.mark.parametrize("through_vmap", [False, True])
def test_batched_backward_matches_baseline(name, through_vmap):
    def compute_results(model):
        x0 = make_input(requires_grad=True)
        output = model(x0)
        grads = torch.stack([make_grad_output(output), torch.ones_like(output)])
        backward = partial(torch.autograd.grad, output, x0)
        return torch.vmap(backward)(grads) if through_vmap else backward(grads, is_grads_batched=True)

    assert_matches_baseline(name, compute_results)


@parametrize_subjects
def test_inference_mode_matches_baseline(name):
    fused, baseline = build_pair(name)
    with torch.inference_mode():
        assert_all_close(fused(make_input()), baseline(make_input()))
        assert_uses_fused_op(lambda: fused(make_input()))
    assert_all_close(run_training_step(fused, make_input()), run_training_step(baseline, make_input()))


@parametrize_subjects
def test_forward_accepts_meta_and_fake_tensors(name):
    fused, baseline = build_pair(name)
    shapes = [tensor.shape for tensor in run_training_step(baseline, make_input())]
    x0 = make_input()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert fused(mode.from_tensor(x0)).shape == shapes[0]
    actual = run_training_step(fused.to("meta"), x0.to("meta"))
    assert [tensor.shape for tensor in actual] == shapes
    assert all(tensor.is_meta for tensor in actual)


@parametrize_subjects
@pytest.mark.parametrize("frozen", [slice(None), slice(0, None, 2), slice(1, None, 2)])
def test_backward_supports_frozen_parameters(name, frozen):
    def compute_results(model):
        for parameter in get_trainable_parameters(model)[frozen]:
            parameter.requires_grad_(False)
        return run_training_step(model, make_input())

    assert_matches_baseline(name, compute_results)


@parametrize_subjects
def test_output_supports_in_place_modification(name):
    assert_matches_baseline(
        name, lambda model: run_training_step(model, make_input(), lambda x0: model(x0).mul_(2))
    )


@parametrize_subjects
def test_concurrent_calls_are_bitwise_equal(name):
    fused = build_pair(name).fused
    inputs = [make_input(batch) for batch in (1, 7, 64, 33) * 2]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(partial(run_training_step, fused), inputs))
    with ThreadPoolExecutor(1) as thread:
        for actual, expected in zip(
            results, thread.map(partial(run_training_step, fused), inputs), strict=True
        ):
            assert_all_close(actual, expected, tolerance=0)


def make_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), requires_grad=True)


STEPS = {
    "a layer": [Step(LAYER, 2, 6, 6, 0)],
    "ReLU": [Step(LAYER, 4, 6, 3, 3, True, True), Step(LAYER, 3, 5, 0, 5, False, True)],
    "pooling": [Step(POOL_FIRST, 4, 6, 0, 6, True), Step(LAYER, 4, 3, 3, 0), Step(POOL_FIRST, 3, 2, 0, 2)],
    "a folded tail": [Step(LAYER, 4, 3, 3, 3), Step(FOLDED_TAIL, 3, 6, 0, 2, True)],
}


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("name", STEPS)
def test_custom_ops_pass_opcheck(backend, name):
    steps, x = STEPS[name], make_tensor(3, 2, 5) if name == "a layer" else None
    weights = [make_tensor(step.out_channels, *step.get_factor_sizes(4)) for step in steps]
    biases = [None if step.kind == FOLDED_TAIL else make_tensor(step.out_channels) for step in steps]
    arguments = encode_steps(steps), x, make_tensor(3, 4, 5), weights, biases, backend
    torch.library.opcheck(OPS.stack.default, arguments)
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    torch.library.opcheck(OPS.stack_forward.default, arguments)
    pooled_output, out, saved = OPS.stack_forward(*arguments)
    needs_grad = [value is not None for value in (x, True, *weights, *biases)]
    grad_outputs = pooled_output, out if steps[-1].hidden_channels else None
    torch.library.opcheck(OPS.stack_backward.default, (*arguments, saved, *grad_outputs, needs_grad))


@pytest.mark.parametrize("name", STEPS)
def test_steps_pass_gradcheck(name):
    steps = tuple(STEPS[name])
    weights = [make_tensor(step.out_channels, *step.get_factor_sizes(4)) for step in steps]
    biases = [None if step.kind == FOLDED_TAIL else make_tensor(step.out_channels) for step in steps]
    tensors = [make_tensor(2, 2, 3) if name == "a layer" else None, make_tensor(2, 4, 3), *weights, *biases]

    def call(*tensors):
        results = run_steps(unflatten_stack(steps, tensors), ExecutionPath.EAGER, 4, "auto")
        return tuple(result for result in results if result is not None and result.numel())

    inputs = [None if value is None else value.double() for value in tensors]
    assert torch.autograd.gradcheck(call, inputs)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@parametrize_subjects
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("options", [{}, {"create_graph": True}, {"is_grads_batched": True}], ids=str)
def test_backward_runs_in_any_grad_mode(name, mode, options):
    """The head has one output, so a linear stack's backward pass records a graph of its own."""

    def compute_gradients(model):
        x0 = make_input(requires_grad=True)
        features = model(x0)
        scores = features @ make_grad_output(features[0])
        grad_output = (
            make_grad_output(scores)[None] if "is_grads_batched" in options else make_grad_output(scores)
        )
        with mode():
            return torch.autograd.grad(scores, [x0, *get_trainable_parameters(model)], grad_output, **options)

    assert_matches_baseline(name, compute_gradients)
