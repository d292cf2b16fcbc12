"""The differential harness: every op, on every back end and instruction set, against torch in float64.

Each case runs in each of its dtypes, in several memory layouts, and once with NaNs and infinities among its
values. It runs eagerly and as a program. Operands lie between guard bytes that read as NaN, and so does the
program's output.
"""

import functools
import math
import re

import numpy as np
import pytest
import torch
from helpers import as_ours, as_torch, assert_equal, only_program
from op_cases import CASES

import dsgraph as dg
from dsgraph import _C

GUARD_BYTES = 256
CPU_TARGETS = [pytest.param(("cpu", name), id=f"cpu-{name}") for name in _C.instruction_sets()]
TARGETS = [*CPU_TARGETS, pytest.param(("cuda", _C.instruction_sets()[-1]), id="cuda", marks=pytest.mark.cuda)]
WIDEST = ("cpu", _C.instruction_sets()[-1])
LAYOUTS = ("row_major", "channels_last", "misaligned", "reversed", "gaps")
TURNS = (("channels_last", True), ("misaligned", False), ("channels_last", False))
ELEMENTWISE = {name for name, elementwise in _C.op_names().items() if elementwise}
DIVISIONS = ("floor_divide", "trunc_divide", "remainder")


@pytest.fixture(params=TARGETS)
def device(request):
    name, instruction_set = request.param
    _C.use_instruction_set(instruction_set)
    yield name
    _C.use_instruction_set(_C.instruction_sets()[-1])


class Fenced:
    """A tensor whose every gap and edge is filled with 0xFF bytes."""

    def __init__(self, values, layout, device):
        order = list(range(values.ndim))
        if layout == "reversed":
            order.reverse()
        elif layout == "channels_last" and values.ndim > 2:
            order.append(order.pop(1))
        strides, step = [0] * values.ndim, 2 if layout == "gaps" else 1
        for axis in reversed(order):
            strides[axis], step = step, step * max(1, values.shape[axis])
        self.memory = torch.full((2 * GUARD_BYTES + step * values.itemsize,), 0xFF, dtype=torch.uint8)
        self.skew = int(layout == "misaligned" and device == "cpu")
        offset = GUARD_BYTES // values.itemsize + (layout == "misaligned" and device != "cpu")
        self.tensor = self.flat(self.memory, values.dtype).as_strided(values.shape, strides, offset)
        self.tensor.copy_(values)
        self.whole = as_ours(self.flat(self.memory, values.dtype)).to(device)
        self.ours = _C.as_strided(self.whole, values.shape, strides, offset)

    def fetch(self):
        """Brings `memory` and `tensor` up to date with `ours`."""
        if self.whole.device != "cpu":
            as_ours(self.flat(self.memory, self.tensor.dtype)).copy_(self.whole)
        return self

    def flat(self, memory, dtype):
        return torch.frombuffer(
            memory.numpy(), dtype=dtype, offset=self.skew, count=len(memory) // dtype.itemsize - 1
        )

    def fence(self):
        """The bytes outside the tensor."""
        copy = self.memory.clone()
        self.flat(copy, self.tensor.dtype).as_strided(
            self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
        ).zero_()
        return copy


def draw(op, operand, dtype, spread, special):
    if callable(operand):
        return operand()
    if dtype is torch.bool:
        return torch.rand(operand) < 0.5
    if not dtype.is_floating_point:
        values = torch.randint(0 if dtype is torch.uint8 else -9, 10, operand)
        if special and op != "pow":  # values that a float could not hold, and that overflow
            values = values * (torch.iinfo(dtype).max // 11) + 1
        return (values.masked_fill(values == 0, 3) if op in DIVISIONS else values).to(dtype)
    values = (torch.randn(operand, dtype=torch.float64) * spread).to(dtype)
    if op in DIVISIONS:  # a quotient that rounds onto a whole number would have no single right answer
        values = (values * 4).round() / 4
    if special and values.numel():
        # A product spreads these far and wide, so it gets one.
        choices = (
            [math.nan, math.inf, -math.inf, 0.0, -0.0]
            if op in ELEMENTWISE
            else [[math.nan, math.inf][values.numel() % 2]]
        )
        for value in choices:
            values.view(-1)[
                torch.randint(values.numel(), (1 + values.numel() // 20 if op in ELEMENTWISE else 1,))
            ] = value
    return values


def widened(values):
    return values.double() if values.is_floating_point() else values


class Sample:
    """A case's operands in one dtype, and what they should give. It serves every layout."""

    def __init__(self, op, case, dtype, special, reshape=None):
        self.op, self.case = op, case
        self.label = f"{op} of {dtype} {[x for x in case.operands if not callable(x)]}{', special' * special}"
        # Torch's own kernels disagree on whether padding times a NaN weight, or a hidden NaN value, is NaN.
        only_first = op in ("attention", "conv2d", "conv_transpose2d")
        self.operands = [
            draw(op, operand, dtype, case.spread, special and not (only_first and position != 0))
            for position, operand in enumerate(case.operands)
        ]
        for position, values in enumerate(self.operands[:3] if reshape else ()):
            self.operands[position] = reshape(op, values, position)
        wide = [widened(x) for x in self.operands]
        self.expected = case.reference(*wide)
        self.scale = case.scale(*wide) if case.scale else None

    def check(self, actual, label):
        expected, ulps = self.expected, self.case.ulps
        assert actual.shape == expected.shape, label
        if not actual.is_floating_point():
            assert actual.dtype == expected.dtype and torch.equal(actual, expected), label
            return
        result = torch.finfo(actual.dtype)
        working = torch.finfo(torch.float64 if actual.dtype is torch.float64 else torch.float32)
        rounded, expected, actual = expected.to(actual.dtype).double(), expected.double(), actual.double()
        scale = expected.abs() if self.scale is None else self.scale
        # The float64 reference has an error of its own, and a half result is rounded once more.
        allowed = ulps * (working.eps * scale * (2 if result.bits == 64 else 1) + working.tiny)
        if result.bits == 16 and ulps:
            allowed = allowed + result.eps * (expected.abs() / 2 + result.tiny)
        right = (
            (actual == rounded)
            | (actual.isnan() & expected.isnan())
            | ((actual - expected).abs() <= allowed.nan_to_num(0, 0))
        )
        assert right.all(), f"{label}: got {actual[~right][:4].tolist()} for {expected[~right][:4].tolist()}"


def run_sample(sample, layout, device):
    """Whether the program holds the op."""
    label = f"{sample.label}, {layout}"
    fenced = [Fenced(values, layout, device) for values in sample.operands]
    before = [x.memory.clone() for x in fenced]
    tensors = [x.ours for x in fenced]

    function = sample.case.ours
    graphed = dg.Graphed(lambda *tensors: function(*tensors), strict=True)
    eager = as_torch(graphed(*tensors))
    sample.check(eager, label)

    out = Fenced(torch.zeros_like(eager), layout, device)
    fence = out.fence()
    dg.call_into(graphed, out.ours, *tensors)
    assert dg.stats(graphed).replays == 1, label
    if not torch.equal(out.fetch().tensor, eager):  # which has passed
        sample.check(out.tensor, label + ", replayed")
    assert np.array_equal(out.fence(), fence), f"{label}: wrote outside its output"
    assert all(np.array_equal(x.fetch().memory, old) for x, old in zip(fenced, before, strict=True)), (
        f"{label}: wrote to an input"
    )
    return bool(re.search(rf"\b{sample.op}\(", str(only_program(graphed))))


def runs_of(case):
    for name in case.dtypes:
        layouts = LAYOUTS if name == "float32" else LAYOUTS[1:3]
        yield from ((name, layout, False) for layout in layouts)
        yield name, layouts[0], True


def fewer_runs(case, position):
    """Beyond float32 the cases take turns at dtypes and layouts, and large ones do less.

    This is for CUDA, where each new layout compiles kernels, and for all but the widest instruction set.
    """
    is_large = any(not callable(shape) and math.prod(shape) > 20_000 for shape in case.operands)
    for name, layout, special in runs_of(case):
        if is_large:
            wanted = name in ("float32", "float16", case.dtypes[0]) and layout in LAYOUTS[:2]
            wanted &= name == "float32" or not special
        elif name == "float32":
            wanted = True
        else:
            is_its_turn = len(case.dtypes) < 3 or (position + case.dtypes.index(name)) % 2 == 0
            wanted = is_its_turn and (layout, special) == TURNS[position % len(TURNS)]
        if wanted:
            yield name, layout, special


def op_runs():
    """Instruction sets that add dot products differ only in the ops that take those."""
    for target in TARGETS:
        is_like_another = target.id.endswith("dots") and target.values[0] != WIDEST
        for op in ("attention", "conv2d", "matmul") if is_like_another else sorted(CASES):
            yield pytest.param(*target.values, op, id=f"{target.id}-{op}", marks=target.marks)


@pytest.mark.parametrize(("device", "op"), list(op_runs()), indirect=["device"])
def test_op(op, device, request):
    thinned = request.node.callspec.params["device"] != WIDEST and not request.config.getoption("--long")
    reached = False
    for position, case in enumerate(CASES[op]):
        sample_of = functools.cache(functools.partial(Sample, op, case))
        for name, layout, special in fewer_runs(case, position) if thinned else runs_of(case):
            reached |= run_sample(sample_of(getattr(torch, name), special), layout, device)
    assert reached, "no case's program holds the op"


def test_every_op_has_cases():
    assert set(CASES) == set(_C.op_names())


@pytest.mark.parametrize(
    ("op", "ulps"), [("exp", 1.5), ("tanh", 2), ("erf", 2), ("log", 1.5), ("log1p", 2), ("expm1", 2)]
)
@pytest.mark.parametrize("device", CPU_TARGETS, indirect=True)
def test_vector_math_across_the_whole_float32_range(op, ulps, device):
    x = torch.arange(-(2**31), 2**31, 4099).to(torch.int32).view(torch.float32)
    actual = as_torch(_C.apply(op, (as_ours(x).to(device),)))
    expected = getattr(torch, op)(x.double())
    finite = expected.float().isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite].float(), equal_nan=True)
    torch.testing.assert_close(
        actual[finite].double(), expected[finite], rtol=ulps * 2.0**-23, atol=2.0**-149
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_conversions_match_torch_for_every_value_and_every_tie(name, device):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(getattr(torch, name))
    torch.testing.assert_close(
        as_torch(as_ours(halves).to(device).to(dg.float32)), halves.float(), rtol=0, atol=0, equal_nan=True
    )
    ties = ((halves[1:].double() + halves[:-1].double()) / 2).float()
    singles = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([65519.9, 65520, 1e38])]
    )
    actual = as_torch(as_ours(singles).to(device).to(getattr(dg, name)))
    torch.testing.assert_close(actual, singles.to(halves.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 3, 24])
@pytest.mark.parametrize(
    "op", ["matmul", "conv2d", "conv_transpose2d", "attention", "group_norm", "add", "scatter_add"]
)
def test_other_thread_counts(op, threads):
    default = dg.get_num_threads()
    dg.set_num_threads(threads)
    try:
        for case in CASES[op]:
            name = "float32" if "float32" in case.dtypes else case.dtypes[0]
            run_sample(Sample(op, case, getattr(torch, name), False), "channels_last", "cpu")
    finally:
        dg.set_num_threads(default)


@pytest.mark.parametrize("shape", [(9, 48), (9, 21), (2, 16)])
@pytest.mark.parametrize("op", ["relu", "hardswish", "tanh"])
def test_a_scale_a_shift_and_an_activation_round_as_they_do_apart(op, shape, device):
    def function(x, scale, shift):
        shared = x * scale + shift
        return _C.apply(op, (x * shift + scale,)), _C.apply(op, (shared,)) - shared

    graphed = dg.Graphed(function, strict=True)
    for _ in range(2):
        args = [as_ours(torch.randn(size) * 2).to(device) for size in (shape, shape[1:], shape[1:])]
        assert_equal(graphed(*args), function(*args))
