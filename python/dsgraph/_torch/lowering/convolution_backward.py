"""The gradients of a convolution over one or two axes, on a CPU. On a GPU, torch's already uses cuDNN."""

import math
from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._indexing import select
from dsgraph._torch.lowering.convolutions import Axis, Options, on_planes
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

_MOST_COLUMNS = 512
"""Of patches in one product. It bounds their memory, at the input's size if that has more channels."""
_LEAST_FILTERS = 8
"""In a group. With fewer the products are too narrow, and torch's kernels are quicker."""
_PIXELS_PER_MIRRORED_FILTER = 8
"""With this many, an ordinary convolution's kernels make up for mirroring the weights."""


def _of_input(g: Tensor, x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    reaches = [axis.dilation * (size - 1) for axis, size in zip(axes, weight.shape[2:], strict=True)]
    is_plain = all(axis.stride == 1 and axis.padding <= far for axis, far in zip(axes, reaches, strict=True))
    if (
        is_plain
        and groups == 1
        and (not any(reaches) or g.numel() >= _PIXELS_PER_MIRRORED_FILTER * g.shape[1] ** 2)
    ):
        filters = weight.transpose(0, 1)
        if any(reaches):
            taps = weight.shape[2] * weight.shape[3]
            filters = select(filters.flatten(2), 2, _C.arange(taps - 1, -1, -1)).reshape(filters.shape)
        rows, columns = (
            axis._replace(padding=far - axis.padding) for axis, far in zip(axes, reaches, strict=True)
        )
        return on_planes(g, filters, rows, columns, Options(False, 1, False))
    rows, columns = (
        axis._replace(output_padding=side - ((count - 1) * axis.stride + far + 1 - 2 * axis.padding))
        for axis, side, count, far in zip(axes, x.shape[2:], g.shape[2:], reaches, strict=True)
    )
    return on_planes(g, weight, rows, columns, Options(True, groups, False))


def _of_weight(g: Tensor, x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """The gradient's transpose times the input's patches."""
    filters, channels, *kernel = weight.shape
    margins = [axis.padding for axis in reversed(axes) for _ in range(2)]
    image = F.pad(x.permute(0, 2, 3, 1), [0, 0, *margins])
    image = image.reshape(*image.shape[:3], groups, channels)
    rows, columns = (
        [
            slice(at, at + (count - 1) * axis.stride + 1, axis.stride)
            for at in range(0, size * axis.dilation, axis.dilation)
        ]
        for axis, size, count in zip(axes, kernel, g.shape[2:], strict=True)
    )
    taps = [image[:, row, column] for row in rows for column in columns]
    pixels = math.prod(taps[0].shape[:3])
    left = g.permute(0, 2, 3, 1).reshape(pixels, groups, filters // groups).permute(1, 2, 0)

    def times(patches: Tensor) -> Tensor:
        return left @ patches.reshape(pixels, groups, -1).transpose(0, 1)

    # The taps have to end up innermost. That is done on whichever is smaller, the patches or the result.
    if pixels <= filters // groups:
        return times(_C.stack(taps, 5)).reshape(weight.shape)
    at_once = max(1, _MOST_COLUMNS // (groups * channels))
    parts = [times(_C.cat(taps[first : first + at_once], 4)) for first in range(0, len(taps), at_once)]
    return _C.cat(parts, 2).reshape(filters, *kernel, channels).permute(0, 3, 1, 2)


@rule("convolution_backward", by_device=True)
def _convolution_backward(
    g: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any, on_gpu: bool
) -> tuple[Tensor | None, ...] | None:
    *sides, is_transposed, _, groups, mask = settings
    if on_gpu or x.ndim not in (3, 4) or x.dtype is not g.dtype or not (x.numel() and g.numel()):
        return None
    if mask[1] and weight.shape[0] // groups < _LEAST_FILTERS and groups > 1:
        return None
    axes = [Axis(*(each[at % len(each)] for each in sides)) for at in range(x.ndim - 2)]
    is_line = x.ndim == 3
    if is_line:
        axes, (g, x, weight) = [Axis(), *axes], (each.unsqueeze(2) for each in (g, x, weight))
    results: list[Tensor] = []
    if mask[0]:
        results.append(
            on_planes(g, weight, axes[0], axes[1], Options(False, groups, False))
            if is_transposed
            else _of_input(g, x, weight, axes, groups)
        )
    if mask[1]:
        results.append(_of_weight(*((x, g) if is_transposed else (g, x)), weight, axes, groups))
    return *(each.squeeze(2) if is_line else each for each in results), g.sum((0, 2, 3)) if mask[2] else None
