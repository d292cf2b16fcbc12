"""The backward ops of pooling and resizing."""

from collections.abc import Sequence
from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import WITH_BACKWARD, rule
from dsgraph.nn import functional as F


@rule("max_pool2d_with_indices", table=WITH_BACKWARD)
def _max_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Tensor, ...]:
    window = {"size": size, "stride": stride or size, "padding": padding, "dilation": dilation}
    return tuple(F._on_images(op, x, **window, ceil_mode=ceil_mode) for op in ("max_pool2d", "argmax_pool2d"))


@rule("max_pool2d_with_indices_backward", by_device=True)
def _max_pool_backward(g: Tensor, x: Tensor, *others: Any, on_gpu: bool) -> Tensor | None:
    if on_gpu or x.ndim != 4 or not g.numel():
        return None
    operands = [each.permute(0, 2, 3, 1).flatten(1, 2) for each in (g, others[-1])]
    planes = _C.apply("scatter_add", operands, axis=1, size=(x.shape[2] * x.shape[3], 0))
    return planes.reshape(x.shape[0], *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)


def _shared_out(g: Tensor, x: Tensor) -> Tensor | None:
    """Spreads each gradient over its window, if the windows tile the image."""
    if x.ndim != 4 or not g.numel() or x.shape[2] % g.shape[2] or x.shape[3] % g.shape[3]:
        return None
    area = x.shape[2] // g.shape[2] * (x.shape[3] // g.shape[3])
    return _C.apply("nearest", (g / area,), size=x.shape[2:], step=(0.0, 0.0))


rule("_adaptive_avg_pool2d_backward")(_shared_out)


@rule("avg_pool2d_backward")
def _avg_pool_backward(
    g: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, *others: Any
) -> Tensor | None:
    size, stride = F._pair(size), F._pair(stride or size)
    tiles = x.shape[-2:] == (g.shape[-2] * size[0], g.shape[-1] * size[1]) and size == stride
    return _shared_out(g, x) if tiles and not any(padding) and others[-1] is None else None


@rule("upsample_nearest2d_backward")
def _nearest_backward(g: Tensor, size: Sequence[int], shape: Sequence[int], *scales: Any) -> Tensor | None:
    factors = [wanted // side for wanted, side in zip(size, shape[2:], strict=True)]
    is_whole = all(
        wanted == factor * side for wanted, factor, side in zip(size, factors, shape[2:], strict=True)
    )
    if not is_whole or any(
        scale not in (None, factor) for scale, factor in zip(scales, factors, strict=False)
    ):
        return None
    return (F.avg_pool2d(F._widened(g), factors) * (factors[0] * factors[1])).to(g.dtype)
