"""The kernels of a POOL_FIRST step, which sums over d before it applies the weights.

The step stores the Gram matrices gram[pair,s] = Σ_d x[i,d,s] · x0[j,d,s] for a chunk of the samples s, and
multiplies them by the weights. cuBLAS could run that GEMM, but it follows another TF32 flag.
Pointers address the chunk's first sample.
"""

import triton
import triton.language as tl

from . import layout
from .indexing import BLOCK_M, PAD_MULTIPLE, get_pair_index, get_row_count, is_pair_computed
from .layout import GradTarget, PairTiling
from .primitives import (
    accumulate_grad_x,
    compensate_tf32_truncation,
    dot,
    restrict_mask,
    store_operand,
    store_rounded,
    wait_for_wgmma,
)

BLOCK_C = tl.constexpr(layout.POOL_BLOCK_C)
BLOCK_D = tl.constexpr(layout.POOL_BLOCK_D)


@triton.jit
def _load_product(lhs_ptrs: tl.tensor, rhs_ptrs: tl.tensor) -> tl.tensor:
    return tl.load(lhs_ptrs).to(tl.float32) * tl.load(rhs_ptrs).to(tl.float32)


@triton.jit
def cin_gram_kernel(
    x_ptr: tl.tensor, x0_ptr: tl.tensor, gram_ptr: tl.tensor, tiling: PairTiling, R: tl.tensor, D: tl.tensor,
    stride_d: tl.tensor, sample_count: tl.tensor, gram_stride: tl.tensor, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """gram[pair,s] = Σ_d x[i,d,s] · x0[j,d,s], or zero for s >= `sample_count`

    A thread computes 8 × 8 pairs of one sample.
    """
    j_tile_count = tl.cdiv(tiling.inner_size, PAD_MULTIPLE)
    pair_tile_count = tl.cdiv(tiling.outer_size, PAD_MULTIPLE) * j_tile_count
    pair_tile = tl.program_id(0) % pair_tile_count
    first_i, first_j = pair_tile // j_tile_count * PAD_MULTIPLE, pair_tile % j_tile_count * PAD_MULTIPLE
    if is_pair_computed(tiling, first_i, first_j):
        i, j = tl.arange(0, PAD_MULTIPLE)[:, None, None], tl.arange(0, PAD_MULTIPLE)[None, :, None]
        s = tl.program_id(0) // pair_tile_count * BLOCK_M + tl.arange(0, BLOCK_M)[None, None, :]
        x_ptrs = x_ptr + (first_i + i).to(tl.int64) * R + tl.minimum(s, sample_count - 1)
        x0_ptrs = x0_ptr + (first_j + j).to(tl.int64) * R + tl.minimum(s, sample_count - 1)
        acc = tl.zeros((PAD_MULTIPLE, PAD_MULTIPLE, BLOCK_M), tl.float32)
        for d in tl.range(D, loop_unroll_factor=2):
            acc += _load_product(x_ptrs + d * stride_d, x0_ptrs + d * stride_d)
        acc = tl.where(s < sample_count, acc, 0.0)
        gram_ptr += get_pair_index(tiling, first_i, first_j).to(tl.int64) * gram_stride
        mask = first_j + j < tl.cdiv(tiling.inner_size, tiling.block_j) * tiling.block_j
        store_operand(gram_ptr + ((j * PAD_MULTIPLE + i) * gram_stride + s), acc, mask, PRECISION)


@triton.jit
def cin_pooled_gemm_kernel(
    lhs_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor, lhs_stride_tiles: tl.tensor,
    out_stride_tiles: tl.tensor, K: tl.tensor, N: tl.tensor, iterations_per_split: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, IS_HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """out[split,n,s] = Σ_k lhs[k,s] · weight[n,k], over the k of one split

    It computes the pooled output from gram, and gram's gradient from the pooled output's gradient.
    weight [iteration,n,BLOCK_K] is zero past K. The strides of k and n are in units of BLOCK_M.
    """
    n_tile_count, split = tl.cdiv(N, BLOCK_N), tl.program_id(1)
    n = tl.program_id(0) % n_tile_count * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    s = tl.program_id(0) // n_tile_count * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    k, stride_k = tl.arange(0, BLOCK_K), get_row_count(lhs_stride_tiles)
    lhs_ptr += (split * iterations_per_split * BLOCK_K + k[None, :]) * stride_k + s
    weight_ptr += ((split * iterations_per_split).to(tl.int64) * N + n) * BLOCK_K + k[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    start_k = split * iterations_per_split * BLOCK_K
    for first_k in range(start_k, tl.minimum((split + 1) * iterations_per_split * BLOCK_K, K), BLOCK_K):
        lhs = tl.load(lhs_ptr, mask=k[None, :] < K - first_k, other=0.0)
        # `lhs` is already rounded, so this only routes it through registers, which transposes it.
        lhs = compensate_tf32_truncation(lhs, PRECISION)
        acc = wait_for_wgmma(dot(lhs, tl.load(weight_ptr, mask=n < N, other=0.0), acc, PRECISION), IS_HOPPER)
        lhs_ptr += BLOCK_K * stride_k
        weight_ptr += N.to(tl.int64) * BLOCK_K
    offsets = (split.to(tl.int64) * N + n) * get_row_count(out_stride_tiles) + s
    out_ptrs = out_ptr + offsets
    store_rounded(out_ptrs, acc, mask=n < N)


@triton.jit
def cin_pooled_weight_grad_kernel(
    gram_ptr: tl.tensor, grad_out_ptr: tl.tensor, partials_ptr: tl.tensor, gram_stride_tiles: tl.tensor,
    grad_out_stride_tiles: tl.tensor, sample_tile_count: tl.tensor, block_count: tl.tensor, H: tl.tensor,
    tiles_per_split: tl.tensor, overwrite: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, IS_HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """partials[split,h,pair] += Σ_s gram[pair,s] · grad_out[h,s], over the samples of one split

    With `overwrite`, partials is uninitialized and is not read. The strides are in units of BLOCK_M.
    """
    h_tile_count, split, pair_count = tl.cdiv(H, BLOCK_N), tl.program_id(1), block_count * 32
    h = tl.program_id(0) % h_tile_count * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    pair = tl.program_id(0) // h_tile_count * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    gram_ptr += pair * get_row_count(gram_stride_tiles) + tl.arange(0, BLOCK_K)[None, :]
    grad_out_ptr += h * get_row_count(grad_out_stride_tiles) + tl.arange(0, BLOCK_K)[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    start_s = split * tiles_per_split * BLOCK_M
    for s in range(start_s, tl.minimum((split + 1) * tiles_per_split, sample_tile_count) * BLOCK_M, BLOCK_K):
        gram_ptrs = gram_ptr + s
        gram = tl.load(gram_ptrs, mask=pair < pair_count, other=0.0)
        grad_out_ptrs = grad_out_ptr + s
        acc = dot(gram, tl.load(grad_out_ptrs, mask=h < H, other=0.0), acc, PRECISION)
        acc = wait_for_wgmma(acc, IS_HOPPER)
    partials_ptr += (split.to(tl.int64) * H + h) * pair_count + pair
    mask = (pair < pair_count) & (h < H)
    previous = tl.load(partials_ptr, mask=restrict_mask(mask, overwrite == 0), other=0.0)
    tl.store(partials_ptr, acc + previous, mask=mask)


@triton.jit
def cin_pooled_input_grad_kernel(
    x0_ptr: tl.tensor, grad_gram_ptr: tl.tensor, target: GradTarget, tiling: PairTiling, R: tl.tensor,
    D: tl.tensor, stride_d: tl.tensor, sample_count: tl.tensor, gram_stride: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """grad_x[i,d,s] += Σ_j grad_gram[i,j,s] · x0[j,d,s]    grad_x0[j,d,s] += Σ_i grad_gram[i,j,s] · x[i,d,s]

    A thread computes BLOCK_C channels by BLOCK_D values of d for one sample. The channel tiles of x0 precede
    those of x.
    """
    d_tile_count, x0_tile_count = tl.cdiv(D, BLOCK_D), tl.cdiv(tiling.inner_size, BLOCK_C)
    c_tile_count = x0_tile_count + tl.where(target.is_x0 != 0, 0, tl.cdiv(tiling.outer_size, BLOCK_C))
    c_tile = tl.program_id(0) // d_tile_count % c_tile_count
    d = tl.program_id(0) % d_tile_count * BLOCK_D + tl.arange(0, BLOCK_D)[None, :, None]
    s = tl.program_id(0) // (d_tile_count * c_tile_count) * BLOCK_M + tl.arange(0, BLOCK_M)[None, None, :]
    r = tl.minimum(d, D - 1) * stride_d + tl.minimum(
        s, sample_count - 1
    )  # clamped, so the loops need no mask
    is_x0, c = c_tile < x0_tile_count, tl.arange(0, BLOCK_C)[:, None, None]
    first_c = tl.where(is_x0, c_tile, c_tile - x0_tile_count) * BLOCK_C

    acc = tl.zeros((BLOCK_C, BLOCK_D, BLOCK_M), tl.float32)
    if is_x0:
        diagonal_end = tl.minimum(first_c // PAD_MULTIPLE * PAD_MULTIPLE + PAD_MULTIPLE, tiling.outer_size)
        for i in range(tl.where(tiling.symmetric != 0, diagonal_end, tiling.outer_size)):
            pair_ptr = grad_gram_ptr + get_pair_index(tiling, i, first_c).to(tl.int64) * gram_stride
            acc += _load_product(
                pair_ptr + (c * PAD_MULTIPLE * gram_stride + s), target.x_ptr + tl.cast(i, tl.int64) * R + r
            )
    if is_x0 == (target.is_x0 != 0):
        for j in range(first_c // PAD_MULTIPLE * PAD_MULTIPLE * tiling.symmetric, tiling.inner_size):
            pair_ptr = grad_gram_ptr + get_pair_index(tiling, first_c, j).to(tl.int64) * gram_stride
            acc += _load_product(pair_ptr + (c * gram_stride + s), x0_ptr + tl.cast(j, tl.int64) * R + r)

    offsets = (first_c + c).to(tl.int64) * R + r
    mask = (
        (first_c + c < tl.where(is_x0, tiling.inner_size, tiling.outer_size)) & (d < D) & (s < sample_count)
    )
    tile_target = GradTarget(target.x_ptr, target.grad_x_ptr, target.grad_x0_ptr, is_x0, target.relu)
    accumulate_grad_x(tile_target, offsets, mask, acc, 0, PRECISION)
