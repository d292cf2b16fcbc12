"""What a case of an op is, and the table of them all. op_cases.py fills it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from helpers import FLOATS, INTEGERS

from dsgraph import _C

NUMBERS = (*INTEGERS, *FLOATS)
BITS = ("bool", *INTEGERS)
WIDTHS = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65)
"""Around every vector width, and twice that."""


@dataclass(frozen=True)
class Case:
    ours: Callable
    reference: Callable
    operands: tuple
    """Shapes, to be filled with values of the dtype under test, or functions that make a whole operand."""
    dtypes: tuple = FLOATS
    ulps: float = 0
    """The error allowed, in units of the working precision, relative to the result or to `scale`."""
    scale: Callable | None = None
    """For each element, the size of the terms that were added up to make it."""
    spread: float = 1
    """Of the random floats."""


CASES = defaultdict(list)


def add(op, *args, **kwargs):
    CASES[op].append(Case(*args, **kwargs))


def applied(op, **attributes):
    return lambda *operands: _C.apply(op, operands, **attributes)


def of_sizes(function):
    return lambda *operands: function(*(x.abs() for x in operands))


def at_least_one(function):
    return lambda *operands: function(*operands).abs() + 1


def mask(*shape):
    return lambda: torch.rand(shape) < 0.6
