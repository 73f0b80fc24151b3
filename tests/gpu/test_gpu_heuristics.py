"""The choice of tiles and split-K factors."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launches import GPUS

from xdeepfm_kernels.backends.gpu.kernels.layout import BLOCK_M
from xdeepfm_kernels.backends.gpu.runtime.device import H100
from xdeepfm_kernels.backends.gpu.runtime.heuristics import (
    GEMMS,
    LayerShape,
    choose_launch_config,
    choose_tile,
    count_split_units,
    list_tiles,
)
from xdeepfm_kernels.backends.gpu.runtime.spec import PRECISIONS

pytestmark = pytest.mark.triton


@st.composite
def layer_shapes(draw):
    H, P, m = (draw(st.integers(1, limit)) for limit in (512, 512, 1000))
    symmetric = draw(st.booleans())
    return LayerShape(H, m if symmetric else P, m, symmetric)


@settings(max_examples=300)
@given(
    st.sampled_from(GEMMS),
    st.sampled_from(PRECISIONS),
    st.sampled_from(GPUS),
    layer_shapes(),
    st.integers(1, 10**5),
)
def test_launch_config_uses_listed_tile_and_has_no_empty_split(gemm, precision, gpu, shape, row_tile_count):
    tile, tiling, _, _, split_k, units_per_split = choose_launch_config(
        gemm, precision, gpu, shape, row_tile_count
    )
    assert tile in list_tiles(gemm, precision, gpu)
    unit_count = count_split_units(gemm, tile, tiling, row_tile_count)
    assert (split_k - 1) * units_per_split < unit_count <= split_k * units_per_split
    assert gemm != "weight_grad" or units_per_split * BLOCK_M <= 65_536, "longer reductions lose accuracy"


@pytest.mark.parametrize(
    ("H", "block_n"), [(1, 16), (16, 16), (17, 32), (100, 104), (128, 128), (200, 208), (256, 128)]
)
def test_block_n_follows_channel_count(H, block_n):
    assert choose_tile("forward", "tf32", H100, LayerShape(H, 39, 39, False)).block_n == block_n


def test_split_k_used_only_when_grid_underfills_sms():
    shape = LayerShape(128, 64, 200, False)
    small, large = (
        choose_launch_config("forward", "tf32", H100, shape, row_tile_count) for row_tile_count in (32, 8192)
    )
    assert small.grid_size * small.split_k >= 0.9 * H100.sm_count
    assert large.split_k == 1
