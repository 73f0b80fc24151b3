"""Test subjects: a model for each entry point to the kernels, and an unfused baseline with its weights."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import nn

from xdeepfm_kernels import CIN, accelerate, cin_layer
from xdeepfm_kernels.accuracy import compute_relative_error, unfused_layer

BATCH, FIELDS, DIM = 96, 12, 16
# Wide enough that the planner pools first and folds the head in.
LINEAR_WIDTHS = (8, 96, 256)
# Few enough outputs that none lies within rounding error of 0, where ReLU's gradient is discontinuous.
ACTIVATED_WIDTHS = (6, 4, 3)


class UnfusedCIN(nn.Module):
    """With `swapped`, products are field-major and a split layer's second half feeds the next layer."""

    def __init__(self, activation=None, split_half=False, swapped=False, heads=0):
        super().__init__()
        self.widths = LINEAR_WIDTHS if activation is None else ACTIVATED_WIDTHS
        cin = CIN(FIELDS, self.widths, bias=True, split_half=split_half)
        self.layers, self.activation = cin.layers, activation
        self.split_half, self.swapped = split_half, swapped
        self.head = nn.Linear(cin.output_dim, heads) if heads else None

    def forward(self, x0):
        x, pooled_outputs = x0, []
        for k, convolution in enumerate(self.layers):
            product = torch.einsum("bid,bjd->bijd", *((x0, x) if self.swapped else (x, x0)))
            x = pooled = convolution(product.flatten(1, 2))
            if self.activation is not None:
                x = pooled = self.activation(x)
            if self.split_half and k < len(self.layers) - 1:
                first, second = x.chunk(2, dim=1)
                x, pooled = (second, first) if self.swapped else (first, second)
            pooled_outputs.append(pooled.sum(dim=2))
        features = torch.cat(pooled_outputs, dim=1)
        return features if self.head is None else self.head(features)


class ScoringCIN(nn.Module):
    def __init__(self, cin, head):
        super().__init__()
        self.cin, self.head = cin, head

    def forward(self, x0):
        return self.cin.score(x0, self.head.weight) + self.head.bias


class TwoLayers(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.first = nn.Parameter(torch.randn(7, FIELDS, FIELDS) / FIELDS)
        self.second = nn.Parameter(torch.randn(5, 7, FIELDS) / FIELDS)
        self.bias = nn.Parameter(torch.randn(5))

    def forward(self, x0):
        return self.layer(self.layer(x0, x0, self.first), x0, self.second, self.bias).sum(dim=2)


class ModelPair(NamedTuple):
    fused: nn.Module
    baseline: nn.Module


def _build_cin_pair(baseline):
    cin = CIN(
        FIELDS,
        baseline.widths,
        bias=True,
        activation=deepcopy(baseline.activation),
        split_half=baseline.split_half,
    )
    cin.load_state_dict({key: value for key, value in baseline.state_dict().items() if "head" not in key})
    return ModelPair(cin if baseline.head is None else ScoringCIN(cin, deepcopy(baseline.head)), baseline)


def _build_converted_pair(baseline):
    fused = accelerate(deepcopy(baseline))
    assert type(fused) is not UnfusedCIN
    return ModelPair(fused, baseline)


def _build_layer_pair():
    baseline = TwoLayers(unfused_layer)
    fused = deepcopy(baseline)
    fused.layer = cin_layer
    return ModelPair(fused, baseline)


_BUILDERS = {
    "cin_layer": _build_layer_pair,
    "linear": lambda: _build_cin_pair(UnfusedCIN()),
    "relu": lambda: _build_cin_pair(UnfusedCIN(nn.ReLU(), split_half=True)),
    "prelu": lambda: _build_cin_pair(UnfusedCIN(nn.PReLU(), split_half=True)),
    "score": lambda: _build_cin_pair(UnfusedCIN(heads=1)),
    "converted relu": lambda: _build_converted_pair(
        UnfusedCIN(nn.ReLU(), split_half=True, swapped=True, heads=1)
    ),
    "converted prelu": lambda: _build_converted_pair(UnfusedCIN(nn.PReLU(), swapped=True)),
    "converted score": lambda: _build_converted_pair(UnfusedCIN(swapped=True, heads=2)),
}
SUBJECT_NAMES = list(_BUILDERS)
MODULE_SUBJECT_NAMES = SUBJECT_NAMES[1:]


def build_pair(name):
    torch.manual_seed(0)
    return _BUILDERS[name]()


def make_input(batch=BATCH, seed=1, **options):
    return torch.randn(batch, FIELDS, DIM, generator=torch.Generator().manual_seed(seed), **options)


def make_grad_output(output):
    """The mean is 1, since with a mean of 0 a bias's gradient would be dominated by cancellation error."""
    return 1 + torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output)


def run_training_step(model, x0, call=None):
    """Return the output, the gradient of `x0`, and the parameters' gradients sorted by parameter name."""
    x0 = x0.detach().requires_grad_()
    output = model(x0) if call is None else call(x0)
    return [
        output,
        *torch.autograd.grad(output, [x0, *get_trainable_parameters(model)], make_grad_output(output)),
    ]


def get_trainable_parameters(model):
    named_parameters = sorted(
        (name.removeprefix("cin."), parameter) for name, parameter in model.named_parameters()
    )
    return [parameter for _, parameter in named_parameters if parameter.requires_grad]


def assert_all_close(actual, expected, tolerance=1e-5):
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor.shape, actual_tensor.dtype) == (expected_tensor.shape, expected_tensor.dtype)
        error = compute_relative_error(actual_tensor, expected_tensor)
        assert error <= tolerance, f"relative error {error} in a tensor of {actual_tensor.shape}"


def profile_op_names(call):
    """Return the names of the ops that `call()` runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


def assert_uses_fused_op(call):
    names = profile_op_names(call)
    assert "xdeepfm_kernels::stack" in names or "xdeepfm_kernels::stack_forward" in names
    assert not any("conv" in name for name in names)
