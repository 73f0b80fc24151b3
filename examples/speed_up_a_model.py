"""Speed up an existing model with `accelerate`. Its parameters and optimizer are unaffected."""

import copy
import time

import torch
from torch import Tensor, nn

from xdeepfm_kernels import accelerate

NUM_FIELDS, VOCABULARY_SIZE, EMBEDDING_DIM, WIDTH, BATCH_SIZE = 26, 1000, 16, 64, 256


class MyCIN(nn.Module):
    """A CIN as most libraries write it."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv1d(in_channels * NUM_FIELDS, WIDTH, 1) for in_channels in (NUM_FIELDS, WIDTH)
        )

    def forward(self, x0: Tensor) -> Tensor:
        x, pooled_outputs = x0, []
        for conv in self.convs:
            x = conv(torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2)).relu()
            pooled_outputs.append(x.sum(dim=2))
        return torch.cat(pooled_outputs, dim=1)


def measure_step_seconds(model: nn.Module, ids: Tensor) -> float:
    start_time = time.perf_counter()
    model(ids).mean().backward()
    return time.perf_counter() - start_time


torch.manual_seed(0)
baseline = nn.Sequential(nn.Embedding(VOCABULARY_SIZE, EMBEDDING_DIM), MyCIN(), nn.Linear(2 * WIDTH, 1))
# `accelerate` modifies its argument in place. The copy keeps the baseline for comparison.
accelerated = accelerate(copy.deepcopy(baseline), strict=True)

ids = torch.randint(VOCABULARY_SIZE, (BATCH_SIZE, NUM_FIELDS))
torch.testing.assert_close(accelerated(ids), baseline(ids), rtol=1e-4, atol=1e-4)
for name, model in (("baseline", baseline), ("accelerated", accelerated)):
    seconds = min(measure_step_seconds(model, ids) for _ in range(3))
    print(f"{name:12}{seconds * 1e3:7.1f} ms per step")
