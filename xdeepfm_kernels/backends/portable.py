"""The stack in plain PyTorch, for every device and dtype that the kernels do not serve.

Activations and their gradients are [B,D,C], so that each (b,d) is one row of a matrix.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import internals
from . import chunked
from .interface import (
    FOLDED_TAIL,
    Backend,
    CostModel,
    ForwardResult,
    Gradients,
    NeedsGrad,
    Stack,
    Step,
    get_accumulator_dtype,
)
from .traversal import (
    STACK_INPUT,
    StepContext,
    iterate_steps,
    needs_source_grad,
    traverse_backward,
    traverse_forward,
)

_CPU_COSTS = CostModel(6, 25, 15, 35, 1, 90, 7e6, 1e7, 15, 5e5)
# Estimated for a GPU that does 10¹³ multiply-adds and moves 10¹¹ numbers a second, with 10 µs for an op.
_DEVICE_COSTS = CostModel(200, 200, 100, 300, 10, 200, 8e8, 5e8, 200, 1e8)


class PortableBackend(Backend):
    name = "portable"

    def get_unsupported_reason(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def get_cost_model(self, device: torch.device, dtype: torch.dtype) -> CostModel:
        return _CPU_COSTS if device.type == "cpu" else _DEVICE_COSTS

    def allocate_saved(self, stack: Stack) -> list[Tensor]:
        """For each step: the activation that the backward pass reads, and a mask of ReLU's zero outputs."""
        x0, saved = stack.x0, []
        for k, step in enumerate(stack.steps):
            activation = (
                step.out_channels
                if step.kind == FOLDED_TAIL
                else step.hidden_channels
                if k < len(stack.steps) - 1
                else 0
            )
            relu_zeros = step.out_channels - step.hidden_channels if step.relu else 0
            saved.append(x0.new_empty((x0.shape[0], x0.shape[2], activation)))
            saved.append(x0.new_empty((x0.shape[0], x0.shape[2], relu_zeros), dtype=torch.bool))
        return saved

    def forward(self, stack: Stack, save_for_backward: bool) -> ForwardResult:
        with internals.without_autocast():
            visitor = _Forward(stack, save_for_backward)
            traverse_forward(stack.steps, visitor)
            return visitor.get_result()

    def backward(
        self,
        stack: Stack,
        saved: Sequence[Tensor],
        grad_pooled: Tensor,
        grad_hidden: Tensor | None,
        needs_grad: NeedsGrad,
    ) -> Gradients:
        with internals.without_autocast():
            visitor = _Backward(stack, saved, grad_pooled, grad_hidden, needs_grad)
            traverse_backward(stack.steps, needs_grad, visitor)
            return visitor.get_gradients()


def _as_samples(activation: Tensor) -> Tensor:
    """[B,D,C] -> [B·D,C,1]: each row as a sample of dim 1."""
    return activation.reshape(-1, activation.shape[2], 1).contiguous()


def _slice_hidden(step: Step, channels: Tensor) -> Tensor:
    return channels.narrow(2, step.hidden_start, step.hidden_channels)


def _slice_pooled(step: Step, channels: Tensor) -> Tensor:
    return channels.narrow(2, step.pooled_start, step.pooled_channels)


def _slice_non_hidden(step: Step, channels: Tensor) -> Tensor:
    return channels.narrow(
        2, 0 if step.hidden_is_last else step.hidden_channels, step.out_channels - step.hidden_channels
    )


class _PassInputs:
    """The inputs that the forward and the backward pass share."""

    def __init__(self, stack: Stack) -> None:
        self.stack, self.x0 = stack, stack.x0.mT
        self.x = {STACK_INPUT: self.x0 if stack.x is None else stack.x.mT}

    def _get_weight_3d(self, context: StepContext) -> Tensor:
        return context.step.reshape_weight(self.stack.weights[context.k], self.x0.shape[2]).to(self.x0.dtype)

    def _get_row_inputs(self, context: StepContext) -> tuple[Tensor | None, Tensor]:
        """x and x0, as `chunked` takes them for a layer."""
        if context.step.kind == FOLDED_TAIL:
            return None, _as_samples(pad(self.x0, (0, 1), value=1.0))
        return None if context.step.symmetric else _as_samples(self.x[context.source]), _as_samples(self.x0)

    def _get_sample_inputs(self, context: StepContext) -> tuple[Tensor | None, Tensor]:
        """x and x0, as `chunked` takes them for a POOL_FIRST."""
        return None if context.step.symmetric else self.x[context.source].mT, self.x0.mT


class _Forward(_PassInputs):
    def __init__(self, stack: Stack, save_for_backward: bool) -> None:
        super().__init__(stack)
        self.save_for_backward = save_for_backward
        self.pooled_output: list[Tensor] = []
        self.saved: list[Tensor] = []

    def visit_layer(self, context: StepContext) -> None:
        step, out = context.step, self._compute_output(context)
        if step.relu:
            out.relu_()
        self.pooled_output.append(_slice_pooled(step, out).sum(dim=1))
        hidden = _slice_hidden(step, out).to(self.x0.dtype, copy=step.hidden_channels < step.out_channels)
        if step.hidden_channels:
            self.x = {context.k: hidden}
        self._save(hidden if context.k < len(self.stack.steps) - 1 else None, step, out)

    def visit_pool_first(self, context: StepContext) -> None:
        pooled_output, bias = (
            chunked.forward(*self._get_sample_inputs(context), self._get_weight_3d(context)),
            self.stack.biases[context.k],
        )
        self.pooled_output.append(
            pooled_output if bias is None else pooled_output.add_(bias, alpha=self.x0.shape[1])
        )
        self._save(None, context.step, None)

    def visit_folded_tail(self, context: StepContext) -> None:
        out = self._compute_output(context).to(self.x0.dtype)
        terms = out.unflatten(2, (context.step.pooled_channels, -1)) * self.x[context.source][:, :, None]
        self.pooled_output.append(terms.sum(dim=(1, 3), dtype=get_accumulator_dtype(out.dtype)))
        self._save(out, context.step, None)

    def get_result(self) -> ForwardResult:
        pooled_output = (
            torch.cat(self.pooled_output, dim=1)
            if len(self.pooled_output) > 1
            else self.pooled_output[0].contiguous()
        )
        out = self.x.get(len(self.stack.steps) - 1)
        return ForwardResult(pooled_output, None if out is None else out.mT.contiguous(), self.saved)

    def _compute_output(self, context: StepContext) -> Tensor:
        out, bias = (
            chunked.forward(*self._get_row_inputs(context), self._get_weight_3d(context)),
            self.stack.biases[context.k],
        )
        return (out if bias is None else out.add_(bias)).unflatten(0, self.x0.shape[:2])

    def _save(self, activation: Tensor | None, step: Step, out: Tensor | None) -> None:
        if self.save_for_backward:
            empty_shape = (*self.x0.shape[:2], 0)
            self.saved.append(self.x0.new_empty(empty_shape) if activation is None else activation)
            if step.relu and out is not None:
                self.saved.append(_slice_non_hidden(step, out) == 0)
            else:
                self.saved.append(self.x0.new_empty(empty_shape, dtype=torch.bool))


class _Backward(_PassInputs):
    def __init__(
        self,
        stack: Stack,
        saved: Sequence[Tensor],
        grad_pooled: Tensor,
        grad_hidden: Tensor | None,
        needs_grad: NeedsGrad,
    ) -> None:
        super().__init__(stack)
        self.activation, self.relu_zeros, self.grad_pooled, self.needs_grad = (
            saved[::2],
            saved[1::2],
            grad_pooled,
            needs_grad,
        )
        self.x |= {
            context.k: self.activation[context.k]
            for context in iterate_steps(stack.steps)
            if context.step.hidden_channels
        }
        self.grad_hidden = grad_hidden
        self.grad_x: dict[int, Tensor] = {}  # by source
        self.grad_x0: Tensor | None = None
        self.grad_weights: list[Tensor | None] = [None] * len(stack.steps)
        self.grad_biases: list[Tensor | None] = [None] * len(stack.steps)

    def visit_layer(self, context: StepContext) -> None:
        self._differentiate(
            context, *self._get_row_inputs(context), self._compute_grad_output(context).flatten(0, 1)
        )

    def visit_pool_first(self, context: StepContext) -> None:
        grad = self.grad_pooled[:, context.columns]
        self._differentiate(context, *self._get_sample_inputs(context), grad, bias_scale=self.x0.shape[1])

    def visit_folded_tail(self, context: StepContext) -> None:
        scale = self.grad_pooled[:, None, context.columns, None].to(self.x0.dtype)
        grad = (scale * self.x[context.source][:, :, None]).reshape(-1, context.step.out_channels)
        self._differentiate(context, *self._get_row_inputs(context), grad)
        if needs_source_grad(context, self.needs_grad):
            terms = self.activation[context.k].unflatten(2, (context.step.pooled_channels, -1)) * scale
            self._add_to_x(context, terms.sum(dim=2, dtype=get_accumulator_dtype(terms.dtype)))

    def get_gradients(self) -> Gradients:
        def to_input_layout(grad: Tensor | None, is_needed: bool) -> Tensor | None:
            return grad.mT.to(self.x0.dtype).contiguous() if is_needed and grad is not None else None

        grad_x, grad_x0 = (
            to_input_layout(self.grad_x.get(STACK_INPUT), self.needs_grad.x),
            to_input_layout(self.grad_x0, self.needs_grad.x0),
        )
        return Gradients(grad_x, grad_x0, self.grad_weights, self.grad_biases)

    def _compute_grad_output(self, context: StepContext) -> Tensor:
        """The gradient of all of a layer's channels, before its ReLU."""
        step, hidden_grad = context.step, self.grad_x.pop(context.k, None)
        if hidden_grad is not None and step.hidden_channels == step.out_channels:
            grad = hidden_grad.contiguous()
        else:
            grad = self.x0.new_empty((*self.x0.shape[:2], step.out_channels), dtype=self.grad_pooled.dtype)
            _slice_non_hidden(step, grad).zero_()
            if hidden_grad is None and self.grad_hidden is not None:
                hidden_grad = self.grad_hidden.mT
            if step.hidden_channels and hidden_grad is not None:
                _slice_hidden(step, grad).copy_(hidden_grad)
        if step.pooled_channels:
            _slice_pooled(step, grad).add_(self.grad_pooled[:, None, context.columns])
        if step.relu:
            _slice_hidden(step, grad).masked_fill_(self.activation[context.k] == 0, 0)
            _slice_non_hidden(step, grad).masked_fill_(self.relu_zeros[context.k], 0)
        return grad

    def _differentiate(
        self, context: StepContext, x: Tensor | None, x0: Tensor, grad: Tensor, bias_scale: int = 1
    ) -> None:
        """Backpropagate `grad` through `chunked.forward(x, x0, weight) + bias_scale · bias`."""
        k, step, (B, D, m) = context.k, context.step, self.x0.shape
        weight, bias = self.stack.weights[k], self.stack.biases[k]
        if self.needs_grad.weights[k]:
            grad_weight_3d = x0.new_empty((step.out_channels, *step.get_factor_sizes(m)), dtype=weight.dtype)
            chunked.compute_weight_gradient(x, x0, grad, grad_weight_3d)
            self.grad_weights[k] = (
                (grad_weight_3d.mT if step.field_major else grad_weight_3d).contiguous().view(weight.shape)
            )
        if self.needs_grad.biases[k] and bias is not None:
            self.grad_biases[k] = (grad.sum(dim=0) * bias_scale).to(bias.dtype)
        needs_x_grad = (
            self.needs_grad.x
            if context.source == STACK_INPUT and self.stack.x is not None
            else needs_source_grad(context, self.needs_grad)
        )
        needed = x is not None and needs_x_grad, self.needs_grad.x0
        if any(needed):
            grad_x, grad_x0 = (
                None if tensor is None else tensor.mT.reshape(B, D, -1)
                for tensor in chunked.compute_input_gradients(
                    x, x0, self._get_weight_3d(context), grad, *needed
                )
            )
            if grad_x0 is not None:
                self.grad_x0 = _accumulate(self.grad_x0, grad_x0[:, :, :m])
            if grad_x is not None:
                self._add_to_x(context, grad_x)

    def _add_to_x(self, context: StepContext, grad: Tensor) -> None:
        if context.source == STACK_INPUT and self.stack.x is None:
            self.grad_x0 = _accumulate(self.grad_x0, grad)
        else:
            self.grad_x[context.source] = _accumulate(self.grad_x.get(context.source), grad)


def _accumulate(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)
