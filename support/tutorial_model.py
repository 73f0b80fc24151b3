"""The xDeepFM of a common tutorial, in unfused PyTorch: the baseline that `XDeepFM` is compared with."""

import time
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from xdeepfm_kernels import XDeepFM


class TutorialCIN(nn.Module):
    def __init__(self, num_fields, layer_sizes):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv1d(in_channels * num_fields, out_channels, 1, bias=False)
            for in_channels, out_channels in pairwise((num_fields, *layer_sizes))
        )

    def forward(self, x0):
        x, pooled_outputs = x0, []
        for layer in self.layers:
            x = layer(torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2))
            pooled_outputs.append(x.sum(dim=2))
        return torch.cat(pooled_outputs, dim=1)


class TutorialXDeepFM(nn.Module):
    """Has one embedding table per field, where `XDeepFM` has one for all fields."""

    def __init__(self, field_dims, embedding_dim, cin_sizes, deep_sizes):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(size, embedding_dim) for size in field_dims)
        self.linear_embeddings = nn.ModuleList(nn.Embedding(size, 1) for size in field_dims)
        for table, linear_table in zip(self.embeddings, self.linear_embeddings, strict=True):
            nn.init.normal_(table.weight, std=0.01)
            nn.init.zeros_(linear_table.weight)
        self.cin = TutorialCIN(len(field_dims), cin_sizes)
        self.cin_head = nn.Linear(sum(cin_sizes), 1, bias=False)
        self.deep = nn.Sequential()
        for in_features, out_features in pairwise((len(field_dims) * embedding_dim, *deep_sizes)):
            self.deep.extend([nn.Linear(in_features, out_features), nn.ReLU()])
        self.deep_head = nn.Linear(deep_sizes[-1], 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids):
        x0 = torch.stack([table(ids[:, k]) for k, table in enumerate(self.embeddings)], dim=1)
        linear = sum(table(ids[:, k]) for k, table in enumerate(self.linear_embeddings))
        logits = linear + self.cin_head(self.cin(x0)) + self.deep_head(self.deep(x0.flatten(1)))
        return logits.squeeze(1) + self.bias


def build_model_pair(field_dims, embedding_dim, cin_sizes, deep_sizes):
    """Return a `TutorialXDeepFM` and an `XDeepFM` with the same weights."""
    baseline = TutorialXDeepFM(field_dims, embedding_dim, cin_sizes, deep_sizes)
    fused = XDeepFM(field_dims, embedding_dim, cin_sizes, deep_sizes)
    fused.load_state_dict(baseline.state_dict())
    return baseline, fused


def train_interleaved(models, batches, learning_rate=0.001):
    """Take one Adam step per model on each batch. Return the losses and seconds, both [steps, models]."""
    optimizers = [torch.optim.Adam(model.parameters(), learning_rate) for model in models]
    measurements = []
    for ids, labels in batches:
        for model, optimizer in zip(models, optimizers, strict=True):
            start_time = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
            loss.backward()
            optimizer.step()
            measurements.append((loss.item(), time.perf_counter() - start_time))
    return np.reshape(measurements, (-1, len(models), 2)).transpose(2, 0, 1)
