"""The first kernel of each pass, which copies the caller's tensors into the layout of `layout.py`.

One launch runs many small jobs. Each job is a record, and takes the next `grid_size` programs of the grid.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...rounding import ceil_div
from .indexing import PAD_MULTIPLE, get_block_origin, get_row_count
from .layout import Int64, PairTiling, Pointer, RowLayout
from .primitives import restrict_mask, store_operand, store_rounded

# A program copies BLOCK_B samples by BLOCK_CD elements of an activation's flattened [C,D],
BLOCK_B, BLOCK_CD = tl.constexpr(64), tl.constexpr(32)
# or weights along the GEMM's K by its N,
WEIGHT_BLOCK_K, WEIGHT_BLOCK_N = tl.constexpr(16), tl.constexpr(64)
# or elements of a vector.
VECTOR_BLOCK_SIZE = tl.constexpr(4096)


class StridedView(NamedTuple):
    """A caller's tensor [B,C,D], with strides in elements."""

    ptr: Pointer
    stride_b: Int64
    stride_c: Int64
    stride_d: Int64


def get_activation_grid_size(rows: RowLayout, channel_count: int) -> int:
    """Return the grid size of a job that uses `get_activation_indices`."""
    padded_batch = rows.batch_groups * PAD_MULTIPLE.value
    elements_per_sample = channel_count * ceil_div(rows.R, padded_batch)
    return ceil_div(padded_batch, BLOCK_B.value) * ceil_div(elements_per_sample, BLOCK_CD.value)


@triton.jit
def get_activation_indices(pid: tl.tensor, rows: RowLayout, channel_count: tl.tensor) -> tuple:
    """Return the b, c and d of program `pid`, their offsets in [channel,R], and the mask of valid offsets.

    d continues past D, so that the programs cover all R rows.
    """
    R, padded_batch = get_row_count(rows.tile_count), rows.batch_groups * PAD_MULTIPLE
    padded_dim = tl.cdiv(R, padded_batch).to(tl.int32)
    cd_tile_count = tl.cdiv(channel_count * padded_dim, BLOCK_CD)
    cd = pid % cd_tile_count * BLOCK_CD + tl.arange(0, BLOCK_CD)[None, :]
    b = (pid // cd_tile_count * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]).to(tl.int64)
    c, d = (cd // padded_dim).to(tl.int64), (cd % padded_dim).to(tl.int64)
    offsets = c * R + d * padded_batch + b
    return b, c, d, offsets, (b < padded_batch) & (c < channel_count) & (d * padded_batch + b < R)


@triton.jit
def _load_strided(view: StridedView, b: tl.tensor, c: tl.tensor, d: tl.tensor, mask: tl.tensor) -> tl.tensor:
    ptrs = view.ptr + b * view.stride_b + (c * view.stride_c + d * view.stride_d)
    return tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)


class InputJob(NamedTuple):
    """Packs the C channels of x or x0, then a channel of ones if `has_ones`, then zeros."""

    packed_ptr: Pointer
    source: StridedView
    grid_size: int
    rows: RowLayout
    C: int
    padded_channels: int
    has_ones: int


@triton.jit
def _pack_input(job: InputJob, pid: tl.tensor) -> None:
    b, c, d, offsets, mask = get_activation_indices(pid, job.rows, job.padded_channels)
    row_mask = (b < job.rows.B) & (d < job.rows.D)
    value = _load_strided(job.source, b, c, d, mask=row_mask & (c < job.C))
    value = tl.where(row_mask & (c == job.C) & (job.has_ones != 0), 1.0, value)
    store_rounded(job.packed_ptr + offsets, value, mask=mask)


class WeightJob(NamedTuple):
    """Packs weights [H,pair] as [k // block_k, n, k % block_k], where k is the GEMM's reduction index.

    In a symmetric step, a pair (a, b) outside the diagonal blocks gets the weights of (a, b) plus (b, a).
    """

    packed_ptr: Pointer
    source_ptr: Pointer  # contiguous
    grid_size: int
    tiling: PairTiling
    block_count: int
    H: int
    stride_a: int
    stride_b: int
    N: int  # including padding
    block_k: int


def get_weight_grid_size(K: int, N: int) -> int:
    """Return the grid size of a `WeightJob`. `K` is a multiple of its `block_k`."""
    return K // WEIGHT_BLOCK_K.value * ceil_div(N, WEIGHT_BLOCK_N.value)


@triton.jit
def _pack_weight(job: WeightJob, pid: tl.tensor, K_IS_PAIR: tl.constexpr, PRECISION: tl.constexpr) -> None:
    tiling, n_tile_count = job.tiling, tl.cdiv(job.N, WEIGHT_BLOCK_N)
    first_k, k = pid // n_tile_count * WEIGHT_BLOCK_K, tl.arange(0, WEIGHT_BLOCK_K)
    n = pid % n_tile_count * WEIGHT_BLOCK_N + tl.arange(0, WEIGHT_BLOCK_N)
    h, pair = (n[:, None], first_k + k[None, :]) if K_IS_PAIR else (first_k + k[:, None], n[None, :])
    block, local_pair = pair // (tiling.block_i * tiling.block_j), pair % (tiling.block_i * tiling.block_j)
    first_a, first_b = get_block_origin(tiling, tl.minimum(block, job.block_count - 1))
    a, b = first_a + local_pair % tiling.block_i, first_b + local_pair // tiling.block_i
    mask = (h < job.H) & (block < job.block_count) & (a < tiling.outer_size) & (b < tiling.inner_size)
    source_ptr = job.source_ptr + h.to(tl.int64) * tiling.outer_size * tiling.inner_size
    value = tl.load(source_ptr + (a * job.stride_a + b * job.stride_b), mask=mask, other=0.0).to(tl.float32)
    is_off_diagonal = restrict_mask(mask, tiling.symmetric != 0) & (b >= first_a + tiling.block_i)
    transposed = tl.load(source_ptr + (b * job.stride_a + a * job.stride_b), mask=is_off_diagonal, other=0.0)
    value += transposed.to(tl.float32)
    offsets = (
        (first_k // job.block_k).to(tl.int64) * job.N + n[:, None]
    ) * job.block_k + first_k % job.block_k
    store_operand(
        job.packed_ptr + offsets + k[None, :], value if K_IS_PAIR else value.T, n[:, None] < job.N, PRECISION
    )


class VectorJob(NamedTuple):
    """Copies `source_size` elements, and fills the rest of `size` with zeros."""

    packed_ptr: Pointer
    source_ptr: Pointer
    grid_size: int
    source_size: int
    size: Int64


def get_vector_grid_size(size: int) -> int:
    return ceil_div(size, VECTOR_BLOCK_SIZE.value)


@triton.jit
def _pack_vector(job: VectorJob, pid: tl.tensor) -> None:
    offsets = pid.to(tl.int64) * VECTOR_BLOCK_SIZE + tl.arange(0, VECTOR_BLOCK_SIZE)
    packed_ptrs, source_ptrs = job.packed_ptr + offsets, job.source_ptr + offsets
    value = tl.load(source_ptrs, mask=offsets < job.source_size, other=0)
    tl.store(packed_ptrs, value, mask=offsets < job.size)


class GradOutputJob(NamedTuple):
    """Initializes `channel_count` channels of a step's pre-activation gradient, from `first_channel`.

    The pooled output's gradient is broadcast over d and masked by the ReLU. The hidden output's is added.
    """

    grad_out_ptr: Pointer  # [H,R]
    relu_mask_ptr: Pointer  # [pooled_count,R]
    grad_pooled: StridedView  # at the step's first column
    grad_hidden: StridedView
    grid_size: int
    rows: RowLayout
    first_channel: int
    channel_count: int
    pooled_start: int
    pooled_count: int
    hidden_start: int
    hidden_count: int  # zero for all but the last step
    relu: int


@triton.jit
def _pack_grad_output(job: GradOutputJob, pid: tl.tensor, PRECISION: tl.constexpr) -> None:
    b, c, d, offsets, mask = get_activation_indices(pid, job.rows, job.channel_count)
    source_mask = (b < job.rows.B) & (d < job.rows.D) & (c < job.channel_count)
    R = get_row_count(job.rows.tile_count)
    column, hidden_c = job.first_channel + c - job.pooled_start, job.first_channel + c - job.hidden_start
    is_pooled = (column >= 0) & (column < job.pooled_count) & (d < job.rows.D)
    relu_mask_ptrs = job.relu_mask_ptr + (job.first_channel - job.pooled_start) * R + offsets
    relu_mask = tl.load(relu_mask_ptrs, mask=restrict_mask(mask & is_pooled, job.relu != 0), other=1) != 0
    value = tl.where(
        relu_mask, _load_strided(job.grad_pooled, b, column, d, mask=source_mask & is_pooled), 0.0
    )
    if job.hidden_count:
        value += _load_strided(
            job.grad_hidden,
            b,
            hidden_c,
            d,
            mask=source_mask & (hidden_c >= 0) & (hidden_c < job.hidden_count),
        )
    store_operand(job.grad_out_ptr + job.first_channel * R + offsets, value, mask, PRECISION)


@triton.jit
def cin_pack_forward_kernel(
    input_jobs: tl.tuple, weight_jobs: tl.tuple, vector_jobs: tl.tuple, PRECISION: tl.constexpr
) -> None:
    """Pack the inputs, weights and biases, and zero the split-K counters."""
    pid = tl.program_id(0)
    for k in tl.static_range(len(input_jobs)):
        if (pid >= 0) & (pid < input_jobs[k].grid_size):
            _pack_input(input_jobs[k], pid)
        pid -= input_jobs[k].grid_size
    for k in tl.static_range(len(weight_jobs)):
        if (pid >= 0) & (pid < weight_jobs[k].grid_size):
            _pack_weight(weight_jobs[k], pid, True, PRECISION)
        pid -= weight_jobs[k].grid_size
    for k in tl.static_range(len(vector_jobs)):
        if (pid >= 0) & (pid < vector_jobs[k].grid_size):
            _pack_vector(vector_jobs[k], pid)
        pid -= vector_jobs[k].grid_size


@triton.jit
def cin_pack_backward_kernel(
    grad_output_jobs: tl.tuple, weight_jobs: tl.tuple, vector_jobs: tl.tuple, PRECISION: tl.constexpr
) -> None:
    """Pack the output gradients and the transposed weights, and zero the gradient accumulators."""
    pid = tl.program_id(0)
    for k in tl.static_range(len(grad_output_jobs)):
        if (pid >= 0) & (pid < grad_output_jobs[k].grid_size):
            _pack_grad_output(grad_output_jobs[k], pid, PRECISION)
        pid -= grad_output_jobs[k].grid_size
    for k in tl.static_range(len(weight_jobs)):
        if (pid >= 0) & (pid < weight_jobs[k].grid_size):
            _pack_weight(weight_jobs[k], pid, False, PRECISION)
        pid -= weight_jobs[k].grid_size
    for k in tl.static_range(len(vector_jobs)):
        if (pid >= 0) & (pid < vector_jobs[k].grid_size):
            _pack_vector(vector_jobs[k], pid)
        pid -= vector_jobs[k].grid_size
