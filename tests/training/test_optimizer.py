"""The training step, compared with autograd and `torch.optim.Adam`."""

import copy

import numpy as np
import pytest
import torch
from click_logs import HEADER, make_rows, read_dataset, write_file
from torch.testing import assert_close

from xdeepfm_kernels import XDeepFM
from xdeepfm_kernels.data.encoder import ModelInputs, to_tensors
from xdeepfm_kernels.training.evaluation import Metrics
from xdeepfm_kernels.training.optimizer import LazyAdam
from xdeepfm_kernels.training.settings import DEFAULT_ARCHITECTURE, TrainingConfig
from xdeepfm_kernels.training.trainer import Trainer, initialize_model

CPU = torch.device("cpu")


def run_step(model, optimizer, inputs):
    logits = sum(model.read_vectors(optimizer.lookup_vectors(inputs)).values(), start=model.bias)
    logits.sub(1).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(("l2", "embedding_l2"), [(0, 0), (0.1, 0), (0, 3)])
def test_lazy_adam_matches_adam_and_updates_only_read_rows(l2, embedding_l2, is_flat):
    torch.manual_seed(0)
    model, rng = XDeepFM([5, 4], 3, (4,), (4,)), np.random.default_rng(0)
    reference, initial_weight = copy.deepcopy(model), model.embeddings.weight.detach().clone()
    optimizer = LazyAdam(model, 0.05, l2, embedding_l2)
    adam = torch.optim.Adam(reference.parameters(), 0.05, weight_decay=l2)
    for _ in range(5):
        ids = np.stack([rng.permutation([1, 4] * 3), rng.permutation([0, 3, 3] * 2)], axis=1)
        inputs = ModelInputs(ids, None, None)
        if is_flat:
            lengths = rng.integers(1, 4, ids.shape)
            inputs = ModelInputs(ids.repeat(lengths.ravel()), rng.random(lengths.sum(), np.float32), lengths)
        run_step(model, optimizer, inputs)
        adam.zero_grad()
        penalty = (
            reference.embeddings.weight.square().sum()
            + reference.linear_embeddings.weight.square().sum() / 10
        )
        (reference(*to_tensors(inputs, CPU)).sub(1).square().sum() + embedding_l2 / 2 * penalty).backward()
        adam.step()
    read_rows = [1, 4, 5, 8]
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        rows = read_rows if "embeddings" in name else slice(None)
        assert_close(actual[rows], expected[rows], atol=1e-4, rtol=1e-4)
    assert (model.embeddings.weight != initial_weight).any(dim=1).nonzero().flatten().tolist() == read_rows


def test_lazy_adam_applies_accumulated_l2_to_infrequent_rows():
    model = XDeepFM([2], cin_sizes=(), deep_sizes=())
    optimizer = LazyAdam(model, 0.02, 0, 5)
    for k in range(600):
        run_step(model, optimizer, ModelInputs(np.array([[int(k % 4 == 0)]]), None, None))
        model.bias.data.zero_()
    # The minimizer of frequency·(w - 1)² + 0.25·w², for the frequencies 3/4 and 1/4.
    assert model.linear_embeddings.weight.flatten().tolist() == pytest.approx([0.75, 0.5], abs=0.02)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return read_dataset(write_file(tmp_path_factory.mktemp("clicks"), [HEADER, *make_rows()]))


def test_trainer_step_does_not_synchronize(dataset, monkeypatch):
    """Access to a meta tensor's value raises. That device has no fused Adam and no CIN kernels."""
    monkeypatch.setattr("xdeepfm_kernels.training.optimizer.adam", lambda *_, **__: None)
    model = initialize_model(dataset, DEFAULT_ARCHITECTURE | {"cin_sizes": (), "batch_norm": True}, 0).to(
        "meta"
    )
    trainer = Trainer(model, dataset, TrainingConfig(embedding_l2=0.1))
    assert trainer.step(next(dataset.training.iter_batches(50))).is_meta


def test_to_tensors_uses_pinned_memory_for_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: calls.append("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: calls.append(non_blocking))
    to_tensors(ModelInputs(np.zeros(1), None, None), torch.device("cuda"))
    assert calls == ["pin", True]


def test_trainer_keeps_tiny_gains_but_counts_them_as_plateaus(dataset, monkeypatch):
    losses = iter([0.6, 0.5, 0.4999, 0.49989, 0.1])
    monkeypatch.setattr(
        "xdeepfm_kernels.training.trainer.compute_metrics", lambda *_: Metrics(0.7, next(losses), 0.5, {})
    )
    trainer = Trainer(initialize_model(dataset, DEFAULT_ARCHITECTURE, 0), dataset, TrainingConfig())
    assert [epoch.learning_rate for epoch in trainer.run_epochs()] == [0.01, 0.01, 0.01, 0.001]
    assert trainer.best_epoch.number == 4


def test_trainer_recomputes_batch_norm_statistics_before_validation(dataset):
    model = initialize_model(dataset, DEFAULT_ARCHITECTURE | {"batch_norm": True, "dropout": 0.5}, 0)
    list(Trainer(model, dataset, TrainingConfig(epochs=1, batch_size=270, learning_rate=0.05)).run_epochs())
    (batch,) = dataset.training.iter_batches(270)
    x = model.field_vectors(*to_tensors(batch.inputs, CPU))["embeddings"].flatten(1)
    for layer in model.deep.eval():
        if isinstance(layer, torch.nn.BatchNorm1d):
            assert_close(layer.running_var, x.var(dim=0), rtol=0.02, atol=1e-6)
        x = layer(x)
