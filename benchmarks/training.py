"""Autograd against torch eager: a small op, an eager backward pass, and graphed training steps."""

import argparse
import functools

import numpy as np
import torch
import trained_models
from timing import interleaved

import dsgraph as dg


def small_op(library, requires_grad):
    x = library.ones(16, requires_grad=requires_grad)
    return lambda: x * x


def mlp_passes(library):
    nn = library.nn
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    x = library.tensor(np.random.default_rng(0).standard_normal((16, 32), np.float32))
    return lambda: model(x).sum().backward()


def steps(build, inputs):
    """Both libraries' training steps, from the same weights, after a check that their losses agree."""
    theirs, ours = build(torch), build(dg)
    ours.load_state_dict({name: weight.numpy() for name, weight in theirs.state_dict().items()})
    both = [
        functools.partial(
            trained_models.training_step,
            library,
            model,
            list(model.parameters()),
            [*map(library.tensor, inputs)],
            0.01,
        )
        for library, model in ((torch, theirs), (dg, dg.Graphed(ours, differentiable=True, strict=True)))
    ]
    np.testing.assert_allclose(*([step().item() for _ in range(5)] for step in both), rtol=1e-4)
    return both


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    dg.set_num_threads(options.threads)
    images, labels = trained_models.digits()
    one_hot = np.eye(10, dtype=np.float32)[labels]
    sequence = np.random.default_rng(0).standard_normal((32, 8, 32), np.float32)
    cases = {
        "`x * x` on 16 values": [small_op(library, False) for library in (torch, dg)],
        "the same, requiring grad": [small_op(library, True) for library in (torch, dg)],
        "MLP, forward and backward, eager": [mlp_passes(library) for library in (torch, dg)],
        "digits network, graphed step": steps(trained_models.digit_classifier, (images[:32], one_hot[:32])),
        "LSTM of 32 steps, graphed step": steps(trained_models.unrolled_lstm, (sequence, one_hot[:8])),
    }
    print("| case | torch, µs | dsgraph, µs | speed-up (range) |\n|---|---|---|---|")
    for name, functions in cases.items():
        theirs, ours = interleaved(functions, options.rounds)
        ratios = theirs / ours
        print(
            f"| {name} | {np.median(theirs) * 1e6:.4g} | {np.median(ours) * 1e6:.4g} "
            f"| {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) |"
        )


if __name__ == "__main__":
    main()
