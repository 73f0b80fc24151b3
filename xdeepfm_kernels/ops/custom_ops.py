"""The ops registered with the dispatcher, for compilers, exported programs, fake tensors and profilers.

`stack` is the one that graphs hold. Under autograd it becomes `stack_forward`, which also returns what
`stack_backward` needs. Callers have checked the arguments. `steps` comes from `encode_steps`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends, internals, snapshots
from ..backends.interface import LAYER, POOL_FIRST, Stack, Step, get_accumulator_dtype
from . import decomposition
from .arguments import decode_steps, encode_steps, flatten, unflatten_needs_grad
from .autograd import CINFunction
from .modes import ExecutionPath, filter_requires_grad, is_capturing_cuda_graph, needs_decomposition

Weights = Sequence[Tensor]
Biases = Sequence[Tensor | None]

_STACK_ARGUMENTS = "int[] steps, Tensor? x, Tensor x0, Tensor[] weights, Tensor?[] biases, str backend"
_library = torch.library.Library("xdeepfm_kernels", "DEF")
_library.define(f"stack({_STACK_ARGUMENTS}) -> (Tensor, Tensor)")
_library.define(f"stack_forward({_STACK_ARGUMENTS}) -> (Tensor, Tensor, Tensor[])")
_library.define(
    f"stack_backward({_STACK_ARGUMENTS}, Tensor[] saved,"
    " Tensor grad_sums, Tensor? grad_out, bool[] wanted) -> Tensor[]"
)
_ops = torch.ops.xdeepfm_kernels


def _replace_none_with_empty(hidden_output: Tensor | None, x0: Tensor) -> Tensor:
    """An op cannot return None."""
    return x0.new_empty((x0.shape[0], 0, x0.shape[2])) if hidden_output is None else hidden_output


def _allocate_outputs(
    steps: list[int], x: Tensor | None, x0: Tensor, weights: Weights, biases: Biases, backend: str
) -> tuple[Tensor, Tensor]:
    (B, _, D), decoded = x0.shape, decode_steps(steps)
    pooled_output = x0.new_empty(
        (B, sum(step.pooled_channels for step in decoded)), dtype=get_accumulator_dtype(x0.dtype)
    )
    return pooled_output, x0.new_empty((B, decoded[-1].hidden_channels, D))


def _run_stack(
    steps: list[int], x: Tensor | None, x0: Tensor, weights: Weights, biases: Biases, backend: str
) -> tuple[Tensor, Tensor]:
    if not x0.numel():
        return _allocate_outputs(steps, x, x0, weights, biases, backend)
    stack = Stack(decode_steps(steps), x, x0, weights, biases)
    pooled_output, hidden_output, _ = backends.select_backend(backend, x0.device, x0.dtype).forward(
        stack, save_for_backward=False
    )
    return pooled_output, _replace_none_with_empty(hidden_output, x0)


def _run_stack_with_autograd(
    steps: list[int], x: Tensor | None, x0: Tensor, weights: Weights, biases: Biases, backend: str
) -> tuple[Tensor, Tensor]:
    """Replaces `register_autograd`: an exported program may later run under `jvp` or ONNX's exporter."""
    stack = Stack(decode_steps(steps), x, x0, weights, biases)
    if needs_decomposition():
        with internals.use_static_sizes():
            m = int(x0.shape[1])
        pooled_output, hidden_output = decomposition.run(stack, m)
    elif filter_requires_grad(flatten(stack)):
        # An exported program holds "auto", but the shapes of the saved tensors depend on the backend.
        backend = backends.resolve_name(backend, x0.device, x0.dtype)
        pooled_output, hidden_output = CINFunction.apply(
            stack.steps, backend, ExecutionPath.CUSTOM_OP, *flatten(stack)
        )
    else:
        with internals.below_autograd():
            return _ops.stack(steps, x, x0, weights, biases, backend)
    return pooled_output, _replace_none_with_empty(hidden_output, x0)


def _allocate_forward_outputs(
    steps: list[int], x: Tensor | None, x0: Tensor, weights: Weights, biases: Biases, backend: str
) -> tuple[Tensor, Tensor, list[Tensor]]:
    stack = Stack(decode_steps(steps), x, x0, weights, biases)
    saved = backends.select_backend(backend, x0.device, x0.dtype).allocate_saved(stack)
    return *_allocate_outputs(steps, x, x0, weights, biases, backend), saved


def _run_forward(
    steps: list[int], x: Tensor | None, x0: Tensor, weights: Weights, biases: Biases, backend: str
) -> tuple[Tensor, Tensor, list[Tensor]]:
    if not x0.numel():
        return _allocate_forward_outputs(steps, x, x0, weights, biases, backend)
    stack = Stack(decode_steps(steps), x, x0, weights, biases)
    pooled_output, hidden_output, saved = backends.select_backend(backend, x0.device, x0.dtype).forward(
        stack, save_for_backward=True
    )
    return pooled_output, _replace_none_with_empty(hidden_output, x0), saved


def _allocate_zero_gradients(
    steps: list[int], x: Tensor | None, x0: Tensor, weights: Weights, biases: Biases, backend: str,
    saved: Sequence[Tensor], grad_pooled: Tensor, grad_hidden: Tensor | None, needs_grad: list[bool],
) -> list[Tensor]:  # fmt: skip
    tensors = flatten(Stack((), x, x0, weights, biases))
    return [
        tensor.new_zeros(tensor.shape)
        for tensor, is_needed in zip(tensors, needs_grad, strict=True)
        if is_needed
    ]


def _run_backward(
    steps: list[int], x: Tensor | None, x0: Tensor, weights: Weights, biases: Biases, backend: str,
    saved: Sequence[Tensor], grad_pooled: Tensor, grad_hidden: Tensor | None, needs_grad: list[bool],
) -> list[Tensor]:  # fmt: skip
    if not x0.numel():
        return _allocate_zero_gradients(
            steps, x, x0, weights, biases, backend, saved, grad_pooled, grad_hidden, needs_grad
        )
    stack, selected_backend = (
        Stack(decode_steps(steps), x, x0, weights, biases),
        backends.select_backend(backend, x0.device, x0.dtype),
    )
    gradients = selected_backend.backward(
        stack, saved, grad_pooled, grad_hidden, unflatten_needs_grad(needs_grad)
    )
    return [gradient for gradient in flatten(gradients) if gradient is not None]


for _name, _kernel, _fake in (
    ("stack", _run_stack, _allocate_outputs),
    ("stack_forward", _run_forward, _allocate_forward_outputs),
    ("stack_backward", _run_backward, _allocate_zero_gradients),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xdeepfm_kernels::{_name}", _fake, lib=_library)
_library.impl("stack", _run_stack_with_autograd, "Autograd")
_library.impl("stack", _run_stack_with_autograd, "FuncTorchBatchedDecomposition")


def _read_snapshots(weights: Weights) -> list[Tensor]:
    """For a compiled frozen CIN, whose graph cannot check version counters. An op may not return aliases."""
    if not is_capturing_cuda_graph(weights[0]):
        weights = [snapshots.get_snapshot_values(weight) for weight in weights]
    return [weight.detach().clone(memory_format=torch.contiguous_format) for weight in weights]


_library.define("read_snapshots(Tensor[] weights) -> Tensor[]")
_library.impl("read_snapshots", _read_snapshots, "CompositeExplicitAutograd")
torch.library.register_fake(
    "xdeepfm_kernels::read_snapshots",
    lambda weights: [weight.new_empty(weight.shape) for weight in weights],
    lib=_library,
)


# Programs exported by version 0.1 hold one op for each layer. Each becomes a stack of one step.


def _run_legacy_layer(
    x: Tensor | None, x0: Tensor, weight: Tensor, bias: Tensor | None,
    relu_x: bool, hidden_channels: int, pooled_channels: int, relu: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    H, P, _ = map(int, weight.shape)
    step = Step(LAYER, P, H, H, 0, symmetric=x is None)
    x = x.relu() if relu_x and x is not None else x
    _, hidden_output = _ops.stack(encode_steps((step,)), x, x0, [weight], [bias], backend)
    pooled_slice = hidden_output[:, H - pooled_channels :]
    pooled_output = (pooled_slice.relu() if relu else pooled_slice).sum(
        dim=2, dtype=get_accumulator_dtype(x0.dtype)
    )
    return (
        hidden_output[:, :hidden_channels].contiguous(),
        pooled_output,
        ~(pooled_slice[:, : pooled_channels if relu else 0] <= 0),
    )


def _run_legacy_pool(x: Tensor | None, x0: Tensor, weight: Tensor) -> Tensor:
    H, P, _ = map(int, weight.shape)
    step = Step(POOL_FIRST, P, H, 0, H, symmetric=x is None)
    return _ops.stack(encode_steps((step,)), x, x0, [weight], [None], backends.AUTO)[0]


_library.define(
    "layer(Tensor? x, Tensor x0, Tensor weight, Tensor? bias, bool relu_x, int sent, int pooled, bool relu,"
    " str backend) -> (Tensor, Tensor, Tensor)"
)
_library.define("pool(Tensor? x, Tensor x0, Tensor weight) -> Tensor")
for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
    _library.impl("layer", _run_legacy_layer, _key)
    _library.impl("pool", _run_legacy_pool, _key)
