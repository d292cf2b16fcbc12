"""The worst case for a graph runner: 1,000 calls, no two of the same length. Compares total times with eager.

python benchmarks/distinct_lengths.py
"""

import random
import time

import torch
import workloads

import dsgraph as dg

LENGTHS = random.Random(0).sample(range(1, 1001), 1000)
MAX_BYTES = 8 << 20


def encoder_layer() -> torch.nn.Module:
    from transformers import BertConfig
    from transformers.models.bert.modeling_bert import BertLayer

    config = BertConfig(
        hidden_size=64, intermediate_size=256, num_attention_heads=2, attn_implementation="sdpa"
    )
    return BertLayer(config).eval()


def compare(name: str, model: torch.nn.Module) -> None:
    dg.Graphed(model)(torch.randn(1, 2, 64))  # the imports that any first recording makes
    graphed = dg.Graphed(model, max_bytes=MAX_BYTES)
    seconds, most_bytes = {"eager": 0.0, "dsgraph": 0.0}, 0
    for turn, length in enumerate(LENGTHS):
        x = torch.randn(1, length, 64)
        for peer, call in [("eager", model), ("dsgraph", graphed)][:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            call(x)
            seconds[peer] += time.perf_counter() - start
        most_bytes = max(most_bytes, dg.stats(graphed).bytes)
    eager, ours = seconds.values()
    print(f"| {name} | {eager:.2f} | {ours:.2f} | {ours / eager:.2f} | {most_bytes / MAX_BYTES:.0%} |")


if __name__ == "__main__":
    print("| model | eager, s | dsgraph, s | ratio | most of max_bytes used |\n|---|---|---|---|---|")
    with torch.no_grad():
        compare("mlp", workloads.build("mlp").module)
        compare("one small BERT layer", encoder_layer())
