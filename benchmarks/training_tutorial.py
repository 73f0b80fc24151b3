"""Trains `XDeepFM` and the unfused tutorial model from the same weights, and compares time, loss and AUC.

PYTHONPATH=support python benchmarks/training_tutorial.py criteo.tsv

The file has Criteo's columns: a label, 13 counts and 26 categories. Both models get the same batches and
the same dense Adam, and their steps are interleaved.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import typer
from sklearn.metrics import roc_auc_score
from tutorial_model import build_model_pair, train_interleaved

from xdeepfm_kernels import backend_for
from xdeepfm_kernels.data.config import DataConfig
from xdeepfm_kernels.training import prepare


def convert_to_tensors(batch):
    return torch.from_numpy(batch.inputs.ids), torch.from_numpy(batch.labels)


def main(file: Path, seed: int = 0):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        # The tutorial model takes one id for each field.
        data_config = DataConfig(categorical=[f"column{k}" for k in range(2, 15)], shuffle=True, seed=seed)
        data = prepare.prepare_dataset(file, data_config, Path(temporary_directory), print)
        batches = [
            convert_to_tensors(batch) for _ in range(2) for batch in data.training.iter_batches(512, rng)
        ]
        validation_batches = [convert_to_tensors(batch) for batch in data.validation.iter_batches(512)]
    models = build_model_pair([field.size for field in data.schema.fields], 10, (50, 50), (128, 64))
    losses, seconds = train_interleaved(models, batches)
    print(f"{len(batches)} steps on {torch.get_num_threads()} threads, {backend_for(models[1].bias)} backend")
    for name, model, total_seconds in zip(("tutorial", "XDeepFM"), models, seconds.sum(axis=0), strict=True):
        logits = torch.cat([model(ids).detach() for ids, _ in validation_batches])
        auc = roc_auc_score(torch.cat([labels for _, labels in validation_batches]), logits)
        print(f"{name}: AUC {auc:.4f}, {total_seconds:.2f} s, {seconds[:, 0].sum() / total_seconds:.2f}x")
    loss_differences = np.abs(losses[:, 0] - losses[:, 1])
    print(
        f"maximum loss difference: {loss_differences[:10].max():.1e} in the first 10 steps,"
        f" {loss_differences.max():.1e} overall"
    )


if __name__ == "__main__":
    typer.run(main)
