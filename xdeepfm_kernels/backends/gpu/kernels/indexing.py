"""Index arithmetic for the layout of `layout.py`: rows, pairs and subtiles."""

import triton
import triton.language as tl

from . import layout
from .layout import PairTiling

BLOCK_M = tl.constexpr(layout.BLOCK_M)
PAD_MULTIPLE = tl.constexpr(layout.PAD_MULTIPLE)
MAX_SUBTILE = tl.constexpr(layout.MAX_SUBTILE)


@triton.jit
def get_row_count(row_tile_count: tl.tensor) -> tl.tensor:
    """Return R as int64, in a form that tells the compiler that it is aligned and its high word is zero."""
    return (row_tile_count * BLOCK_M).to(tl.uint32).to(tl.int64)


@triton.jit
def get_first_block(tiling: PairTiling, block_row: tl.tensor) -> tl.tensor:
    """Return the index of the first block of `block_row`."""
    skip_per_row = tiling.symmetric * (tiling.block_i // tiling.block_j)
    return block_row * tl.cdiv(tiling.inner_size, tiling.block_j) - skip_per_row * (
        block_row * (block_row - 1) // 2
    )


@triton.jit
def get_block_origin(tiling: PairTiling, block: tl.tensor) -> tuple:
    """Return the first pair (a, b) of `block`. Its block row is a root of `get_first_block`'s quadratic."""
    skip_per_row = tiling.symmetric * (tiling.block_i // tiling.block_j)
    slope = (2 * tl.cdiv(tiling.inner_size, tiling.block_j) + skip_per_row).to(tl.float64)
    midpoint = block.to(tl.float64) + 0.5  # keeps the root away from integers, so that rounding is harmless
    block_row = (4 * midpoint / (slope + tl.sqrt(slope * slope - 8 * skip_per_row * midpoint))).to(tl.int32)
    a = block_row * tiling.block_i
    return a, a * tiling.symmetric + (block - get_first_block(tiling, block_row)) * tiling.block_j


@triton.jit
def is_pair_computed(tiling: PairTiling, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return whether (a, b) is in a block. If not, the step is symmetric and (b, a) is in one."""
    return b >= a // tiling.block_i * tiling.block_i * tiling.symmetric


@triton.jit
def get_pair_index(tiling: PairTiling, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the index of the computed pair (a, b) in the order of `tiling`."""
    block_row = a // tiling.block_i
    column = (
        get_first_block(tiling, block_row) * tiling.block_j
        + b
        - block_row * tiling.block_i * tiling.symmetric
    )
    return column * tiling.block_i + a % tiling.block_i


# Triton's tensor sizes are powers of two, so BLOCK_N is split into subtiles: 208 = 128 + 64 + 16.


@triton.constexpr_function
def count_subtiles(size: int, max_size: int) -> int:
    return size // max_size + bin(size % max_size).count("1")


@triton.constexpr_function
def get_subtile_start(size: int, max_size: int, subtile: int) -> int:
    remainders = [1 << bit for bit in reversed(range(max_size.bit_length())) if size % max_size >> bit & 1]
    return sum([*[max_size] * (size // max_size), *remainders][:subtile])


@triton.jit
def get_subtile_range(SIZE: tl.constexpr, MAX_SIZE: tl.constexpr, SUBTILE: tl.constexpr) -> tl.tensor:
    return tl.arange(
        get_subtile_start(SIZE, MAX_SIZE, SUBTILE), get_subtile_start(SIZE, MAX_SIZE, SUBTILE + 1)
    )
