"""Accuracy checks that every backend must pass on layers, steps and stacks, for any device and dtype."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from hypothesis import strategies as st
from torch.nn.functional import pad

from xdeepfm_kernels import CIN, cin_layer, use_backend
from xdeepfm_kernels.accuracy import AccuracyChecker, Precision, list_failures
from xdeepfm_kernels.backends.interface import FOLDED_TAIL, LAYER, POOL_FIRST, Stack, Step
from xdeepfm_kernels.bench.networks import CinWithHead, build_checker, make_functional
from xdeepfm_kernels.ops.autograd import run_steps
from xdeepfm_kernels.ops.modes import ExecutionPath


class LayerCase(NamedTuple):
    B: int
    P: int  # 0 means that x is x0
    m: int
    D: int
    H: int
    bias: bool = True
    strided: bool = False
    scale: float = 1.0


class StepsCase(NamedTuple):
    """An arbitrary sequence of steps, including ones that the planner would not select."""

    B: int
    m: int
    D: int
    steps: tuple[Step, ...]
    has_x: bool = False
    bias: bool = True
    strided: bool = False


class StackCase(NamedTuple):
    B: int
    m: int
    D: int
    widths: tuple[int, ...]
    bias: bool = True
    relu: bool = False
    split_half: bool = False
    heads: int = 0  # the head's outputs, or 0 for the features. With 1, their gradient has rank one.
    scale: float = 1.0
    through_score: bool = True  # or else `head(cin(x0))`
    gradients: bool = True  # or else inference


LARGE_CASES = {
    "long samples": LayerCase(3, 5, 4, 517, 9),
    "many rows, symmetric": LayerCase(2001, 0, 6, 7, 11),
    "many rows": LayerCase(2001, 6, 15, 7, 23),
    "many fields, symmetric": LayerCase(25, 0, 131, 10, 7),
    "many fields": LayerCase(25, 35, 263, 10, 15),
    "many channels": LayerCase(50, 9, 23, 10, 531),
    "one row": LayerCase(1, 70, 39, 1, 201),
}


def size_strategy(max_size):
    """Sizes from 1 to `max_size`, biased toward 1 and toward sizes within 1 of a tile size."""
    boundary_sizes = [
        tile_size + offset for tile_size in (4, 6, 8, 16, 24, 32, 48, 64, 128, 256) for offset in (-1, 0, 1)
    ]
    return st.one_of(
        st.sampled_from([1, *(n for n in boundary_sizes if n <= max_size)]), st.integers(1, max_size)
    )


def scale_strategy(dtype):
    """Input scales. In float16 the unfused layer underflows at a scale below 1."""
    return st.sampled_from([1.0] if dtype == torch.float16 else [1.0, 1e-4])


@st.composite
def layer_cases(draw, dtype, batch=33, channels=33, dim=17, width=70):
    B, m, D, H = (draw(size_strategy(max_size)) for max_size in (batch, channels, dim, width))
    P = draw(st.one_of(st.just(0), size_strategy(channels), size_strategy(channels)))
    return LayerCase(B, P, m, D, H, draw(st.booleans()), draw(st.booleans()), draw(scale_strategy(dtype)))


@st.composite
def steps_cases(draw, batch=17, channels=17, dim=9):
    def draw_boolean():
        return draw(st.booleans())

    B, m, D = (draw(size_strategy(max_size)) for max_size in (batch, channels, dim))
    has_x, step_count, steps = draw_boolean(), draw(st.integers(1, 3)), []
    P, reads_x0 = draw(size_strategy(channels)) if has_x else m, not has_x
    for is_last in [False] * (step_count - 1) + [True]:
        kind = draw(
            st.sampled_from(
                [LAYER, LAYER, POOL_FIRST, FOLDED_TAIL] if is_last else [LAYER, LAYER, POOL_FIRST]
            )
        )
        H, symmetric = draw(size_strategy(channels)), reads_x0 and draw_boolean()
        if kind == FOLDED_TAIL:
            heads = draw(st.integers(1, 2))
            steps.append(Step(FOLDED_TAIL, P, heads * P, 0, heads, True))
        elif kind == POOL_FIRST:
            steps.append(Step(POOL_FIRST, P, H, 0, H, symmetric, False, draw_boolean()))
        else:
            hidden_channels, pooled_channels = draw(
                st.sampled_from([(H, H), (H // 2, H - H // 2), (0, H), (H, 0), (H - H // 3,) * 2])
            )
            relu = draw_boolean() and not (is_last and hidden_channels)
            steps.append(
                Step(
                    LAYER,
                    P,
                    H,
                    hidden_channels,
                    pooled_channels,
                    symmetric,
                    relu,
                    draw_boolean(),
                    draw_boolean(),
                )
            )
            P, reads_x0 = hidden_channels or P, reads_x0 and not hidden_channels
    return StepsCase(B, m, D, tuple(steps), has_x, draw_boolean(), draw_boolean())


@st.composite
def stack_cases(draw, dtype, batch=33, fields=17, dim=9, width=18):
    bias, relu, split_half = (draw(st.booleans()) for _ in range(3))
    widths = draw(st.lists(size_strategy(width), min_size=1, max_size=3))
    widths = tuple(width + width % 2 * split_half for width in widths)
    B, m, D = (draw(size_strategy(max_size)) for max_size in (batch, fields, dim))
    heads, scale, through_score = draw(st.integers(0, 2)), draw(scale_strategy(dtype)), draw(st.booleans())
    return StackCase(B, m, D, widths, bias, relu, split_half, heads, scale, through_score)


@contextmanager
def use_torch_threads(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def poison_buffers():
    """Fill each new buffer with NaN, so that an element which a kernel leaves unwritten is detected.

    A uint8 buffer has all bits set, which is NaN in every floating-point dtype.
    """

    def wrap_allocator(allocate):
        def allocate_poisoned(*arguments, **options):
            buffer = allocate(*arguments, **options)
            return buffer.fill_(
                torch.nan if buffer.is_floating_point() else 255 if buffer.dtype == torch.uint8 else 1
            )

        return allocate_poisoned

    with (
        mock.patch.object(torch.Tensor, "new_empty", wrap_allocator(torch.Tensor.new_empty)),
        mock.patch.object(torch, "empty_like", wrap_allocator(torch.empty_like)),
    ):
        yield


def _make_noncontiguous(tensor):
    """The same values, with the axes in reverse order in memory and gaps between elements."""
    axes = list(range(tensor.dim()))[::-1]
    return tensor.permute(axes).repeat_interleave(2, dim=-1).contiguous()[..., ::2].permute(axes)


def _with_noncontiguous_tensors(function):
    """Wrap `function` so that its inputs, parameters and output gradients are noncontiguous."""

    def run(*inputs, **parameters):
        outputs = function(
            *map(_make_noncontiguous, inputs), **{k: _make_noncontiguous(v) for k, v in parameters.items()}
        )
        for output in outputs:
            if output.requires_grad:
                output.register_hook(_make_noncontiguous)
        return outputs

    return run


def _assert_within_tolerance(checker, fused, backend):
    with use_backend(backend), poison_buffers():
        failures = list_failures(checker.check_function(fused))
    assert not failures, "; ".join(failures)


def assert_layer_accurate(case, backend, device="cpu", dtype=torch.float32, **precision):
    """`precision` is `tf32=True` or `autocast=True`."""
    B, P, m, D, H = case[:5]
    generator = torch.Generator().manual_seed(99)
    parameters = {"weight": torch.randn(H, P or m, m, generator=generator) * ((P or m) * m) ** -0.5}
    if case.bias:
        parameters["bias"] = torch.randn(H, generator=generator) * case.scale**2
    parameters = {name: tensor.to(device) for name, tensor in parameters.items()}

    def generate_inputs(batch_size, generator):
        channels = {"x0": m, "x": P} if P else {"x0": m}
        return {
            k: torch.randn(batch_size, C, D, generator=generator) * case.scale for k, C in channels.items()
        }

    def bind_layer(layer):
        return lambda x0, x=None, *, weight, bias=None: (layer(x0 if x is None else x, x0, weight, bias),)

    checker, fused = (
        AccuracyChecker(bind_layer, generate_inputs, parameters, Precision(dtype, **precision), B),
        bind_layer(cin_layer),
    )
    _assert_within_tolerance(checker, _with_noncontiguous_tensors(fused) if case.strided else fused, backend)


def _run_reference_steps(case, layer, x0, x, parameters):
    x, pooled_outputs = x0 if x is None else x, []
    for k, step in enumerate(case.steps):
        weight, bias = step.reshape_weight(parameters[f"weight {k}"], case.m), parameters.get(f"bias {k}")
        if step.kind == FOLDED_TAIL:
            x0_with_ones = pad(x0, (0, 0, 0, 1), value=1.0)
            out = layer(x0_with_ones, x0_with_ones, weight, None).unflatten(1, (step.pooled_channels, -1))
            pooled_outputs.append((out * x[:, None]).sum(dim=(2, 3)))
            continue
        out = layer(x, x0, weight, bias)
        out = out.relu() if step.relu else out
        pooled_outputs.append(out.narrow(1, step.pooled_start, step.pooled_channels).sum(dim=2))
        x = out.narrow(1, step.hidden_start, step.hidden_channels) if step.hidden_channels else x
    return (
        (torch.cat(pooled_outputs, dim=1), x)
        if case.steps[-1].hidden_channels
        else (torch.cat(pooled_outputs, dim=1),)
    )


def assert_steps_accurate(case, backend, device="cpu", dtype=torch.float32, **precision):
    """`precision` is `tf32=True`."""
    generator, parameters = torch.Generator().manual_seed(99), {}
    for k, step in enumerate(case.steps):
        P, m = step.get_factor_sizes(case.m)
        parameters[f"weight {k}"] = (
            torch.randn(step.out_channels, P * m, generator=generator) * (P * m) ** -0.5
        )
        if case.bias and step.kind != FOLDED_TAIL:
            parameters[f"bias {k}"] = torch.randn(step.out_channels, generator=generator)
    parameters = {name: tensor.to(device) for name, tensor in parameters.items()}

    def generate_inputs(batch_size, generator):
        channels = {"x0": case.m, "x": case.steps[0].in_channels} if case.has_x else {"x0": case.m}
        return {name: torch.randn(batch_size, C, case.D, generator=generator) for name, C in channels.items()}

    def fused(x0, x=None, **parameters):
        weights, biases = (
            [parameters.get(f"{kind} {k}") for k in range(len(case.steps))] for kind in ("weight", "bias")
        )
        pooled_output, out = run_steps(
            Stack(case.steps, x, x0, weights, biases), ExecutionPath.EAGER, case.m, backend
        )
        return (pooled_output,) if out is None else (pooled_output, out)

    def bind_layer(layer):
        return lambda x0, x=None, **parameters: _run_reference_steps(case, layer, x0, x, parameters)

    relu = any(step.relu for step in case.steps)
    checker = AccuracyChecker(
        bind_layer, generate_inputs, parameters, Precision(dtype, **precision), case.B, relu
    )
    _assert_within_tolerance(checker, _with_noncontiguous_tensors(fused) if case.strided else fused, backend)


def assert_stack_accurate(case, backend, device="cpu", dtype=torch.float32, **precision):
    """`precision` is `tf32=True` or `autocast=True`."""
    activation = "relu" if case.relu else None
    cin = CIN(case.m, case.widths, bias=case.bias, activation=activation, split_half=case.split_half)
    network = CinWithHead(cin, case.heads, case.through_score)
    generator = torch.Generator().manual_seed(99)
    for name, parameter in network.named_parameters():
        scale = case.scale**2 if "bias" in name else 1.0 if "head" in name else parameter.shape[1] ** -0.5
        parameter.data.normal_(std=scale, generator=generator)

    def generate_inputs(batch_size, generator):
        return {"x0": torch.randn(batch_size, case.m, case.D, generator=generator) * case.scale}

    checker = build_checker(
        network.to(device), generate_inputs, Precision(dtype, **precision), case.B, case.gradients
    )
    _assert_within_tolerance(checker, make_functional(network), backend)
