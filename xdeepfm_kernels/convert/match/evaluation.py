"""Polynomial identity testing: compares subgraphs by what they compute, regardless of how they are written.

The graph is evaluated on random integers. Polynomial ops run normally and opaque ops return new random
values, so each result is a polynomial in independent variables. Polynomials that agree on random inputs are
equal with high probability (Schwartz-Zippel). Arithmetic is exact, modulo a prime, so there is no tolerance.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...stack import outer_product
from ..capture.errors import InputMismatchError
from ..capture.graph import SizeBindings, evaluate_node, get_info, propagate_shapes
from ..capture.op_kinds import CONCAT_OPS, LAYOUT_OPS, OpKind
from .patterns import TensorView, invert_permutation

# A sum of a million products of three residues is exact in float64.
_MODULUS = 2039


class RandomEvaluation:
    """The values of the nodes of `graph`, for random inputs at one batch size and embedding dim."""

    def __init__(self, graph: Graph, sizes: SizeBindings, seed: int) -> None:
        self.values: dict[Node, Any] = {}
        self._sizes = sizes
        self._meta_values = propagate_shapes(graph.nodes, sizes)
        self._generator = torch.Generator().manual_seed(seed)

    def compute_value(self, node: Node) -> None:
        """Set `values[node]`. Call it on each node in graph order."""
        info = get_info(node)
        if info.kind is OpKind.RELU:
            self.values[node] = apply_relu_surrogate(self.values[node.all_input_nodes[0]])
        elif info.kind is OpKind.POLYNOMIAL:
            try:
                value = evaluate_node(node, self.values)
                self.values[node] = value if info.name in LAYOUT_OPS | CONCAT_OPS else value % _MODULUS
            except RuntimeError as error:
                raise InputMismatchError(
                    f"raised RuntimeError in {info.name} when run on random inputs: {error}"
                ) from error
        else:
            self.values[node] = self._generate_random_like(self._meta_values[node])

    def randomize_value(self, node: Node) -> None:
        """Make `node` an independent variable for the nodes after it."""
        self.values[node] = self._generate_random_like(self.values[node])

    def read_view(self, view: TensorView) -> Tensor:
        value, shape = self.values[view.node], self._sizes.evaluate_shape(view.shape)
        if view.permutation is not None:
            value = value.permute(view.permutation)
        value = value.reshape([shape[axis] for axis in view.axis_order])
        return value.permute(invert_permutation(view.axis_order))

    def compute_layer_output(self, x: TensorView, x0: TensorView, weight: TensorView) -> Tensor:
        """Return the output [B,H,D] of a CIN layer without bias, not yet reduced by the modulus."""
        pairs = outer_product(self.read_view(x), self.read_view(x0))
        return torch.einsum("hk,bkd->bhd", self.read_view(weight).flatten(1), pairs)

    def _generate_random_like(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            residues = torch.empty_like(value, dtype=torch.float64, device="cpu")
            return residues.random_(1, _MODULUS, generator=self._generator)
        if isinstance(value, tuple | list):
            return [self._generate_random_like(item) for item in value]
        return value


def is_congruent(
    evaluations: Sequence[RandomEvaluation], actual: TensorView | Node, expected: Sequence[Tensor]
) -> bool:
    """Whether `actual` equals `expected[k]`, modulo the prime, in every `evaluations[k]`."""
    for evaluation, expected_value in zip(evaluations, expected, strict=True):
        value = evaluation.values[actual] if isinstance(actual, Node) else evaluation.read_view(actual)
        if not torch.equal(value, expected_value % _MODULUS):
            return False
    return True


def apply_relu_surrogate(x: Tensor) -> Tensor:
    """A bijection on residues that replaces ReLU, which would be the identity on them."""
    return (x * x * x + 1) % _MODULUS
