"""The CIN written with einsum: the specification that every kernel is tested against.

These letters mean the same throughout the project:

    B   batch size
    m   number of fields
    D   embedding dimension
    P   a layer's input channels: m for the first layer, otherwise what the previous layer passes on
    H   a layer's output channels, also called its width
    x0  the field embeddings, [B,m,D]
    x   a layer's input, [B,P,D]

Each (b, d) is computed independently of the others, and is one row of the kernels' matrix products.

These functions materialize the outer product, [B,P,m,D], and do not validate their arguments.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def cin_layer(x: Tensor, x0: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute one layer: out[b,h,d] = bias[h] + Σ_i Σ_j weight[h,i,j] · x[b,i,d] · x0[b,j,d].

    Args:
        x: The layer's input, [B,P,D].
        x0: The field embeddings, [B,m,D].
        weight: [H,P,m].
        bias: [H], or None.

    Returns:
        [B,H,D].

    Raises:
        RuntimeError: From `torch.einsum`, if the shapes are incompatible.
    """
    outer_product = torch.einsum("bid,bjd->bijd", x, x0)
    out = torch.einsum("hij,bijd->bhd", weight, outer_product)
    return out if bias is None else out + bias[:, None]


def cin_stack(
    x0: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    activation: Callable[[Tensor], Tensor] | None = None,
    split_half: bool = False,
    layer: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] = cin_layer,
) -> Tensor:
    """Compute a stack of layers, sum-pool each layer's output over D, and concatenate the results.

    Args:
        x0: The field embeddings, [B,m,D].
        weights: [H,P,m] for each layer.
        biases: [H] or None for each layer, or None for no biases.
        activation: A function applied to each layer's output, or None.
        split_half: If True, each layer but the last passes the first half of its channels to the next
            layer and pools only the second half.
        layer: The function that computes one layer, with the signature of `cin_layer`.

    Returns:
        [B, output_dim], where `output_dim` is the total number of pooled channels.

    Raises:
        RuntimeError: From `torch.einsum`, if the shapes are incompatible.
    """
    x, pooled_outputs = x0, []
    for k, weight in enumerate(weights):
        out = layer(x, x0, weight, biases[k] if biases else None)
        x = to_pool = activation(out) if activation else out
        if split_half and k < len(weights) - 1:
            x, to_pool = to_pool.chunk(2, dim=1)
        pooled_outputs.append(to_pool.sum(dim=2))
    return torch.cat(pooled_outputs, dim=1)
