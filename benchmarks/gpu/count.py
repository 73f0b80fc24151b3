"""Prints the launch counts and loop costs that `tests/gpu` holds to limits. It needs no GPU.

PYTHONPATH=.:support python benchmarks/gpu/count.py
"""

from itertools import product

from counts import compute_padding_ratio, trace_training_step
from launches import analyze_kernel, record_gemm_launch

from xdeepfm_kernels.backends.gpu.runtime.device import A100, H100, RTX_4090
from xdeepfm_kernels.backends.gpu.runtime.heuristics import GEMMS, list_tiles
from xdeepfm_kernels.backends.gpu.runtime.spec import DotPrecision
from xdeepfm_kernels.bench.workloads import WORKLOADS

PRECISIONS: tuple[DotPrecision, ...] = ("tf32", "bfloat16", "strict")


def print_step_counts() -> None:
    print(
        "workload, precision, Triton launches, ATen launches, launches of score, padding ratio, workspace MB"
    )
    for workload, precision in product(WORKLOADS.values(), PRECISIONS):
        trace = trace_training_step(workload, precision)
        print(
            workload.name,
            precision,
            len(trace.triton_launches),
            trace.aten_counts.total(),
            trace_training_step(workload, precision, through_score=True).launch_count,
            f"{compute_padding_ratio(workload, trace):.3f}",
            f"{trace.workspace_bytes / 1e6:.0f}",
            sep=", ",
        )


def print_loop_costs() -> None:
    print("GPU, precision, GEMM, block_n, block, tensor core utilization, shared memory / tensor core cycles")
    for gpu, precision, gemm in product((H100, A100, RTX_4090), PRECISIONS, GEMMS):
        tiles = list_tiles(gemm, precision, gpu)
        for tile in tiles:
            if tile.block_n >= min(128, tiles[-1].block_n):
                loop = analyze_kernel(
                    record_gemm_launch(gpu, precision, gemm, tile).get_specialization(), gpu
                ).loop
                print(
                    f"sm_{gpu.capability}",
                    precision,
                    gemm,
                    tile.block_n,
                    f"{tile.block_i}×{tile.block_j}",
                    f"{loop.tensor_core_utilization:.1%}",
                    f"{loop.shared_to_tensor_ratio:.2f}",
                    sep=", ",
                )


if __name__ == "__main__":
    print_step_counts()
    print()
    print_loop_costs()
