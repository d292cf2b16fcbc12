"""Differentiates samples of torch's op_db through a wrapper: python op_gradients.py [--long] [OP ...]

It prints a report as JSON, and is a program of its own for the reason that op_samples.py gives.
"""

import argparse
import collections
import json
import random
import sys

import torch
from gradients import differentiate
from op_samples import (
    ASSUME_STRIDES,
    UNINITIALISED,
    arguments_of,
    catalogue,
    compare_values,
    prepare,
    samples_of,
    scattered,
    with_other_values,
)
from torch.utils._pytree import tree_map_only


def outcomes_of(op, long):
    choice = random.Random(op.full_name)
    for dtype in [torch.float64, torch.float32] if long else [choice.choice([torch.float64, torch.float32])]:
        if dtype not in op.supported_backward_dtypes("cpu"):
            continue
        first, second = (samples_of(op, dtype, seed, 200 if long else 24) for seed in (1, 2))
        for index in choice.sample(range(len(first)), min(6 if long else 1, len(first))):
            recorded = arguments_of(first[index])
            pair = recorded, with_other_values(recorded, arguments_of(second[min(index, len(second) - 1)]))
            if choice.random() < 0.3 and not op.name.startswith(ASSUME_STRIDES):
                pair = tree_map_only(torch.Tensor, scattered, pair)
            try:
                yield differentiate(op.op, *pair, compare_values), None
            except (AssertionError, RuntimeError) as error:
                yield "failed", f"{op.full_name} {dtype} #{index}: {str(error)[:400]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    prepare()
    outcomes, failures = collections.defaultdict(collections.Counter), []
    for op in catalogue.op_db:
        if (
            op.supports_autograd
            and op.name not in UNINITIALISED
            and op.full_name in (options.names or [op.full_name])
        ):
            print(op.full_name, file=sys.stderr, flush=True)  # names the culprit after a crash
            for outcome, failure in outcomes_of(op, options.long):
                outcomes[outcome or "rejected by eager"][op.full_name] += 1
                failures += [failure] if failure else []
    print(json.dumps({"outcomes": outcomes, "failures": failures}))


if __name__ == "__main__":
    main()
