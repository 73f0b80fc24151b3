"""Builds an xDeepFM with each of five third-party libraries, for the tests and the benchmarks."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

# Importing deepctr_torch would use requests to check for a newer version.
# The other modules are needed only for data pipelines and dashboards.
_STUBBED_MODULES = (
    "requests",
    "h5py",
    "polars",
    "ray",
    "ray.data",
    "ray.data.datasource.filename_provider",
    "torch.utils.tensorboard",
)
_LIBRARY_MODULES = (
    "deepctr_torch",
    "torchfm.model.xdfm",
    "torch_rechub.basic.layers",
    "recbole.model.context_aware_recommender",
    "fuxictr.pytorch.layers",
)
VOCABULARY_SIZE = 100


@cache
def import_libraries() -> None:
    # These probe for the stubbed modules too, so import them before the stubs exist.
    importlib.import_module("pandas")
    importlib.import_module("sklearn.metrics")
    stubs = {name: MagicMock() for name in _STUBBED_MODULES}
    real_modules = {name: sys.modules[name] for name in stubs if name in sys.modules}
    sys.modules.update(stubs)
    try:
        for name in _LIBRARY_MODULES:
            importlib.import_module(name)
    finally:
        for name in stubs:
            del sys.modules[name]
        sys.modules.update(real_modules)


class ModelShape(NamedTuple):
    field_count: int
    dim: int
    layer_widths: tuple[int, ...]


class ModelAndLoss(NamedTuple):
    model: nn.Module
    compute_loss: Callable[
        [Any, Tensor, Tensor], Tensor
    ]  # takes the model or a copy, ids [B,m] and labels [B]


def build_deepctr(shape: ModelShape, **options: Any) -> ModelAndLoss:
    import_libraries()
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import xDeepFM

    def compute_loss(model: Any, ids: Tensor, labels: Tensor) -> Tensor:
        probabilities = model(ids.to(labels.dtype)).squeeze(1)
        return binary_cross_entropy(probabilities, labels) + model.get_regularization_loss().squeeze()

    columns = [SparseFeat(f"field_{j}", VOCABULARY_SIZE, shape.dim) for j in range(shape.field_count)]
    return ModelAndLoss(xDeepFM(columns, columns, cin_layer_size=shape.layer_widths, **options), compute_loss)


class RecBoleConfig(defaultdict):
    """A stub, like `RecBoleDataset`: RecBole's `Config` and `Dataset` need files, and patch NumPy."""

    @property
    def final_config_dict(self) -> dict[str, Any]:
        return dict(self)


class RecBoleDataset:
    def __init__(self, field_count: int) -> None:
        from recbole.utils import FeatureType

        self.field2type = {f"field_{j}": FeatureType.TOKEN for j in range(field_count)}

    def fields(self, source: object) -> list[str]:
        return list(self.field2type)

    def num(self, field: str) -> int:
        return VOCABULARY_SIZE


def build_recbole_arguments(shape: ModelShape, **options: Any) -> tuple[RecBoleConfig, RecBoleDataset]:
    import_libraries()
    defaults = {"mlp_hidden_size": [128, 128, 128], "reg_weight": 5e-4, "dropout_prob": 0.2, "direct": False}
    config = RecBoleConfig(type(None), defaults | options)
    config.update(
        LABEL_FIELD="label", device="cpu", embedding_size=shape.dim, cin_layer_size=shape.layer_widths
    )
    return config, RecBoleDataset(shape.field_count)


def _compute_recbole_loss(model: Any, ids: Tensor, labels: Tensor) -> Tensor:
    columns = {f"field_{j}": column for j, column in enumerate(ids.T)}
    return model.calculate_loss(columns | {"label": labels})


def build_recbole(shape: ModelShape, **options: Any) -> ModelAndLoss:
    arguments = build_recbole_arguments(shape, **options)
    from recbole.model.context_aware_recommender import xDeepFM

    return ModelAndLoss(xDeepFM(*arguments), _compute_recbole_loss)


def build_recbole_teacher(shape: ModelShape) -> ModelAndLoss:
    """Return KD_DAGFM in the phase that trains a CIN as its teacher."""
    options = {"teacher": "CIN", "phase": "teacher_training", "type": "outer", "depth": 1}
    arguments = build_recbole_arguments(shape, t_cin=list(shape.layer_widths), **options)
    from recbole.model.context_aware_recommender import KD_DAGFM

    return ModelAndLoss(KD_DAGFM(*arguments), _compute_recbole_loss)


def build_torchfm(shape: ModelShape, **options: Any) -> ModelAndLoss:
    import_libraries()
    from torchfm.model.xdfm import ExtremeDeepFactorizationMachineModel

    model = ExtremeDeepFactorizationMachineModel(
        [VOCABULARY_SIZE] * shape.field_count, shape.dim, (16, 16), 0.2, shape.layer_widths, **options
    )
    return ModelAndLoss(model, lambda model, ids, labels: binary_cross_entropy(model(ids), labels))


class MinimalXDeepFM(nn.Module):
    """A small xDeepFM, for the libraries that provide only the CIN layer."""

    def __init__(self, cin: nn.Module, shape: ModelShape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE * shape.field_count, shape.dim)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.cin = cin
        self.deep = nn.Sequential(nn.Linear(shape.field_count * shape.dim, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor) -> Tensor:
        x0 = self.embedding(ids + VOCABULARY_SIZE * torch.arange(ids.shape[1]))
        return (self.cin(x0) + self.deep(x0.flatten(1))).mean(dim=1)


def _compute_logit_loss(model: Any, ids: Tensor, labels: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(model(ids), labels)


def build_rechub(shape: ModelShape, **options: Any) -> ModelAndLoss:
    import_libraries()
    from torch_rechub.basic.layers import CIN

    return ModelAndLoss(
        MinimalXDeepFM(CIN(shape.field_count, shape.layer_widths, **options), shape), _compute_logit_loss
    )


def build_fuxictr(shape: ModelShape, **options: Any) -> ModelAndLoss:
    import_libraries()
    from fuxictr.pytorch.layers import CompressedInteractionNet

    return ModelAndLoss(
        MinimalXDeepFM(CompressedInteractionNet(shape.field_count, shape.layer_widths, **options), shape),
        _compute_logit_loss,
    )


def make_batch(batch_size: int, field_count: int) -> tuple[Tensor, Tensor]:
    """Return ids [batch_size, field_count], and labels that depend on an interaction of two fields."""
    ids = torch.randint(VOCABULARY_SIZE, (batch_size, field_count))
    return ids, ((ids[:, 0] < VOCABULARY_SIZE // 2) == (ids[:, -1] < VOCABULARY_SIZE // 3)).float()
