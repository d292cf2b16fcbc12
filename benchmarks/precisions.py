"""Times bfloat16, autocast and int8 against the fastest peer at each precision, in interleaved rounds.

    pip install ".[peers]" && pip install --no-deps openvino
    python benchmarks/precisions.py [--llama-bench PROGRAM] [row ...]

Each row gets a new process. Errors are relative L2, against the model in float32.
"""

import argparse
import contextlib
import copy
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import llama_cpp
import numpy as np
import peers
import torch
import workloads
from timing import interleaved, wait_until_idle
from versus_peers import print_table, resident, settled_memory

import dsgraph as dg

ROWS = {
    "minilm_128": ("minilm_128", "bfloat16", 1),
    "minilm_128_x16": ("minilm_128", "bfloat16", 16),
    "gpt2_8": ("gpt2_8", "bfloat16", 1),
    "resnet50": ("resnet50", "bfloat16", 1),
    "resnet50_autocast": ("resnet50", "autocast", 1),
    "minilm_128_int8": ("minilm_128", "int8", 1),
}
"""A workload, a precision and a batch."""
LANGUAGE_MODEL, PROMPT, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128, 64


def ratio(theirs: np.ndarray, ours: np.ndarray) -> str:
    low, middle, high = np.percentile(theirs / ours, [25, 50, 75])
    return f"**{middle:.2f}** ({low:.2f} to {high:.2f})"


def quantised(model: torch.nn.Module, config: str) -> torch.nn.Module:
    from torchao import quantization

    quantization.quantize_(model, getattr(quantization, config)())
    return model


def peak_of(call: Callable[[], object], before: int) -> str:
    settled_memory()
    call(), call(), call()
    return f"{max(0, resident('VmHWM') - before) / 1e6:.0f}"


@torch.no_grad()
def compare(row: str, options: argparse.Namespace) -> list[str]:
    name, precision, batch = ROWS[row]
    workload = workloads.build(name)
    args = tuple(map(torch.cat, zip(*(workload.inputs() for _ in range(batch)), strict=True)))
    expected, model, own_args = peers.as_tensors(workload.module(*args)), copy.deepcopy(workload.module), args
    if precision == "bfloat16":
        model, own_args = model.bfloat16(), tuple(x.bfloat16() if x.is_floating_point() else x for x in args)
    elif precision == "int8":
        model = quantised(model, "Int8DynamicActivationInt8WeightConfig")

    def at_precision(function: Callable[..., object]) -> Callable[[], object]:
        def call() -> object:
            with torch.autocast("cpu") if precision == "autocast" else contextlib.nullcontext():
                return function(*own_args)

        return call

    dg.Graphed(torch.relu)(torch.ones(1))  # torch imports much on the first use of any mode
    calls, peaks = [at_precision(dg.Graphed(model, strict=True)), at_precision(model)], []
    calls[1]()  # torch generates its kernels, which the recorded call would otherwise be charged for
    for call in calls:
        before = settled_memory()
        call()
        peaks.append(peak_of(call, before))
    if precision == "int8":
        peer, bind = (
            "ONNX Runtime",
            peers.onnx_runtime(workload.module, args, options.threads, quantises=True),
        )
    else:
        bind = peers.open_vino(workload.module, args, options.threads, precision="bf16")
        peer = "OpenVINO" if peers.open_vino_has_bfloat16() else "OpenVINO, in float32"
    calls.append(bind(args))
    errors = [workloads.relative_error(peers.as_tensors(call()), expected) for call in calls[:2]]
    times = interleaved(calls, options.rounds)
    return [
        row,
        precision,
        *(f"{np.median(each) * 1e3:.3g}" for each in times),
        peer,
        ratio(times[2], times[0]),
        ", ".join(f"{error:.1e}" for error in errors),
        ", ".join(peaks),
    ]


def generation_seconds(model: torch.nn.Module) -> list[float]:
    """As llama-bench does: a prompt, and then decode steps from an empty cache, with no sampling."""
    from transformers import DynamicCache

    ids, seconds = torch.randint(model.config.vocab_size, (1, PROMPT)), []
    for parts in ([ids], [ids[:, at : at + 1].clone() for at in range(STEPS)]):
        wait_until_idle()
        cache, start = DynamicCache(config=model.config), time.perf_counter()
        for part in parts:
            model(part, past_key_values=cache, logits_to_keep=1)
        seconds.append(time.perf_counter() - start)
    return seconds


@torch.no_grad()
def compare_generation(options: argparse.Namespace) -> list[list[str]]:
    from transformers import AutoModelForCausalLM

    eager = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.bfloat16)
    models = {
        "dsgraph": dg.Graphed(eager, strict=True),
        "dsgraph, int8 weights": dg.Graphed(
            quantised(copy.deepcopy(eager), "Int8WeightOnlyConfig"), strict=True
        ),
        "eager": eager,
    }
    ways = {name: lambda model=model: generation_seconds(model) for name, model in models.items()}
    with tempfile.TemporaryDirectory() as folder:
        if options.llama_bench:
            llama_cpp.write_model(eager, path := Path(folder, "model.gguf"))
            ways["llama.cpp"] = lambda: llama_cpp.seconds(
                options.llama_bench, path, PROMPT, STEPS, options.threads
            )
        rounds = np.array([[way() for way in ways.values()] for _ in range(2 + options.rounds)])[2:]
    return [
        [
            name,
            *(f"{count / np.median(rounds[:, at, part]):.0f}" for part, count in enumerate((PROMPT, STEPS))),
            *(ratio(rounds[:, at, part], rounds[:, 0, part]) if at else "" for part in range(2)),
        ]
        for at, name in enumerate(ways)
    ]


def set_up(threads: int) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    dg.set_num_threads(threads)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="row", help=", ".join([*ROWS, "generation"]))
    parser.add_argument("--llama-bench", metavar="PROGRAM", help="see llama_cpp.py")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    if unknown := set(options.rows) - {*ROWS, "generation"}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    rows = [row for row in ROWS if row in options.rows or not options.rows]
    print(f"torch {torch.__version__}, {dg._C.instruction_sets()[-1]}, {options.threads} threads", flush=True)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, set_up, (options.threads,), max_tasks_per_child=1) as pool:
        print_table(
            "Milliseconds per call. Errors and peak memory are dsgraph's, then eager's.",
            ["row", "precision", "dsgraph", "eager", "peer", "which", "peer / dsgraph", "errors", "peak MB"],
            list(pool.map(compare, rows, [options] * len(rows))),
        )
        if "generation" in options.rows or not options.rows:
            print_table(
                f"SmolLM2 in bfloat16: tokens per second for a prompt of {PROMPT}, and for {STEPS} steps.",
                ["contender", "prompt", "decode", "its time / dsgraph's, prompt", "decode"],
                pool.submit(compare_generation, options).result(),
            )


if __name__ == "__main__":
    main()
