"""Times the reference workloads in dsgraph and in torch eager, in interleaved rounds.

python benchmarks/versus_eager.py [--rounds N] [--threads N] [workload ...]
"""

import argparse
import statistics
import sys
import time

import torch
import workloads
from timing import interleaved

import dsgraph as dg

TOLERANCE = 1e-4


def compare(name: str, rounds: int) -> float:
    """Prints one row, and returns the median of the rounds' ratios."""
    workload = workloads.build(name)
    graphed = dg.Graphed(workload.module, strict=True)
    workload.module(*workload.inputs())
    start = time.perf_counter()
    while dg.stats(graphed).captures == 0:
        graphed(*workload.inputs())
    ready = time.perf_counter() - start

    args = workload.inputs()
    error = workloads.relative_error(graphed(*args), workload.module(*args))
    if not error <= TOLERANCE:
        sys.exit(f"{name}: the replay is off by {error:.1e}")
    calls = (lambda: workload.module(*args), lambda: graphed(*args))
    eager, ours = interleaved(calls, rounds)
    ratios = eager / ours
    cells = [
        name,
        f"{statistics.median(eager) * 1e3:.4g}",
        f"{statistics.median(ours) * 1e3:.4g}",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{ready * 1e3:.0f}",
        f"{error:.0e}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(workloads.BUILDERS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads.BUILDERS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    torch.set_num_threads(options.threads)
    dg.set_num_threads(options.threads)

    print(f"torch {torch.__version__}, float32, {options.threads} threads, {options.rounds} rounds\n")
    print("| workload | eager, ms | dsgraph, ms | speed-up (range) | ready in, ms | relative error |")
    print("|---|---|---|---|---|---|")
    with torch.no_grad():
        ratios = [compare(name, options.rounds) for name in options.names or workloads.BUILDERS]
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
