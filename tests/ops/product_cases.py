"""Cases for matmul, convolution and attention."""

import math
from functools import partial

import torch
import torch.nn.functional as TF
from case_table import WIDTHS, add, applied, of_sizes
from helpers import FLOATS

import dsgraph as dg
from dsgraph import _C
from dsgraph.nn import functional as F

# ---- Products ----

SIZES = [(m, k, n) for m, k, n in zip(WIDTHS, WIDTHS[::-1], WIDTHS[5:] + WIDTHS[:5], strict=True)]
SIZES += [
    (1, 300, 700),
    (2, 64, 2100),
    (3, 33, 19),
    (8, 130, 2500),
    (16, 384, 200),
    (49, 512, 100),
    (200, 70, 300),
    (1, 70, 4200),
    (900, 20, 37),
]
SIZES += [(0, 4, 5), (4, 0, 5), (20, 0, 40), (1, 1, 1), (60, 4000, 40), (35, 33001, 67), (3, 70000, 3)]
for m, k, n in SIZES:
    add("matmul", dg.matmul, torch.matmul, ((m, k), (k, n)), FLOATS, 8, of_sizes(torch.matmul))
    add("matmul", F.linear, TF.linear, ((m, k), (n, k)), FLOATS, 8, of_sizes(TF.linear))
for shapes in [((2, 3, 5, 9), (3, 9, 17)), ((4, 1, 40), (4, 40, 33)), ((3, 50, 20), (3, 20, 50))]:
    add("matmul", dg.matmul, torch.matmul, shapes, FLOATS, 8, of_sizes(torch.matmul))


def all_bytes(*shape):
    return lambda: torch.randint(-128, 128, shape, dtype=torch.int8)


def filled(value, *shape):
    return lambda: torch.full(shape, value, dtype=torch.int8)


def byte_product(a, b):
    return (a.double() @ b.double()).int()


for m, k, n in SIZES:
    add("matmul", applied("matmul"), byte_product, (all_bytes(m, k), all_bytes(k, n)), ("int8",))
    add(
        "matmul",
        lambda a, b: _C.widened_matmul(a, b.T),
        lambda a, b: byte_product(a, b.T),
        (all_bytes(m, k), all_bytes(n, k)),
        ("int8",),
    )
for left, right in [(-128, -128), (127, -128), (-128, 127)]:  # a sum of two such products overflows int16
    add(
        "matmul", applied("matmul"), byte_product, (filled(left, 9, 4100), filled(right, 4100, 40)), ("int8",)
    )


def add_with_cast_weight(op, ours, reference, shapes, position, scale=None):
    """The weight is stored in one dtype and cast to the other operand's. The cases take turns at dtypes."""
    pairs = [
        ("bfloat16", "float32"),
        ("bfloat16", "int8"),
        ("float32", "int8"),
        ("float16", "float32"),
        ("float32", "bfloat16"),
    ]
    name, stored = pairs[position % len(pairs)]

    def weight():
        return (
            all_bytes(*shapes[1])() if stored == "int8" else torch.randn(shapes[1]).to(getattr(torch, stored))
        )

    def with_cast(function):
        return lambda x, w: function(x, w.to(getattr(torch, name)).double())

    ulps, scale = (40, scale) if scale else (8, of_sizes(reference))
    add(
        op,
        lambda x, w: ours(x, w.to(x.dtype)),
        with_cast(reference),
        (shapes[0], weight),
        (name,),
        ulps,
        with_cast(scale),
    )


for position, (m, k, n) in enumerate(SIZES):
    add_with_cast_weight("matmul", F.linear, TF.linear, ((m, k), (n, k)), position)
    add_with_cast_weight("matmul", dg.matmul, torch.matmul, ((m, k), (k, n)), position + 1)

CONVOLUTIONS = [
    ((2, 3, 17, 40), (5, 3, 3, 3), {"padding": 1}),
    ((1, 3, 37, 90), (20, 3, 7, 7), {"padding": 3, "stride": 2}),
    ((1, 4, 9, 120), (8, 4, 2, 5), {"padding": (0, 4), "stride": (1, 3), "dilation": (3, 2)}),
    ((2, 70, 9, 9), (33, 70, 3, 3), {"stride": 2, "padding": 1}),
    ((1, 17, 20, 21), (33, 17, 1, 1), {}),
    ((1, 130, 3, 3), (200, 130, 1, 1), {}),
    ((2, 16, 8, 8), (24, 16, 1, 1), {"stride": 2}),
    ((2, 12, 15, 15), (18, 4, 1, 1), {"groups": 3}),
    ((2, 36, 7, 6), (10, 18, 3, 2), {"groups": 2, "padding": 2}),
    ((1, 3, 8, 8), (6, 1, 3, 3), {"groups": 3}),
    ((0, 3, 8, 8), (6, 3, 3, 3), {}),
    ((2, 37, 1, 1), (43, 37, 1, 1), {}),
    ((2, 2, 21, 230), (41, 2, 3, 4), {"padding": (3, 9), "stride": 2, "dilation": (2, 1)}),
    ((1, 38, 20, 23), (26, 19, 3, 3), {"groups": 2, "padding": 1}),
    ((1, 5, 1, 700), (16, 5, 1, 3), {"stride": (1, 4)}),
    ((1, 9, 40, 30), (17, 9, 1, 1), {}),
    ((1, 203, 7, 7), (203, 1, 5, 5), {"groups": 203, "padding": 2}),
    ((1, 70, 9, 20), (70, 1, 3, 4), {"groups": 70, "padding": 3, "dilation": 2}),
    ((1, 19, 9, 23), (19, 1, 7, 7), {"groups": 19, "padding": 3}),
    ((1, 19, 9, 31), (19, 1, 2, 3), {"groups": 19, "stride": 2}),
    ((1, 40, 14, 14), (200, 40, 1, 1), {}),
    ((1, 2001, 6, 8), (5, 2001, 3, 3), {"stride": 2}),  # deep enough to be made in layers
    *(((2, c, 9, 14), (c, 1, 3, 3), {"groups": c, "padding": 1}) for c in (3, 4, 9, 17, 40)),
    ((1, 24, 30, 31), (24, 1, 5, 5), {"groups": 24, "padding": 2, "stride": 2}),
    ((1, 16, 3, 4), (16, 1, 3, 2), {"groups": 16, "padding": 6, "dilation": 2}),
]
for position, (image, weight, options) in enumerate(CONVOLUTIONS):
    reference = partial(TF.conv2d, **options)
    add_with_cast_weight("conv2d", partial(F.conv2d, **options), reference, (image, weight), position)
    add("conv2d", partial(F.conv2d, **options), reference, (image, weight), FLOATS, 8, of_sizes(reference))

# These take Winograd's way, whose transforms mix a tile's 36 inputs with factors of up to 25.
for image, filters, padding in [
    ((1, 16, 8, 8), 16, 1),
    ((2, 19, 9, 14), 35, 1),
    ((1, 67, 11, 10), 17, 0),
    ((1, 32, 50, 47), 40, 2),
    ((1, 70, 30, 29), 3, 1),
    ((1, 130, 26, 28), 130, 1),
]:
    reference = partial(TF.conv2d, padding=padding)

    def scale(x, weight, reference=reference):
        return TF.max_pool2d(reference(x.abs(), weight.abs()).nan_to_num(), 7, 1, 3)

    add(
        "conv2d",
        partial(F.conv2d, padding=padding),
        reference,
        (image, (filters, image[1], 3, 3)),
        FLOATS,
        40,
        scale,
    )
    shapes = image, (filters, image[1], 3, 3)
    add_with_cast_weight("conv2d", partial(F.conv2d, padding=padding), reference, shapes, filters, scale)

for image, weight, groups, stride, padding, dilation, extra in [
    ((2, 5, 4, 7), (5, 3, 4, 4), 1, 2, 1, 1, 0),
    ((1, 33, 9, 10), (33, 41, 2, 2), 1, 2, 0, 1, 0),
    ((1, 6, 5, 6), (6, 17, 3, 2), 2, (3, 2), (2, 0), (1, 3), (2, 1)),
    ((1, 7, 1, 250), (7, 9, 1, 8), 1, (1, 4), (0, 2), 1, 0),
    ((2, 19, 3, 5), (19, 1, 3, 3), 19, 2, 1, 1, 1),
    ((1, 4, 3, 3), (4, 2, 1, 1), 4, 3, 0, 1, 0),
    ((1, 300, 2, 2), (300, 70, 4, 4), 1, 1, 1, 1, 0),
    ((0, 3, 4, 4), (3, 2, 3, 3), 1, 2, 0, 1, 0),
    ((101, 6, 3, 2), (6, 35, 3, 3), 2, 2, 1, 1, 1),
    ((7, 19, 2, 3), (19, 1, 3, 3), 19, 1, 1, 1, 0),
]:
    options = {"groups": groups, "stride": stride, "padding": padding, "dilation": dilation}
    reference = partial(TF.conv_transpose2d, output_padding=extra, **options)
    ours = applied("conv_transpose2d", size=extra, **options)
    add("conv_transpose2d", ours, reference, (image, weight), FLOATS, 8, of_sizes(reference))
    add_with_cast_weight("conv_transpose2d", ours, reference, (image, weight), image[1])


def attention(q, k, v, attn_mask=None, is_causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if attn_mask is not None:
        scores = scores + (
            torch.where(attn_mask, 0, -math.inf) if attn_mask.dtype is torch.bool else attn_mask
        )
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) @ v


def mask_with_a_blind_query(queries, keys):
    return lambda: (torch.rand(queries, keys) < 0.6) & (torch.arange(queries) > 0)[:, None]


for batch, heads, kv_heads, queries, keys, depth, width in [
    (1, 1, 1, 1, 1, 1, 1), (2, 4, 2, 17, 33, 8, 9), (1, 3, 3, 33, 7, 17, 16),
    (1, 2, 1, 70, 300, 32, 32), (1, 2, 2, 1, 129, 64, 5), (0, 2, 2, 3, 3, 4, 4), (1, 2, 2, 3, 0, 4, 4),
    (2, 4, 2, 3, 270, 19, 48), (1, 2, 1, 1, 0, 16, 16), (1, 1, 1, 200, 140, 6, 7),
]:  # fmt: skip
    shapes = ((batch, heads, queries, depth), (batch, kv_heads, keys, depth), (batch, kv_heads, keys, width))
    for extra, options in [
        ((), {}),
        ((), {"is_causal": True}),
        ((mask_with_a_blind_query(queries, keys),), {}),
        (((batch, 1, 1, keys),), {}),
    ]:
        add(
            "attention",
            partial(F.scaled_dot_product_attention, enable_gqa=True, **options),
            partial(attention, **options),
            shapes + extra,
            FLOATS,
            16,
            lambda q, k, v, *rest, options=options: attention(q, k, v.abs(), *rest, **options),
        )
