"""Times workloads against eager and compiled baselines, eagerly and as CUDA graphs, with per-kernel times.

Each case compiles in its own process, all in parallel. They are then timed one at a time.

PYTHONPATH=.:benchmarks python benchmarks/gpu/time_workloads.py --out DIRECTORY
"""

import multiprocessing
import os
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from kernel_times import measure_kernels
from record import write_results

from xdeepfm_kernels.bench import environment, tables, work
from xdeepfm_kernels.bench.baselines import BASELINES, COMPILED
from xdeepfm_kernels.bench.cases import Case, Record
from xdeepfm_kernels.bench.speed import INCORRECT_RESULT, TIMING_STAGE, SpeedOptions, run_case
from xdeepfm_kernels.bench.workloads import CORE_WORKLOADS, generate_random_workloads
from xdeepfm_kernels.cli import bench_options
from xdeepfm_kernels.cli.options import parse_device, parse_names

# The dtype, and whether TF32 is allowed.
PRECISIONS = {
    "tf32": (torch.float32, True),
    "bfloat16": (torch.bfloat16, True),
    "strict": (torch.float32, False),
}
# The other eager baselines split the batch to suit a CPU's caches, and take thousands of launches.
DEFAULT_BASELINES = "stock", "gemm", "contracted", "chunked", *COMPILED


class Job(NamedTuple):
    precision: str
    case: Case
    config: environment.BenchmarkConfig
    options: SpeedOptions


def run_worker(job: Job, pipe: Connection) -> None:
    """Compile and check every implementation, wait until the device is free, then send the measurements."""
    _, case, config, options = job
    has_waited = False

    def wait_for_device(stage: str) -> None:
        nonlocal has_waited
        if stage == TIMING_STAGE and not has_waited:
            torch.cuda.empty_cache()
            pipe.send(None)
            pipe.recv()
            has_waited = True

    config.apply()
    torch.manual_seed(0)
    record = run_case(case, config, options, wait_for_device)
    wait_for_device(TIMING_STAGE)  # in case every implementation was skipped
    for name in ("ours", "score"):
        if "seconds" in (result := record["candidates"][name]):
            result["kernels"] = measure_kernels(case, name, config, options.peak)
    pipe.send(record)


def run_jobs(jobs: list[Job]) -> Iterator[tuple[Job, Record]]:
    """Yield each job's record as it is measured. Raises `EOFError` if a worker fails."""
    context, workers = multiprocessing.get_context("spawn"), []
    for job in jobs:
        pipe, worker_pipe = context.Pipe()
        process = context.Process(target=run_worker, args=(job, worker_pipe))
        process.start()
        worker_pipe.close()
        workers.append((process, pipe))
    try:
        for _, pipe in workers:
            pipe.recv()
        for job, (process, pipe) in zip(jobs, workers, strict=True):
            pipe.send(None)
            yield job, pipe.recv()
            process.kill()
            process.join()
    finally:
        for process, _ in workers:
            process.kill()


def format_summary(precision: str, record: Record) -> str:
    columns = [f"{precision:<9}{tables.format_workload_label(record):<16}"]
    for name in ("ours", "score"):
        eager = record["candidates"][name]
        for label, result in ((name, eager), ("graph", eager.get("cuda_graph", {}))):
            speedup = tables.format_ratio(result.get("speedup_over_fastest"))
            columns.append(f"{label} {tables.format_time(result):>8} {speedup:>6}")
    return " | ".join(columns)


def main(
    out: Annotated[Path, typer.Option(help="Directory for one JSON file per precision.")],
    workload: bench_options.Names = None,
    random: Annotated[int, typer.Option(min=0, help="Use this many random shapes instead.")] = 0,
    batch: Annotated[int | None, typer.Option(min=1, help="Overrides each workload's batch size.")] = None,
    mode: Annotated[str, typer.Option(help="training, inference or both.")] = "training",
    precision: Annotated[str, typer.Option(help=f"Any of {', '.join(PRECISIONS)}.")] = "tf32,bfloat16",
    baselines: Annotated[str, typer.Option(help="Comma-separated names.")] = ",".join(DEFAULT_BASELINES),
    device: bench_options.Device = "cuda",
    seconds: Annotated[float, typer.Option(min=0, help="Time each case for this long.")] = 0.5,
    name: Annotated[str, typer.Option(help="Prefix of the output files.")] = "gpu",
) -> None:
    """By default on the core workloads. Exits with status 1 if a fused result is inaccurate."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers already fill the cores
    workloads = generate_random_workloads(random) or bench_options.parse_workloads(
        workload or ",".join(CORE_WORKLOADS)
    )
    candidates = "ours", "score", "frozen", *parse_names("--baselines", baselines, BASELINES)
    jobs, environments = [], {}
    for precision_name in parse_names("--precision", precision, PRECISIONS):
        config = environment.BenchmarkConfig(parse_device(device), *PRECISIONS[precision_name], threads=1)
        config.apply()
        environments[precision_name] = environment.describe_machine(config) | work.measure_peak_rates(config)
        peak = environments[precision_name]["peak_multiply_adds_per_second"]
        options = SpeedOptions(
            candidates, seconds, keep_freed_memory=False, peak=peak, cuda_graphs=config.on_gpu
        )
        jobs += [
            Job(precision_name, Case(replace(shape, batch=batch or shape.batch), mode_name), config, options)
            for mode_name in parse_names("--mode", mode, ("training", "inference"))
            for shape in workloads
        ]

    arguments = shlex.join(sys.argv[1:]).replace(shlex.quote(str(out)), "DIRECTORY")
    command = f"python benchmarks/gpu/time_workloads.py {arguments}"
    records, worker_count, start = defaultdict(list), os.cpu_count() or 1, time.monotonic()
    for first in range(0, len(jobs), worker_count):
        for job, record in run_jobs(jobs[first : first + worker_count]):
            records[job.precision].append(record)
            path = out / f"{name}-{job.precision}.json"
            write_results(path, records[job.precision], command=command, machine=environments[job.precision])
            print(f"{time.monotonic() - start:4.0f} s  {format_summary(job.precision, record)}", flush=True)
    results = [
        result for group in records.values() for item in group for result in item["candidates"].values()
    ]
    if any(result.get("skipped") == INCORRECT_RESULT for result in results):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
