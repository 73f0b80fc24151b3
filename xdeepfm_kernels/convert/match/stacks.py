"""Matches runs of CIN layers, with their activation, split and pooling, that one `run_stack` can replace."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...stack import Convention, run_layers
from ..capture.graph import TRACE_BATCH, find_ancestors, get_info, is_unmodified_at
from ..capture.op_kinds import OpKind
from .evaluation import RandomEvaluation, apply_relu_surrogate, is_congruent
from .patterns import LayerMatch, StackMatch

_SPLIT_CONVENTIONS = [
    Convention(),
    Convention(split_half=True),
    Convention(split_half=True, sends_second_half=True),
]


def find_stacks(
    graph: Graph, layers: list[LayerMatch], evaluations: Sequence[RandomEvaluation]
) -> list[StackMatch]:
    """Return the stacks of `graph`. `layers` and the values of `evaluations` come from `find_layers`."""
    runs: list[list[LayerMatch]] = []
    for layer in layers:
        if layer.x == layer.x0:
            runs.append([layer])
        elif runs:
            runs[-1].append(layer)
    return [stack for run in runs if (stack := _match_stack(graph, run, evaluations)) is not None]


def _match_stack(
    graph: Graph, layers: list[LayerMatch], evaluations: Sequence[RandomEvaluation]
) -> StackMatch | None:
    x0_values = [evaluation.read_view(layers[0].x0) for evaluation in evaluations]
    if not all(is_congruent(evaluations, layer.x0, x0_values) for layer in layers):
        return None
    H = layers[-1].output.shape[1]
    channel_slices = [slice(None)] if H % 2 else [slice(None), slice(H // 2), slice(H // 2, None)]
    for split, has_relu, last_pooled_channels in product(_SPLIT_CONVENTIONS, (False, True), channel_slices):
        if split.split_half and any(layer.output.shape[1] % 2 for layer in layers[:-1]):
            continue
        surrogate_convention = split._replace(activation=apply_relu_surrogate if has_relu else None)
        expected = [
            _compute_features(evaluation, layers, surrogate_convention, last_pooled_channels)
            for evaluation in evaluations
        ]
        if any(value is None for value in expected):
            continue
        features = _find_features_node(graph, evaluations, expected)
        if features is not None and (internal_nodes := _find_internal_nodes(layers, features)):
            convention = split._replace(activation="relu" if has_relu else None)
            return StackMatch(layers, convention, last_pooled_channels, features, internal_nodes)
    return None


def _compute_features(
    evaluation: RandomEvaluation, layers: list[LayerMatch], convention: Convention, last_channels: slice
) -> Tensor | None:
    """Return the pooled features under `convention`, or None if a layer's input contradicts it."""
    expected_inputs: list[Tensor] = []
    outputs = [evaluation.read_view(layer.output) for layer in layers]
    outputs[-1] = outputs[-1][:, last_channels]

    def replay_layer(x: Tensor) -> Tensor:
        expected_inputs.append(x)
        return outputs[len(expected_inputs) - 1]

    features = run_layers(evaluation.read_view(layers[0].x0), [replay_layer] * len(layers), convention)
    for x, layer in zip(expected_inputs, layers, strict=True):
        if not torch.equal(x, evaluation.read_view(layer.x)):
            return None
    return features


def _find_features_node(
    graph: Graph, evaluations: Sequence[RandomEvaluation], expected: list[Any]
) -> Node | None:
    """Return the first node that equals `expected`, provided that it is contiguous like a fused output."""
    shape = (TRACE_BATCH, expected[0].shape[1])
    for node in graph.nodes:
        if get_info(node).shape == shape and is_congruent(evaluations, node, expected):
            return node if evaluations[0].values[node].is_contiguous() else None
    return None


def _find_internal_nodes(layers: list[LayerMatch], features: Node) -> set[Node] | None:
    """Return None if an intermediate has a user outside the stack, or an input is modified in place."""
    inputs = [layers[0].x0.node, *(layer.weight.node for layer in layers)]
    inputs += [layer.bias for layer in layers if layer.bias is not None]
    if not all(is_unmodified_at(node, features) for node in inputs):
        return None
    internal_nodes = {layer.output.node for layer in layers}
    for node in sorted(find_ancestors([features]), key=lambda ancestor: get_info(ancestor).position):
        if not internal_nodes.isdisjoint(node.all_input_nodes):
            internal_nodes.add(node)
    for node in internal_nodes - {features}:
        is_fusible = get_info(node).kind in (OpKind.POLYNOMIAL, OpKind.RELU)
        if not is_fusible or not internal_nodes.issuperset(node.users):
            return None
    return internal_nodes
