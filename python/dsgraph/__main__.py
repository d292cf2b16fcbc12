"""`python -m dsgraph`: graphs a small autoencoder, checks its outputs against eager's, and times both."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import dsgraph as dg
from dsgraph import nn

IMAGE_SHAPE = (1, 3, 32, 32)
HELD_CALLS = 20
TOLERANCE = 1e-4


class Upsample(nn.Module):
    def forward(self, x: dg.Tensor) -> dg.Tensor:
        return nn.functional.interpolate(x, scale_factor=2)


def autoencoder() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()
        )

    encoder = nn.Sequential(block(3, 16, stride=2), block(16, 32, stride=2), nn.Conv2d(32, 4, 1))
    decoder = nn.Sequential(
        block(4, 32), Upsample(), block(32, 16), Upsample(), nn.Conv2d(16, 3, 3, padding=1)
    )
    return nn.Sequential(encoder, decoder).eval()


def milliseconds(function: Callable[[dg.Tensor], object], images: list[dg.Tensor]) -> float:
    start = time.perf_counter()
    for image in images:
        function(image)
    return (time.perf_counter() - start) * 1e3 / len(images)


def main() -> None:
    argparse.ArgumentParser(prog="python -m dsgraph", description=__doc__).parse_args()
    np.random.seed(0)
    model = autoencoder()
    graphed = dg.Graphed(model, strict=True)
    images = [dg.tensor(np.random.rand(*IMAGE_SHAPE), dtype=dg.float32) for _ in range(HELD_CALLS)]
    weights = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"An autoencoder with {weights} weights, on {IMAGE_SHAPE} images; "
        f"{images[0].device}, {dg.get_num_threads()} threads."
    )

    held = dg.stack([graphed(image) for image in images])
    difference = abs(held - dg.stack([model(image) for image in images])).amax().item()
    if not difference <= TOLERANCE:
        sys.exit(f"The graphed outputs differ from eager's by {difference:.1e}.")
    print(f"{HELD_CALLS} held outputs equal eager's (largest difference {difference:.1e}).")

    rounds = [(milliseconds(model, images), milliseconds(graphed, images)) for _ in range(15)]
    eager, replayed = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"eager   {eager:7.3f} ms per call")
    print(f"graphed {replayed:7.3f} ms per call ({eager / replayed:.1f} times as fast)")


if __name__ == "__main__":
    main()
