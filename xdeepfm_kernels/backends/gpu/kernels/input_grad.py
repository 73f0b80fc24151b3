"""A layer's input gradient GEMM. The outer product's gradient exists only in registers."""

import triton
import triton.language as tl

from .indexing import BLOCK_M, count_subtiles, get_first_block, get_row_count, get_subtile_range
from .layout import GradTarget, PairTiling
from .primitives import INTERPRETED, accumulate_grad_x, dot


@triton.jit
def _keep_in_registers(subtiles: tl.tuple, zero: tl.tensor) -> tuple:
    """Return the same values, as left operands that stay in registers throughout a loop.

    Triton would read a loaded operand from shared memory in every iteration. Adding a small `dot` of zeros
    gives it the accumulator layout, from which the operand layout differs only in TF32, by the column order.
    That `dot` must follow the loads, so it takes a `zero` that cannot be hoisted out of their loop.
    """
    dtype: tl.constexpr = subtiles[0].dtype
    zeros = tl.dot(tl.zeros((BLOCK_M, 16), dtype), tl.full((16, 16), zero, dtype))
    if dtype == tl.float32:
        zeros = zeros.reshape(BLOCK_M, 2, 4, 2).permute(0, 1, 3, 2)
    zeros = zeros.reshape(BLOCK_M, 1, 16).to(dtype)
    operands: tl.tuple = ()
    for k in tl.static_range(len(subtiles)):
        operands += (
            (zeros + subtiles[k].reshape(BLOCK_M, subtiles[k].shape[1] // 16, 16)).reshape(subtiles[k].shape),
        )
    return operands


@triton.jit
def _unbind_in_thread(tile: tl.tensor, I_GROUPS: tl.constexpr) -> tuple:
    """Unbind [BLOCK_M, 8·I_GROUPS, n] along the bits of axis 1 that vary within a thread.

    Those are the top three bits and the lowest bit.
    """
    if tile.shape[1] == 1:
        return (tile,)
    elif tile.shape[1] == I_GROUPS:
        even, odd = tile.reshape(BLOCK_M, I_GROUPS // 2, 2, tile.shape[2]).permute(0, 1, 3, 2).split()
        return even, odd
    else:
        low, high = tile.reshape(BLOCK_M, 2, tile.shape[1] // 2, tile.shape[2]).permute(0, 2, 3, 1).split()
        return _unbind_in_thread(low, I_GROUPS) + _unbind_in_thread(high, I_GROUPS)


@triton.jit
def _reduce_over_i(acc: tl.tensor, block: tl.tensor, factor: tl.tensor, I_GROUPS: tl.constexpr) -> tl.tensor:
    """Return acc[r,0,j] + Σ_i block[r,i,j] · factor[r,i].

    From Triton 3.9 `tl.sum` is a tree reduction, which takes a third more instructions than this FMA chain.
    """
    terms, factors = _unbind_in_thread(block, I_GROUPS), _unbind_in_thread(factor[:, :, None], I_GROUPS)
    chain = terms[0] * factors[0]
    if I_GROUPS <= 2:  # no cross-thread reduction follows, so `acc` can start the chain
        chain += acc
    for k in tl.static_range(1, len(terms)):
        chain += terms[k] * factors[k]
    return chain if I_GROUPS <= 2 else acc + tl.sum(chain, 1, keep_dims=True)


@triton.jit
def _deinterleave_rows(tile: tl.tensor) -> tuple:
    """Return the even and the odd rows of [BLOCK_M,1,n], each [BLOCK_M/2,n]."""
    return tile.reshape(BLOCK_M // 2, 2, tile.shape[2]).permute(0, 2, 1).split()


@triton.jit
def _store_adjacent_rows(ptrs: tl.tensor, value: tl.tensor, FROM_REGISTERS: tl.constexpr) -> None:
    """Store the float32 `value` [BLOCK_M,1,n], whose axis 0 has stride 1 in memory.

    `tl.store` would first pass it through shared memory, behind a barrier, although each thread already holds
    two adjacent rows. `FROM_REGISTERS` needs a layout in which no two warps hold the same row.
    """
    if FROM_REGISTERS and not INTERPRETED:
        even_ptrs, _ = _deinterleave_rows(ptrs.to(tl.int64))
        even, odd = _deinterleave_rows(value)
        tl.inline_asm_elementwise(
            "st.global.v2.f32 [$1], {$2, $3};",
            "=r,l,f,f",
            [even_ptrs, even, odd],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(ptrs, value)


@triton.jit
def cin_input_grad_kernel(
    x0_ptr: tl.tensor, weight_ptr: tl.tensor, grad_out_ptr: tl.tensor, target: GradTarget, tiling: PairTiling,
    row_tile_count: tl.tensor, H: tl.tensor, pair_count: tl.tensor, x0_channels: tl.tensor,
    overwrite_grad_x: tl.tensor, BLOCK_N: tl.constexpr, SUBTILE_SIZE: tl.constexpr, BLOCK_I: tl.constexpr,
    BLOCK_J: tl.constexpr, I_GROUPS: tl.constexpr, NUM_STAGES: tl.constexpr, PRECISION: tl.constexpr,
    LHS_IN_REGISTERS: tl.constexpr, USE_FMA_CHAIN: tl.constexpr,
) -> None:  # fmt: skip
    """With grad_pairs[i,j,r] = Σ_h grad_out[h,r] · weight[h,i,j]:

        grad_x[i,r] += Σ_j grad_pairs[i,j,r] · x0[j,r]
        grad_x0[split,j,r] += Σ_i grad_pairs[i,j,r] · x[i,r]

    weight [h // BLOCK_N, pair, h % BLOCK_N]: in the order of `tiling`, padded with zeros. As in the other
    GEMMs BLOCK_N tiles h, which is here the reduction axis. A pair is one (i, j), and I_GROUPS counts the
    groups of eight i in a block. `target` points to x and to the two gradients.

    The grid is (tiles of r, split_k). The splits take disjoint tiles of i and have separate copies of
    grad_x0, so no atomics are needed. An iteration computes one block of 64 pairs, transposed as an 8 × 8
    matrix. Each thread then holds groups of eight i for one j, so the reduction over i needs few shuffles,
    and the weights that a thread copies share one address register.
    """
    R, split = get_row_count(row_tile_count), tl.program_id(1)
    first_r, r = tl.program_id(0).to(tl.int64) * BLOCK_M, tl.arange(0, BLOCK_M)[:, None]
    block_offsets = tl.arange(0, BLOCK_J)[None, None, :] * R + r[:, :, None]
    local_i = tl.arange(0, BLOCK_I)[None, :]
    column = tl.arange(0, 64)[None, :]
    # (column % 8 * 8 + column // 8) * BLOCK_N, with the term that varies within a thread separated out.
    weight_offsets = column // 16 * (2 * BLOCK_N) + (column % 8 * 8 + column // 8 % 2) * BLOCK_N
    grad_x0_ptr = target.grad_x0_ptr + split * x0_channels * R
    split_target = GradTarget(target.x_ptr, target.grad_x_ptr, grad_x0_ptr, target.is_x0, target.relu)

    for first_h in range(0, H, BLOCK_N):
        lhs: tl.tuple = ()
        for subtile in tl.static_range(count_subtiles(BLOCK_N, SUBTILE_SIZE)):
            h = first_h + get_subtile_range(BLOCK_N, SUBTILE_SIZE, subtile)[None, :]
            grad_out_ptrs = grad_out_ptr + h * R + first_r + r
            grad_out = tl.load(grad_out_ptrs, mask=h < H, other=0.0)
            # A thread holds rows n and n + 8 of a `dot`. Making them adjacent vectorizes its accesses.
            permuted = grad_out.reshape(BLOCK_M // 16, 8, 2, h.shape[1]).permute(0, 2, 1, 3)
            lhs += (permuted.reshape(grad_out.shape),)
        if LHS_IN_REGISTERS and not INTERPRETED:
            lhs = _keep_in_registers(lhs, first_h < 0)
        for block_row in range(split, tl.cdiv(tiling.outer_size, BLOCK_I), tl.num_programs(1)):
            i = block_row * BLOCK_I + local_i % I_GROUPS * 8 + local_i // I_GROUPS
            x_ptrs = target.x_ptr + i * R + first_r + r
            x = tl.load(x_ptrs, mask=i < tiling.outer_size, other=0.0).to(tl.float32)
            first_j = block_row * BLOCK_I * tiling.symmetric
            first_pair = get_first_block(tiling, block_row) * (BLOCK_I * BLOCK_J)
            weight_block_ptr = (
                weight_ptr + tl.cast(first_h, tl.int64) * pair_count + first_pair.to(tl.int64) * BLOCK_N
            )
            offset = first_j * R + first_r
            x0_ptrs = x0_ptr + offset + block_offsets
            grad_x0_ptrs = split_target.grad_x0_ptr + offset + block_offsets
            # The reduction over j may cross threads, so it is deferred to the end of the block row.
            grad_x_acc = tl.zeros((BLOCK_M, BLOCK_I, BLOCK_J), tl.float32)
            # An explicit `num_stages` also pipelines the loads that feed no `dot`.
            for _ in tl.range(tl.cdiv(tiling.inner_size - first_j, BLOCK_J), num_stages=NUM_STAGES):
                x0, grad_x0 = tl.load(x0_ptrs), tl.load(grad_x0_ptrs)
                acc = tl.zeros((BLOCK_M, BLOCK_I * BLOCK_J), tl.float32)
                for subtile in tl.static_range(count_subtiles(BLOCK_N, SUBTILE_SIZE)):
                    weight = tl.load(
                        weight_block_ptr
                        + weight_offsets
                        + get_subtile_range(BLOCK_N, SUBTILE_SIZE, subtile)[:, None]
                    )
                    acc = dot(lhs[subtile], weight, acc, PRECISION)
                grad_pairs = acc.reshape(BLOCK_M // 16, 2, 8, BLOCK_I // I_GROUPS, BLOCK_J, I_GROUPS)
                grad_pairs = grad_pairs.permute(0, 2, 1, 3, 5, 4).reshape(BLOCK_M, BLOCK_I, BLOCK_J)
                grad_x_acc += grad_pairs * x0.to(tl.float32)
                if USE_FMA_CHAIN:
                    # In TF32 the extra addresses of a store from registers would spill.
                    _store_adjacent_rows(
                        grad_x0_ptrs,
                        _reduce_over_i(grad_x0, grad_pairs, x, I_GROUPS),
                        LHS_IN_REGISTERS and PRECISION != "tf32",
                    )
                else:
                    tl.store(grad_x0_ptrs, grad_x0 + tl.sum(grad_pairs * x[:, :, None], 1, keep_dims=True))
                weight_block_ptr += BLOCK_I * BLOCK_J * BLOCK_N
                x0_ptrs += BLOCK_J * R
                grad_x0_ptrs += BLOCK_J * R
            # Other threads may next load what this thread has stored.
            tl.debug_barrier()
            overwrite = (overwrite_grad_x != 0) & (first_h == 0)
            accumulate_grad_x(
                split_target, i * R + first_r + r, i < tiling.outer_size, tl.sum(grad_x_acc, 2),
                overwrite, PRECISION,
            )  # fmt: skip
            tl.debug_barrier()
