"""User-defined modules that the pickled fixtures refer to. Keep their names, attributes and behavior."""

import torch
from torch import nn

from xdeepfm_kernels import CIN, XDeepFM, accelerate, cin_layer


class FieldMajor(nn.Module):
    """A ReLU stack with a linear head. Its first layer passes the second half of its channels on."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList([nn.Conv1d(16, 6, 1), nn.Conv1d(12, 5, 1)])
        self.head = nn.Linear(8, 1)

    def forward(self, x0):
        x, pooled_outputs = x0, []
        for k, convolution in enumerate(self.convolutions):
            x = pooled = torch.relu(convolution(torch.einsum("bjd,bid->bjid", x0, x).flatten(1, 2)))
            if k == 0:
                pooled, x = x.chunk(2, dim=1)
            pooled_outputs.append(pooled.sum(dim=2))
        return self.head(torch.cat(pooled_outputs, dim=1)).squeeze(1)


class TwoStacks(nn.Module):
    """Concatenates the outputs of a linear stack and a ReLU stack."""

    def __init__(self, linear, relu):
        super().__init__()
        self.linear, self.relu = linear, relu

    def forward(self, x0):
        return torch.cat([self.linear(x0), self.relu(x0)], dim=1)


class ListInput(nn.Module):
    """A linear stack that takes a list of [B,1,D] embeddings and a keyword option."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList([nn.Conv1d(16, 6, 1), nn.Conv1d(24, 5, 1)])

    def forward(self, embeddings, *, doubled=False):
        x = x0 = torch.cat(embeddings, dim=1)
        pooled_outputs = []
        for convolution in self.convolutions:
            x = convolution(torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2))
            pooled_outputs.append(x.sum(dim=2))
        return torch.cat(pooled_outputs, dim=1) * (2 if doubled else 1)


class SingleLayer(nn.Module):
    """One layer that takes both `x` and `x0` as arguments."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(16, 5, 1)

    def forward(self, x, x0):
        return self.convolution(torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2))


class FunctionalLayer(nn.Module):
    """Calls `cin_layer` on its own parameters."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(5, 3, 4)), nn.Parameter(torch.empty(5))

    def forward(self, x0):
        return cin_layer(x0[:, :3].tanh(), x0, self.weight, self.bias)


class EveryStepKind(nn.Module):
    """Exports to `::stack` calls that cover every kind and flag of step."""

    def __init__(self):
        super().__init__()
        self.pooled, self.folded = CIN(4, (6, 40), bias=True), CIN(4, (40, 40), bias=True)
        self.head = nn.Linear(80, 1, bias=False)
        self.field_major, self.functional = accelerate(FieldMajor()), FunctionalLayer()

    def forward(self, x0):
        outputs = [self.pooled(x0), self.folded.score(x0, self.head.weight), self.functional(x0).sum(dim=2)]
        return torch.cat([*outputs, self.field_major(x0)[:, None]], dim=1)


def build_xdeepfm(field_dims):
    """Build the model whose state dict is stored as batch_norm.state."""
    options = {"cin_fields": [0, 1, 3], "deep_fields": [1, 2], "mean_fields": [2]}
    return XDeepFM(field_dims, 3, (4, 4), (6, 5), batch_norm=True, dropout=0.1, **options)
