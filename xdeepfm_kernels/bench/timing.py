"""Times several steps in interleaved rounds, so that drift affects them equally."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import is_out_of_memory
from .environment import BenchmarkConfig

# A sample repeats a short step for this long, so that the clock's and a launch's jitter average out.
_SAMPLE_SECONDS = 0.02
# Next to much longer steps, a step is sampled several times a round: its first sample has cold caches.
_MAX_SAMPLES_PER_ROUND = 5
# A step longer than this has its first call counted, and may be sampled only once.
_LONG_STEP_SECONDS = 1.0
# A baseline within this factor of the best could still be the fastest.
_MAX_COMPETITIVE_RATIO = 1.3


class Timing(NamedTuple):
    """The statistics of one step's timing samples."""

    seconds: float  # the median
    spread: float | None  # half the interquartile range, over the median
    samples: int

    @classmethod
    def from_samples(cls, samples: list[float]) -> "Timing":
        """Summarize one or more times in seconds."""
        median = statistics.median(samples)
        if len(samples) == 1:
            return cls(median, None, 1)
        low, _, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, (high - low) / 2 / median, len(samples))

    def to_record(self) -> dict[str, float | None]:
        """Return the timing under its released JSON keys."""
        return {"seconds": self.seconds, "spread": self.spread, "samples": self.samples}


@dataclass
class _StepTimer:
    step: Callable[[], object]
    min_seconds: float = math.inf
    round_count: int = 0
    samples: list[float] = field(default_factory=list)

    def warm_up(self, config: BenchmarkConfig) -> None:
        self.min_seconds = config.measure_seconds(self.step)
        if self.min_seconds > _LONG_STEP_SECONDS:
            self.samples, self.round_count = [self.min_seconds], 1

    def run_round(self, config: BenchmarkConfig, max_step_seconds: float) -> None:
        repeats = math.ceil(_SAMPLE_SECONDS / self.min_seconds)
        sample_count = min(_MAX_SAMPLES_PER_ROUND, int(max_step_seconds / 2 / (repeats * self.min_seconds)))
        if repeats > 1:  # untimed, to wake its threads and fill the caches
            config.measure_seconds(self.step, repeats)
        self.samples += [config.measure_seconds(self.step, repeats) for _ in range(max(1, sample_count))]
        self.min_seconds = min(self.min_seconds, *self.samples)
        self.round_count += 1


def interleave(
    steps: Mapping[str, Callable[[], object]],
    config: BenchmarkConfig,
    seconds: float,
    rounds: int,
    baselines: Collection[str] = (),
    single_sample: Collection[str] = (),
    wait_for_threads: bool = False,
) -> dict[str, Timing]:
    """Time `steps` round-robin for `seconds`, and for at least `rounds` rounds. Return timings by name.

    A long step is exempt from `rounds` if it is in `single_sample`, or is in `baselines` and much slower than
    the best of them. With `wait_for_threads`, each step starts only when all thread pools are idle. A step
    that runs out of memory is omitted from the result.
    """
    timers = {name: _StepTimer(step) for name, step in steps.items()}

    def needs_round(name: str) -> bool:
        timer = timers[name]
        best_seconds = min(
            (timers[baseline].min_seconds for baseline in baselines if baseline in timers), default=math.inf
        )
        allows_single_sample = name in single_sample or (
            name in baselines and timer.min_seconds > _MAX_COMPETITIVE_RATIO * best_seconds
        )
        return timer.round_count < rounds and not (
            allows_single_sample and timer.min_seconds > _LONG_STEP_SECONDS
        )

    deadline, pending, max_step_seconds = time.perf_counter() + seconds, list(timers), None
    while pending:
        for name in pending:
            if wait_for_threads:
                _wait_for_idle_threads()
            try:
                if max_step_seconds is None:
                    timers[name].warm_up(config)
                else:
                    timers[name].run_round(config, max_step_seconds)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                del timers[name]
        step_seconds = [timer.min_seconds for timer in timers.values()]
        max_step_seconds = max(step_seconds, default=0)
        another_round_fits = time.perf_counter() + sum(step_seconds) < deadline
        pending = [name for name in timers if another_round_fits or needs_round(name)]
    return {name: Timing.from_samples(timer.samples) for name, timer in timers.items()}


def _wait_for_idle_threads() -> None:
    """Wait for a thread pool to stop spin-waiting, which would take cores from another pool."""
    poll_interval = 0.01
    for _ in range(100):
        before = time.process_time()
        time.sleep(poll_interval)
        if time.process_time() - before < poll_interval / 10:
            return
