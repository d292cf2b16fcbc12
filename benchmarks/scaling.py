"""How time grows with the input and falls with threads, and what our threads cost everyone else."""

import argparse
import functools
import time
from collections.abc import Callable

import limits
import numpy as np
import torch
import workloads
from timing import interleaved, wait_until_idle

import dsgraph as dg


def replay(module: torch.nn.Module, args: tuple[torch.Tensor, ...], threads: int) -> Callable[[], object]:
    graphed = dg.Graphed(module, strict=True)

    def call() -> object:
        dg.set_num_threads(threads)
        return graphed(*args)

    while dg.stats(graphed).replays == 0:
        call()
    call.graphed = graphed
    return call


def ratio(slower: Callable[[], object], faster: Callable[[], object], rounds: int) -> float:
    return float(np.median(np.divide(*interleaved([slower, faster], rounds))))


def larger_inputs(threads: int, rounds: int) -> None:
    larger = {
        "vae_decode": lambda latent: (torch.randn(1, 4, 40, 64),),
        "minilm_128": lambda ids, mask: (ids.repeat(10, 1), mask.repeat(10, 1)),
    }
    print("\n| ten times the input | arithmetic | time | memory |\n|---|---|---|---|")
    for name, enlarge in larger.items():
        workload = workloads.build(name)
        args = workload.inputs()
        calls = [replay(workload.module, given, threads) for given in (enlarge(*args), args)]
        flops = [sum(step.flops for step in dg.explain(call.graphed).steps) for call in calls]
        memory = [dg.stats(call.graphed).bytes for call in calls]
        growth = np.divide(*flops), ratio(*calls, rounds), np.divide(*memory)
        print(f"| {name} | {' | '.join(f'{factor:.1f}x' for factor in growth)} |", flush=True)


def more_threads(threads: int, rounds: int) -> None:
    """The machine's own limits are timed in the same rounds: shared cores do not always add up."""
    print(f"\n| {threads} threads against 1 | dsgraph | FMA loop | memory loop |\n|---|---|---|---|")
    probes = [probe for pair in zip(limits.probes(1), limits.probes(threads), strict=True) for probe in pair]
    loops, amounts = zip(*probes, strict=True)
    for name in workloads.BUILDERS:
        workload = workloads.build(name)
        calls = [replay(workload.module, workload.inputs(), count) for count in (1, threads)]
        rates = np.array([1, 1, *amounts])[:, None] / interleaved([*calls, *loops], rounds)
        gains = np.median(rates[1::2] / rates[::2], axis=1)
        print(f"| {name} | {' | '.join(f'{gain:.2f}x' for gain in gains)} |", flush=True)


def sharing_the_cores(threads: int, rounds: int) -> None:
    """Mish is a foreign step, which torch runs on its threads between our products."""
    layers = [torch.nn.Linear(512, 512) for _ in range(8)]
    x = torch.randn(256, 512)
    mixed = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Mish())))
    together, ours = (replay(model.eval(), (x,), threads) for model in (mixed, torch.nn.Sequential(*layers)))
    theirs = functools.partial(torch.nn.Sequential(*mixed[1::2]), x)
    both, first, second = interleaved([together, ours, theirs], rounds)
    print(f"\nAlternating with foreign steps takes {np.median(both / (first + second)):.2f}x the parts' sum.")
    together()
    wait_until_idle()
    before = time.process_time()
    time.sleep(1)
    print(f"An idle second takes {(time.process_time() - before) * 1e3:.2f} ms of CPU.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for measure in (larger_inputs, more_threads, sharing_the_cores):
        measure(options.threads, options.rounds)


if __name__ == "__main__":
    main()
