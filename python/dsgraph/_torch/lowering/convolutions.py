"""Convolutions and their transposes, over one to three axes. All become ones over two."""

import functools
import operator
from typing import NamedTuple

from dsgraph import _C
from dsgraph._base import winograd
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F


class Axis(NamedTuple):
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    output_padding: int = 0


class Options(NamedTuple):
    is_transposed: bool
    groups: int
    widens: bool


def on_planes(x: Tensor, weight: Tensor, rows: Axis, columns: Axis, options: Options) -> Tensor:
    stride, padding, dilation, extra = zip(rows, columns, strict=True)
    return _C.apply(
        "conv_transpose2d" if options.is_transposed else "conv2d",
        (x, weight),
        stride=stride,
        padding=padding,
        dilation=dilation,
        size=extra if options.is_transposed else 0,
        groups=options.groups,
        widens=options.widens,
        direct=not winograd.is_allowed(),
    )


def _sum_of_taps(
    x: Tensor, weight: Tensor, taps: dict[int, slice], axes: list[Axis], options: Options
) -> Tensor:
    """Each tap along the depth meets a slice of the planes. `x` and the result are [N, D, H, W, C]."""
    parts = [
        on_planes(
            x[:, planes].flatten(0, 1).permute(0, 3, 1, 2), weight[:, :, tap], axes[1], axes[2], options
        )
        for tap, planes in taps.items()
    ]
    total: Tensor = functools.reduce(operator.add, parts).permute(0, 2, 3, 1)
    return total.reshape(x.shape[0], -1, *total.shape[1:])


def _with_more_planes(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0, 0, 0, 0, 0, before, after)) if before or after else x


def _through_depth(x: Tensor, weight: Tensor, axes: list[Axis], options: Options) -> Tensor:
    stride, padding, dilation, _ = axes[0]
    x, size = _with_more_planes(x, padding, padding), weight.shape[2]
    reach = x.shape[1] - dilation * (size - 1)
    taps = {tap: slice(tap * dilation, tap * dilation + reach, stride) for tap in range(size)}
    return _sum_of_taps(x, weight, taps, axes, options)


def _back_through_depth(x: Tensor, weight: Tensor, axes: list[Axis], options: Options) -> Tensor:
    """Output plane `phase + stride * i` gets input plane `i + shift`, from each tap that has such a shift."""
    stride, padding, dilation, extra = axes[0]
    size = weight.shape[2]
    depth = (x.shape[1] - 1) * stride - 2 * padding + dilation * (size - 1) + extra + 1
    count = (depth + stride - 1) // stride
    distances = [[phase + padding - tap * dilation for tap in range(size)] for phase in range(stride)]
    shifts = [{tap: far // stride for tap, far in enumerate(each) if far % stride == 0} for each in distances]
    every = [shift for each in shifts for shift in each.values()]
    before = max(0, -min(every))
    x = _with_more_planes(x, before, max(0, max(every) + count - x.shape[1]))
    slices = [{tap: slice(before + at, before + at + count) for tap, at in each.items()} for each in shifts]
    phases = {at: _sum_of_taps(x, weight, taps, axes, options) for at, taps in enumerate(slices) if taps}
    some = next(iter(phases.values()))
    zeros = _C.zeros((), dtype=some.dtype).expand(some.shape)
    return _C.stack([phases.get(at, zeros) for at in range(stride)], 2).flatten(1, 2)[:, :depth]


def _on_volumes(x: Tensor, weight: Tensor, axes: list[Axis], options: Options) -> Tensor:
    if weight.shape[3:] == (1, 1) and axes[1] == axes[2] == Axis():  # only the depth matters
        result = on_planes(x.flatten(3), weight.squeeze(4), axes[0], Axis(), options)
        return result.reshape(*result.shape[:3], *x.shape[3:])
    options = options._replace(widens=options.widens or (x.dtype in F._HALVES and weight.shape[2] > 1))
    way = _back_through_depth if options.is_transposed else _through_depth
    return way(x.permute(0, 2, 3, 4, 1), weight, axes, options).permute(0, 4, 1, 2, 3)


@rule("convolution", by_device=True)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *,
    on_gpu: bool,
) -> Tensor:
    settings = stride, padding, dilation, output_padding if transposed else [0]
    axes = [Axis(*(each[at % len(each)] for each in settings)) for at in range(weight.ndim - 2)]
    rounds_first = on_gpu and groups != x.shape[1]  # torch adds the bias to cuDNN's rounded result
    options = Options(transposed, groups, x.dtype in F._HALVES and bias is not None and not rounds_first)
    if len(axes) == 1:
        result = on_planes(x.unsqueeze(2), weight.unsqueeze(2), Axis(), axes[0], options).squeeze(2)
    elif len(axes) == 2:
        result = on_planes(x, weight, axes[0], axes[1], options)
    else:
        result = _on_volumes(x, weight, axes, options)
    result = result.to(x.dtype) if rounds_first else result
    return F._affine("convolution", result, None, bias, result.shape[1:2], len(axes)).to(x.dtype)
