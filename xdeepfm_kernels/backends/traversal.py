"""Traversal of a stack's steps, for a backend that takes them one at a time."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from .interface import FOLDED_TAIL, LAYER, POOL_FIRST, NeedsGrad, Step

STACK_INPUT = -1  # as a source: the stack's own x, or x0 if it has none


class StepContext(NamedTuple):
    """A step with its index `k`, its input and its output columns."""

    k: int
    step: Step
    source: int  # the step whose hidden channels are its x, or STACK_INPUT
    columns: slice  # its columns of the pooled output


class StepVisitor(Protocol):
    """One direction of one call. It keeps the activations, or their gradients, by source."""

    def visit_layer(self, context: StepContext) -> None: ...

    def visit_pool_first(self, context: StepContext) -> None: ...

    def visit_folded_tail(self, context: StepContext) -> None: ...


def iterate_steps(steps: tuple[Step, ...]) -> Iterator[StepContext]:
    source, column = STACK_INPUT, 0
    for k, step in enumerate(steps):
        yield StepContext(k, step, source, slice(column, column + step.pooled_channels))
        source, column = k if step.hidden_channels else source, column + step.pooled_channels


def traverse_forward(steps: tuple[Step, ...], visitor: StepVisitor) -> None:
    for context in iterate_steps(steps):
        _dispatch_step(context, visitor)


def traverse_backward(steps: tuple[Step, ...], needs_grad: NeedsGrad, visitor: StepVisitor) -> None:
    """Stops where no earlier gradient is needed. Several steps may read one source; their gradients add."""
    for context in reversed(list(iterate_steps(steps))):
        if needs_grad.is_needed_before(context.k + 1):
            _dispatch_step(context, visitor)


def needs_source_grad(context: StepContext, needs_grad: NeedsGrad) -> bool:
    """Whether the gradient of a step's x or of x0 leads to one that is needed."""
    return needs_grad.is_needed_before(context.source + 1)


def _dispatch_step(context: StepContext, visitor: StepVisitor) -> None:
    {
        LAYER: visitor.visit_layer,
        POOL_FIRST: visitor.visit_pool_first,
        FOLDED_TAIL: visitor.visit_folded_tail,
    }[context.step.kind](context)
