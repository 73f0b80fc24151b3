"""A layer's forward GEMM. The outer product is its left operand, and exists only in registers."""

import triton
import triton.language as tl

from .indexing import (
    BLOCK_M,
    MAX_SUBTILE,
    PAD_MULTIPLE,
    count_subtiles,
    get_block_origin,
    get_row_count,
    get_subtile_range,
)
from .layout import PairTiling
from .primitives import accumulate_subtiles, create_accumulators, multiply_factors, store_rounded


@triton.jit
def _run_epilogue(
    acc: tl.tensor, h: tl.tensor, r: tl.tensor, R: tl.tensor, bias_ptr: tl.tensor, relu: tl.tensor,
    hidden_ptr: tl.tensor, hidden_start: tl.tensor, hidden_count: tl.tensor, pooled_only_ptr: tl.tensor,
    end_h: tl.tensor,
) -> None:  # fmt: skip
    """Apply the bias and the ReLU to `acc` [r,h], and store each channel in its output buffer."""
    bias_ptrs = bias_ptr + h
    value = acc + tl.load(bias_ptrs, mask=h < end_h, other=0.0)
    value = tl.where((relu != 0) & (value < 0), 0.0, value)
    is_hidden = (h >= hidden_start) & (h < hidden_start + hidden_count)
    channel = tl.where(is_hidden, h - hidden_start, tl.where(h < hidden_start, h, h - hidden_count))
    # From Triton 3.8 a select loses the pointers' alignment, and the scalar stores that follow spill.
    base_ptr = tl.multiple_of(tl.where(is_hidden, hidden_ptr, pooled_only_ptr), (16, 16))
    out_ptrs = base_ptr + channel * R + r
    store_rounded(out_ptrs, value, mask=h < end_h)


@triton.jit
def cin_forward_kernel(
    outer_ptr: tl.tensor, inner_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    hidden_ptr: tl.tensor, pooled_only_ptr: tl.tensor, partials_ptr: tl.tensor, tile_counters_ptr: tl.tensor,
    tiling: PairTiling, row_tile_count: tl.tensor, H: tl.tensor, hidden_start: tl.tensor,
    hidden_count: tl.tensor, relu: tl.tensor, iteration_count: tl.tensor, iterations_per_split: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, IS_HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """out[h,r] = bias[h] + Σ_ab outer[a,r] · inner[b,r] · weight[h,a,b], then a ReLU if `relu`

    outer, inner [channel,R]: x and x0, in the order that needs the least padding.
    weight [iteration,h,BLOCK_K]: in the order of `tiling`, padded with zeros.
    hidden [hidden_count,R]: the channels of `out` from `hidden_start`, which the next layer reads.
    pooled_only [H - hidden_count,R]: the other channels.

    The grid is (row tiles × h tiles, split_k). A program computes BLOCK_M rows by BLOCK_N channels, and each
    iteration reduces BLOCK_K pairs, in blocks of 8 × 4. With split_k > 1, a program writes partials
    [split,h,R] and increments its tile's counter. The last program of a tile reduces the partials.
    """
    R, h_tile_count, split = get_row_count(row_tile_count), tl.cdiv(H, BLOCK_N), tl.program_id(1)
    first_h = tl.program_id(0) % h_tile_count * BLOCK_N
    r = (tl.program_id(0) // h_tile_count).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    outer_ptr += (tl.arange(0, 8)[None, :] * R + r)[:, None, :]
    inner_ptr += (tl.arange(0, 4)[None, :] * R + r)[:, None, :]
    weight_row = (split * iterations_per_split).to(tl.int64) * h_tile_count * BLOCK_N + first_h
    weight_ptr += weight_row * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]

    BLOCKS_PER_ITERATION: tl.constexpr = BLOCK_K // 32
    block = tl.arange(0, BLOCKS_PER_ITERATION)[None, :, None]
    a, b = get_block_origin(tiling, split * iterations_per_split * BLOCKS_PER_ITERATION)
    last_a, last_b = (tiling.outer_size - 1) // 8 * 8, tiling.inner_size - 4
    accs = create_accumulators(BLOCK_M, BLOCK_N)
    for _ in range(tl.minimum(iterations_per_split, iteration_count - split * iterations_per_split)):
        first_a, first_b = tl.zeros_like(block), tl.zeros_like(block)
        for k in tl.static_range(BLOCKS_PER_ITERATION):
            first_a, first_b = tl.where(block == k, a, first_a), tl.where(block == k, b, first_b)
            ends_block_row = b >= last_b
            # Clamping is safe, because the weights of a block past the last are zero.
            a = tl.where(ends_block_row, tl.minimum(a + 8, last_a), a)
            b = tl.where(ends_block_row, a * tiling.symmetric, b + 4)
        outer = tl.load(outer_ptr + first_a.to(tl.uint32).to(tl.int64) * R)
        inner = tl.load(inner_ptr + first_b.to(tl.uint32).to(tl.int64) * R)
        lhs = multiply_factors(outer[:, :, None, :], inner[:, :, :, None], PRECISION)
        lhs = lhs.reshape(BLOCK_M, BLOCK_K)
        accs = accumulate_subtiles(accs, lhs, weight_ptr, BLOCK_K, BLOCK_N, PRECISION, IS_HOPPER)
        weight_ptr += h_tile_count * BLOCK_N * BLOCK_K

    end_h, split_k = tl.minimum(first_h + BLOCK_N, H), tl.num_programs(1)
    if split_k == 1:
        for subtile in tl.static_range(count_subtiles(BLOCK_N, MAX_SUBTILE)):
            h = first_h + get_subtile_range(BLOCK_N, MAX_SUBTILE, subtile)[None, :]
            _run_epilogue(
                accs[subtile], h, r, R, bias_ptr, relu,
                hidden_ptr, hidden_start, hidden_count, pooled_only_ptr, end_h,
            )  # fmt: skip
    else:
        for subtile in tl.static_range(count_subtiles(BLOCK_N, MAX_SUBTILE)):
            h = first_h + get_subtile_range(BLOCK_N, MAX_SUBTILE, subtile)[None, :]
            subtile_ptrs = partials_ptr + (split * H + h) * R + r
            tl.store(subtile_ptrs, accs[subtile], mask=h < end_h)
        tl.debug_barrier()  # one thread runs the atomic, and its release must cover every thread's stores
        if tl.atomic_add(tile_counters_ptr + tl.program_id(0), 1, sem="acq_rel") == split_k - 1:
            for chunk_start in range(first_h, end_h, 16):
                chunk_h = chunk_start + tl.arange(0, 16)[None, :]
                acc = tl.zeros((BLOCK_M, 16), tl.float32)
                for partial_index in tl.range(split_k, loop_unroll_factor=4):
                    ptrs = partials_ptr + (partial_index * H + chunk_h) * R + r
                    acc += tl.load(ptrs, mask=chunk_h < end_h, other=0.0, cache_modifier=".cg")
                _run_epilogue(
                    acc, chunk_h, r, R, bias_ptr, relu,
                    hidden_ptr, hidden_start, hidden_count, pooled_only_ptr, end_h,
                )  # fmt: skip
    if (first_h == 0) & (split == 0):
        padding = hidden_count + tl.arange(0, PAD_MULTIPLE)[None, :]
        padding_ptrs = hidden_ptr + padding * R + r
        tl.store(
            padding_ptrs,
            0.0,
            mask=padding < tl.cdiv(hidden_count, PAD_MULTIPLE) * PAD_MULTIPLE,
        )
