"""Replays samples of torch's op_db, and prints a report as JSON: python op_samples.py [--long] [OP ...]

A program of its own, because importing op_db changes torch's global settings for good.
"""

import argparse
import collections
import itertools
import json
import random
import sys
import warnings

import numpy as np
import torch
from differential import REPLAYED, call, copied, is_plain, replay, tensors_in
from torch.testing._internal import common_methods_invocations as catalogue
from torch.utils._pytree import tree_map_only

from dsgraph._torch.library import DTYPES, OPAQUE

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Relative to an element plus a typical one, since a sum's error follows its terms and not its result."""
HALVES = (torch.float16, torch.bfloat16)
UNINITIALISED = set(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_".split()
)
ASSUME_STRIDES = ("as_strided", "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu")
"""Given other strides than their samples', these read memory outside the tensor."""


def compare_values(actual, expected):
    tolerance = TOLERANCES.get(expected.dtype.to_real(), 0)
    if is_plain(expected) and tolerance:
        sizes = expected[expected.isfinite()].abs().double()
        typical = max(1.0, sizes.mean().item()) if sizes.numel() else 1.0
    else:
        typical = 1.0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def samples_of(op, dtype, seed, count):
    """Only torch's seed varies. The other two pick shapes and Python arguments."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(seed)
    return list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), count))


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def with_other_values(recorded, donor):
    """The recorded arguments, holding the values of the same sample under another seed.

    Where that changes nothing, floats are scaled, which keeps order, sign and definiteness.
    """
    other = copied(recorded)
    tensors, donors = tensors_in(other), tensors_in(donor)
    alike = [(x.shape, x.dtype) for x in tensors] == [(x.shape, x.dtype) for x in donors]
    for tensor, values in zip(tensors, donors if alike else tensors, strict=True):
        if is_plain(tensor):
            distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
            same = tensor.dtype in TOLERANCES and torch.equal(tensor, values)
            tensor[distinct] = values[distinct] * 0.75 if same else values[distinct].clone()
    return other


def scattered(tensor):
    """The same values, column-major and with gaps."""
    if not is_plain(tensor) or not tensor.ndim or tensor.is_conj():
        return tensor
    room = tensor.new_zeros(*reversed(tensor.shape), 2)[..., 1]
    return room.permute(*reversed(range(tensor.ndim))).copy_(tensor)


def dtypes_of(op, choice, long):
    """Ours, float32 first. An op that takes none of them gets one of its own, and so declines."""
    supported = op.supported_dtypes("cpu")
    held = (set(DTYPES) - OPAQUE) | {torch.int16, torch.complex64}
    ours = sorted(
        (dtype for dtype in DTYPES if dtype in supported and dtype in held),
        key=lambda d: d is not torch.float32,
    )
    if not ours:
        return sorted(supported, key=str)[:1]
    return ours if long or len(ours) == 1 else [ours[0], choice.choice(ours[1:])]


def cases_of(op, long):
    """Labels, functions, modes, recorded arguments and other arguments."""
    choice = random.Random(op.full_name)
    for position, dtype in enumerate(dtypes_of(op, choice, long)):
        count = (6 if position else 12) if long else 1
        first = samples_of(op, dtype, 1, 1000 if long else 24)
        picked = sorted(choice.sample(range(len(first)), min(count, len(first))))
        second = samples_of(op, dtype, 2, max(picked, default=0) + 1)
        for index in picked:
            recorded = arguments_of(first[index])
            pair = recorded, with_other_values(recorded, arguments_of(second[min(index, len(second) - 1)]))
            in_place = op.inplace_variant is not None and choice.random() < 0.3
            strided = choice.random() < 0.3 and not op.name.startswith(ASSUME_STRIDES)
            mode = choice.choice([torch.no_grad, torch.inference_mode])
            label = f"{op.full_name} {dtype} #{index} {in_place=} {strided=} {mode.__name__}"
            pair = tree_map_only(torch.Tensor, scattered, pair) if strided else pair
            yield label, [op.inplace_variant, op.op] if in_place else [op.op], mode, *pair


def is_nearer_than_eager(function, recorded, other):
    """For a half type, in which eager's own rounding error can pass the tolerance. Float64 is the judge."""
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.dtype in HALVES else x, other)
    exact = [x for x in tensors_in(call(function, wide)[0]) if x.dtype is torch.float64]

    def compare(actual, expected):
        errors = [((actual - x).norm(), (expected - x).norm()) for x in exact if x.shape == actual.shape]
        if not (actual.dtype in HALVES and len(errors) == 1 and errors[0][0] <= errors[0][1]):
            compare_values(actual, expected)

    try:
        return replay(function, recorded, other, compare_values=compare) in REPLAYED
    except AssertionError:
        return False


def has_other_values(recorded, other):
    pairs = zip(tensors_in(recorded), tensors_in(other), strict=True)
    return any(is_plain(a) and not torch.equal(a, b) for a, b in pairs)


def run(ops, long):
    outcomes, varied = collections.defaultdict(collections.Counter), collections.Counter()
    failures, rejected = [], 0
    for op in ops:
        print(op.full_name, file=sys.stderr, flush=True)  # names the culprit after a crash
        compare = (lambda *_: None) if op.name in UNINITIALISED else compare_values
        for label, functions, mode, recorded, other in cases_of(op, long):
            try:
                with mode():  # a sample that broadcasts or promotes its input does not work in place
                    tries = (replay(f, recorded, other, compare_values=compare) for f in functions)
                    outcome = next(filter(None, tries), None)
            except AssertionError as error:
                with mode():
                    nearer = len(functions) == 1 and is_nearer_than_eager(functions[0], recorded, other)
                outcome = "nearer than eager to float64" if nearer else "failed"
                failures += [] if nearer else [f"{label}: {str(error)[:500]}"]
            if outcome is None:
                rejected += 1
            else:
                outcomes[outcome][op.full_name] += 1
                varied[outcome] += has_other_values(recorded, other)
    visited = set().union(*outcomes.values())
    return {
        "outcomes": outcomes,
        "with other values": varied,
        "failures": failures,
        "rejected by eager": rejected,
        "ops": len(ops),
        "not run": [op.full_name for op in ops if op.full_name not in visited],
    }


def prepare():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # The samples' random ops reseed on each call. We seed from outside, so that the draws are compared.
    catalogue.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    prepare()
    ops = [op for op in catalogue.op_db if not options.names or op.full_name in options.names]
    print(json.dumps(run(ops, options.long)))


if __name__ == "__main__":
    main()
