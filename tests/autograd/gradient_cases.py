"""Functions to differentiate, each written once for both libraries. `m` is a Library."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as TF
from op_cases import PUBLIC_UNARY

import dsgraph as dg
from dsgraph import _C
from dsgraph.nn import functional as F


class Library:
    def __init__(self, is_ours, device="cpu"):
        self.is_ours, self.device = is_ours, device
        self.F = F if is_ours else TF

    def __getattr__(self, name):
        return getattr(dg if self.is_ours else torch, name)

    def constant(self, values):
        return self.tensor(np.array(values), device=self.device)

    def private(self, op, reference, *operands, **attributes):
        return _C.apply(op, operands, **attributes) if self.is_ours else reference(*operands)


TORCH = Library(is_ours=False)


@dataclass(frozen=True)
class Case:
    function: Callable
    shapes: tuple
    low: float = -2
    """The inputs are uniform from here to 2."""

    def arrays(self):
        return [np.random.uniform(self.low, 2, shape) for shape in self.shapes]


CASES = {}


def add(name, function, *shapes, **options):
    """A name begins with that of the op whose rule it is for."""
    assert name not in CASES
    CASES[name] = Case(function, shapes, **options)


for op, reference in PUBLIC_UNARY.items():
    takes_any = reference(torch.tensor([-2.0, 0.0])).isfinite().all()
    add(op, lambda m, x, op=op: getattr(x, op)(), (2, 5), low=-2 if takes_any else 0.5)
for op in "add sub mul maximum minimum".split():
    add(op, lambda m, a, b, op=op: getattr(a, op)(b), (2, 1, 3), (4, 1))
for op in "div remainder pow".split():
    add(op, lambda m, a, b, op=op: getattr(a, op)(b), (2, 3), (3,), low=0.5)
for op in ("log1p", "expm1"):
    add(op, lambda m, x, op=op: m.private(op, getattr(torch, op), x), (12,), low=-0.5)
add(
    "prelu",
    lambda m, x, slope: m.private("prelu", lambda a, b: torch.where(a > 0, a, a * b), x, slope),
    (4, 3),
    (3,),
)
add("log_softmax", lambda m, x: m.private("log_softmax", lambda y: y.log_softmax(0), x, axis=0), (4, 3))
for op in ("hardsigmoid", "hardswish"):
    add(op, lambda m, x, op=op: m.private(op, getattr(TF, op), 3 * x), (12,))
for op, mode in (("floor_divide", "floor"), ("trunc_divide", "trunc")):
    add(op, lambda m, a, b, mode=mode: a.div(b, rounding_mode=mode), (3,), (2, 3), low=0.5)
add("cast", lambda m, x: x.clone(), (3, 2))
add("square", lambda m, x: x**2, (5,))
add("cube", lambda m, x: x**3, (5,))
add("pow-number", lambda m, x: x**1.5 + 2**x + x**0, (5,), low=0.5)
add("silu", lambda m, x: m.F.silu(x), (7,))
add("gelu", lambda m, x: m.F.gelu(x), (7,))
add("gelu_tanh", lambda m, x: m.F.gelu(x, approximate="tanh"), (7,))
add(
    "gate",
    lambda m, a, b: m.private("gate", lambda a, b: torch.where(a <= 0, 0, b), a.detach(), b) + a,
    (6,),
    (6,),
)
add("clamp", lambda m, x: x.clamp(-1, 1) + x.clamp(min=0) * x.clamp(max=0.5), (9,))
add("clamp-tensors", lambda m, x, low: x.clamp(low, low + 1), (9,), (9,))
add("where", lambda m, a, b: m.where(a > b, a * a, b), (2, 4), (4,))
add("add-alpha", lambda m, a, b: a.add(b, alpha=3), (3,), ())
add("mul-empty", lambda m, a, b: a * b, (0, 3), (1, 3))

for op in "sum mean amax amin".split():
    add(op, lambda m, x, op=op: getattr(x, op)((0, 2)), (2, 3, 4))
    add(f"{op}-kept", lambda m, x, op=op: getattr(x.permute(2, 0, 1), op)(1, keepdim=True), (2, 3, 2))
add("sum-0d", lambda m, x: x.sum() + x.softmax(0) * x.cumsum(0), ())
add("cumsum", lambda m, x: x.cumsum(1), (2, 4, 2))
add("softmax", lambda m, x: x.softmax(0), (4, 3))

for shapes in [
    ((2, 3), (3, 4)),
    ((3,), (3,)),
    ((3,), (2, 3, 2)),
    ((2, 2, 3), (3,)),
    ((2, 1, 2, 3), (3, 3, 2)),
    ((2, 3), (2, 3, 1)),
    ((2, 0), (0, 3)),
]:
    add("matmul-" + "x".join("".join(map(str, shape)) for shape in shapes), lambda m, a, b: a @ b, *shapes)
add("matmul-linear", lambda m, *operands: m.F.linear(*operands), (2, 2, 3), (4, 3), (4,))

add("view-reshape", lambda m, x: x.permute(1, 2, 0).reshape(4, 6).T.flatten(), (2, 3, 4))
add("view-index", lambda m, x: x[1, None, ::2, 1:] * x[0, :2, :3].unsqueeze(0).squeeze(), (2, 3, 4))
add("view-expand", lambda m, x: x.expand(2, 3, 4)[:, 1:].transpose(0, 2), (3, 1))
add("view-split", lambda m, x: math.prod(x.split(2, 1)[::2]), (2, 6))
add("view-empty", lambda m, x: x[2:2].sum() + x, (3,))
add("cat", lambda m, a, b, c: m.cat([a, b, a, c, b], 1), (2, 1), (2, 3), (2, 0))
add("cat-stack", lambda m, a, b: m.stack([a, b], -1), (2, 3), (2, 3))


def updated(m, x, y):
    z = x * 2
    column = z[:, 1]
    z[1:, ::2] = y
    z.T[1].mul_(x[:, 0])
    return z * column[:, None]


add("update", updated, (3, 4), (2,))

add("gather", lambda m, x: x[m.constant([[2, -1], [0, 2]])], (3, 2))
add("gather-two", lambda m, x: x[:, m.constant([1, 1, 0]), m.constant([2, 2, -1])], (2, 2, 3))
add(
    "gather-part",
    lambda m, x: m.private("gather", lambda x, i: x.gather(1, i), x, m.constant([[2, 2]]), axis=1),
    (2, 3),
)
add("gather-embedding", lambda m, w: m.F.embedding(m.constant([[1, 3], [3, 0]]), w), (4, 3))
add(
    "put",
    lambda m, x, v: m.private(
        "put", lambda x, i, v: x.scatter(1, i, v), x, m.constant([[2, 0], [1, 2]]), v, axis=1
    ),
    (2, 3),
    (2, 2),
)
add(
    "scatter_add",
    lambda m, x: m.private(
        "scatter_add",
        lambda x, i: x.new_zeros(3).index_add(0, i[:3] % 3, x[:3]),
        x,
        m.constant([2, -1, 0, 7, -9]),
        size=3,
        wrap=True,
    ),
    (5,),
)
for mode in ("constant", "reflect", "replicate", "circular"):
    add(f"gather-pad-{mode}", lambda m, x, mode=mode: m.F.pad(x, (1, 2, 0, 1), mode), (1, 2, 3, 3))

add("layer_norm", lambda m, x, w, b: m.F.layer_norm(x, (2, 3), w, b), (2, 2, 3), (2, 3), (2, 3))
add(
    "rms_norm",
    lambda m, x: m.private("rms_norm", lambda x: TF.rms_norm(x, (2, 3), eps=0.1), x, axis=1, eps=0.1),
    (2, 2, 3),
)
add("group_norm", lambda m, x, w, b: m.F.group_norm(x, 2, w, b), (2, 4, 2, 2), (4,), (4,))
add("mean-batch_norm", lambda m, x, w, b: m.F.batch_norm(x, None, None, w, b, True), (3, 2, 2, 2), (2,), (2,))

for name, options, shapes in [
    ("same", {"padding": 1}, ((2, 2, 4, 3), (3, 2, 3, 3), (3,))),
    ("pointwise", {}, ((1, 3, 2, 2), (2, 3, 1, 1))),
    ("strided", {"stride": (2, 3), "padding": (1, 0)}, ((2, 2, 5, 6), (2, 2, 3, 2))),
    ("dilated", {"dilation": (2, 1), "groups": 2}, ((1, 4, 6, 3), (4, 2, 2, 2))),
    ("depthwise", {"stride": 2, "groups": 3, "dilation": 2, "padding": 2}, ((1, 3, 4, 5), (3, 1, 3, 3))),
    ("overpadded", {"padding": 2}, ((1, 1, 2, 2), (2, 1, 2, 1))),
    ("many-taps", {"padding": 4}, ((1, 1, 3, 2), (1, 1, 9, 8))),
    ("unbatched", {}, ((2, 3, 3), (1, 2, 2, 2))),
]:
    add(f"conv2d-{name}", lambda m, *operands, options=options: m.F.conv2d(*operands, **options), *shapes)

SPREADING = {"stride": (2, 3), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
add(
    "conv_transpose2d",
    lambda m, *operands: m.private(
        "conv_transpose2d",
        lambda *xs: TF.conv_transpose2d(*xs, output_padding=1, **SPREADING),
        *operands,
        size=1,
        **SPREADING,
    ),
    (2, 4, 3, 2),
    (4, 1, 3, 2),
)

IMAGE = (2, 2, 5, 4)
add("max_pool2d", lambda m, x: m.F.max_pool2d(x, 2), IMAGE)
add("max_pool2d-overlapping", lambda m, x: m.F.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True), IMAGE)
add("avg_pool2d", lambda m, x: m.F.avg_pool2d(x, 2), IMAGE)
for counts in (True, False):
    add(
        f"avg_pool2d-padded-{counts}",
        lambda m, x, counts=counts: m.F.avg_pool2d(x, 3, 2, 1, True, counts),
        IMAGE,
    )
for mode in ("nearest", "bilinear"):
    add(mode, lambda m, x, mode=mode: m.F.interpolate(x, size=(7, 3), mode=mode), IMAGE)
    add(
        f"{mode}-scaled",
        lambda m, x, mode=mode: m.F.interpolate(x, scale_factor=(0.7, 1.6), mode=mode),
        IMAGE,
    )
add(
    "bilinear-corners",
    lambda m, x: m.F.interpolate(x, size=(1, 9), mode="bilinear", align_corners=True),
    IMAGE,
)


def attention(**options):
    return lambda m, *operands: m.F.scaled_dot_product_attention(*operands, **options)


def attention_with_a_blind_query(m, *operands):
    return attention()(m, *operands, m.constant([[True, False, True], [False, False, False]]))


QKV = (1, 2, 2, 3), (1, 2, 3, 3), (1, 2, 3, 2)
add("attention-mask", attention(scale=0.7), *QKV, (2, 3))
add("attention-causal", attention(is_causal=True), *QKV)
add("attention-blind", attention_with_a_blind_query, *QKV)
add("attention-grouped", attention(enable_gqa=True), (1, 4, 2, 3), *QKV[1:])
