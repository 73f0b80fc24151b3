"""Times `LowRankCIN` against `CIN`: the forward and backward pass of `score`, interleaved.

python benchmarks/training_lowrank.py --fields 39 --fields 369
"""

import torch
import typer

from xdeepfm_kernels import CIN, LowRankCIN
from xdeepfm_kernels.bench.environment import BenchmarkConfig
from xdeepfm_kernels.bench.timing import interleave


def build_training_step(cin, x0):
    head = torch.randn(1, cin.output_dim, requires_grad=True)
    return lambda: torch.autograd.grad(cin.score(x0, head).sum(), [x0, head, *cin.parameters()])


def main(
    fields: list[int] = (39, 200, 369),
    rank: list[int] = (4, 16),
    batch: int = 512,
    dim: int = 10,
    width: int = 32,
):
    for m in fields:
        x0 = torch.randn(batch, m, dim, requires_grad=True)
        cins = {"full": CIN(m, (width, width))} | {
            f"rank {r}": LowRankCIN(m, (width, width), rank=r) for r in rank
        }
        timings = interleave(
            {name: build_training_step(cin, x0) for name, cin in cins.items()}, BenchmarkConfig(), 2, 5
        )
        for name, cin in cins.items():
            seconds = timings[name].seconds
            parameter_count = sum(parameter.numel() for parameter in cin.parameters())
            print(
                f"{m} fields, {name}: {parameter_count:,} parameters, {seconds * 1000:.1f} ms,"
                f" {timings['full'].seconds / seconds:.2f}x"
            )


if __name__ == "__main__":
    typer.run(main)
