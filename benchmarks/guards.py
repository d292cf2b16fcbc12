"""Times what a replay spends on noticing changes, for two full-size models.

python benchmarks/guards.py

The graphed method returns its argument, so a call is the guards and little else. The peer is the cheapest
check that Python could make by hand: reading each weight's address.
"""

import statistics
import timeit

import torch
from diffusers import UNet2DConditionModel
from transformers import BertConfig, BertModel

import dsgraph as dg

ROUNDS, CALLS = 15, 30
MODELS = {
    "BERT-base": (lambda: BertModel(BertConfig()), 40),
    "Stable Diffusion UNet": (lambda: UNet2DConditionModel(sample_size=64, cross_attention_dim=768), 150),
}


class Idle(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x


def compare(name: str) -> None:
    build, target = MODELS[name]
    with torch.device("meta"):
        model = build()
    model = Idle(model.to_empty(device="cpu")).eval()
    graphed, x = dg.Graphed(model, strict=True), torch.ones(1)
    graphed(x)
    calls = (lambda: graphed(x), lambda: [weight.data_ptr() for weight in model.parameters()])
    rounds = [[timeit.timeit(call, number=CALLS) / CALLS * 1e6 for call in calls] for _ in range(ROUNDS)]
    assert dg.stats(graphed).replays == ROUNDS * CALLS
    ours, by_hand = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(theirs / own for own, theirs in rounds)
    print(f"| {name} | {ours:.0f} | {target} | {by_hand:.0f} | {ratio:.0f} |")


if __name__ == "__main__":
    print("| model | guards, µs | target, µs | by hand, µs | ratio |\n|---|---|---|---|---|")
    with torch.no_grad():
        for model_name in MODELS:
            compare(model_name)
