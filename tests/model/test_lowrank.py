"""`LowRankCIN` against the reference."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from xdeepfm_kernels import LowRankCIN, reference

small_sizes = st.integers(1, 5)


@given(
    small_sizes,
    small_sizes,
    small_sizes,
    small_sizes,
    st.lists(st.sampled_from([2, 6]), min_size=1, max_size=3),
    st.data(),
)
def test_low_rank_cin_matches_reference_with_expanded_weights(B, m, D, rank, layer_sizes, data):
    bias, use_relu, split_half = (data.draw(st.booleans()) for _ in range(3))
    torch.manual_seed(0)
    cin = LowRankCIN(
        m, layer_sizes, rank=rank, bias=bias, activation="relu" if use_relu else None, split_half=split_half
    )
    for parameter in cin.double().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    x0 = torch.randn(B, m, D, dtype=torch.float64, requires_grad=True)
    head = torch.randn(2, cin.output_dim, dtype=torch.float64)
    weights, biases = [layer.u @ layer.v.mT for layer in cin.layers], [layer.bias for layer in cin.layers]
    expected = reference.cin_stack(x0, weights, biases, torch.relu if use_relu else None, split_half)
    assert_close(cin(x0), expected)
    leaves = [x0, *cin.parameters()]
    assert_close(
        torch.autograd.grad(cin.score(x0, head).sum(), leaves),
        torch.autograd.grad((expected @ head.T).sum(), leaves),
    )


def test_low_rank_cin_materializes_neither_weights_nor_outer_product():
    element_counts = []

    class RecordOutputSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            element_counts.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    cin, x0 = LowRankCIN(300, (8, 8), rank=2), torch.randn(4, 300, 3, requires_grad=True)
    with RecordOutputSizes():
        cin(x0).sum().backward()
    assert max(element_counts) == 8 * 300 * 2  # the size of one factor
