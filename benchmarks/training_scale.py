"""Preparation and training on a large generated file of Criteo's shape, with a profile of a full step.

python benchmarks/training_scale.py big.tsv

The file is written first if it does not exist (1.3 GB for five million rows); run again to measure.
"""

import resource
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np
import torch
import typer

from xdeepfm_kernels.data.config import DataConfig
from xdeepfm_kernels.training.prepare import prepare_dataset
from xdeepfm_kernels.training.settings import DEFAULT_ARCHITECTURE, TrainingConfig
from xdeepfm_kernels.training.trainer import Trainer, initialize_model

# The approximate cardinality of each of Criteo's 26 categorical columns.
# fmt: off
CARDINALITIES = (
    1500, 600, 10_000_000, 2_200_000, 300, 24, 12_500, 600, 3, 93_000, 5700, 8_400_000, 3200,
    27, 15_000, 5_500_000, 10, 5700, 2200, 4, 7_000_000, 18, 15, 290_000, 100, 140_000,
)
# fmt: on


def generate_file(path, rows):
    def build_uniform_sql(k):
        return f"(hash(i * 64 + {k}) % 1000003 / 1000003)"

    counts = [
        f"if({build_uniform_sql(k)} < 0.2, NULL,"
        f" floor(exp({build_uniform_sql(k)} ** 2 * {3 + k % 9}))::INT - 1) AS n{k}"
        for k in range(13)
    ]
    values = [
        f"floor({n} ** ({build_uniform_sql(20 + k)} ** 1.5))::INT AS c{k}"
        for k, n in enumerate(CARDINALITIES)
    ]
    hex_ids = [f"if(hash(i, {k}) % 20 = 0, NULL, printf('%08x', hash(c{k}, {k}) >> 32))" for k in range(26)]
    label = f"({build_uniform_sql(60)} < 0.1 + 0.15 * (c0 % 2) * (c5 % 2) + 0.1 * (c9 % 3))::INT"
    duckdb.sql(
        f"SELECT {label}, COLUMNS('^n'), {', '.join(hex_ids)}"
        f" FROM (SELECT i, {', '.join(counts + values)} FROM range({rows}) t(i))"
    ).write_csv(str(path), sep="\t", header=False)


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def profile_steps(trainer, batches):
    with torch.profiler.profile() as profiler:
        for batch in batches:
            trainer.step(batch)
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    for event in events[:10]:
        print(f"{event.self_cpu_time_total / total:6.1%}  {event.key}")


def main(file: Path, rows: int = 5_000_000, steps: int = 1200):
    if not file.exists():
        generate_file(file, rows)
        return
    with tempfile.TemporaryDirectory() as scratch_directory:
        start_time = time.perf_counter()
        dataset = prepare_dataset(file, DataConfig(), Path(scratch_directory), print)
        seconds, rows = time.perf_counter() - start_time, dataset.training.store.row_count
        print(
            f"prepared {rows:,} rows in {seconds:.1f} s: {rows / seconds:,.0f}/s,"
            f" {get_peak_gigabytes():.2f} GB"
        )

        model = initialize_model(dataset, DEFAULT_ARCHITECTURE, seed=0)
        trainer = Trainer(model, dataset, TrainingConfig())
        batches = dataset.training.iter_batches(TrainingConfig.batch_size, np.random.default_rng(0))
        start_time, step_seconds, rows = time.perf_counter(), 0.0, 0
        for batch in islice(batches, steps):
            step_start_time = time.perf_counter()
            trainer.step(batch)
            step_seconds, rows = (
                step_seconds + time.perf_counter() - step_start_time,
                rows + batch.global_size,
            )
        seconds = time.perf_counter() - start_time
        print(
            f"trained {sum(model.field_dims):,} embeddings at {rows / seconds:,.0f} rows a second,"
            f" {1 - step_seconds / seconds:.1%} of it loading, {get_peak_gigabytes():.2f} GB"
        )
        profile_steps(trainer, list(islice(batches, 50)))


if __name__ == "__main__":
    typer.run(main)
