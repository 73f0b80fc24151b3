"""The sampling rules, on steps that return a mock duration."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from xdeepfm_kernels.bench import timing
from xdeepfm_kernels.bench.environment import BenchmarkConfig
from xdeepfm_kernels.bench.timing import Timing, interleave


class MockTimeConfig(BenchmarkConfig):
    def measure_seconds(self, call, repeats=1):
        return call()


def make_step(*times):
    return itertools.chain(times, itertools.repeat(times[-1])).__next__


def test_interleave_discards_short_warmup_and_reports_median():
    timings = interleave({"ours": make_step(0.9, 0.3, 0.1, 0.2)}, MockTimeConfig(), seconds=0, rounds=3)
    assert timings["ours"] == pytest.approx(Timing(seconds=0.2, spread=0.25, samples=3))


def test_interleave_alternates_steps():
    calls = []
    steps = {name: lambda name=name: calls.append(name) or 3.0 for name in "ab"}
    interleave(steps, MockTimeConfig(), seconds=0, rounds=3)
    assert "".join(calls) == "ababab"


def test_interleave_samples_short_step_several_times_per_round():
    timings = interleave(
        {"ours": make_step(0.1), "stock": make_step(1.0)}, MockTimeConfig(), seconds=0, rounds=2
    )
    assert [result.samples for result in timings.values()] == [10, 2]


def test_interleave_samples_only_slow_uncompetitive_steps_once():
    times = {"ours": 9.0, "portable": 3.0, "best": 4.0, "close": 5.0, "far": 8.0}
    for scale, sampled_once in ((1, {"portable", "far"}), (0.01, set())):
        steps = {name: make_step(scale * seconds) for name, seconds in times.items()}
        timings = interleave(
            steps, MockTimeConfig(), 0, 3, baselines=["best", "close", "far"], single_sample=["portable"]
        )
        assert {name for name, result in timings.items() if result.samples < 3} == sampled_once


def test_interleave_omits_out_of_memory_step():
    steps = {"stock": lambda: torch.empty(1 << 60, dtype=torch.uint8), "gemm": make_step(3.0)}
    assert list(interleave(steps, MockTimeConfig(), 0, 2, baselines=steps)) == ["gemm"]


def test_interleave_propagates_other_errors():
    with pytest.raises(RuntimeError, match="size"):
        interleave({"ours": lambda: torch.ones(2) + torch.ones(3)}, MockTimeConfig(), 0, 1)


def test_interleave_waits_for_spinning_threads(monkeypatch):
    """The first step leaves threads that spin for the next three polling intervals."""
    state = {"spinning": 0, "cpu_seconds": 0.0}

    def sleep(seconds):
        state["cpu_seconds"] += seconds * (state["spinning"] > 0)
        state["spinning"] = max(0, state["spinning"] - 1)

    clock = SimpleNamespace(sleep=sleep, process_time=lambda: state["cpu_seconds"], perf_counter=lambda: 0)
    monkeypatch.setattr(timing, "time", clock)
    steps = {"spins": lambda: state.update(spinning=3) or 0.5, "next": lambda: 0.5 + state["spinning"]}
    assert interleave(steps, MockTimeConfig(), 0, 2, wait_for_threads=True)["next"].seconds == 0.5
    assert interleave(steps, MockTimeConfig(), 0, 2)["next"].seconds == 3.5
