"""Samples of torch's op_db on the simulator, with a report as JSON: tests/simulator/run op_samples_on_cuda.py

It checks the simulator, where an op has to give the CPU's values or raise. It also replays some of the ops.
"""

import argparse
import collections
import json
import sys
from pathlib import Path

import op_samples
import torch
from differential import call, is_plain, replay, tensors_in
from op_samples import HALVES, catalogue, compare_values
from torch.utils._pytree import tree_map_only

sys.path.append(str(Path(__file__).parent.parent))
import simulator

# Torch compiles most of these with the real NVRTC, which takes a second for each.
SLOW = ("special.", "jiterator")
# Where torch's two devices differ: in the form of the saved statistics, and in how often half types round.
WITH_STATISTICS = ("native_layer_norm", "native_batch_norm")
ROUNDED_ONCE = ("nn.functional.grid_sample", "grid_sampler")


def uploaded(arguments):
    """With the same strides, offsets and aliasing."""
    storages = {}

    def upload(x):
        if not is_plain(x) or x.is_conj() or x.is_neg():
            return x.cuda()
        storage = storages.setdefault(x.untyped_storage()._cdata, x.untyped_storage().cuda())
        return x.new_empty(0, device="cuda").set_(storage, x.storage_offset(), x.shape, x.stride())

    args, kwargs = tree_map_only(torch.Tensor, upload, arguments)
    return args, kwargs | ({"device": "cuda"} if "device" in kwargs else {})


def comparable(op, function):
    """The function, in a form that gives the same on the CPU as on a GPU."""

    def rounded_once(*args, **kwargs):
        wide = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_cpu and x.dtype in HALVES else x, args)
        return function(*wide, **kwargs).to(args[0].dtype)

    if op.name in WITH_STATISTICS:
        return lambda *args, **kwargs: function(*args, **kwargs)[0]
    return rounded_once if op.name.startswith(ROUNDED_ONCE) else function


def simulate(function, arguments):
    """Raises AssertionError if the simulator gives other values than the CPU."""
    untouched = torch.Generator().manual_seed(0).get_state()
    expected, expected_inputs, state = call(function, arguments)
    actual, inputs, _ = call(function, uploaded(arguments))
    if isinstance(expected, Exception) or not torch.equal(state, untouched):
        return "not comparable"
    if any(x.is_cuda for x in tensors_in(expected)):  # the sample names a device
        return "not comparable"
    try:
        values = [x.cpu() for x in tensors_in((actual, inputs))]
    except RuntimeError as error:
        actual = error
    if isinstance(actual, Exception):
        return "raised"
    for pair in zip(values, tensors_in((expected, expected_inputs)), strict=True):
        compare_values(*pair)
    return "computed"


def outcomes_of(op, case, replays):
    _, functions, mode, recorded, other = case
    with mode():
        yield (outcome := simulate(comparable(op, functions[-1]), recorded))
        if replays and outcome != "raised":
            others = [uploaded(other) for _ in range(2)]  # the second call launches a captured graph
            yield (
                replay(functions[-1], uploaded(recorded), *others, compare_values=compare_values)
                or "rejected"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replay-every", type=int, default=1, metavar="N", help="replays every Nth op")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    op_samples.prepare()
    ops = [op for op in catalogue.op_db if op.name not in op_samples.UNINITIALISED]
    ops = [
        op for op in ops if (op.full_name in options.names if options.names else not op.name.startswith(SLOW))
    ]
    outcomes, failures = collections.Counter(), []
    for number, op in enumerate(ops):
        print(op.full_name, file=sys.stderr, flush=True)  # names the culprit after a crash
        for case in op_samples.cases_of(op, long=False):
            try:
                outcomes.update(outcomes_of(op, case, number % options.replay_every == 0))
            except (AssertionError, RuntimeError) as error:
                failures.append(f"{case[0]}: {str(error)[:300]}")
            failures += [f"{case[0]}: {violation}" for violation in simulator.violations()]
    print(json.dumps({"outcomes": outcomes, "failures": failures}))


if __name__ == "__main__":
    main()
