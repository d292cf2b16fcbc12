"""Timing in interleaved rounds, so that a machine whose speed drifts treats every contender alike."""

import time
from collections.abc import Callable, Sequence

import numpy as np

ROUND_SECONDS = 0.1


def wait_until_idle() -> None:
    """The last contender's threads may spin for a while, and would slow the next one's."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def seconds_per_call(call: Callable[[], object]) -> float:
    """The mean over one round: at least one call, and as many more as fit."""
    wait_until_idle()
    calls, batch, start = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or calls == 0:
        for _ in range(batch):
            call()
        calls += batch
        batch = 1 + calls // 16  # so that reading the clock does not count against small calls
    return elapsed / calls


def interleaved(calls: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    """Seconds per call, as [contender, round]."""
    return np.array([[seconds_per_call(call) for call in calls] for _ in range(rounds)]).T
