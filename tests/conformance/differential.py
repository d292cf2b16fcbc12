"""Records a function on one set of values, calls it on others, and compares each call with eager's."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import dsgraph as dg
from dsgraph._wrapper.wrapper import wrapper_of

OWN_KERNELS = "replayed on our kernels"
NO_KERNELS = "replayed as views, copies and constants"
WITH_FOREIGN = "replayed with a foreign step"
"""Here torch is compared with torch, which tests the recording and none of our arithmetic."""
REPLAYED = (OWN_KERNELS, NO_KERNELS, WITH_FOREIGN)
OUR_FAULTS = ("self-check", "internal")
"""Declines that would hide a wrong kernel."""
_NO_ARITHMETIC = {"input", "output", "constant", "view", "update", "detach", "snapshot", "store", "check"}


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_plain(tensor):
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def copied(arguments):
    """In new memory, with the same strides, offsets and aliasing."""
    storages, tensors = {}, {}

    def copy(x):
        if not is_plain(x) or x.is_conj() or x.is_neg():
            return x.clone()
        if id(x) not in tensors:
            storage = x.untyped_storage()
            fresh = storages.setdefault(storage._cdata, storage.clone())
            tensors[id(x)] = x.new_empty(0).set_(fresh, x.storage_offset(), x.shape, x.stride())
        return tensors[id(x)]

    return tree_map_only(torch.Tensor, copy, arguments)


def assert_within(actual, expected, rtol, atol):
    """NaNs and infinities have to match. Integers are compared exactly."""
    inexact = expected.is_floating_point() or expected.is_complex()
    if inexact:
        wide = torch.complex128 if expected.is_complex() else torch.float64
        wrong = ~torch.isclose(actual.to(wide), expected.to(wide), rtol, atol, equal_nan=True)
    else:
        wrong = actual != expected
    got, wanted = actual[wrong], expected[wrong]
    assert not wrong.any(), f"{got.numel()} elements differ: {got[:3].tolist()} for {wanted[:3].tolist()}"


def call(function, arguments):
    """The result or the exception, the arguments afterwards, and the generator's state afterwards."""
    args, kwargs = copied(arguments)
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(0)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        result = error
    return result, tensors_in((args, kwargs)), torch.default_generator.get_state()


def _form(tensor, neighbours):
    """All but the values. `neighbours` are the tensors that it might share memory with."""
    if not is_plain(tensor):
        return tensor.shape, tensor.dtype, tensor.layout
    memory = tensor.untyped_storage()._cdata
    shares = [
        i
        for i, x in enumerate(neighbours)
        if x.numel() and is_plain(x) and x.untyped_storage()._cdata == memory
    ]
    return tensor.shape, tensor.dtype, tensor.stride(), shares if tensor.numel() else []


def _compare(actual, expected, compare_values):
    (got, got_inputs, got_state), (wanted, wanted_inputs, wanted_state) = actual, expected
    assert type(got) is type(wanted), f"gave {got!r:.80} for {wanted!r:.120}"
    if isinstance(wanted, Exception):
        return
    assert torch.equal(got_state, wanted_state), "left the generator in another state"
    got, wanted = [*tree_leaves(got), *got_inputs], [*tree_leaves(wanted), *wanted_inputs]
    assert len(got) == len(wanted)
    neighbours = tensors_in(got), tensors_in(wanted)
    for a, b in zip(got, wanted, strict=True):
        if not isinstance(b, torch.Tensor):
            assert type(a) is type(b) and repr(a) == repr(b), f"gave {a!r} for {b!r}"
            continue
        forms = _form(a, neighbours[0]), _form(b, neighbours[1])
        assert forms[0] == forms[1], f"gave {forms[0]} for {forms[1]}"
        if b.is_complex() or not is_plain(b) or not torch.equal(a, b):
            compare_values(a, b)


def _result(outcome, position=0):
    return None if isinstance(outcome[0], Exception) else tree_leaves(outcome[0])[position]


def _expect(function, arguments, known_difference):
    """Eager's outcome, corrected for a known difference, and a mask of the elements that are unspecified."""
    expected = call(function, arguments)
    if (
        known_difference is None
        or (result := _result(expected, getattr(known_difference, "position", 0))) is None
    ):
        return expected, None
    args, kwargs = copied(arguments)
    return expected, known_difference(result, *args, **kwargs)


def _how_it_ran(graphed):
    ops = {op for kept in wrapper_of(graphed)[0].kept_replays() for op, *_ in kept.program.nodes()}
    if "foreign" in ops:
        return WITH_FOREIGN
    return OWN_KERNELS if ops - _NO_ARITHMETIC else NO_KERNELS


def replay(function, recorded, *others, compare_values, known_difference=None):
    """Takes (args, kwargs) pairs. Returns what became of the first of `others`.

    That is one of REPLAYED or why not, or None if eager itself rejects the recorded arguments.
    `known_difference` is given eager's first result and the arguments, before the replay runs: see
    known_differences.py.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = call(function, recorded)
        if isinstance(expected[0], Exception):
            return None
        graphed = dg.Graphed(function)
        _compare(call(graphed, recorded), expected, compare_values)
        outcomes = []
        for arguments in others:
            expected, unspecified = _expect(function, arguments, known_difference)
            before, actual = dg.stats(graphed).replays, call(graphed, arguments)
            if unspecified is not None and (result := _result(actual)) is not None:
                result[unspecified] = _result(expected)[unspecified]
            _compare(actual, expected, compare_values)
            if isinstance(expected[0], Exception):
                outcomes.append("raised, as eager does")
            else:
                outcomes.append(
                    _how_it_ran(graphed) if dg.stats(graphed).replays > before else "recorded again"
                )
    declines = [warning.message for warning in caught if warning.category is dg.EagerWarning]
    assert not [decline for decline in declines if decline.reason in OUR_FAULTS], str(declines[0])
    return f"declined: {declines[0].reason}" if declines else outcomes[0]
