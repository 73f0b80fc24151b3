"""The last kernel of each pass, which reduces partial sums in a fixed order into contiguous output tensors.

Its jobs are records, as in `packing.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...rounding import ceil_div
from .indexing import PAD_MULTIPLE, get_pair_index, get_row_count, is_pair_computed
from .layout import Int64, PairTiling, Pointer, RowLayout
from .packing import get_activation_indices
from .primitives import restrict_mask, store_rounded

# A program computes BLOCK_B samples by BLOCK_C columns of the pooled output,
BLOCK_B, BLOCK_C = tl.constexpr(64), tl.constexpr(16)
# or PAD_MULTIPLE channels by this many pairs of a weight gradient.
WEIGHT_BLOCK_SIZE = tl.constexpr(128)
# Rows per iteration of a bias gradient's reduction.
BIAS_BLOCK_R = tl.constexpr(2048)


@triton.jit
def _reduce_partials(ptrs: tl.tensor, mask: tl.tensor, split_k: tl.tensor, stride: tl.tensor) -> tl.tensor:
    acc = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
    for split in tl.range(1, split_k, loop_unroll_factor=4):
        acc += tl.load(ptrs + tl.cast(split, tl.int64) * stride, mask=mask, other=0.0).to(tl.float32)
    return acc


class PooledOutputJob(NamedTuple):
    """pooled[b,c] = bias_scale · bias[c] + Σ_t source[c,t,b], where t is d or a split.

    With `saves_relu_mask`, it also stores which terms are nonzero.
    """

    pooled_ptr: Pointer  # at the job's first column
    source_ptr: Pointer
    bias_ptr: Pointer
    relu_mask_ptr: Pointer  # in the layout of `source_ptr`
    grid_size: int
    rows: RowLayout
    column_count: int
    pooled_stride: int
    term_count: int
    term_stride_groups: Int64  # the stride of t, in units of PAD_MULTIPLE
    bias_scale: int
    saves_relu_mask: int


def get_pooled_output_grid_size(rows: RowLayout, column_count: int) -> int:
    return ceil_div(rows.B, BLOCK_B.value) * ceil_div(column_count, BLOCK_C.value)


@triton.jit
def _unpack_pooled_output(job: PooledOutputJob, pid: tl.tensor) -> None:
    c_tile_count = tl.cdiv(job.column_count, BLOCK_C)
    c = pid % c_tile_count * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    b = (pid // c_tile_count).to(tl.int64) * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]
    offsets = c * get_row_count(job.rows.tile_count) + b
    mask = (c < job.column_count) & (b < job.rows.batch_groups * PAD_MULTIPLE)
    acc = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
    for t in tl.range(job.term_count, num_stages=4):
        term_offset = tl.cast(t, tl.int64) * job.term_stride_groups * PAD_MULTIPLE
        term = tl.load(job.source_ptr + term_offset + offsets, mask=mask, other=0.0).to(tl.float32)
        relu_mask_ptrs = job.relu_mask_ptr + term_offset + offsets
        relu_mask = (term != 0).to(tl.int8)
        tl.store(relu_mask_ptrs, relu_mask, mask=restrict_mask(mask, job.saves_relu_mask != 0))
        acc += term
    bias_ptrs = job.bias_ptr + c
    bias = tl.load(bias_ptrs, mask=restrict_mask(c < job.column_count, job.bias_scale != 0), other=0.0)
    acc += bias * job.bias_scale
    pooled_ptrs = job.pooled_ptr + b * job.pooled_stride + c
    tl.store(pooled_ptrs, acc, mask=(c < job.column_count) & (b < job.rows.B))


class ActivationJob(NamedTuple):
    """Reduces an activation or its gradient from [split,channel,R] to [B,C,D]."""

    out_ptr: Pointer
    source_ptr: Pointer
    grid_size: int
    rows: RowLayout
    C: int
    split_k: int
    channels_per_split: int


@triton.jit
def _unpack_activation(job: ActivationJob, pid: tl.tensor) -> None:
    b, c, d, offsets, packed_mask = get_activation_indices(pid, job.rows, job.C)
    mask = packed_mask & (d < job.rows.D)
    value = _reduce_partials(
        job.source_ptr + offsets,
        mask,
        job.split_k,
        job.channels_per_split * get_row_count(job.rows.tile_count),
    )
    out_offsets = (b * job.C + c) * job.rows.D + d
    out_ptrs = job.out_ptr + out_offsets
    store_rounded(out_ptrs, value, mask=mask & (b < job.rows.B))


class WeightGradJob(NamedTuple):
    """Reduces partials [split,H,pair]. In a symmetric step, (a, b) and (b, a) get the same gradient."""

    grad_weight_ptr: Pointer
    partials_ptr: Pointer
    grid_size: int
    tiling: PairTiling
    H: int
    is_inner_major: int  # the weight is [H,inner,outer]
    split_k: int
    pair_count: int


def get_weight_grad_grid_size(H: int, tiling: PairTiling) -> int:
    weights_per_channel = tiling.outer_size * tiling.inner_size
    return ceil_div(H, PAD_MULTIPLE.value) * ceil_div(weights_per_channel, WEIGHT_BLOCK_SIZE.value)


@triton.jit
def _unpack_weight_grad(job: WeightGradJob, pid: tl.tensor) -> None:
    tiling = job.tiling
    size = tiling.outer_size * tiling.inner_size
    first_h = pid // tl.cdiv(size, WEIGHT_BLOCK_SIZE) * PAD_MULTIPLE
    h = (first_h + tl.arange(0, PAD_MULTIPLE)[:, None]).to(tl.int64)
    first_offset = pid % tl.cdiv(size, WEIGHT_BLOCK_SIZE) * WEIGHT_BLOCK_SIZE
    offsets = first_offset + tl.arange(0, WEIGHT_BLOCK_SIZE)[None, :]
    a = tl.where(job.is_inner_major != 0, offsets % tiling.outer_size, offsets // tiling.inner_size)
    b = tl.where(job.is_inner_major != 0, offsets // tiling.outer_size, offsets % tiling.inner_size)
    is_computed = is_pair_computed(tiling, a, b)
    pair = get_pair_index(tiling, tl.where(is_computed, a, b), tl.where(is_computed, b, a))
    mask = (h < job.H) & (offsets < size)
    ptrs = job.partials_ptr + h * job.pair_count + pair
    value = _reduce_partials(ptrs, mask, job.split_k, tl.cast(job.H, tl.int64) * job.pair_count)
    store_rounded(job.grad_weight_ptr + h * size + offsets, value, mask=mask)


class BiasGradJob(NamedTuple):
    """grad_bias[h] = scale · Σ_r grad_out[h,r], with one program per h."""

    grad_bias_ptr: Pointer
    grad_out_ptr: Pointer
    grid_size: int
    row_tile_count: int
    scale: int


@triton.jit
def _unpack_bias_grad(job: BiasGradJob, h: tl.tensor) -> None:
    R, r = get_row_count(job.row_tile_count), tl.arange(0, BIAS_BLOCK_R)
    acc = tl.zeros((BIAS_BLOCK_R,), tl.float32)
    for first_r in tl.range(0, R, BIAS_BLOCK_R, loop_unroll_factor=4):
        ptrs = job.grad_out_ptr + h * R + first_r + r
        acc += tl.load(ptrs, mask=first_r + r < R, other=0.0).to(tl.float32)
    store_rounded(job.grad_bias_ptr + h, tl.sum(acc) * job.scale, mask=None)


@triton.jit
def cin_unpack_forward_kernel(pooled_output_jobs: tl.tuple, activation_jobs: tl.tuple) -> None:
    """Write the pooled output and the hidden output."""
    pid = tl.program_id(0)
    for k in tl.static_range(len(pooled_output_jobs)):
        if (pid >= 0) & (pid < pooled_output_jobs[k].grid_size):
            _unpack_pooled_output(pooled_output_jobs[k], pid)
        pid -= pooled_output_jobs[k].grid_size
    for k in tl.static_range(len(activation_jobs)):
        if (pid >= 0) & (pid < activation_jobs[k].grid_size):
            _unpack_activation(activation_jobs[k], pid)
        pid -= activation_jobs[k].grid_size


@triton.jit
def cin_unpack_backward_kernel(
    bias_grad_jobs: tl.tuple, weight_grad_jobs: tl.tuple, activation_jobs: tl.tuple
) -> None:
    """Write every gradient. The bias jobs come first, because their programs run longest."""
    pid = tl.program_id(0)
    for k in tl.static_range(len(bias_grad_jobs)):
        if (pid >= 0) & (pid < bias_grad_jobs[k].grid_size):
            _unpack_bias_grad(bias_grad_jobs[k], pid)
        pid -= bias_grad_jobs[k].grid_size
    for k in tl.static_range(len(weight_grad_jobs)):
        if (pid >= 0) & (pid < weight_grad_jobs[k].grid_size):
            _unpack_weight_grad(weight_grad_jobs[k], pid)
        pid -= weight_grad_jobs[k].grid_size
    for k in tl.static_range(len(activation_jobs)):
        if (pid >= 0) & (pid < activation_jobs[k].grid_size):
            _unpack_activation(activation_jobs[k], pid)
        pid -= activation_jobs[k].grid_size
