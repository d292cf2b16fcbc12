"""Times training steps of torch models with fused AdamW, in interleaved rounds.

    python benchmarks/torch_training.py [--no-compile] [job ...]

"whole step" graphs the step function, and "model" graphs only the model, with differentiable=True.
Readiness, memory and losses are measured with each contender alone in a new process.
"""

import argparse
import functools
import multiprocessing
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from precisions import ratio
from timing import interleaved
from training_jobs import JOBS, Job, step_of
from versus_peers import print_table, resident, settled_memory

import dsgraph as dg

CONTENDERS: dict[str, Callable[[Job], Callable[..., torch.Tensor]]] = {
    "eager": lambda job: step_of(job, job.model),
    "whole step": lambda job: dg.Graphed(step_of(job, job.model), strict=True),
    "model": lambda job: step_of(job, dg.Graphed(job.model, differentiable=True, strict=True)),
    "torch.compile": lambda job: step_of(job, torch.compile(job.model)),
}
STEPS_TO_READY, STEPS = 3, 20


def built(name: str) -> Job:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    return JOBS[name]()


def alone(name: str, contender: str) -> tuple[float, int, list[float]]:
    """Gives the seconds of the first steps, the peak memory from then on, and the losses."""
    dg.Graphed(torch.relu)(torch.ones(1))  # torch imports much on the first use of any mode
    job = built(name)
    step_of(job, job.model)(*job.batch())  # and its libraries on the first step
    del job
    before, job = settled_memory(), built(name)
    step, start = CONTENDERS[contender](job), time.perf_counter()
    losses = [step(*job.batch()).item() for _ in range(STEPS_TO_READY)]
    seconds = time.perf_counter() - start
    settled_memory()
    losses += [step(*job.batch()).item() for _ in range(STEPS - STEPS_TO_READY)]
    return seconds, resident("VmHWM") - before, losses


def together(name: str, contenders: list[str], rounds: int) -> np.ndarray:
    calls = []
    for contender in contenders:
        job = built(name)
        calls.append(functools.partial(CONTENDERS[contender](job), *job.batch()))
        for _ in range(STEPS_TO_READY):
            calls[-1]()
    return interleaved(calls, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="job", help=", ".join(JOBS))
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    contenders, rows = list(CONTENDERS)[: 3 if options.no_compile else 4], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.jobs or JOBS:
            singles = [pool.submit(alone, name, contender).result() for contender in contenders]
            times = pool.submit(together, name, contenders, options.rounds).result()
            for contender, own, (seconds, peak, losses) in zip(contenders, times, singles, strict=True):
                drift = np.abs(np.array(losses) / singles[0][2] - 1).max()
                figures = f"{np.median(own) * 1e3:.3g}", ratio(times[0], own), f"{seconds:.2f}"
                rows.append([name, contender, *figures, f"{peak / 1e6:.0f}", f"{drift:.0e}"])
    print_table(
        f"torch {torch.__version__}, {dg._C.instruction_sets()[-1]}, {torch.get_num_threads()} threads. "
        f"Drift is the largest relative difference from eager's loss in {STEPS} steps.",
        ["job", "contender", "ms", "eager / it", f"first {STEPS_TO_READY} steps, s", "peak MB", "drift"],
        rows,
    )


if __name__ == "__main__":
    main()
