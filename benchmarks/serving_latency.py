"""Single-thread request latency of the predictor on raw values, and of `XDeepFM` on encoded ids.

    python benchmarks/serving_latency.py MODEL FILE

MODEL is a directory that `train` saved from the table in FILE. Each request uses different rows of the file,
and the variants are interleaved. In "ranking", three quarters of the columns are scalars.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import typer

from xdeepfm_kernels import load
from xdeepfm_kernels.data.loading import open_table
from xdeepfm_kernels.training.checkpoint import load_checkpoint


def read_columns(file, schema):
    """Return the columns twice: as text, and as floats, strings and None."""
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        open_table(file, "utf-8", Path(scratch_directory), print, schema=schema) as table,
    ):
        texts = {
            field.name: list(table.iter_cell_texts(table.find_column(field.name))) for field in schema.fields
        }
    converters = {field.name: float if field.kind in ("count", "numeric") else str for field in schema.fields}
    return texts, {
        name: [converters[name](cell) if cell else None for cell in cells] for name, cells in texts.items()
    }


def build_variants(predictor, unfrozen, texts, typed):
    """Map each variant's name to a function that serves this request."""
    scalars = predictor.columns[: len(typed) * 3 // 4]
    ranking = {name: cells[0] if name in scalars else cells for name, cells in typed.items()}
    dicts = [dict(zip(typed, row, strict=True)) for row in zip(*typed.values(), strict=True)]
    inputs = predictor.encode(typed)
    return {
        "XDeepFM": lambda: unfrozen(*inputs),
        "XDeepFM, frozen": lambda: predictor.model(*inputs),
        "predictor, dict of columns": lambda: predictor.predict(typed),
        "predictor, all as text": lambda: predictor.predict(texts),
        "predictor, list of dicts": lambda: predictor.predict(dicts),
        "predictor, Arrow table": lambda table=pa.table(typed): predictor.predict(table),  # noqa: B008
        "predictor, pandas": lambda frame=pa.table(typed).to_pandas(): predictor.predict(frame),  # noqa: B008
        "predictor, ranking": lambda: predictor.predict(ranking),
    }


def main(model: Path, file: Path, rows: list[int] = (1, 16, 500), requests: int = 300):
    torch.set_num_threads(1)
    predictor, (unfrozen, schema, _) = load(model), load_checkpoint(model)
    unfrozen.eval()
    columns, rng = read_columns(file, schema), np.random.default_rng(0)
    file_row_count = len(columns[0][predictor.columns[0]])
    for row_count in rows:
        prepared = []
        for start in rng.integers(file_row_count - row_count, size=requests):
            request = (
                {name: cells[start : start + row_count] for name, cells in representation.items()}
                for representation in columns
            )
            prepared.append(build_variants(predictor, unfrozen, *request))
        seconds = {name: [] for name in prepared[0]}
        with torch.no_grad():
            for round_start in range(0, requests, 20):
                for name, latencies in seconds.items():
                    prepared[round_start - 1][name]()  # warm-up: a server repeats one code path
                    for calls in prepared[round_start : round_start + 20]:
                        start_time = time.perf_counter()
                        calls[name]()
                        latencies.append(time.perf_counter() - start_time)
        for name, latencies in seconds.items():
            median, p99 = np.percentile(latencies, [50, 99]) * 1000
            ratio = np.median(latencies) / np.median(seconds["XDeepFM, frozen"])
            print(
                f"{row_count:4} rows, {name:27} median {median:6.3f} ms,"
                f" 99th percentile {p99:6.3f} ms, {ratio:.2f}x"
            )


if __name__ == "__main__":
    typer.run(main)
