"""The embedding lookup's fast path: one `embedding_bag` call per table, without autograd.

The general path in fields.py runs a dozen small ops and materializes a vector for every item. CPU inference
and the `train` command need neither. They compute the indices in NumPy, which has less overhead per call.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .fields import can_read_values
from .ops.hooks import can_skip_call, is_unpatched


class Bags(NamedTuple):
    """A batch in the input format of `embedding_bag`, with one bag for each field of each sample."""

    indices: np.ndarray  # [N], into the shared table
    offsets: np.ndarray  # [B*m + 1]: the start of each bag in `indices`, followed by N


def build_bags(ids: np.ndarray, lengths: np.ndarray | None, field_dims: tuple[int, ...]) -> Bags | None:
    """Convert `ids` [B,m], or `ids` [N] with `lengths` [B,m], to indices into the shared table.

    Return None if an id is outside its field's range, or if `lengths` is negative or does not sum to N.
    """
    field_sizes, field_offsets = _get_field_sizes_and_offsets(field_dims)
    if lengths is None:
        offsets = np.arange(ids.size + 1)
    else:
        offsets = np.zeros(lengths.size + 1, np.int64)
        lengths.cumsum(out=offsets[1:])
        if offsets[-1] != len(ids) or np.count_nonzero(lengths < 0):
            return None
        if len(ids) and not np.count_nonzero(lengths != lengths[0]):
            # All samples have the same lengths, so the first sample's field indices can be broadcast.
            ids, lengths = ids.reshape(len(lengths), -1), lengths[:1]
        field_indices = np.arange(len(field_sizes))[None].repeat(len(lengths), axis=0).repeat(lengths.ravel())
        field_sizes, field_offsets = field_sizes.take(field_indices), field_offsets.take(field_indices)
    indices = ids.astype(np.int64)
    if np.count_nonzero(indices.view(np.uint64) >= field_sizes):  # unsigned, so negative ids fail too
        return None
    indices += field_offsets
    return Bags(indices.ravel(), offsets)


def sum_bags(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """`embedding_bag` with mode="sum", per_sample_weights=weights and include_last_offset=True."""
    return torch.embedding_bag(table, indices, offsets, False, 0, False, weights, True)[0]


def try_direct_lookup(
    tables: list[nn.Module],
    ids: Tensor,
    values: Tensor | None,
    lengths: Tensor | None,
    field_dims: tuple[int, ...],
) -> list[Tensor] | None:
    """Return the field vectors [B,m,D] from each table, or None if the general path must run.

    Invalid input also returns None, so that the general path raises the error.
    """
    if (
        type(ids) is not Tensor
        or not can_read_values(ids)
        or not (is_unpatched(nn.Embedding.forward) and is_unpatched(functional.embedding))
    ):
        return None
    weights: list[Any] = [table.weight for table in tables if _is_unmodified_embedding(table)]
    if len(weights) < len(tables):
        return None
    if not all(_is_cpu_float32_without_grad(weight) and weight.is_contiguous() for weight in weights):
        return None
    if values is not None and not (_is_cpu_float32_without_grad(values) and values.shape == ids.shape):
        return None
    per_bag = ids if lengths is None else lengths  # [B,m] if the input is valid
    if not (_is_cpu_integer(ids) and _is_cpu_integer(per_bag) and per_bag.shape[1:] == (len(field_dims),)):
        return None
    if lengths is not None and ids.dim() != 1:
        return None
    bags = build_bags(ids.numpy(), None if lengths is None else lengths.numpy(), field_dims)
    if bags is None:
        return None
    if values is not None:
        flat_values = values.detach().numpy().ravel()
        values = torch.from_numpy(np.where(np.isnan(flat_values), np.float32(0), flat_values))
    indices, offsets = torch.from_numpy(bags.indices), torch.from_numpy(bags.offsets)
    return [
        sum_bags(weight.detach(), indices, offsets, values).view(*per_bag.shape, weight.shape[1])
        for weight in weights
    ]


@cache
def _get_field_sizes_and_offsets(field_dims: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    field_sizes = np.array(field_dims, np.int64)
    return field_sizes.astype(np.uint64), field_sizes.cumsum() - field_sizes


def _is_unmodified_embedding(table: nn.Module) -> bool:
    """Return whether calling `table` only indexes its weight."""
    return (
        type(table) is nn.Embedding
        and table.max_norm is None
        and can_skip_call(table, nn.Embedding, run_weight_hooks=False)
    )


def _is_cpu_float32_without_grad(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _is_cpu_integer(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor and tensor.dtype in (torch.int64, torch.int32, torch.uint8) and tensor.is_cpu
    )
