"""A layer's weight gradient GEMM. It recomputes the outer product in registers, as its left operand."""

import triton
import triton.language as tl

from . import layout
from .indexing import BLOCK_M, MAX_SUBTILE, count_subtiles, get_block_origin, get_row_count, get_subtile_range
from .layout import PairTiling
from .primitives import accumulate_subtiles, create_accumulators, multiply_factors

BLOCK_PAIRS = tl.constexpr(layout.BLOCK_PAIRS)


@triton.jit
def cin_weight_grad_kernel(
    outer_ptr: tl.tensor, inner_ptr: tl.tensor, grad_out_ptr: tl.tensor, partials_ptr: tl.tensor,
    tiling: PairTiling, block_count: tl.tensor, row_tile_count: tl.tensor, H: tl.tensor,
    row_tiles_per_split: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_J: tl.constexpr,
    PRECISION: tl.constexpr, IS_HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """partials[split,h,pair] = Σ_r outer[a,r] · inner[b,r] · grad_out[h,r], over the rows of one split

    outer, inner [channel,R]: x and x0, in the order that needs the least padding.
    grad_out [channel,R]: allocated to a multiple of BLOCK_N channels. Those past H affect no stored value.

    The grid is (pair tiles × h tiles, split_k). A program computes BLOCK_PAIRS pairs, in blocks of
    8 × BLOCK_J, by BLOCK_N channels. Each iteration reduces BLOCK_K rows.
    """
    BLOCKS_PER_TILE: tl.constexpr = BLOCK_PAIRS // (8 * BLOCK_J)
    R, pair_tile_count = get_row_count(row_tile_count), tl.cdiv(block_count, BLOCKS_PER_TILE)
    split = tl.program_id(1)
    pair_tile, first_h = tl.program_id(0) % pair_tile_count, tl.program_id(0) // pair_tile_count * BLOCK_N
    block = tl.minimum(pair_tile * BLOCKS_PER_TILE + tl.arange(0, BLOCKS_PER_TILE), block_count - 1)
    a, b = get_block_origin(tiling, block)
    r = (split * row_tiles_per_split).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_K)
    outer_ptr += (a[:, None] + tl.arange(0, 8)[None, :])[:, :, None] * R + r[None, None, :]
    inner_ptr += (b[:, None] + tl.arange(0, BLOCK_J)[None, :])[:, :, None] * R + r[None, None, :]
    grad_out_ptr += first_h * R + r[:, None]

    accs = create_accumulators(BLOCK_PAIRS, BLOCK_N)
    row_count = tl.minimum(row_tiles_per_split, row_tile_count - split * row_tiles_per_split) * BLOCK_M
    for offset in range(0, row_count, BLOCK_K):
        outer, inner = tl.load(outer_ptr + offset)[:, None, :, :], tl.load(inner_ptr + offset)[:, :, None, :]
        lhs = multiply_factors(outer, inner, PRECISION)
        # In this order a thread's four pairs are two a by two b, which takes the fewest loads.
        lhs = lhs.reshape(BLOCKS_PER_TILE, BLOCK_J // 2, 2, 2, 4, BLOCK_K).permute(1, 0, 3, 2, 4, 5)
        accs = accumulate_subtiles(
            accs, lhs.reshape(BLOCK_PAIRS, BLOCK_K), grad_out_ptr + offset, R, BLOCK_N, PRECISION, IS_HOPPER
        )

    pair = pair_tile * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)[:, None]
    for subtile in tl.static_range(count_subtiles(BLOCK_N, MAX_SUBTILE)):
        h = first_h + get_subtile_range(BLOCK_N, MAX_SUBTILE, subtile)[None, :]
        acc = accs[subtile].reshape(BLOCK_J // 2, BLOCKS_PER_TILE, 2, 2, 4, h.shape[1])
        acc = acc.permute(1, 0, 3, 2, 4, 5)
        offsets = (split.to(tl.int64) * H + h) * pair_tile_count * BLOCK_PAIRS + pair
        ptrs, value = partials_ptr + offsets, acc.reshape(BLOCK_PAIRS, h.shape[1])
        tl.store(ptrs, value, mask=h < H)
