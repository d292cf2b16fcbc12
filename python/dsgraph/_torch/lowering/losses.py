"""Cross-entropy's and the squared error's ops, and the gradient of an embedding."""

from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._indexing import select
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

_NONE, _MEAN = 0, 1
"""Two of torch's reductions. The third is a sum."""


def _classes(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gives which rows count, a valid class for each row, and their weights."""
    counts = target != ignored
    classes = _C.where(counts, target, 0)
    weights = _C.ones((), dtype=x.dtype) if weight is None else select(weight, 0, classes)
    return counts, classes, F._widened(weights)


@rule("nll_loss_forward")
def _likelihood(
    x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int
) -> tuple[Tensor, ...] | None:
    if x.ndim != 2 or not x.numel() or target.dtype is not _C.int64:
        return None
    counts, classes, weights = _classes(x, target, weight, ignored)
    picked = _C.apply("gather", (x, classes.unsqueeze(1)), axis=1).squeeze(1)
    losses, total = _C.where(counts, -picked * weights, 0), _C.where(counts, weights, 0).sum()
    if reduction == _NONE:
        return losses.to(x.dtype), _C.zeros((), dtype=x.dtype)
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(x.dtype), total.to(x.dtype)


@rule("nll_loss_backward")
def _likelihood_backward(
    g: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Tensor
) -> Tensor | None:
    if x.ndim != 2 or not x.numel() or target.dtype is not _C.int64:
        return None
    counts, classes, weights = _classes(x, target, weight, ignored)
    values = _C.where(counts, -(F._widened(g) / total if reduction == _MEAN else F._widened(g)) * weights, 0)
    operands = values.to(x.dtype).unsqueeze(1), classes.unsqueeze(1)
    return _C.apply("scatter_add", operands, axis=1, size=(x.shape[1], 0))


@rule("mse_loss")
def _squared_error(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor | None:
    if x.dtype in F._HALVES or x.dtype is not target.dtype or not x.dtype.is_floating_point:
        return None
    squares = (x - target) ** 2
    return squares if reduction == _NONE else squares.mean() if reduction == _MEAN else squares.sum()


@rule("mse_loss_backward")
def _squared_error_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor | None:
    if x.dtype in F._HALVES or not x.dtype is target.dtype is g.dtype or not x.numel():
        return None
    return (x - target) * (g * 2 / x.numel() if reduction == _MEAN else g * 2)


@rule("embedding_dense_backward", by_device=True)
def _embedding_backward(
    g: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool, *, on_gpu: bool
) -> Tensor | None:
    """On a GPU ours adds one index after another, and torch's sorts them."""
    if by_frequency or on_gpu or not g.numel():
        return None
    values, places = g.reshape(-1, g.shape[-1]), _C.where(indices == padding, -1, indices).reshape(-1, 1)
    return _C.apply("scatter_add", (values, places.expand(values.shape)), axis=0, size=(rows, 0))
