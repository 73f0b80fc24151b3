"""out[n,h] = Σ_ij weight[h,i,j] · Σ_d x[n,i,d] · x0[n,j,d], in standard ops, one chunk of n at a time.

If n indexes samples, this is a POOL_FIRST step. If n indexes rows (b,d) and D = 1, it is a LAYER step.
`x=None` selects the symmetric form.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import tf32
from .interface import get_accumulator_dtype
from .rounding import ceil_div

# Elements of the product held at once. On a CPU they stay in the cache. A GPU that moves 5 TB a second
# takes 50 µs to write and read them, which is longer than it takes to launch a chunk's three ops.
_CPU_CHUNK_ELEMENTS = 1 << 20
_DEVICE_CHUNK_ELEMENTS = 1 << 25
# With a shorter chunk than this, the matrix product is bound by reading the weights.
_MIN_CHUNK_LENGTH = 256
# Rectangular bands cover a symmetric step's pairs i <= j. Shorter or more bands cost more than they save.
_MIN_BAND_HEIGHT = 8
_MAX_TRIANGLE_BANDS = 6


class _Band(NamedTuple):
    """The pairs (i, j) in `i` × `j`, and the chunks of n in which they are computed."""

    i: slice
    j: slice
    chunks: list[slice]


def _count_triangle_bands(x0: Tensor) -> int:
    n, m, _ = x0.shape
    max_bands = (
        _MAX_TRIANGLE_BANDS if x0.is_cpu else min(_MAX_TRIANGLE_BANDS, n * m * m // _DEVICE_CHUNK_ELEMENTS)
    )  # each band adds kernel launches
    return max(1, min(max_bands, m // _MIN_BAND_HEIGHT))


def _iterate_bands(x0: Tensor, P: int, symmetric: bool) -> Iterator[_Band]:
    n, m, D = x0.shape
    max_elements = _CPU_CHUNK_ELEMENTS if x0.is_cpu else _DEVICE_CHUNK_ELEMENTS
    height = max(1, max_elements // (m * min(n, _MIN_CHUNK_LENGTH)))
    if symmetric:
        height = min(height, ceil_div(m, _count_triangle_bands(x0)))
    band_count = ceil_div(P, height)
    for band in range(band_count):
        i_start, i_stop = P * band // band_count, P * (band + 1) // band_count
        start = i_start if symmetric else 0
        chunk_length = max(
            1, max_elements // max((i_stop - i_start) * (m - start), (i_stop - i_start + m) * D // 2)
        )
        yield _Band(
            slice(i_start, i_stop),
            slice(start, m),
            [slice(s, s + chunk_length) for s in range(0, n, chunk_length)],
        )


def _cast_for_matmul(tensor: Tensor) -> Tensor:
    """Most CPUs multiply 16-bit matrices far more slowly than float32 ones."""
    return tf32.upcast_for_matmul(tensor.to(get_accumulator_dtype(tensor.dtype)) if tensor.is_cpu else tensor)


def _get_band_weights(weight: Tensor, band: _Band, symmetric: bool) -> Tensor:
    """[H, pairs]. Right of the diagonal block, a symmetric band adds the transposed weights."""
    block = _cast_for_matmul(weight[:, band.i, band.j])
    if symmetric:
        block = block.clone(memory_format=torch.contiguous_format)
        block[:, :, block.shape[1] :] += weight[:, band.i.stop :, band.i].mT
    return block.flatten(1)


def _compute_products(left: Tensor, right: Tensor) -> Tensor:
    """[n, pairs]"""
    return (left * right.mT if left.shape[2] == 1 else torch.bmm(left, right.mT)).flatten(1)


def _add_matmul(accumulator: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> None:
    """`overwrite` means that `accumulator` is uninitialized."""
    if accumulator.dtype != left.dtype or (accumulator.dim() == 3 and not accumulator.is_contiguous()):
        (accumulator.copy_ if overwrite else accumulator.add_)(left @ right)
    elif overwrite:  # not `beta=0`, under which Apple's GPUs still read `accumulator`
        torch.matmul(left, right, out=accumulator)
    else:
        (accumulator.addmm_ if accumulator.dim() == 2 else accumulator.baddbmm_)(left, right)


def forward(x: Tensor | None, x0: Tensor, weight: Tensor) -> Tensor:
    """[n,H], in `get_accumulator_dtype`."""
    out = x0.new_empty((x0.shape[0], weight.shape[0]), dtype=get_accumulator_dtype(x0.dtype))
    source = x0 if x is None else x
    for band in _iterate_bands(x0, source.shape[1], x is None):
        weights = _get_band_weights(weight, band, x is None).T
        for n in band.chunks:
            product = _compute_products(_cast_for_matmul(source[n, band.i]), _cast_for_matmul(x0[n, band.j]))
            _add_matmul(out[n], product, weights, overwrite=band.i.start == 0)
    return out


def compute_input_gradients(
    x: Tensor | None, x0: Tensor, weight: Tensor, grad: Tensor, need_x: bool, need_x0: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return contiguous gradients of x and x0 in the accumulator dtype, from `grad` [n,H]."""
    source = x0 if x is None else x
    grad_x = source.new_empty(source.shape, dtype=get_accumulator_dtype(x0.dtype)) if need_x else None
    grad_x0 = x0.new_empty(x0.shape, dtype=get_accumulator_dtype(x0.dtype)) if need_x0 else None
    grad_source = grad_x0 if x is None else grad_x
    for band in _iterate_bands(x0, source.shape[1], x is None):
        weights = _get_band_weights(weight, band, x is None)
        for n in band.chunks:
            left, right = _cast_for_matmul(source[n, band.i]), _cast_for_matmul(x0[n, band.j])
            grad_product = (grad[n].to(weights.dtype) @ weights).unflatten(1, (left.shape[1], -1))
            if grad_x0 is not None:
                _add_matmul(grad_x0[n, band.j], grad_product.mT, left, overwrite=band.i.start == 0)
            if grad_source is not None:
                _add_matmul(grad_source[n, band.i], grad_product, right, overwrite=x is not None)
    return grad_x, grad_x0


def compute_weight_gradient(x: Tensor | None, x0: Tensor, grad: Tensor, grad_weight: Tensor) -> None:
    """Fill `grad_weight`, [H,P,m]."""
    source = x0 if x is None else x
    for band in _iterate_bands(x0, source.shape[1], x is None):
        block = grad_weight[:, band.i, band.j]
        in_place = x is not None and block.dtype == get_accumulator_dtype(x0.dtype)
        accumulator = (
            block if in_place else block.new_empty(block.shape, dtype=get_accumulator_dtype(x0.dtype))
        )
        for n in band.chunks:
            product = _compute_products(_cast_for_matmul(source[n, band.i]), _cast_for_matmul(x0[n, band.j]))
            _add_matmul(
                accumulator.view(len(accumulator), -1),
                grad[n].to(product.dtype).T,
                product,
                overwrite=n.start == 0,
            )
        if not in_place:
            block.copy_(accumulator)
        if x is None:
            grad_weight[:, band.i.stop :, band.i] = accumulator[:, :, accumulator.shape[1] :].mT
