"""Times transformers' greedy `generate()` with a static cache, graphed and eager, in interleaved rounds.

python benchmarks/generation.py [--rounds N] [--threads N] [--tokens N] [--cache N] [--dtype NAME] [model ...]

A time covers the whole call: a new cache, the prompt, and every new token. Eager is timed with the static
cache and with its default, growing one, and the speed-up is over whichever is faster.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import dsgraph as dg

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "The lighthouse keeper opened the door and saw"


def compare(name: str, options: argparse.Namespace) -> None:
    eager = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, options.dtype))
    eager.generation_config.eos_token_id = None  # so that every call makes as many tokens
    weights = {id(weight): weight for weight in eager.parameters()}
    graphed = dg.graph_submodules(copy.deepcopy(eager, weights), strict=True)
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")

    def generate(model: torch.nn.Module, *, static: bool) -> tuple[float, torch.Tensor]:
        start = time.perf_counter()
        cache = {"cache": StaticCache(model.config, max_cache_len=options.cache)} if static else {}
        tokens = model.generate(**prompt, **cache, do_sample=False, max_new_tokens=options.tokens)
        return time.perf_counter() - start, tokens

    _, expected = generate(eager, static=True)
    first, _ = generate(graphed, static=True)
    _, actual = generate(graphed, static=True)
    ways = ((eager, False), (eager, True), (graphed, True))
    rounds = [[generate(model, static=static)[0] for model, static in ways] for _ in range(options.rounds)]
    ratios = [min(growing, static) / ours for growing, static, ours in rounds]
    stats = dg.stats(graphed)
    cells = [
        name,
        *(f"{options.tokens / statistics.median(times):.1f}" for times in zip(*rounds, strict=True)),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{first:.2f}",
        f"{stats.eager_calls}, {stats.foreign_ops}",
        "yes" if torch.equal(actual, expected) else "NO",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="model", default=MODELS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--cache", type=int, default=128, help="its length")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    dg.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(
        f"torch {torch.__version__}, transformers {transformers.__version__}, {options.dtype}, "
        f"{options.threads} threads, {options.tokens} tokens, a cache of {options.cache}, "
        f"{options.rounds} rounds\n"
    )
    print(
        "| model | eager, tokens/s | eager with static cache | dsgraph | speed-up (range) | first call, s "
        "| eager calls, foreign steps | eager's tokens |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name in options.names:
        compare(name, options)


if __name__ == "__main__":
    main()
