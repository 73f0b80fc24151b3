"""The records that describe a CIN layer or stack in a traced graph."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise, permutations
from operator import mul
from typing import NamedTuple

from torch.fx import Node

from ...stack import Convention
from ..capture.graph import get_info


class TensorView(NamedTuple):
    """Interprets the result of `node` as a 3-D tensor: an activation [B, channels, D] or a weight [H,P,m]."""

    node: Node
    shape: tuple[int, int, int]
    axis_order: tuple[int, ...]  # the order of those axes in the node, which may merge or split them
    permutation: tuple[int, ...] | None = None  # applied to the node first


class LayerMatch(NamedTuple):
    """A subgraph that computes `output = cin_layer(x, x0, weight, bias)`."""

    x: TensorView
    x0: TensorView
    weight: TensorView
    bias: Node | None
    output: TensorView


class StackMatch(NamedTuple):
    """A subgraph that computes `features = run_stack(...)`."""

    layers: list[LayerMatch]
    convention: Convention  # assumes previous-major weights
    last_pooled_channels: slice  # the output channels of the last layer that reach `features`
    features: Node
    internal_nodes: set[Node]  # from the output of the first layer to `features`


def enumerate_views(
    node: Node, shape: tuple[int, int, int], permutation: tuple[int, ...] | None = None
) -> list[TensorView]:
    """Return a view for each order of the axes of `shape` that reshapes to the shape of `node`."""
    node_shape = get_info(node).shape
    if permutation is not None:
        node_shape = [node_shape[axis] for axis in permutation]
    if math.prod(node_shape) != math.prod(shape):
        return []
    views = []
    for axis_order in permutations(range(3)):
        # A reshape only merges and splits axes if the prefix products of both shapes form a divisor chain.
        ordered_shape = [shape[axis] for axis in axis_order]
        prefix_products = sorted({*accumulate(node_shape, mul), *accumulate(ordered_shape, mul)})
        if all(larger % smaller == 0 for smaller, larger in pairwise(prefix_products)):
            views.append(TensorView(node, shape, axis_order, permutation))
    return views


def invert_permutation(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(permutation.index(axis) for axis in range(len(permutation)))
