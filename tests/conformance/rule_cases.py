"""Random arguments for each lowering rule. A case is the op's arguments, with Operands for its tensors."""

import math
import random
from dataclasses import dataclass

import torch
from op_cases import PUBLIC_UNARY

from dsgraph._torch import library

DTYPES = [dtype for dtype in library.DTYPES if dtype not in library.OPAQUE]
FLOATS = [dtype for dtype in DTYPES if dtype.is_floating_point]
NUMBERS = [
    *(
        True,
        False,
        0,
        1,
        -1,
        2,
        3,
        -7,
        255,
        300,
        2049,
        70000,
        2**24 + 1,
        2**31,
        2**53 + 1,
        2**63 - 1,
        -(2**63),
    ),
    *(0.0, -0.0, 0.1, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 2.5, 3.0, 1e-9, 1e6, 1e-50, 1e50),
    *(math.inf, -math.inf, math.nan),
]
NOT_FINITE = [math.nan, math.inf, -math.inf]
SHAPES = [(), (), (0,), (1,), (37,), (3, 0), (5, 7), (4, 1, 9), (2, 3, 4, 5)]


def _extremes(dtype):
    if dtype is torch.bool:
        return [False, True]
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        ordinary = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 100.0, -100.0, 2049.0, 60000.0]
        return [*NOT_FINITE, *ordinary, info.max, info.min, info.tiny]
    info = torch.iinfo(dtype)
    large = [1, -1, 2, 255, 2049, 2**24 + 1, 2**31, 2**53 + 1, -(2**53) - 1, info.max - 1, info.max, info.min]
    return [value for value in large if info.min <= value <= info.max]


@dataclass
class Operand:
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str
    between: tuple[int, int] | None = None
    """The only valid values, for an index or a variance."""
    has_lowest: bool = True
    """Whether the lowest integer is among its extremes."""

    def _values(self, kind, shape):
        count = math.prod(shape)
        if self.dtype.is_floating_point:
            values = torch.randn(count, dtype=torch.float64).to(self.dtype) * 2
            values = values.abs() + self.between[0] if self.between else values
        elif self.between:
            return torch.randint(*self.between, (count,)).to(self.dtype)
        else:  # zeros only among the extremes, so that most divisions work
            values = torch.randint(-9, 9, (count,))
            values = (values > 0 if self.dtype is torch.bool else values + (values >= 0)).to(self.dtype)
        pool = _extremes(self.dtype)[: None if self.has_lowest else -1] + [0] * random.randrange(2)
        pool = torch.tensor(pool, dtype=self.dtype)
        if kind == "extreme" or (kind == "spoilt" and not self.dtype.is_floating_point):
            return pool[torch.randint(len(pool), (count,))]
        if kind == "spoilt" and count:
            values[random.randrange(count)] = random.choice(NOT_FINITE)
        return values

    def tensor(self, kind):
        """`kind` is "plain", "extreme" (throughout) or "spoilt" (one NaN or infinity; large integers)."""
        shape, rank = self.shape, len(self.shape)
        if self.layout == "expanded" and rank and shape[0]:
            return self._values(kind, shape[1:]).view(shape[1:]).expand(shape)
        values = self._values(kind, shape).view(shape)
        if self.layout == "gaps":
            return values.new_zeros(*shape, 3)[..., 1].copy_(values)
        if self.layout == "permuted" and rank > 1:  # channels-last, for an image
            return values.movedim(1 if rank > 2 else 0, -1).contiguous().movedim(-1, 1 if rank > 2 else 0)
        return values


def one_of(*values):
    return random.choice(values)


def tensor(shape=None, dtype=None, between=None):
    layout = one_of("dense", "dense", "permuted", "permuted", "gaps", "expanded")
    return Operand(
        one_of(*SHAPES) if shape is None else tuple(shape), dtype or one_of(*DTYPES), layout, between
    )


def real(shape=None):
    return tensor(shape, one_of(torch.float32, *FLOATS))


def like(x, *shape, between=None):
    return tensor(shape, x.dtype, between)


def beside(x, dtype=None):
    """Broadcasts to `x`, and often has another dtype."""
    shape = one_of(x.shape, x.shape, x.shape[1:], (), [one_of(1, size) for size in x.shape])
    return tensor(shape, dtype or one_of(x.dtype, None))


def operands(*, numbers=False):
    """Either may be the smaller. Python's operators hand `numbers` to the overloads for tensors."""
    x = tensor()
    return one_of((x, beside(x)), (x, beside(x)), (beside(x), x), *[(x, number())] * (2 * numbers))


def number():
    return one_of(*NUMBERS)


def axis(x):
    rank = max(len(x.shape), 1)
    return random.randrange(-rank, rank)


def axes(x):
    return random.sample(range(len(x.shape)), random.randint(0, len(x.shape))) or one_of([], [-1])


def flag():
    return one_of(False, True)


def maybe(value):
    return one_of(value, value, None)


def image(channels=None):
    return real([one_of(0, 1, 1, 2, 2, 2), channels or one_of(1, 3, 20), one_of(1, 6, 9), one_of(1, 8, 11)])


def pair(*values):
    return [one_of(*values), one_of(*values)]


def call(*args, **kwargs):
    return args, kwargs


CASES = {}
"""For each rule, a function that draws a case."""
SUMMING = set()
"""Rules whose results depend on the order of a sum, which extreme floats would overflow or cancel."""


def case(names, draw=None, *, sums=False):
    def register(function):
        for name in names.split():
            name = name if "." in name else f"{name}.default"
            CASES[name] = function
            SUMMING.update([name] * sums)
        return function

    return register(draw) if draw else register


def overloads(names, overload):
    return " ".join(f"{name}.{overload}" for name in names.split())


# Elementwise

case(" ".join(PUBLIC_UNARY) + " logical_not bitwise_not isnan max min any all", lambda: call(tensor()))
case("silu hardsigmoid hardswish mish log_sigmoid_forward", lambda: call(real()))
case("log1p expm1", lambda: call(one_of(real(), tensor())))
case("elu", lambda: call(real(), *(one_of(1, 1, 0.3, 1.67, 2, -1) for _ in range(3))))
case("celu hardshrink softshrink", lambda: call(real(), one_of(1.0, 0.5, 0.1, 2, 0, -1)))
case("softplus", lambda: call(real(), one_of(1, 1, 0.5, 3, -2), one_of(20, 20, 1, 0)))
case("threshold", lambda: call(one_of(real(), tensor()), number(), number()))
case("_prelu_kernel", lambda: call(x := real(), beside(x, x.dtype)))
case("gelu", lambda: call(real(), approximate=one_of("none", "tanh")))
case("addcmul addcdiv", lambda: call(x := real(), beside(x), beside(x, x.dtype), value=_factor()), sums=True)
case("leaky_relu", lambda: call(real(), number()))
case("hardtanh", lambda: call(one_of(real(), tensor()), one_of(-1, number()), one_of(6, number())))

_BINARY = "mul div remainder floor_divide eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor pow"
case(overloads(_BINARY, "Tensor"), lambda: call(*operands()))
case(
    """logical_and logical_or logical_xor maximum minimum floor_divide pow.Tensor_Tensor clamp_min.Tensor
    clamp_max.Tensor copy""",
    lambda: call(*operands()),
)
case(
    f"{overloads(_BINARY, 'Scalar')} pow.Tensor_Scalar clamp_min clamp_max", lambda: call(tensor(), number())
)
case("pow.Scalar", lambda: one_of(call(number(), tensor()), call(tensor(), number())))
case("mul.Tensor div.Tensor floor_divide", lambda: call(*operands(numbers=True)))
case(
    "add.Tensor sub.Tensor rsub.Tensor",
    lambda: call(*operands(numbers=True), alpha=one_of(1, 1, 2, number())),
)
case("add.Scalar sub.Scalar rsub.Scalar", lambda: call(tensor(), number(), one_of(1, 1, 2, number())))


def _quotient(divisor):
    x, mode = tensor(), one_of(None, "floor", "trunc")
    x.has_lowest = mode != "trunc"  # torch itself dies of SIGFPE when it divides that by -1
    return call(x, divisor(x), rounding_mode=mode)


case("div.Tensor_mode", lambda: _quotient(lambda x: one_of(beside(x), number())))
case("div.Scalar_mode", lambda: _quotient(lambda _: number()))
case("clamp", lambda: call(tensor(), maybe(number()), maybe(number())))
case("clamp.Tensor", lambda: call(x := tensor(), maybe(beside(x)), maybe(beside(x))))
case("where.self", lambda: call(x := tensor(dtype=torch.bool), beside(x, one_of(*DTYPES)), tensor(x.shape)))
case("masked_fill.Scalar", lambda: call(x := tensor(), beside(x, torch.bool), number()))
case("masked_fill.Tensor", lambda: call(x := tensor(), beside(x, torch.bool), tensor(())))
case("fill.Tensor", lambda: call(tensor(), tensor(())))
_FORMATS = (torch.preserve_format, torch.contiguous_format, torch.channels_last)
case("clone", lambda: call(tensor(), memory_format=one_of(*_FORMATS)))
case("_to_copy", lambda: call(tensor(), dtype=one_of(*DTYPES), memory_format=one_of(None, *_FORMATS)))

# Structure


def _accumulator():
    return one_of(None, None, one_of(*DTYPES))


case("amax amin", lambda: call(x := tensor(), axes(x), flag()))
case("argmax argmin", lambda: call(x := tensor(), maybe(axis(x)), flag()))
case("max.dim min.dim", lambda: call(x := tensor(), axis(x), flag()))
case("logsumexp", lambda: call(x := one_of(real(), tensor()), axes(x), flag()), sums=True)
case(
    overloads("var std var_mean std_mean", "correction"),
    lambda: call(x := real(), maybe(axes(x)), correction=one_of(None, 0, 1, 2.5), keepdim=flag()),
    sums=True,
)
case("any.dim all.dim", lambda: call(x := tensor(), axis(x), flag()))


def _addends():
    """As floats, int64's extremes cancel, and the order of the sum then decides its result."""
    return tensor(dtype=one_of(*(dtype for dtype in DTYPES if dtype is not torch.int64)))


case("sum", lambda: call(tensor(), dtype=_accumulator()), sums=True)
case("mean", lambda: call(_addends(), dtype=_accumulator()), sums=True)
case(
    "sum.dim_IntList mean.dim",
    lambda: call(x := _addends(), maybe(axes(x)), flag(), dtype=_accumulator()),
    sums=True,
)
case("cumsum", lambda: call(x := tensor(), axis(x), dtype=_accumulator()), sums=True)
case("linalg_vector_norm", lambda: call(x := real(), one_of(2, 2.0, 1), maybe(axes(x)), flag()), sums=True)
case("stack", lambda: call([x := tensor(), tensor(x.shape), like(x, *x.shape)][: one_of(1, 2, 3)], axis(x)))
case("cat", lambda: call([x := tensor(), one_of(tensor(x.shape), tensor((0,))), like(x, *x.shape)], axis(x)))
case("repeat", lambda: call(x := tensor(), [one_of(0, 1, 1, 2, 3) for _ in range(len(x.shape) + flag())]))


def _edge_pad(sides):
    x = one_of(real, tensor)([*[2] * flag(), 3, *(one_of(1, 4, 7) for _ in range(sides))])
    return call(x, [one_of(-1, 0, 0, 1, 1, 3) for _ in range(2 * sides)])


for _sides in (1, 2, 3):
    case(f"reflection_pad{_sides}d replication_pad{_sides}d", lambda sides=_sides: _edge_pad(sides))


@case("constant_pad_nd")
def _pad():
    x = tensor()
    amounts = [one_of(-1, 0, 0, 1, 2) for _ in range(2 * random.randint(0, len(x.shape)))]
    return call(x, amounts, one_of(0, number()))


def _indices(shape, size, *, wraps=False):
    """Now and then some are out of range."""
    low, high = (-size if wraps else 0) - (random.random() < 0.1), max(size, 1) + (random.random() < 0.1)
    return tensor(shape, one_of(torch.int64, torch.int64, torch.int32), (low, high))


case("embedding", lambda: call(tensor((5, one_of(0, 1, 19))), _indices(None, 5)))


@case("index_select")
def _index_select():
    dim = axis(x := tensor())
    return call(x, dim, _indices(one_of((), (0,), (1,), (4,)), (x.shape or (1,))[dim]))


@case("gather")
def _gather():
    dim = axis(x := tensor())
    return call(x, dim, _indices([one_of(size, size // 2, 1) for size in x.shape], (x.shape or (1,))[dim]))


def _slices(*, wraps):
    """A tensor, an axis, and indices and slices along it."""
    dim = axis(x := tensor())
    count = one_of(0, 1, 1, 3)
    shape = [count if i == dim % max(1, len(x.shape)) else size for i, size in enumerate(x.shape)]
    slices = like(x, *shape)
    return x, dim, _indices((count,), (x.shape or (1,))[dim], wraps=wraps), slices


case("index_copy", lambda: call(*_slices(wraps=False)))


def _few_slices(*, wraps):
    """As `_slices`, where they are a small part of the tensor."""
    x, count = tensor(one_of((40,), (40, 3), (2, 40, 5))), one_of(1, 3)
    dim = x.shape.index(40)
    slices = like(x, *x.shape[:dim], count, *x.shape[dim + 1 :])
    return x, dim, _indices((count,), one_of(2, 40), wraps=wraps), slices


case("index_add", lambda: call(*_few_slices(wraps=False), alpha=one_of(1, 1, 1, 2)), sums=True)
case("index_fill.int_Scalar", lambda: call(*_few_slices(wraps=True)[:3], one_of(0, 1, number())))


def _scattered(*, repeats):
    """Torch does not say which of two values for one element stays."""
    x, dim, _, slices = _few_slices(wraps=False)
    shape = [size if repeats or i != dim else 1 for i, size in enumerate(slices.shape)]
    return x, dim, _indices(shape, one_of(2, 40)), slices


case("scatter.src", lambda: call(*_scattered(repeats=False)))
case("scatter.value", lambda: call(*_scattered(repeats=True)[:3], one_of(0, 1, number())))
case("scatter_add", lambda: call(*_scattered(repeats=True)), sums=True)


def _put_at_several_indices():
    x, accumulates = tensor((7, 6, 9, 3)), flag()
    shape = one_of((), (1,), (1, 1), *[(3,), (2, 1)] * accumulates)
    indices = [_indices(shape, size, wraps=True) for size in x.shape[: random.randint(2, 4)]]
    indices = [*map(maybe, indices[:-1]), indices[-1]]
    picked = torch.empty(x.shape)[
        tuple(slice(None) if i is None else torch.zeros(shape).long() for i in indices)
    ]
    return call(x, indices, like(x, *one_of(picked.shape, picked.shape[1:], ())), accumulates)


@case("index_put", sums=True)
def _index_put():
    if flag():
        return _put_at_several_indices()
    x, dim, index, slices = _slices(wraps=True)
    indices = [*[None] * (dim % max(1, len(x.shape))), one_of(index, index, tensor(index.shape, torch.bool))]
    values = one_of(slices, slices, like(x), like(x, *slices.shape[1:]), like(x, 1, *slices.shape))
    return call(x, indices, values, one_of(False, False, False, True))


@case("index.Tensor")
def _index():
    x = tensor(one_of((5,), (3, 0), (5, 7), (4, 1, 9), (2, 3, 4, 5)))
    sizes = x.shape[: random.randint(1, len(x.shape))]
    indices = [_indices(one_of((), (1,), (3,), (2, 1), (0, 1)), size, wraps=True) for size in sizes]
    return call(x, [*map(maybe, indices[:-1]), indices[-1]])


# Layers


def _factors(name):
    batch, rows, depth, columns = (one_of(0, 1, 1, 3, 3, 7, 7, 20, 20) for _ in range(4))
    left, right, result = {
        "mm": ((rows, depth), (depth, columns), (rows, columns)),
        "bmm": ((batch, rows, depth), (batch, depth, columns), (batch, rows, columns)),
        "mv": ((rows, depth), (depth,), (rows,)),
        "dot": ((depth,), (depth,), ()),
    }[name]
    a = one_of(real(left), real(left), tensor(left))
    return beside(tensor(result), a.dtype), a, like(a, *right)


def _factor():
    return one_of(1, 1, 0, -1, 0.3, 2)


for _name in ("mm", "bmm", "mv", "dot"):
    case(_name, lambda name=_name: call(*_factors(name)[1:]), sums=True)
for _name, _product in {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}.items():
    case(_name, lambda name=_product: call(*_factors(name), beta=_factor(), alpha=_factor()), sums=True)


@case("_int_mm")
def _byte_product():
    rows, depth, columns = (one_of(0, 1, 2, 3, 7, 20, 37) for _ in range(3))
    return call(
        tensor((rows, depth), one_of(torch.int8, torch.int8, torch.uint8)),
        tensor((depth, columns), torch.int8),
    )


@case("convolution", sums=True)
def _convolution():
    channels, filters, groups = one_of((3, 5, 1), (4, 6, 2), (3, 3, 3), (20, 20, 20), (16, 16, 1))
    x, sides, transposed = image(channels), one_of(1, 2, 2, 3), one_of(False, False, True)
    x = like(x, *x.shape[:2], *[one_of(2, 5), *x.shape[2:]][-sides:])

    def each(*values):
        return [one_of(*values) for _ in range(sides)]

    kernel = one_of([3] * sides, each(1, 2, 3), [3, 1, 1][:sides])
    steps = [one_of(each(1), each(1, 2, 3)), one_of(each(0), each(0, 1, 2)), one_of(each(1), each(1, 2))]
    weight = like(
        x, *((channels, filters // groups) if transposed else (filters, channels // groups)), *kernel
    )
    steps[1] = [0] * sides if transposed and min(x.shape[2:]) < 5 else steps[1]  # the result would be empty
    extra = [random.randrange(stride) * transposed for stride in steps[0]]
    return call(x, weight, maybe(like(x, filters)), *steps, transposed, extra, groups)


def _parameters(x, *shape):
    """A weight and a bias. Those of a half-precision input may be float32."""
    dtype = one_of(x.dtype, torch.float32) if x.dtype.itemsize == 2 else x.dtype
    return dtype, maybe(tensor(shape, dtype)), maybe(tensor(shape, dtype))


def _batch_norm(*training):
    x = one_of(image(), real((4, 3)), real((2, 3, 5)))
    dtype, *affine = _parameters(x, x.shape[1])
    statistics = tensor(x.shape[1:2], dtype), tensor(x.shape[1:2], dtype, (1, 9))
    for statistic in statistics if any(training) else ():
        # Torch's threads would race to update an expanded one, so that eager disagrees with itself.
        statistic.layout = one_of("dense", "gaps")
    statistics = one_of(statistics, (None, None), (None, None)) if any(training) else statistics
    return call(x, *affine, *statistics, *training, 0.1, one_of(1e-5, 0.5))


case("native_batch_norm", lambda: _batch_norm(flag()), sums=True)
case("_batch_norm_no_update _native_batch_norm_legit_no_training", _batch_norm, sums=True)


@case("native_layer_norm", sums=True)
def _layer_norm():
    x = real(one_of((0, 4), (3, 0), (1,), (37,), (5, 7), (2, 3, 4, 5)))
    shape = x.shape[random.randrange(len(x.shape)) :]
    return call(x, list(shape), *_parameters(x, *shape)[1:], one_of(1e-5, 0.5))


@case("glu")
def _glu():
    x = real(one_of((0, 4), (2,), (38,), (6, 14), (2, 4, 6, 8)))
    return call(x, axis(x))


@case("native_group_norm", sums=True)
def _group_norm():
    x = image(one_of(4, 20))
    x.layout = one_of("dense", "permuted")  # it takes no others
    sizes = *x.shape[:2], math.prod(x.shape[2:])
    return call(x, *_parameters(x, x.shape[1])[1:], *sizes, one_of(1, 2), one_of(1e-5, 0.5))


@case("_weight_norm_interface", sums=True)
def _weight_norm():
    x = real(one_of((5, 7), (4, 1, 9), (2, 3, 4, 5)))
    x.layout, dim = "dense", one_of(0, len(x.shape) - 1)  # torch sends it no others
    length = like(x, *(size if i == dim else 1 for i, size in enumerate(x.shape)))
    length.layout = "dense"
    return call(x, length, dim)


@case("roll")
def _roll():
    x = tensor()
    dims = [axis(x) for _ in range(one_of(0, 1, 2, 2))]
    return call(x, [random.randint(-12, 12) for _ in dims or [0]], dims)


case("_log_softmax", lambda: call(x := real(), axis(x), False), sums=True)
case("_softmax", lambda: call(x := real(), axis(x), False))
case("_safe_softmax", lambda: call(x := real(), axis(x), one_of(None, None, *FLOATS)))


def _window():
    x = image()
    x = one_of(x, x, like(x, *x.shape[1:]), tensor(x.shape))
    return x, pair(1, 2, 3), one_of([], pair(1, 2, 3)), pair(0, 0, 1)


case("max_pool2d_with_indices", lambda: call(*_window(), pair(1, 1, 2), flag()))
case("avg_pool2d", lambda: call(*_window(), flag(), flag(), one_of(None, None, 3)), sums=True)
case("_adaptive_avg_pool2d", lambda: call(_window()[0], [one_of(0, 1, 3), one_of(1, 1, 2)]), sums=True)


def _resized(*options):
    x, scales = one_of(x := image(), x, tensor(x.shape)), pair(0.5, 1.0, 1.05, 1.7, 2.0, 3.0)
    size = [max(1, int(side * scale)) for side, scale in zip(x.shape[2:], scales, strict=True)]
    return call(x, size, *options, *one_of(scales, [None, None]))


def _volume():
    return real([one_of(0, 1, 2, 2), one_of(1, 3, 20), one_of(1, 4), one_of(1, 6), one_of(2, 7)])


def _nearest(x):
    scales = [one_of(0.5, 1.0, 1.7, 2.0, 2.0, 3.0) for _ in x.shape[2:]]
    size = [max(1, int(side * scale)) for side, scale in zip(x.shape[2:], scales, strict=True)]
    return call(x, size, *one_of(scales, [None] * len(size)))


def _triple(*values):
    return [one_of(*values) for _ in range(3)]


case(
    "max_pool3d_with_indices",
    lambda: call(
        _volume(), _triple(1, 2, 3), one_of([], _triple(1, 2)), _triple(0, 0, 1), _triple(1, 1, 2), flag()
    ),
)
case("upsample_nearest1d", lambda: _nearest(real((2, 3, one_of(1, 5, 12)))))
case("upsample_nearest3d", lambda: _nearest(_volume()))
case("pixel_shuffle", lambda: call(tensor([*[2] * one_of(0, 1, 2), 36, one_of(1, 3), 5]), one_of(1, 2, 3)))
case("upsample_nearest2d", _resized)
case("upsample_bilinear2d", lambda: _resized(flag()), sums=True)


@case("_scaled_dot_product_flash_attention_for_cpu", sums=True)
def _attention():
    queries, keys, width, heads = one_of(1, 5, 20), one_of(1, 7, 40), one_of(1, 8, 20), one_of(1, 2)
    query = real((2, 2, queries, width))
    operands = [query, like(query, 2, heads, keys, width), like(query, 2, heads, keys, width)]
    for operand in operands:
        operand.layout = one_of("dense", "expanded")  # torch sends it only rows that are contiguous
    mask = one_of(None, like(query, queries, keys), like(query, 2, 1, 1, keys))
    return call(*operands, 0.0, mask is None and flag(), attn_mask=mask, scale=one_of(None, 0.1))
