"""Cross-compiles the kernels for five GPUs, and checks the generated code.

Compiling every tile is slow, so by default these tests take the largest, which use the most registers and
shared memory. After changing a kernel or a tile, run them with EVERY_TILE=1.
"""

import os
from functools import partial
from unittest import mock

import assembly
import loops
import pytest
from launches import (
    ALL_STEP_KINDS,
    GPUS,
    POOLED_GEMM_KERNEL_NAMES,
    analyze_kernel,
    build_layer_case,
    record_gemm_launch,
    record_training_step,
)

from xdeepfm_kernels.backends.gpu.runtime.device import H100
from xdeepfm_kernels.backends.gpu.runtime.heuristics import (
    GEMM_KERNEL_NAMES,
    GEMMS,
    TileConfig,
    list_tiles,
)
from xdeepfm_kernels.backends.gpu.runtime.spec import PRECISIONS

pytestmark = pytest.mark.triton

EVERY_TILE = os.environ.get("EVERY_TILE") == "1"
TENSOR_CORE_INSTRUCTION = {
    80: "mma.sync",
    89: "mma.sync",
    90: "wgmma.mma_async",
    100: "tcgen05.mma",
    120: "mma.sync",
}
# Tensor core utilization for `block_n` >= 128, by compute capability: (other GEMMs, input gradient).
MIN_UTILIZATION = {90: (0.70, 0.60), 80: (0.80, 0.70), 89: (0.90, 0.90)}
# For the largest strict tiles on sm_90. A replicated layout makes their loops six to nine times longer.
MIN_STRICT_UTILIZATION = 0.55


def iterate_sampled_tiles(gpu):
    """Yield (precision, gemm, tile)."""
    for precision in PRECISIONS:
        for gemm in GEMMS:
            tiles = list_tiles(gemm, precision, gpu)
            if EVERY_TILE:
                sampled = tiles
            elif precision == "float16":  # differs from bfloat16 only in its conversions
                sampled = [
                    tile for tile in tiles if tile.block_n == 128 and gpu.is_hopper and tile.block_j != 4
                ]
            elif precision == "strict":
                sampled = tiles[-1:] if gpu.is_hopper else []
            else:
                sampled = [tile for tile in tiles if tile.block_n >= 128] if gpu.is_hopper else tiles[-1:]
            yield from ((precision, gemm, tile) for tile in sampled)


def list_sampled_tiles(gpu):
    """Runs in a worker, since the tiles depend on its release of Triton."""
    return list(iterate_sampled_tiles(gpu))


def analyze_tile(gpu, choice):
    return analyze_kernel(record_gemm_launch(gpu, *choice).get_specialization(), gpu)


def analyze_other_kernels(gpu, precision):
    specializations = {
        launch.get_specialization() for launch, _ in record_training_step(gpu, precision, **ALL_STEP_KINDS)
    }
    includes_all = EVERY_TILE or (gpu.is_hopper and precision == "bfloat16")
    names = (
        {key.kernel.__name__ for key in specializations} - set(GEMM_KERNEL_NAMES.values())
        if includes_all
        else {"cin_pooled_gemm_kernel"}
    )
    return [analyze_kernel(key, gpu) for key in specializations if key.kernel.__name__ in names]


def assert_kernels_meet_limits(pool, gpu):
    choices = pool.submit(list_sampled_tiles, gpu).result()
    gemm_reports = list(pool.map(partial(analyze_tile, gpu), choices))
    precisions = PRECISIONS if EVERY_TILE else ["tf32", "bfloat16"][: 1 + gpu.is_hopper]
    other_reports = [
        report for reports in pool.map(partial(analyze_other_kernels, gpu), precisions) for report in reports
    ]
    for report in gemm_reports + other_reports:
        assert report.shared_bytes <= gpu.max_shared_bytes, report
        assert (report.spilled_bytes, report.race_count) == (0, 0), report
        assert report.atomic_count == (report.kernel_name == "cin_forward_kernel"), (
            "only the split-K counter is atomic"
        )
        if report.kernel_name in (*GEMM_KERNEL_NAMES.values(), *POOLED_GEMM_KERNEL_NAMES):
            assert TENSOR_CORE_INSTRUCTION[gpu.capability] in report.tensor_core_instructions, report
    for (precision, gemm, tile), report in zip(choices, gemm_reports, strict=True):
        if gpu.is_hopper:
            assert report.register_operand_count, (
                f"the race detector has no register operand to check in {report}"
            )
            if precision == "strict" and tile == list_tiles(gemm, precision, gpu)[-1]:
                assert report.loop.tensor_core_utilization >= MIN_STRICT_UTILIZATION, report
        if precision != "strict" and tile.block_n >= 128 and gpu.capability in MIN_UTILIZATION:
            assert (
                report.loop.tensor_core_utilization >= MIN_UTILIZATION[gpu.capability][gemm == "input_grad"]
            ), report
            if gpu.is_hopper:
                assert report.loop.shared_to_tensor_ratio <= 1.15, report
                assert report.loop.wait_count <= tile.block_n.bit_count(), (
                    f"its dots are serialized: {report}"
                )


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.capability}")
def test_kernels_meet_loop_limits_without_spills_or_races(compilers, gpu):
    assert_kernels_meet_limits(compilers, gpu)


def test_kernels_meet_limits_under_newest_triton(newest_compilers):
    """`make test-triton` covers the other GPUs."""
    assert_kernels_meet_limits(newest_compilers, H100)


def test_kernels_meet_limits_under_oldest_triton(oldest_compilers):
    assert_kernels_meet_limits(oldest_compilers, H100)


def get_fp_fusion_option():
    launch = record_gemm_launch(H100, "bfloat16", "forward", TileConfig(16, 8, 4, 64, 4, 4))
    with mock.patch.dict(os.environ, TRITON_DEFAULT_FP_FUSION="0"):
        return launch.get_specialization().compile(H100).metadata.enable_fp_fusion


def test_fp_fusion_does_not_depend_on_triton_default(newest_compilers):
    assert newest_compilers.submit(get_fp_fusion_option).result()


def count_races_without_wait():
    # With four warps, ptxas happens to insert waits between the dots.
    launch = record_gemm_launch(H100, "bfloat16", "forward", TileConfig(128, 8, 4, 64, 4, 8))
    launch = launch._replace(arguments=launch.arguments | {"IS_HOPPER": False})
    return analyze_kernel(launch.get_specialization(), H100).race_count


def test_race_detector_finds_race_without_wait(oldest_compilers):
    assert oldest_compilers.submit(count_races_without_wait).result() > 0


def test_loop_cost_counts_only_innermost_loop():
    sass = """
        /*0000*/ FMUL R9, R2, R3 ;
        /*0010*/ LDS.64 R2, [R8] ;
        /*0020*/ @!PT LDS RZ, [RZ] ;
        /*0030*/ HGMMA.64x128x16.F32.BF16 R24, R4, gdesc[UR4], R24 ;
        /*0040*/ HGMMA.64x16x16.F32.BF16 R88, gdesc[UR8], R88, gsb0 ;
        /*0050*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
        /*0060*/ @P0 BRA 0x10 ;
        /*0070*/ @P1 BRA 0x0 ;
    """
    shared_bytes = 8 * 32 * 8 + 2 * 32 * (128 + 16 + 64)
    assert loops.estimate_loop_cost(assembly.parse_sass(sass), 90, 8) == (
        2 * (64 + 16),
        2 * 6,
        shared_bytes / 128,
        1,
    )


@pytest.mark.parametrize(("pending_group_count", "expected"), [(0, set()), (1, {(0x10, 0x00)})])
def test_race_detector_follows_back_edge(pending_group_count, expected):
    sass = f"""
        /*0000*/ HMUL2 R7, R2, R3 ;
        /*0010*/ HGMMA.64x16x16.F32 R24, R4, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {pending_group_count:#x} ;
        /*0030*/ @P0 BRA 0x0 ;
        /*0040*/ EXIT ;
    """
    assert assembly.find_register_races(assembly.parse_sass(sass)) == expected


def collect_specializations(**shape):
    return {launch.get_specialization() for launch, _ in record_training_step(H100, "tf32", **shape)}


@pytest.mark.parametrize(
    "case", [ALL_STEP_KINDS, build_layer_case(200, 100, 39)], ids=["stack", "build_layer_case"]
)
def test_specializations_do_not_depend_on_batch_size_or_dim(case):
    """The self-test uses a different shape from the caller's, and must run the same kernels."""
    first = collect_specializations(**case)
    for B, D in [(1, 1), (16, 16), (17, 3), (4096, 10), (1_000_003, 128)]:
        assert collect_specializations(**case, B=B, D=D) == first
