"""As shapes.py, for the ops of losses and of backward passes.

A backward op's operands come from its forward op, whose own rule has checked that they fit each other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dsgraph._base.symbols import Number
from dsgraph._torch.templates import shapes
from dsgraph._torch.templates.views import Layout, Shape, expect, rule_in

RULES: dict[str, Callable[..., Shape | list[Shape]]] = {}
_rule = functools.partial(rule_in, RULES)

_rule(
    """hardtanh_backward hardswish_backward hardsigmoid_backward leaky_relu_backward elu_backward
    softplus_backward mish_backward native_dropout_backward _softmax_backward_data _log_softmax_backward_data
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward"""
)(shapes.pointwise)


def _wanted(mask: Sequence[bool], *all_shapes: Shape) -> list[Shape]:
    return [shape for shape, is_wanted in zip(all_shapes, mask, strict=True) if is_wanted]


@_rule("mse_loss smooth_l1_loss huber_loss")
def _loss(x: Layout, target: Layout, reduction: int = 1, *_: Any) -> Shape:
    shape = shapes.pointwise(x, target)
    return () if reduction else shape


@_rule("binary_cross_entropy")
def _binary_loss(x: Layout, target: Layout, weight: Layout | None = None, reduction: int = 1) -> Shape:
    return _loss(x, Layout(shapes.pointwise(target, weight), ()), reduction)


@_rule("binary_cross_entropy_with_logits")
def _loss_of_logits(
    x: Layout, target: Layout, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Shape:
    return _loss(x, Layout(shapes.pointwise(target, weight, positive), ()), reduction)


@_rule("nll_loss_forward nll_loss2d_forward")
def _likelihood(x: Layout, target: Layout, weight: Layout | None, reduction: int, _: Any) -> list[Shape]:
    expect(target.shape == (x.shape[0], *x.shape[2:]) and (weight is None or weight.shape == x.shape[1:2]))
    return [() if reduction else target.shape, ()]


@_rule(
    """nll_loss_backward nll_loss2d_backward max_pool2d_with_indices_backward avg_pool2d_backward
    _adaptive_avg_pool2d_backward glu_backward reflection_pad1d_backward reflection_pad2d_backward
    replication_pad1d_backward replication_pad2d_backward log_sigmoid_backward"""
)
def _like_input(g: Layout, x: Layout, *_: Any) -> Shape:
    return x.shape


@_rule("slice_backward select_backward")
def _as_given(g: Layout, shape: Sequence[Number], *_: Any) -> Shape:
    return tuple(shape)


@_rule("upsample_nearest1d_backward upsample_nearest2d_backward upsample_bilinear2d_backward")
def _resized(g: Layout, size: Any, shape: Sequence[Number], *_: Any) -> Shape:
    return tuple(shape)


@_rule("embedding_dense_backward")
def _embedding(g: Layout, indices: Layout, rows: Number, *_: Any) -> Shape:
    return rows, g.shape[-1]


@_rule("native_layer_norm_backward")
def _layer_norm(g: Layout, x: Layout, shape: Sequence[Number], *others: Any) -> list[Shape]:
    return _wanted(others[-1], x.shape, tuple(shape), tuple(shape))


@_rule("native_batch_norm_backward native_group_norm_backward")
def _norm_by_channel(g: Layout, x: Layout, *others: Any) -> list[Shape]:
    return _wanted(others[-1], x.shape, x.shape[1:2], x.shape[1:2])


@_rule("_fused_rms_norm_backward")
def _rms_norm(g: Layout, x: Layout, shape: Sequence[Number], *others: Any) -> list[Shape]:
    return _wanted(others[-1], x.shape, tuple(shape))


@_rule("convolution_backward")
def _convolution(g: Layout, x: Layout, weight: Layout, *others: Any) -> list[Shape]:
    return _wanted(others[-1], x.shape, weight.shape, g.shape[1:2])


@_rule("cudnn_batch_norm_backward")
def _cudnn_batch_norm(x: Layout, *_: Any) -> list[Shape]:
    return [x.shape, x.shape[1:2], x.shape[1:2]]


@_rule(
    """_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward"""
)
def _attention(g: Layout, query: Layout, key: Layout, value: Layout, *_: Any, **__: Any) -> list[Shape]:
    return [query.shape, key.shape, value.shape]
