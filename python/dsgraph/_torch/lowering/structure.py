"""Joining, repeating and padding."""

import functools
from collections.abc import Sequence

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

rule("stack")(_C.stack)
rule("reflection_pad1d reflection_pad2d reflection_pad3d")(functools.partial(F.pad, mode="reflect"))
rule("replication_pad1d replication_pad2d replication_pad3d")(functools.partial(F.pad, mode="replicate"))


@rule("cat")
def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Torch skips parts of shape (0,), whatever the shape of the others."""
    return _C.cat([part for part in parts if part.shape != (0,)] or parts, dim)


@rule("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(repeats) - x.ndim)]
    for axis, times in enumerate(repeats):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if times != 1:
            x = x.unsqueeze(axis).expand(*before, times, -1, *after).flatten(axis, axis + 1)
    return x


@rule("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor | None:
    if not dims:
        return None
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        moved = shift % size if size else 0
        x = _C.cat(x.split([size - moved, moved], dim)[::-1], dim)
    return x


@rule("constant_pad_nd")
def _pad(x: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    return F.pad(x, amounts, value=value)
