"""Bad input, and unusual input that must work."""

import re

import pytest
import torch
from plan_overrides import prefer_variants

from xdeepfm_kernels import CIN, available_backends, cin_layer, reference, use_backend
from xdeepfm_kernels.backends.cpu.cost_model import KernelVariant

X, X0, WEIGHT, BIAS = torch.ones(2, 3, 5), torch.ones(2, 4, 5), torch.ones(6, 3, 4), torch.ones(6)


@pytest.mark.parametrize(
    ("change", "actual", "expected"),
    [
        ({"x": X[0]}, "x has 2 dimensions", "expected 3"),
        ({"x": X[:1]}, "x has batch = 1", "expected 2"),
        ({"x": X[:, :, :4]}, "x has dim = 4", "expected 5"),
        ({"x": X.double()}, "torch.float64", "expected torch.float32"),
        ({"x": X.tolist()}, "x is a list", "expected a tensor"),
        ({"x0": X0.long()}, "torch.int64", "expected float32"),
        ({"x0": X0[:, :0]}, "fields = 0", "at least 1"),
        ({"weight": WEIGHT[:, :2]}, "previous width = 2", "expected 3"),
        ({"weight": WEIGHT[:, :, :3]}, "fields = 3", "expected 4"),
        ({"weight": WEIGHT.to("meta")}, "is on meta", "expected cpu"),
        ({"bias": BIAS[:5]}, "width = 5", "expected 6"),
        ({"bias": BIAS.half()}, "torch.float16", "expected torch.float32"),
    ],
)
def test_cin_layer_error_names_actual_and_expected(change, actual, expected):
    with pytest.raises((TypeError, ValueError), match=f"{re.escape(actual)}.*{expected}"):
        cin_layer(**{"x": X, "x0": X0, "weight": WEIGHT, "bias": BIAS} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CIN(0), "num_fields is 0; expected at least 1"),
        (lambda: CIN(3.5), "num_fields is 3.5; expected a whole number"),
        (lambda: CIN(3, ()), "is 0; expected at least 1"),
        (lambda: CIN(3, (4, -1)), "is -1; expected at least 1"),
        (lambda: CIN(3, (5, 4), split_half=True), "is 5; expected an even width"),
        (lambda: CIN(3, activation="gelu"), "'gelu'; expected None, 'relu' or a module"),
        (lambda: CIN(3)(X0), "fields = 4.*expected 3"),
        (lambda: CIN(4)(X0[0]), "2 dimensions.*expected 3"),
        (lambda: CIN(4)(X0.double()), "float32; expected torch.float64"),
        (lambda: CIN(4).score(X0, torch.ones(1, 63)), "output_dim = 63.*expected 64"),
    ],
)
def test_cin_error_names_actual_and_expected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_cin_validates_after_cached_call_of_same_shape():
    cin = CIN(4)
    cin(X0)
    with pytest.raises(TypeError, match="float64"):
        cin(X0.double())


@pytest.mark.parametrize("activation", [None, "relu"])
def test_cin_backward_handles_one_sample_with_concatenated_features(activation):
    """The output gradient is a one-row slice, which is contiguous despite its larger row stride."""
    torch.manual_seed(0)
    cin, x0, head = CIN(4, (6, 5), activation=activation), torch.randn(1, 4, 5), torch.randn(20)

    def compute_gradients(backend):
        with use_backend(backend):
            concatenated = torch.cat([cin(x0), torch.ones(1, 9)], dim=1)
        return torch.autograd.grad((concatenated * head).sum(), list(cin.parameters()))

    torch.testing.assert_close(compute_gradients("cpu"), compute_gradients("portable"))


def test_cin_default_stack_has_expected_size():
    assert sum(parameter.numel() for parameter in CIN(20, (32, 32)).parameters()) == 33_280


@pytest.mark.parametrize("backend", available_backends())
@pytest.mark.parametrize("activation", [None, "relu"])
def test_cin_accepts_empty_batch(backend, activation):
    cin, x0 = CIN(4, (6, 3), bias=True, activation=activation), torch.ones(0, 4, 5, requires_grad=True)
    with use_backend(backend):
        features, scores = cin(x0), cin.score(x0, torch.ones(2, 9))
    (features.sum() + scores.sum()).backward()
    assert (features.shape, scores.shape, x0.grad.shape) == ((0, 9), (0, 2), x0.shape)
    assert not any(parameter.grad.any() for parameter in cin.parameters())


LAYOUTS = {
    "last two axes transposed": lambda t: t.mT.contiguous().mT,
    "first two axes transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "a slice": lambda t: torch.nn.functional.pad(t, (1, 2, 3, 1))[:, 3:-1, 1:-2],
    **{f"axis {a} broadcast": lambda t, a=a: t.narrow(a, 0, 1).expand_as(t) for a in range(3)},
    "negated lazily": lambda t: torch.complex(t, t).conj().imag,
}


@pytest.mark.parametrize("variant", [KernelVariant.DENSE, KernelVariant.SPARSE_GRAD, KernelVariant.SMALL_M])
@pytest.mark.parametrize("sizes", [(3, 9, 10, 11, 12), (3, 9, 10, 1, 12), (1, 1, 9, 5, 1), (3, 9, 1, 4, 2)])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_cin_accepts_any_strides(layout, sizes, variant):
    B, P, m, D, H = sizes
    # Small integers, so that every sum is exact.
    shapes = (B, P, D), (B, m, D), (H, P, m), (B, H, D)
    *inputs, grad = (layout(torch.randint(-3, 4, shape).float()).requires_grad_() for shape in shapes)
    with prefer_variants(variant):
        actual, expected = cin_layer(*inputs), reference.cin_layer(*inputs)
        assert actual.is_contiguous()
        assert torch.equal(actual, expected)
        assert all(map(torch.equal, *(torch.autograd.grad(out, inputs, grad) for out in (actual, expected))))


@pytest.mark.parametrize("backend", available_backends())
@pytest.mark.parametrize("input_index", range(4))
def test_backward_computes_single_requested_gradient(backend, input_index):
    inputs = [torch.randn_like(tensor) for tensor in (X, X0, WEIGHT, BIAS)]
    leaf = inputs[input_index].requires_grad_()
    with use_backend(backend):
        actual = torch.autograd.grad(cin_layer(*inputs).square().sum(), leaf)
    expected = torch.autograd.grad(reference.cin_layer(*inputs).square().sum(), leaf)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", available_backends())
@pytest.mark.parametrize("variant", list(KernelVariant)[1:])
def test_nan_input_propagates_only_within_its_sample(backend, variant):
    cin, x0 = CIN(9, (10, 10), activation="relu"), torch.randn(40, 9, 7)
    x0[17, 3, 2] = torch.nan
    with use_backend(backend), prefer_variants(variant):
        features = cin(x0.requires_grad_())
        features.sum().backward()
    is_nan_sample = torch.arange(40) == 17
    assert torch.equal(features.isnan(), is_nan_sample[:, None].expand(40, 20))
    assert torch.equal(x0.grad.isnan().flatten(1).any(dim=1), is_nan_sample)
    assert all(parameter.grad.isnan().any() for parameter in cin.parameters())


@pytest.mark.parametrize("backend", available_backends())
@pytest.mark.parametrize("variant", list(KernelVariant)[1:])
def test_nan_weight_propagates_through_inactive_channel(backend, variant):
    cin = CIN(9, (10, 10), bias=True, activation="relu")
    cin.layers[0].bias.data[0] = -1e9
    cin.layers[1].weight.data[4, 0] = torch.nan
    with use_backend(backend), prefer_variants(variant):
        features = cin(torch.randn(40, 9, 7))
    assert torch.equal(features.isnan(), (torch.arange(20) == 14).expand(40, 20))
