"""Adam for embedding tables that are much larger than the set of rows that one batch reads.

The tables stay outside autograd. The host sorts a batch's items by table row, so each row's gradient is a
deterministic segment sum, and the number of unique rows is known without synchronizing with the device.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from ..data.encoder import ModelInputs, to_device
from ..direct_lookup import build_bags, sum_bags
from ..model import XDeepFM
from . import distributed

# Multipliers of `embedding_l2`. Linear weights need larger values, since no learned weight scales them.
_L2_MULTIPLIERS = {"embeddings": 1.0, "linear_embeddings": 0.1}


class _SortedItems(NamedTuple):
    """A batch's items, sorted by table row."""

    rows: Tensor  # unique
    offsets: Tensor  # each row's first item, followed by the item count
    bag_ids: Tensor  # per item: its index in the flattened [B, m] cells
    values: Tensor | None  # per item


class LazyAdam:
    """Updates all dense parameters, and only the embedding rows that a batch reads.

    Call `lookup_vectors`, then `backward` on a loss computed from the result, then `step`.

    `l2` applies to the updated rows and the dense parameters. `embedding_l2` applies to every row at every
    step: a row's penalty accumulates until it is next read.
    """

    def __init__(self, model: XDeepFM, learning_rate: float, l2: float, embedding_l2: float) -> None:
        self.learning_rate, self._l2, self._embedding_l2 = learning_rate, l2, embedding_l2
        self._field_dims, self._device = model.field_dims, model.bias.device
        tables: dict[str, Any] = {name: table.weight for name, table in model.tables().items()}
        self._table_widths = {name: weight.shape[1] for name, weight in tables.items()}
        # The model's tables become column slices of one table, so that each row is fetched from memory once.
        table = torch.cat([weight.detach() for weight in tables.values()], dim=1)
        for weight, columns in zip(tables.values(), self._split_columns(table).values(), strict=True):
            weight.data = columns
        self._table_and_moments = table, torch.zeros_like(table), torch.zeros_like(table)
        self._l2_multipliers = table.new_tensor(
            [_L2_MULTIPLIERS[name] for name in tables for _ in range(self._table_widths[name])]
        )
        self._last_read_step = table.new_zeros(len(table), dtype=torch.int32)
        self._dense_parameters = [
            parameter
            for parameter in model.parameters()
            if not any(parameter is weight for weight in tables.values())
        ]
        self._dense_exp_avgs = [torch.zeros_like(parameter) for parameter in self._dense_parameters]
        self._dense_exp_avg_sqs = [torch.zeros_like(parameter) for parameter in self._dense_parameters]
        self._step_count = 0
        self._state_steps = [table.new_zeros(()) for _ in range(len(self._dense_parameters) + 1)]

    def lookup_vectors(self, inputs: ModelInputs) -> dict[str, Tensor]:
        """Return the result of `XDeepFM.field_vectors`, as leaf tensors that require gradients."""
        rows_and_offsets = build_bags(inputs.ids, inputs.lengths, self._field_dims)
        assert rows_and_offsets is not None
        values = None if inputs.values is None else inputs.values.ravel()
        self._sorted_items = _SortedItems(
            *(to_device(array, self._device) for array in _sort_by_row(*rows_and_offsets, values))
        )
        sums = sum_bags(
            self._table_and_moments[0],
            *(to_device(array, self._device) for array in (*rows_and_offsets, values)),
        )
        vectors = self._split_columns(sums.unflatten(0, (-1, len(self._field_dims))))
        self._vectors = {name: tensor.contiguous().requires_grad_() for name, tensor in vectors.items()}
        return self._vectors

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, summed over all processes, and clear them."""
        rows, offsets, bag_ids, values = self._sorted_items
        vector_gradients: list[Any] = [vectors.grad for vectors in self._vectors.values()]
        row_gradients = sum_bags(torch.cat(vector_gradients, dim=2).flatten(0, 1), bag_ids, offsets, values)
        dense_gradients: list[Any] = [parameter.grad for parameter in self._dense_parameters]
        if distributed.get_world_size() > 1:
            distributed.all_reduce_sum(dense_gradients)
            rows, row_gradients = distributed.all_reduce_sparse_rows(
                rows, row_gradients, len(self._last_read_step)
            )
        row_states = [tensor.index_select(0, rows) for tensor in self._table_and_moments]
        weights, exp_avg, exp_avg_sq = row_states
        self._step_count += 1
        if self._embedding_l2:
            elapsed_steps = self._step_count - self._last_read_step.index_select(0, rows)
            accumulated_l2 = elapsed_steps * float(self._embedding_l2)
            self._last_read_step.index_fill_(0, rows, self._step_count)
            row_gradients.addcmul_(weights, accumulated_l2[:, None] @ self._l2_multipliers[None])
        adam(
            [*self._dense_parameters, weights],
            [*dense_gradients, row_gradients],
            [*self._dense_exp_avgs, exp_avg],
            [*self._dense_exp_avg_sqs, exp_avg_sq],
            [],
            self._state_steps,
            fused=True,
            lr=self.learning_rate,
            weight_decay=self._l2,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        for tensor, row_state in zip(self._table_and_moments, row_states, strict=True):
            tensor.index_copy_(0, rows, row_state)
        for parameter in self._dense_parameters:
            parameter.grad = None

    def _split_columns(self, tensor: Tensor) -> dict[str, Tensor]:
        slices = tensor.split(list(self._table_widths.values()), dim=-1)
        return dict(zip(self._table_widths, slices, strict=True))


def _sort_by_row(rows: np.ndarray, offsets: np.ndarray, values: np.ndarray | None) -> list[np.ndarray | None]:
    """Return the arrays of a `_SortedItems`. Sorting packed (row, index) keys is faster than `argsort`."""
    keys = np.sort(rows << 31 | np.arange(len(rows)))
    sorted_rows, order = keys >> 31, keys & (2**31 - 1)
    is_boundary = np.ones(len(rows) + 1, bool)
    np.not_equal(sorted_rows[1:], sorted_rows[:-1], out=is_boundary[1:-1])
    row_offsets = np.flatnonzero(is_boundary)
    bag_ids = np.arange(len(offsets) - 1).repeat(np.diff(offsets)).take(order)
    return [
        sorted_rows.take(row_offsets[:-1]),
        row_offsets,
        bag_ids,
        None if values is None else values.take(order),
    ]
