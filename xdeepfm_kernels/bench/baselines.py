"""The baselines: the CIN in unfused PyTorch, in several formulations.

Each takes x0 [B,m,D], the convolutions' weights [H,P·m,1], the biases, the activation and `split_half`.
Internally, all but `stock` are channels-last: x is [B,D,P] and x0 is [B,D,m].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, conv2d, linear
from torch.utils.checkpoint import checkpoint

from ..accuracy import LayerFunction
from ..reference import cin_stack
from .networks import Stack

# The size of a chunk's largest tensor. Contraction helps only narrow layers, which prefer smaller chunks.
CHUNK_BYTES, CONTRACTED_CHUNK_BYTES = 16 << 20, 4 << 20
# For smaller matrices, PyTorch's `bmm` uses a slow loop instead of BLAS.
_MIN_BMM_ELEMENTS = 400


def _einsum_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return conv1d(torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2), weight, bias)


def _compute_outer_product(x: Tensor, x0: Tensor, use_bmm: bool) -> Tensor:
    """Return [B,D,P·m]. `bmm` has a slower forward pass and a faster backward pass than broadcasting."""
    column, row = x.unsqueeze(3), x0.unsqueeze(2)
    return (column @ row if use_bmm else column * row).flatten(2)


def _gemm_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None, use_bmm: bool = False) -> Tensor:
    return linear(_compute_outer_product(x, x0, use_bmm), weight.flatten(1), bias)


def _conv_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None, use_bmm: bool = False) -> Tensor:
    """Treat the batch as one image of B by D pixels, which trains faster than B images."""
    image = _compute_outer_product(x, x0, use_bmm).unsqueeze(0).permute(0, 3, 1, 2)
    return conv2d(image, weight.unsqueeze(3), bias).permute(0, 2, 3, 1).squeeze(0)


def _contracted_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is [P,m·H]."""
    by_field = (x @ weight).unflatten(2, (x0.shape[2], -1))
    if x0.is_cuda or weight.shape[1] < _MIN_BMM_ELEMENTS:
        out = (x0.unsqueeze(3) * by_field).sum(dim=2)
    else:
        out = (x0.unsqueeze(2) @ by_field).squeeze(2)
    return out if bias is None else out + bias.to(out.dtype)


def _channels_last_stack(
    layer: LayerFunction,
    x0: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: Callable[[Tensor], Tensor] | None,
    split_half: bool,
) -> Tensor:
    """`reference.cin_stack` with channels last throughout, so that neither pass copies a product."""
    x = x0 = x0.mT.contiguous()
    pooled_outputs = []
    for k, weight in enumerate(weights):
        out = layer(x, x0, weight, biases[k])
        x = pooled = activation(out) if activation else out
        if split_half and k < len(weights) - 1:
            x, pooled = pooled.chunk(2, dim=2)
        pooled_outputs.append(pooled.sum(dim=1))
    return torch.cat(pooled_outputs, dim=1)


def _run_in_chunks(
    stack: Stack, chunk_bytes: int, x0: Tensor, weights: Sequence[Tensor], *options: Any
) -> Tensor:
    sample_bytes = max(weight.shape[1] for weight in weights) * x0.shape[2] * x0.element_size()
    chunk_size = max(1, chunk_bytes // sample_bytes)
    if chunk_size >= len(x0):
        return stack(x0, weights, *options)
    return torch.cat([stack(chunk, weights, *options) for chunk in x0.split(chunk_size)])


def _make_chunked(stack: Stack) -> Stack:
    return lambda *arguments: _run_in_chunks(stack, CHUNK_BYTES, *arguments)


def _transpose_weights(weights: Sequence[Tensor], m: int) -> list[Tensor]:
    return [weight.flatten(1).T.reshape(weight.shape[1] // m, -1) for weight in weights]


def _contracted_stack(x0: Tensor, weights: Sequence[Tensor], *options: Any) -> Tensor:
    return _channels_last_stack(_contracted_layer, x0, _transpose_weights(weights, x0.shape[1]), *options)


def _chunked_contracted_stack(x0: Tensor, weights: Sequence[Tensor], *options: Any) -> Tensor:
    stack = partial(_channels_last_stack, _contracted_layer)
    return _run_in_chunks(
        stack, CONTRACTED_CHUNK_BYTES, x0, _transpose_weights(weights, x0.shape[1]), *options
    )


_einsum_stack = partial(cin_stack, layer=_einsum_layer)
_gemm_stack = partial(_channels_last_stack, _gemm_layer)
_conv_stack = partial(_channels_last_stack, _conv_layer)


class Baseline(NamedTuple):
    """A formulation of the CIN, the runtime that executes it, and the cases that it applies to."""

    stack: Stack
    runner: str = "eager"  # or compiled, cudagraphs or onnxruntime
    training_only: bool = False
    gpu_only: bool = False


BASELINES = {
    "stock": Baseline(_einsum_stack),
    "gemm": Baseline(_gemm_stack),
    "contracted": Baseline(_contracted_stack, gpu_only=True),
    "chunked": Baseline(_make_chunked(_gemm_stack)),
    "chunked-conv": Baseline(_make_chunked(_conv_stack)),
    "chunked-contracted": Baseline(_chunked_contracted_stack),
    "chunked-bmm": Baseline(
        _make_chunked(partial(_channels_last_stack, partial(_gemm_layer, use_bmm=True))), training_only=True
    ),
    "chunked-conv-bmm": Baseline(
        _make_chunked(partial(_channels_last_stack, partial(_conv_layer, use_bmm=True))), training_only=True
    ),
    "recomputed": Baseline(
        _make_chunked(partial(checkpoint, _gemm_stack, use_reentrant=False, preserve_rng_state=False)),
        training_only=True,
    ),
    "compiled-stock": Baseline(_einsum_stack, "compiled"),
    "compiled-gemm": Baseline(_gemm_stack, "compiled"),
    "compiled-conv": Baseline(_conv_stack, "compiled"),
    "compiled-contracted": Baseline(_contracted_stack, "compiled", gpu_only=True),
    "cudagraphs-stock": Baseline(_einsum_stack, "cudagraphs", gpu_only=True),
    "cudagraphs-gemm": Baseline(_gemm_stack, "cudagraphs", gpu_only=True),
    "cudagraphs-conv": Baseline(_conv_stack, "cudagraphs", gpu_only=True),
    "cudagraphs-contracted": Baseline(_contracted_stack, "cudagraphs", gpu_only=True),
    "onnx-stock": Baseline(_einsum_stack, "onnxruntime"),
    "onnx-gemm": Baseline(_gemm_stack, "onnxruntime"),
    "onnx-contracted": Baseline(_contracted_stack, "onnxruntime"),
}


def list_baselines(*runners: str) -> list[str]:
    """Return the names of the baselines whose `runner` is one of `runners`."""
    return [name for name, baseline in BASELINES.items() if baseline.runner in runners]


COMPILED = list_baselines("compiled", "cudagraphs")
