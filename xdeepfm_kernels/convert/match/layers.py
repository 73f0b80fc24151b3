"""Matches single CIN layers in a traced graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..capture.graph import TRACE_BATCH, find_ancestors, get_info, is_unmodified_at
from ..capture.op_kinds import CONCAT_OPS, CONTRACTION_OPS, PRODUCT_OPS, OpKind
from .evaluation import RandomEvaluation, is_congruent
from .patterns import LayerMatch, TensorView, enumerate_views


def find_layers(graph: Graph, traced_dim: int, evaluations: Sequence[RandomEvaluation]) -> list[LayerMatch]:
    """Return the CIN layers of `graph` in execution order, and compute the values of `evaluations`.

    `traced_dim` is the embedding dim of the trace. A layer must match in every evaluation.
    Raises `InputMismatchError` if an op fails on the random inputs.
    """
    matcher = _LayerMatcher(traced_dim, evaluations)
    for node in graph.nodes:
        matcher.visit_node(node)
    return list(matcher.layers.values())


def find_outer_products(graph: Graph, traced_dim: int) -> list[Node]:
    """Return the nodes that multiply two batched tensors into a larger one."""
    products = []
    for node in graph.nodes:
        info = get_info(node)
        if info.name in PRODUCT_OPS and info.numel % (TRACE_BATCH * traced_dim) == 0:
            operands: list[Node] = []  # unlike `all_input_nodes`, this keeps duplicates, as in `x0 * x0`
            map_arg((node.args, node.kwargs), operands.append)
            factor_numels = [get_info(operand).numel for operand in operands if get_info(operand).is_batched]
            if len(factor_numels) > 1 and info.numel > max(factor_numels):
                products.append(node)
    return products


class _LayerMatcher:
    def __init__(self, traced_dim: int, evaluations: Sequence[RandomEvaluation]) -> None:
        self.layers: dict[Node, LayerMatch] = {}  # keyed by output node
        self._traced_dim, self._evaluations = traced_dim, evaluations

    def visit_node(self, node: Node) -> None:
        """Evaluate `node`, and record a layer if `node` is its output."""
        for evaluation in self._evaluations:
            evaluation.compute_value(node)
        info = get_info(node)
        if info.kind is not OpKind.POLYNOMIAL or not self._count_channels(node):
            return
        if info.name == "add":
            layer = self._match_bias_add(node) or self._match_layer(node)
        elif info.name in PRODUCT_OPS | CONTRACTION_OPS | CONCAT_OPS:
            layer = self._match_layer(node)
        else:
            return
        if layer is not None:
            self.layers[node] = layer
            for evaluation in self._evaluations:
                evaluation.randomize_value(node)

    def _count_channels(self, node: Node) -> int:
        """Return C if `node` has B·C·D elements for a C that is independent of B, and otherwise 0."""
        channel_count, remainder = divmod(get_info(node).numel, TRACE_BATCH * self._traced_dim)
        return 0 if remainder or channel_count % TRACE_BATCH == 0 else channel_count

    def _find_operands(self, node: Node) -> list[Node]:
        """Return the tensors that reach `node` through polynomial ops and are unmodified when it runs."""

        def is_variable(ancestor: Node) -> bool:
            return get_info(ancestor).kind is not OpKind.POLYNOMIAL or ancestor in self.layers

        operands = [
            ancestor
            for ancestor in find_ancestors(node.all_input_nodes, stop_at=is_variable)
            if get_info(ancestor).numel and is_unmodified_at(ancestor, node)
        ]
        return sorted(operands, key=lambda operand: get_info(operand).position)

    def _match_layer(self, node: Node) -> LayerMatch | None:
        H, operands = self._count_channels(node), self._find_operands(node)
        weight_nodes = [operand for operand in operands if not get_info(operand).is_batched]
        biases = [None, *(operand for operand in weight_nodes if get_info(operand).numel == H)]
        for weight_node in weight_nodes:
            pair_count, remainder = divmod(get_info(weight_node).numel, H)
            if remainder:
                continue
            for x, x0 in self._enumerate_factors(operands, pair_count):
                for weight in enumerate_views(weight_node, (H, x.shape[1], x0.shape[1])):
                    expected = [
                        evaluation.compute_layer_output(x, x0, weight) for evaluation in self._evaluations
                    ]
                    for bias in biases:
                        if output := self._find_output_view(node, expected, bias):
                            return LayerMatch(x, x0, weight, bias, output)
        return None

    def _match_bias_add(self, node: Node) -> LayerMatch | None:
        """Extend a matched layer to `node`, if `node` adds a bias to its output and is its only user."""
        operands = self._find_operands(node)
        input_layers = [self.layers[operand] for operand in operands if operand in self.layers]
        if len(input_layers) != 1 or input_layers[0].bias is not None:
            return None
        (layer,) = input_layers
        is_only_user = all(len(operand.users) == 1 for operand in operands if get_info(operand).is_batched)
        layer_inputs = layer.x, layer.x0, layer.weight
        if not is_only_user or not all(is_unmodified_at(view.node, node) for view in layer_inputs):
            return None
        expected = [evaluation.read_view(layer.output) for evaluation in self._evaluations]
        for bias in operands:
            has_bias_shape = get_info(bias).numel == self._count_channels(node) == layer.output.shape[1]
            if has_bias_shape and (output := self._find_output_view(node, expected, bias)):
                del self.layers[layer.output.node]
                return layer._replace(bias=bias, output=output)
        return None

    def _enumerate_factors(
        self, operands: list[Node], pair_count: int
    ) -> Iterator[tuple[TensorView, TensorView]]:
        """Yield each `(x, x0)` whose channel counts multiply to `pair_count`, earliest nodes first."""
        operands_by_channel_count = defaultdict(list)
        for operand in operands:
            operands_by_channel_count[self._count_channels(operand)].append(operand)
        for first in operands:
            channel_count = self._count_channels(first)
            if not channel_count or pair_count % channel_count:
                continue
            for second in operands_by_channel_count[pair_count // channel_count]:
                if get_info(second).position >= get_info(first).position:
                    # The product is symmetric, but the kernels are tuned for x0 being the field embeddings.
                    x0, x = sorted(
                        (first, second),
                        key=lambda factor: (self._depends_on_layer(factor), self._count_channels(factor)),
                    )
                    yield from product(self._enumerate_views(x), self._enumerate_views(x0))

    def _depends_on_layer(self, node: Node) -> bool:
        return not find_ancestors([node]).isdisjoint(self.layers)

    def _enumerate_views(self, node: Node, permutation: tuple[int, ...] | None = None) -> list[TensorView]:
        return enumerate_views(node, (TRACE_BATCH, self._count_channels(node), self._traced_dim), permutation)

    def _find_output_view(self, node: Node, expected: list[Tensor], bias: Node | None) -> TensorView | None:
        """Return the view of `node` that equals `expected` plus `bias`, if there is one."""
        # View the node in memory order, so that the rewriter can reproduce its strides.
        strides = self._evaluations[0].values[node].stride()
        memory_order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
        if bias is not None:
            expected = [
                output + evaluation.values[bias].reshape(-1, 1)
                for evaluation, output in zip(self._evaluations, expected, strict=True)
            ]
        for view in self._enumerate_views(node, memory_order):
            if is_congruent(self._evaluations, view, expected):
                return view
        return None
