"""Times the reference workloads on a GPU: dsgraph beside a hand-written CUDA graph, eager and torch.compile.

python benchmarks/versus_cuda_graph.py [--seconds N] [--jobs N] [--dtype NAME] [workload ...]

Each case has a process of its own, since a failed capture damages torch. Several get ready at once, and are
then timed one at a time, in interleaved rounds. Every peer returns outputs that the caller may keep.
The exit status is 1 if dsgraph failed, and otherwise 3 if time ran out before torch.compile's turn.
"""

import argparse
import copy
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import workloads
from torch import Tensor, nn

import dsgraph as dg

DEVICE = "cuda"
ROUND_SECONDS = 0.03
LEAST_MEAN_SPEED_UP = 1.2
MOST_HOST_MICROSECONDS = 20
# TF32 and float16 leave errors that depend on the model, so the limit is a multiple of eager's own.
ERROR_FACTOR = 4
ERROR_FLOOR, COARSE_ERROR_FLOOR = 1e-4, 2e-3
DTYPES = ("float32", "float16")
NEEDS_DIFFUSERS = ("unet", "vae_encode", "vae_decode")
OUT_OF_TIME = "out of time"

Call = Callable[..., Any]
Args = tuple[Tensor, ...]


# ---- In a case's process ----


def cloned(result: Any) -> Any:
    return tuple(map(cloned, result)) if isinstance(result, tuple) else result.clone()


def hand_written(module: nn.Module, example: Args) -> Call:
    static = cloned(example)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            module(*static)
    with torch.cuda.graph(graph, stream=side):
        result = module(*static)

    def call(*args: Tensor) -> Any:
        for place, value in zip(static, args, strict=True):
            place.copy_(value)
        graph.replay()
        return cloned(result)

    return call


def compiled(module: nn.Module, example: Args) -> Call:
    function = torch.compile(module, mode="reduce-overhead")

    def call(*args: Tensor) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return cloned(function(*args))

    return call


PEERS: dict[str, Callable[[nn.Module, Args], Call]] = {
    "dsgraph": lambda module, _: dg.Graphed(module, strict=True),
    "eager": lambda module, _: module,
    "graph": hand_written,
    "compile": compiled,
}


def seconds_per_call(call: Call, inputs: list[Args], count: int, *, waits: bool = True) -> float:
    schedule = list(itertools.islice(itertools.cycle(inputs), count))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for args in schedule:
        call(*args)
    if waits:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def converted(args: Args, dtype: torch.dtype) -> Args:
    return tuple(x.to(DEVICE, dtype if x.is_floating_point() else x.dtype) for x in args)


class Bench:
    def __init__(self, name: str, dtype: str) -> None:
        workload = workloads.build(name)
        self.module = workload.module.to(DEVICE, getattr(torch, dtype))
        self.inputs = [converted(workload.inputs(), getattr(torch, dtype)) for _ in range(4)]
        exact = copy.deepcopy(self.module).double()
        self.expected = [exact(*converted(args, torch.float64)) for args in self.inputs]
        # cuDNN may choose TF32 for one peer and not for another.
        coarse = dtype == "float16" or any(isinstance(part, nn.Conv2d) for part in self.module.modules())
        self.allowed = ERROR_FACTOR * self.error(self.module) + (
            COARSE_ERROR_FLOOR if coarse else ERROR_FLOOR
        )
        self.calls: dict[str, Call] = {}
        self.facts: dict[str, float] = {}

    def error(self, call: Call) -> float:
        """Against float64, with all outputs held until the last has been made."""
        return workloads.relative_error(tuple(call(*args) for args in self.inputs), tuple(self.expected))

    def add(self, peer: str) -> None:
        start = time.perf_counter()
        call = self.calls[peer] = PEERS[peer](self.module, self.inputs[0])
        for args in self.inputs:
            call(*args)
            if peer == "dsgraph" and dg.stats(call).replays == 1:
                torch.cuda.synchronize()
                self.facts |= {"ready": time.perf_counter() - start, "foreign": dg.stats(call).foreign_ops}
        error = self.facts[f"{peer} error"] = self.error(call)
        if not error <= self.allowed:
            raise ArithmeticError(f"it is off by {error:.1e}, and {self.allowed:.1e} is allowed")

    def measure(self, rounds: int, *, host: bool) -> dict[str, list[float]]:
        graphed = self.calls["dsgraph"]
        before = dg.stats(graphed)
        # Counts are fixed first, because a loop that watched the clock would queue far ahead of the GPU.
        counts = {
            peer: max(4, round(ROUND_SECONDS / seconds_per_call(call, self.inputs, 8)))
            for peer, call in self.calls.items()
        }
        times: dict[str, list[float]] = {peer: [] for peer in self.calls}
        for _, (peer, call) in itertools.product(range(rounds), self.calls.items()):
            times[peer].append(seconds_per_call(call, self.inputs, counts[peer]))
        if host:  # in bursts too short to fill the driver's queue
            bursts = [seconds_per_call(graphed, self.inputs, 16, waits=False) for _ in range(100)]
            self.facts["host"] = statistics.median(bursts)
        after = dg.stats(graphed)
        if (after.captures, after.eager_calls) != (before.captures, before.eager_calls):
            raise RuntimeError(f"not every timed call was a replay: {after}")
        return times


def serve(parent: Connection, name: str, dtype: str, peers: list[str], cache: str) -> None:
    """Says what it is about to do, so that even a crash can be blamed on the right peer."""
    os.environ.update(DSGRAPH_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            bench = Bench(name, dtype)
            for peer in peers:
                parent.send(("begin", peer))
                bench.add(peer)
            torch.cuda.synchronize()
            parent.send(("done", None))
            times = bench.measure(parent.recv(), host=name == "mlp")
            parent.send(("done", (times, bench.facts)))
    except Exception as error:
        print(f"{name} in {dtype}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        parent.send(("failed", f"{type(error).__name__}: {error}".splitlines()[0][:150]))


# ---- In the main process ----


@dataclass
class Case:
    name: str
    dtype: str
    times: dict[str, list[float]] = field(default_factory=dict)
    ratios: dict[str, list[float]] = field(default_factory=dict)
    """Each peer's time over dsgraph's in the same round."""
    facts: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


class Worker:
    def __init__(self, case: Case, peers: list[str], caches: str) -> None:
        self.case, self.peers = case, ["dsgraph", *peers]
        self.cache = os.path.join(caches, f"{case.name}-{case.dtype}")
        self.process: Any = None

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.join()
            self.process = None

    def await_reply(self, deadline: float) -> tuple[str | None, bool, Any]:
        """The peer that it last began on, whether it succeeded, and its result or what went wrong."""
        peer = None
        while self.pipe.poll(max(0, deadline - time.monotonic())):
            try:
                kind, value = self.pipe.recv()
            except (EOFError, ConnectionError):
                return peer, False, "its process died"
            if kind != "begin":
                return peer, kind == "done", value
            peer = value
        return peer, False, OUT_OF_TIME

    def give_up(self, cause: str) -> None:
        """Figures from an earlier pass stand."""
        for peer in self.peers:
            if peer not in self.case.times:
                self.case.failures.setdefault(peer, cause)

    def prepare(self, deadline: float) -> None:
        """Starts afresh without any peer that fails."""
        context = multiprocessing.get_context("spawn")
        while time.monotonic() < deadline:
            self.pipe, theirs = context.Pipe()
            arguments = (theirs, self.case.name, self.case.dtype, self.peers, self.cache)
            self.process = context.Process(target=serve, args=arguments, daemon=True)
            self.process.start()
            theirs.close()
            peer, ready, cause = self.await_reply(deadline)
            if ready:
                return
            self.stop()
            if peer == "dsgraph" and cause != OUT_OF_TIME:
                self.case.failures[peer] = cause
            if peer in (None, "dsgraph") or cause == OUT_OF_TIME or len(self.peers) == 2:
                return self.give_up(cause)
            self.case.failures[peer] = cause
            self.peers.remove(peer)
        self.give_up(OUT_OF_TIME)

    def measure(self, rounds: int, deadline: float) -> None:
        if not self.process:
            return
        try:
            self.pipe.send(rounds)
        except ConnectionError:
            return self.give_up("its process died")
        _, succeeded, value = self.await_reply(deadline)
        self.stop()
        if not succeeded:
            return self.give_up(value)
        times, facts = value
        self.case.times, self.case.facts = times | self.case.times, facts | self.case.facts
        for peer in self.peers[1:]:
            self.case.ratios[peer] = [a / b for a, b in zip(times[peer], times["dsgraph"], strict=True)]


def run_pass(cases: list[Case], peers: list[str], options: Any, caches: str, deadline: float) -> None:
    for first in range(0, len(cases), options.jobs):
        workers = [Worker(case, peers, caches) for case in cases[first : first + options.jobs]]
        reserved = len(workers) * (1 + options.rounds * ROUND_SECONDS * (len(peers) + 1))
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(Worker.prepare, workers, itertools.repeat(deadline - reserved)))
        for worker in workers:
            worker.measure(options.rounds, deadline)
            worker.stop()
        print(f"{first + len(workers)} of {len(cases)} cases done against {' and '.join(peers)}", flush=True)


def cell(case: Case, peer: str) -> str:
    if peer not in case.times:
        return {None: "-", OUT_OF_TIME: OUT_OF_TIME}.get(case.failures.get(peer), "failed")
    text = f"{statistics.median(case.times[peer]) * 1e3:.4g}"
    if ratios := case.ratios.get(peer):
        text += f", {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return text


def row(case: Case) -> str:
    cells = [case.name, case.dtype, *(cell(case, peer) for peer in PEERS)]
    forms = {"ready": ".1f", "foreign": "d", "dsgraph error": ".0e", "eager error": ".0e"}
    cells += [format(case.facts[fact], form) if fact in case.facts else "-" for fact, form in forms.items()]
    return f"| {' | '.join(cells)} |"


def targets(cases: list[Case]) -> list[str]:
    """For the cases of one dtype. A case without figures can leave a target open, but never met."""
    ratios = {case.name: statistics.median(case.ratios["graph"]) for case in cases if "graph" in case.ratios}
    if not ratios:
        return ["no comparison with the hand-written graph"]
    whole = len(ratios) == len(cases)
    slower = ", ".join(name for name, ratio in ratios.items() if ratio < 1)
    mean = statistics.geometric_mean(ratios.values())
    on_mean = "open" if not whole else "met" if mean >= LEAST_MEAN_SPEED_UP else "MISSED"
    lines = [
        f"none slower than the hand-written graph: {'MISSED by ' if slower else 'met' if whole else 'open'}"
        + slower,
        f"geometric mean {mean:.2f}x over {len(ratios)} of {len(workloads.BUILDERS)} workloads, "
        f"at least {LEAST_MEAN_SPEED_UP}x: {on_mean}",
    ]
    for host in (case.facts["host"] * 1e6 for case in cases if "host" in case.facts):
        verdict = "met" if host <= MOST_HOST_MICROSECONDS else "MISSED"
        lines.append(
            f"host time per replay of mlp {host:.1f} us, at most {MOST_HOST_MICROSECONDS}: {verdict}"
        )
    return lines


def report(cases: list[Case], unavailable: list[str], options: Any) -> str:
    lines = [
        f"{torch.cuda.get_device_name()}, torch {torch.__version__} with its default TF32 switches. "
        f"Medians of {options.rounds} rounds in ms, then dsgraph's speed-up and its range.",
        f"Ready: seconds to the first replay with no cached kernels, up to {options.jobs} cases at once. "
        "Errors are relative to float64.",
        "",
        f"| workload | dtype | {' | '.join(PEERS)} | ready | foreign steps | error | eager's error |",
        "|---" * (len(PEERS) + 6) + "|",
        *map(row, cases),
        "",
    ]
    if unavailable:
        lines.append(f"Unavailable without diffusers: {', '.join(unavailable)}")
    for dtype in dict.fromkeys(case.dtype for case in cases):
        lines += [f"{dtype}: {line}" for line in targets([case for case in cases if case.dtype == dtype])]
    causes: dict[str, list[str]] = {}
    for case in cases:
        for peer, cause in case.failures.items():
            if cause != OUT_OF_TIME and (peer == "dsgraph" or cause != case.failures.get("dsgraph")):
                causes.setdefault(f"{peer} failed with {cause}", []).append(f"{case.name} {case.dtype}")
    return "\n".join([*lines, *(f"{cause} [{', '.join(where)}]" for cause, where in causes.items())])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(workloads.BUILDERS))
    parser.add_argument("--dtype", choices=DTYPES, help="both by default")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--jobs", type=int, default=4, help="cases that get ready at once")
    parser.add_argument("--seconds", type=float, default=3600, help="when to stop and report")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--report", type=Path, help="a file that gets the report after each pass")
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads.BUILDERS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    return options


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    names = options.names or list(workloads.BUILDERS)
    unavailable = [n for n in names if n in NEEDS_DIFFUSERS and not importlib.util.find_spec("diffusers")]
    dtypes = [options.dtype] if options.dtype else DTYPES
    cases = [Case(name, dtype) for dtype in dtypes for name in names if name not in unavailable]
    with tempfile.TemporaryDirectory() as caches:
        for peers in [["eager", "graph"], *([] if options.no_compile else [["compile"]])]:
            run_pass([c for c in cases if "dsgraph" not in c.failures], peers, options, caches, deadline)
            if options.report:
                options.report.write_text(report(cases, unavailable, options) + "\n")
    print(f"\n{report(cases, unavailable, options)}")
    causes = {case.failures["dsgraph"] for case in cases if "dsgraph" in case.failures}
    return 1 if causes - {OUT_OF_TIME} else 3 if causes else 0


if __name__ == "__main__":
    sys.exit(main())
