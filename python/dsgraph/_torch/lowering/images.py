"""Pooling and resizing."""

from collections.abc import Callable, Sequence
from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

rule("max_pool2d_with_indices")(F.max_pool2d)


@rule("avg_pool2d")
def _avg_pool(
    x: Tensor,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor | None:
    return F.avg_pool2d(x, size, stride, padding, ceil_mode, count_include_pad) if divisor is None else None


@rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(x: Tensor, size: Sequence[int]) -> Tensor | None:
    if not all(size) or any(side % wanted for side, wanted in zip(x.shape[-2:], size, strict=True)):
        return None
    return F.avg_pool2d(x, [side // wanted for side, wanted in zip(x.shape[-2:], size, strict=True)])


def _steps(*scales: float | None) -> list[float]:
    return [1 / scale if scale and scale > 0 else 0.0 for scale in scales]


@rule("upsample_nearest2d")
def _nearest(
    x: Tensor, size: Sequence[int], rows: float | None = None, columns: float | None = None
) -> Tensor | None:
    for side, wanted, scale in zip(x.shape[2:], size, (rows, columns), strict=True):
        # Here torch's own kernels disagree, by memory format and dtype, about which pixel is nearest.
        inexact = wanted % side or (scale and scale * side != wanted)
        if inexact and (wanted in (side, 2 * side) or x.dtype is _C.float64):
            return None
    return _C.apply("nearest", (x,), size=size, step=_steps(rows, columns))


@rule("upsample_bilinear2d")
def _bilinear(
    x: Tensor,
    size: Sequence[int],
    align_corners: bool,
    rows: float | None = None,
    columns: float | None = None,
) -> Tensor:
    return _C.apply("bilinear", (x,), size=size, step=_steps(rows, columns), align_corners=align_corners)


@rule("pixel_shuffle")
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    channels, height, width = x.shape[-3] // (factor * factor), *x.shape[-2:]
    pixels = x.reshape(-1, channels, factor, factor, height, width).permute(0, 4, 2, 5, 3, 1)
    images = pixels.reshape(-1, height * factor, width * factor, channels).permute(0, 3, 1, 2)
    return images.reshape(*x.shape[:-3], *images.shape[1:])


# ---- Volumes. Each op works on the planes, and then along the depth. ----

_Stage = Callable[[Tensor], Tensor | None]


def _in_two_stages(x: Tensor, on_planes: _Stage, along_depth: _Stage) -> Tensor | None:
    """`along_depth` gets images whose rows are the planes."""
    if (
        x.ndim != 5
        or (planes := on_planes(x.permute(0, 2, 3, 4, 1).flatten(0, 1).permute(0, 3, 1, 2))) is None
    ):
        return None
    batch, channels, depth = x.shape[:3]
    result = along_depth(planes.permute(0, 2, 3, 1).reshape(batch, depth, -1, channels).permute(0, 3, 1, 2))
    return None if result is None else result.reshape(*result.shape[:3], *planes.shape[2:])


def _triple(values: Sequence[int]) -> list[int]:
    return [values[at % len(values)] for at in range(3)]


@rule("max_pool3d_with_indices")
def _max_pool_3d(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor | None:
    size, stride, padding, dilation = map(_triple, (size, stride or size, padding, dilation))
    return _in_two_stages(
        x,
        lambda y: F.max_pool2d(y, size[1:], stride[1:], padding[1:], dilation[1:], ceil_mode),
        lambda y: F.max_pool2d(y, (size[0], 1), (stride[0], 1), (padding[0], 0), (dilation[0], 1), ceil_mode),
    )


@rule("upsample_nearest3d")
def _nearest_3d(x: Tensor, size: Sequence[int], *scales: float | None) -> Tensor | None:
    depth, rows, columns = (*scales, None, None, None)[:3]
    return _in_two_stages(
        x, lambda y: _nearest(y, size[1:], rows, columns), lambda y: _nearest(y, (size[0], y.shape[3]), depth)
    )


@rule("upsample_nearest1d")
def _nearest_1d(x: Tensor, size: Sequence[int], scale: float | None = None) -> Tensor | None:
    result = _nearest(x.unsqueeze(2), (1, size[0]), None, scale)
    return None if result is None else result.squeeze(2)
