"""Where a request's time goes. Detectors keep running totals, and a benchmark reads them before and after."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

# The work of a task's four steps, in their order.
STEP_STAGES = ("decode", "trunk", "head", "postprocess")


class StageTiming(NamedTuple):
    """Several timings may have one stage: a server has a queue before each step."""

    stage: str
    requests: int
    seconds: float


class StageClock:
    """The timings of a detector in this process. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._timings = {stage: StageTiming(stage, 0, 0) for stage in STEP_STAGES}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        seconds = perf_counter() - start
        with self._lock:
            old = self._timings[stage]
            self._timings[stage] = StageTiming(stage, old.requests + 1, old.seconds + seconds)

    def timings(self) -> list[StageTiming]:
        with self._lock:
            return list(self._timings.values())


def between(before: Sequence[StageTiming], after: Sequence[StageTiming]) -> list[StageTiming]:
    """What was added. Nothing is known if the totals fell, as they do when a server restarts."""
    added = [
        StageTiming(new.stage, new.requests - old.requests, new.seconds - old.seconds)
        for old, new in zip(before, after, strict=False)
    ]
    return added if all(timing.requests >= 0 for timing in added) else []


def mean_seconds(turns: Sequence[Sequence[StageTiming]]) -> dict[str, float]:
    """Per stage, the mean time of a request over several stretches of measuring. Empty if any has no timings."""
    means: dict[str, float] = {}
    for same in zip(*turns, strict=False):
        requests = sum(timing.requests for timing in same)
        if not requests:
            return {}
        means[same[0].stage] = means.get(same[0].stage, 0) + sum(timing.seconds for timing in same) / requests
    return means
