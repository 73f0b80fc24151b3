"""A frozen stack's weights, folded for one plan and packed for one backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import internals
from ..backends.interface import Backend, Stack
from .folding import FoldedWeights, fold_weights, upcast_input
from .plan import Plan


class _PackedForward(NamedTuple):
    head: Tensor | None  # a copy of the head that is folded in, if the plan folds one
    folded: FoldedWeights
    forward: Callable[[Tensor, Tensor | None], Tensor]


class PackedWeights:
    """Shared by all executables whose plans have the same steps, whatever their batch sizes."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        dtype: torch.dtype,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
    ) -> None:
        self._plan, self._backend, self._dtype = plan, backend, dtype
        self._weights, self._biases = weights, biases
        self._packed: _PackedForward | None = None  # replaced atomically, so threads need no lock

    def is_compatible(self, plan: Plan, backend: Backend, dtype: torch.dtype) -> bool:
        """Return whether these weights can run `plan` on `backend` in the compute dtype `dtype`."""
        return (
            plan.planned_steps == self._plan.planned_steps
            and backend is self._backend
            and dtype == self._dtype
        )

    def run(self, x0: Tensor, head: Tensor | None) -> Tensor:
        """Return the features or scores, in the accumulator dtype. Repacks if a folded head has changed."""
        packed = self._packed
        if not self._plan.folded:
            return (packed or self._pack(x0, None)).forward(x0, head)
        x0 = upcast_input(self._plan, x0)
        if packed is None or not _are_equal(packed.head, head):
            packed = self._pack(x0, head)
        return packed.folded.add_bias_terms(packed.forward(x0, packed.folded.head), x0)

    def _pack(self, x0: Tensor, head: Tensor | None) -> _PackedForward:
        with torch.inference_mode(False), torch.no_grad(), internals.without_autocast():
            head = None if head is None else head.clone()
            folded = fold_weights(self._plan, self._weights, self._biases, head, x0.shape[1])
            forward = self._backend.prepack(Stack(self._plan.steps, None, x0, folded.weights, folded.biases))
        packed = self._packed = _PackedForward(head, folded, forward)
        return packed


def _are_equal(left: Tensor | None, right: Tensor | None) -> bool:
    return left is not None and right is not None and left.dtype == right.dtype and torch.equal(left, right)
