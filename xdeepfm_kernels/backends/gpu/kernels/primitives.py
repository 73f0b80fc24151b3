"""Arithmetic and stores at each precision, shared by the kernels."""

import triton
import triton.language as tl

from .indexing import MAX_SUBTILE, count_subtiles, get_subtile_range
from .layout import GradTarget

# The interpreter has no TF32, cannot compute in bfloat16, and truncates when it casts to bfloat16.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Tensor cores drop the low 13 mantissa bits of a float32. This is the mean relative error of doing so.
_MEAN_TRUNCATION_ERROR = tl.constexpr(3.52e-4)


@triton.jit
def downcast_to_nearest(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Cast the float32 `value` to `dtype`, rounding to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.int32, bitcast=True)
        bits = tl.where(value == value, bits + 0x7FFF + (bits >> 16 & 1), bits)
        return (bits >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def restrict_mask(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """Return `mask & condition` for a scalar `condition`.

    The interpreter broadcasts a scalar as an integer, which from Triton 3.9 it rejects as a mask.
    """
    return (mask & condition) != 0 if INTERPRETED else mask & condition


@triton.jit
def store_rounded(ptrs: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ptrs, downcast_to_nearest(value, ptrs.dtype.element_ty), mask=mask)


@triton.jit
def _round_to_tf32(value: tl.tensor) -> tl.tensor:
    """Round to nearest. The carry can convert a NaN to zero, so callers must handle NaNs."""
    return ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def store_operand(ptrs: tl.tensor, value: tl.tensor, mask: tl.tensor, PRECISION: tl.constexpr) -> None:
    """Store an operand of a later `dot`. A TF32 operand is rounded here, since `dot` would truncate it."""
    if PRECISION == "tf32":
        value = tl.where(value == value, _round_to_tf32(value), float("nan"))
    store_rounded(ptrs, value, mask=mask)


@triton.jit
def compensate_tf32_truncation(factor: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Scale one factor of a product by the mean error of the truncation that follows.

    Rounding each product to TF32 would cost as much as computing it. Scaling leaves an unbiased error below
    0.73 ULP, and a value that is exact in TF32 truncates back to itself.
    """
    if PRECISION == "tf32":
        return factor * (1 + _MEAN_TRUNCATION_ERROR)
    else:
        return factor


@triton.jit
def multiply_factors(outer: tl.tensor, inner: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return outer · inner, as the left operand of `dot`."""
    if INTERPRETED and outer.dtype != tl.float32:
        return downcast_to_nearest(outer.to(tl.float32) * inner.to(tl.float32), outer.dtype)
    else:
        return compensate_tf32_truncation(outer, PRECISION) * inner


@triton.jit
def _truncate_to_tf32(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _tensor_core_dot(lhs: tl.tensor, rhs: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # truncation leaves 16-bit values unchanged
        lhs, rhs = _truncate_to_tf32(lhs.to(tl.float32)), _truncate_to_tf32(rhs.to(tl.float32))
    return tl.dot(lhs, rhs, acc, input_precision="tf32")


@triton.jit
def _split_tf32(value: tl.tensor) -> tuple:
    """Return (high, low) with high + low = `value`, where high is the nearest TF32 number."""
    if INTERPRETED:
        high = tl.where(value == value, _round_to_tf32(value), value)
    else:
        high = tl.inline_asm_elementwise(
            "cvt.rna.tf32.f32 $0, $1;", "=r,r", [value], tl.float32, is_pure=True, pack=1
        )
    return high, value - high


@triton.jit
def dot(lhs: tl.tensor, rhs: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return acc + lhs @ rhs in float32. "strict" is 3xTF32: three dots of the high and low terms.

    The three are explicit because from Triton 3.8 `input_precision="tf32x3"` gets a replicated layout.
    """
    if PRECISION == "strict":
        lhs_high, lhs_low = _split_tf32(lhs)
        rhs_high, rhs_low = _split_tf32(rhs)
        correction = _tensor_core_dot(lhs_low, rhs_high, tl.zeros_like(acc))
        correction = _tensor_core_dot(lhs_high, rhs_low, correction)
        # The low term of an infinity is NaN. The product of the high terms propagates any NaN input.
        correction = tl.where(correction == correction, correction, 0.0)
        # Tensor cores truncate as they accumulate, so `acc` is added outside them.
        return acc + _tensor_core_dot(lhs_high, rhs_high, correction)
    else:
        return _tensor_core_dot(lhs, rhs, acc)


@triton.jit
def wait_for_wgmma(acc: tl.tensor, IS_HOPPER: tl.constexpr) -> tl.tensor:
    """Make a loop wait for the `dot` that produces `acc` before its next iteration.

    On Hopper, Triton 3.6 to 3.8 otherwise let that iteration overwrite a left operand that the tensor
    cores are still reading from registers (triton-lang/triton#9433).
    """
    if IS_HOPPER and not INTERPRETED:
        return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)
    else:
        return acc


@triton.jit
def create_accumulators(ROW_COUNT: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple:
    """Return float32 zeros [ROW_COUNT,BLOCK_N], as one tensor per subtile."""
    accs: tl.tuple = ()
    for subtile in tl.static_range(count_subtiles(BLOCK_N, MAX_SUBTILE)):
        accs += (
            tl.zeros((ROW_COUNT, get_subtile_range(BLOCK_N, MAX_SUBTILE, subtile).shape[0]), tl.float32),
        )
    return accs


@triton.jit
def accumulate_subtiles(
    accs: tl.tuple, lhs: tl.tensor, rhs_ptr: tl.tensor, stride_n: tl.tensor,
    BLOCK_N: tl.constexpr, PRECISION: tl.constexpr, IS_HOPPER: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return accs[:,n] + lhs @ rhs[:,n] for each subtile of BLOCK_N. `rhs_ptr` points to column 0."""
    results: tl.tuple = ()
    for subtile in tl.static_range(count_subtiles(BLOCK_N, MAX_SUBTILE)):
        rhs = tl.load(rhs_ptr + get_subtile_range(BLOCK_N, MAX_SUBTILE, subtile)[None, :] * stride_n)
        results += (dot(lhs, rhs, accs[subtile], PRECISION),)
    accs = ()
    # In reverse, because the wait for the last `dot` covers the earlier ones.
    for subtile in tl.static_range(count_subtiles(BLOCK_N, MAX_SUBTILE) - 1, -1, -1):
        accs = (wait_for_wgmma(results[subtile], IS_HOPPER),) + accs  # noqa: RUF005
    return accs


@triton.jit
def accumulate_grad_x(
    target: GradTarget, offsets: tl.tensor, mask: tl.tensor, value: tl.tensor,
    overwrite: tl.tensor, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Add `value` to the gradient of x, at `offsets` that no other program accesses.

    With `overwrite`, `target.grad_x_ptr` is uninitialized and is not read.
    """
    if target.is_x0:
        tl.store(
            target.grad_x0_ptr + offsets, tl.load(target.grad_x0_ptr + offsets, mask=mask) + value, mask=mask
        )
    else:
        grad_x_ptrs = target.grad_x_ptr + offsets
        previous = tl.load(grad_x_ptrs, mask=restrict_mask(mask, overwrite == 0), other=0.0)
        value = previous.to(tl.float32) + value
        x_ptrs = target.x_ptr + offsets
        x = tl.load(x_ptrs, mask=restrict_mask(mask, target.relu != 0), other=0.0).to(tl.float32)
        value = tl.where((target.relu != 0) & (x == 0), 0.0, value)
        store_operand(target.grad_x_ptr + offsets, value, mask, PRECISION)
