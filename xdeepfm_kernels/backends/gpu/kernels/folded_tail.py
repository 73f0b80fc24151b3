"""The kernels that contract the GEMM output of a FOLDED_TAIL step with its input x."""

import triton
import triton.language as tl

from .indexing import BLOCK_M, PAD_MULTIPLE, get_row_count
from .layout import GradTarget
from .primitives import accumulate_grad_x, store_operand


@triton.jit
def cin_folded_tail_forward_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, terms_ptr: tl.tensor, row_tile_count: tl.tensor, P: tl.tensor
) -> None:
    """terms[k,r] = Σ_a x[a,r] · out[k·P + a, r]

    A program computes one k for one row tile.
    """
    R, k = get_row_count(row_tile_count), tl.program_id(0) // row_tile_count
    r = (tl.program_id(0) % row_tile_count).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    acc = tl.zeros((32, BLOCK_M), tl.float32)
    for first_a in range(0, P, 32):
        a = first_a + tl.arange(0, 32)[:, None]
        x_ptrs = x_ptr + a * R + r
        x = tl.load(x_ptrs, mask=a < P, other=0.0).to(tl.float32)
        out_ptrs = out_ptr + (k * P + a) * R + r
        acc += x * tl.load(out_ptrs, mask=a < P, other=0.0).to(tl.float32)
    tl.store(terms_ptr + k * R + r, tl.sum(acc, 0, keep_dims=True))


@triton.jit
def cin_folded_tail_backward_kernel(
    out_ptr: tl.tensor, grad_terms_ptr: tl.tensor, grad_out_ptr: tl.tensor, target: GradTarget,
    row_tile_count: tl.tensor, P: tl.tensor, K: tl.tensor, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """grad_out[k·P + a, r] = grad_terms[k,r] · x[a,r]    grad_x[a,r] += Σ_k grad_terms[k,r] · out[k·P + a, r]

    A program computes PAD_MULTIPLE channels a for one row tile.
    """
    R = get_row_count(row_tile_count)
    a = tl.program_id(0) // row_tile_count * PAD_MULTIPLE + tl.arange(0, PAD_MULTIPLE)[:, None]
    r = (tl.program_id(0) % row_tile_count).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    x_ptrs = target.x_ptr + a * R + r
    x = tl.load(x_ptrs, mask=a < P, other=0.0).to(tl.float32)
    acc = tl.zeros((PAD_MULTIPLE, BLOCK_M), tl.float32)
    for k in range(K):
        grad_term, offsets = tl.load(grad_terms_ptr + k * R + r).to(tl.float32), (k * P + a) * R + r
        store_operand(grad_out_ptr + offsets, grad_term * x, a < P, PRECISION)
        out_ptrs = out_ptr + offsets
        acc += grad_term * tl.load(out_ptrs, mask=a < P, other=0.0).to(tl.float32)
    accumulate_grad_x(target, a * R + r, a < P, acc, 0, PRECISION)
