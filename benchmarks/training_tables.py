"""`train --shuffle` against logistic regression on the same features, both scored on held-out rows.

    python benchmarks/training_tables.py avazu.csv --seeds 4 [-- OPTIONS OF TRAIN]

The test rows are the same for every seed. The validation rows select both the regularization strength of
logistic regression and the best epoch of xDeepFM, by log loss.
"""

import contextlib
import gzip
import io
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from xdeepfm_kernels import cli
from xdeepfm_kernels.data.config import DataConfig
from xdeepfm_kernels.data.loading import encode_labeled_rows, open_table
from xdeepfm_kernels.direct_lookup import build_bags
from xdeepfm_kernels.training.prepare import prepare_dataset


def split_file(file, test_fraction, directory):
    """Split the file's lines at random, and return the paths of the training file and the test file."""
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt") as text:
        lines = text.read().splitlines(keepends=True)
    header = [lines.pop(0)] if lines[0][0].isalpha() else []
    order, test_row_count = (
        np.random.default_rng(0).permutation(len(lines)),
        round(len(lines) * test_fraction),
    )
    paths = directory / "training.txt", directory / "test.txt"
    for path, rows in zip(paths, (order[test_row_count:], order[:test_row_count]), strict=True):
        path.write_text("".join(header + [lines[row] for row in rows]))
    return paths


def build_feature_matrix(schema, rows):
    """Return a sparse matrix with one column per embedding, and the labels."""
    (((ids, values, lengths), labels, *_),) = rows.iter_batches(len(rows))
    dims = tuple(field.size for field in schema.fields)
    columns, offsets = build_bags(ids, lengths, dims)
    values = np.ones(len(columns)) if values is None else values.ravel().astype(float)
    return sparse.csr_array((values, columns, offsets[:: len(dims)]), (len(rows), sum(dims))), labels


def fit_logistic_regression(dataset):
    training, (matrix, labels) = (
        build_feature_matrix(dataset.schema, dataset.training),
        build_feature_matrix(dataset.schema, dataset.validation),
    )
    models = [LogisticRegression(C=c, max_iter=1000).fit(*training) for c in (0.01, 0.03, 0.1, 0.3, 1)]
    return min(models, key=lambda model: log_loss(labels, model.predict_proba(matrix)))


def run_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if cli.main(list(map(str, arguments))):
            raise typer.Exit(1)
    return output.getvalue()


def main(
    file: Path,
    options: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: int = 4,
    share: float = 0.2,
):
    scores = {"xDeepFM": [], "logistic regression": []}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            training, test = split_file(file, share, directory)
            run_command("train", training, "--out", directory, "--shuffle", "--seed", seed, *options or ())
            xdeepfm_probabilities = np.array(run_command("predict", directory, test).split(), float)
            dataset = prepare_dataset(training, DataConfig(shuffle=True, seed=seed), directory, print)
            with open_table(test, "utf-8", directory, print, schema=dataset.schema) as table:
                matrix, labels = build_feature_matrix(
                    dataset.schema, encode_labeled_rows(table, dataset.schema, directory, print)
                )
            baseline_probabilities = fit_logistic_regression(dataset).predict_proba(matrix)[:, 1]
        for seed_scores, probabilities in zip(
            scores.values(), (xdeepfm_probabilities, baseline_probabilities), strict=True
        ):
            seed_scores.append((roc_auc_score(labels, probabilities), log_loss(labels, probabilities)))
    print(f"{file.name}: {len(dataset.training):,} training rows, {len(dataset.schema.fields)} fields")
    for model, seed_scores in scores.items():
        (auc, loss), by_seed = (
            np.mean(seed_scores, axis=0),
            ", ".join(f"{a:.4f} / {b:.4f}" for a, b in seed_scores),
        )
        print(f"{model}: AUC {auc:.4f}, log loss {loss:.4f} ({by_seed})")


if __name__ == "__main__":
    typer.run(main)
