"""Metadata of traced nodes, and generic graph passes: shape propagation and dead code elimination."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .errors import InputMismatchError
from .op_kinds import OpKind

# The batch size and embedding dim of traced inputs. They are prime, so divisibility shows which sizes
# derive from them.
TRACE_BATCH, TRACE_DIM = 1009, 1013


def is_symbolic(size: int) -> bool:
    """Whether a traced size is a multiple of the batch size or of the embedding dim."""
    return size > 0 and (size % TRACE_BATCH == 0 or size % TRACE_DIM == 0)


class SizeBindings(NamedTuple):
    """Concrete values for the two symbolic sizes."""

    batch: int
    dim: int

    def evaluate_shape(self, traced_shape: Iterable[int]) -> tuple[int, ...]:
        """Substitute `batch` for `TRACE_BATCH` and `dim` for `TRACE_DIM` in `traced_shape`."""
        return tuple(self._evaluate_size(size) for size in traced_shape)

    def _evaluate_size(self, size: int) -> int:
        if not is_symbolic(size):
            return size
        if size % TRACE_BATCH == 0:
            return self._evaluate_size(size // TRACE_BATCH) * self.batch
        return self._evaluate_size(size // TRACE_DIM) * self.dim


@dataclass
class NodeInfo:
    """What the tracer recorded about a node."""

    name: str  # of the op or submodule; also used in messages
    kind: OpKind
    position: int  # in execution order
    evaluate: Callable[..., Any]  # takes the node's arguments, with tensors in place of nodes
    shape: Any = None  # a tuple for one tensor, a list of tuples for several
    dtype: torch.dtype | None = None
    is_in_place: bool = False
    is_shape_read: bool = False  # by the traced Python code
    mutated_at: float = math.inf  # the position of the in-place op that overwrote the result

    @property
    def numel(self) -> int:
        """The element count, or 0 unless the result is a single floating-point tensor."""
        return math.prod(self.shape) if self.dtype is not None and self.dtype.is_floating_point else 0

    @property
    def is_batched(self) -> bool:
        return self.numel > 0 and self.numel % TRACE_BATCH == 0


def get_info(node: Node) -> NodeInfo:
    return node.meta["info"]


def set_info(node: Node, info: NodeInfo) -> None:
    node.meta["info"] = info


def get_result_shape(result: Any) -> Any:
    """Return the `NodeInfo.shape` of an op's result."""
    if isinstance(result, Tensor):
        return tuple(result.shape)
    return [get_result_shape(item) for item in result] if isinstance(result, tuple | list) else None


def is_unmodified_at(node: Node, reader: Node) -> bool:
    """Whether no in-place op overwrites the result of `node` before `reader` runs."""
    return get_info(node).mutated_at > get_info(reader).position


def find_ancestors(nodes: Iterable[Node], stop_at: Callable[[Node], bool] = lambda node: False) -> set[Node]:
    """Return `nodes` and their transitive inputs, without visiting the inputs of a `stop_at` node."""
    visited, worklist = set(), list(nodes)
    while worklist:
        node = worklist.pop()
        if node not in visited:
            visited.add(node)
            worklist += [] if stop_at(node) else node.all_input_nodes
    return visited


def eliminate_dead_code(graph: Graph, keep: Container[Node] = ()) -> None:
    """Erase unused nodes, except those in `keep` and those that may have side effects."""
    for node in reversed(graph.nodes):
        info = node.meta.get("info")
        # An opaque op may consume random numbers or update running statistics.
        has_side_effect = info is not None and (info.kind is OpKind.OPAQUE or info.is_in_place)
        if not node.users and not has_side_effect and node.op != "placeholder" and node not in keep:
            graph.erase_node(node)


def evaluate_node(node: Node, values: dict[Node, Any]) -> Any:
    """Run the op of `node` on the `values` of its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return get_info(node).evaluate(*args, **kwargs)


def propagate_shapes(nodes: Iterable[Node], sizes: SizeBindings) -> dict[Node, Any]:
    """Run `nodes` on meta tensors at `sizes`, and return the result of each.

    Raises `InputMismatchError` if a shape differs from the traced shape evaluated at `sizes`. This detects
    size-dependent ops that have no effect at the traced sizes, such as `[:4096]` or `squeeze()`.
    """
    values: dict[Node, Any] = {}
    for node in nodes:
        info = get_info(node)
        reason = f"depends on the size of its input, in {info.name}"
        try:
            values[node] = sizes if node.op == "placeholder" else evaluate_node(node, values)
        except Exception as error:
            raise InputMismatchError(reason) from error
        actual_shape = get_result_shape(values[node])
        if isinstance(info.shape, list):
            is_expected = actual_shape == [sizes.evaluate_shape(shape) for shape in info.shape]
        else:
            is_expected = info.shape is None or actual_shape == sizes.evaluate_shape(info.shape)
        if not is_expected:
            raise InputMismatchError(reason)
    return values
