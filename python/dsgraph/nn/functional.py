"""The layers' functions, with the names and arguments of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from dsgraph import _C
from dsgraph._base import winograd
from dsgraph._C import Tensor, as_tensor
from dsgraph._indexing import select

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "embedding",
    "gelu",
    "group_norm",
    "interpolate",
    "layer_norm",
    "linear",
    "max_pool2d",
    "pad",
    "relu",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
]

Pair: TypeAlias = int | Sequence[int]

softmax = _C.softmax

_HALVES = (_C.float16, _C.bfloat16)


def _pair(value: Any) -> tuple[Any, Any]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"expected one or two values, got {value!r}")
    return values[0], values[-1]


def _widened(x: Tensor) -> Tensor:
    """Half types as float32, so that a function of several ops rounds once."""
    x = as_tensor(x)
    return x.to(_C.float32) if x.dtype in _HALVES else x


def _normalised(op: str, x: Tensor, **attributes: Any) -> Tensor:
    """As `_widened`, with no pass over the input just to convert it."""
    x = as_tensor(x)
    return _C.apply(op, (x,), widens=x.dtype in _HALVES, **attributes)


def _lined_up(op: str, values: Tensor, shape: tuple[int, ...], trailing: int = 0) -> Tensor:
    """Weights that must have `shape`, with room for `trailing` dimensions behind them."""
    values = as_tensor(values)
    if values.shape != shape:
        raise ValueError(f"{op}: expected a weight, bias or statistic of shape {shape}, got {values.shape}")
    return values.reshape(*shape, *[1] * trailing) if trailing else values


def _affine(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...], trailing: int
) -> Tensor:
    if weight is not None:
        x = x * _lined_up(op, weight, shape, trailing)
    return x if bias is None else x + _lined_up(op, bias, shape, trailing)


def _on_images(op: str, input: Tensor, *others: Tensor, **attributes: Any) -> Tensor:
    """Applies an op to a batch, or to a single [C, H, W] image."""
    input = as_tensor(input)
    if input.ndim == 3:
        return _C.apply(op, (input.unsqueeze(0), *others), **attributes).squeeze(0)
    return _C.apply(op, (input, *others), **attributes)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else _C.relu(input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    result = _C.apply("silu", (input,))
    return input.copy_(result) if inplace else result


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return _C.apply("gelu" if approximate == "none" else "gelu_tanh", (input,))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = as_tensor(weight)
    if bias is None:
        return _C.matmul(input, weight.T)
    return (_C.widened_matmul(input, weight.T) + bias).to(weight.dtype)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Rows of `weight`. As in torch, `padding_idx` only keeps gradients from its row."""
    if weight.ndim != 2:
        raise ValueError(f"embedding: the weight must have 2 dimensions, got shape {weight.shape}")
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {rows} rows")
    frozen = 0 if padding_idx is None else padding_idx % rows + 1
    return select(as_tensor(weight), 0, as_tensor(input), frozen=frozen)


def _conv_padding(
    padding: Pair | str, kernel: Sequence[int], stride: Pair, dilation: Pair
) -> tuple[int, ...]:
    """Gives the padding as `pad` takes it: left, right, top, bottom."""
    if not isinstance(padding, str) or padding == "valid":
        rows, columns = _pair(0 if padding == "valid" else padding)
        return columns, columns, rows, rows
    if padding != "same" or _pair(stride) != (1, 1):
        raise ValueError(
            f"conv2d: padding must be numbers, 'valid', or 'same' with a stride of 1; got {padding!r}"
        )
    rows, columns = (step * (size - 1) for step, size in zip(_pair(dilation), _pair(kernel), strict=True))
    return columns // 2, columns - columns // 2, rows // 2, rows - rows // 2


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    left, right, top, bottom = _conv_padding(padding, weight.shape[2:], stride, dilation)
    if (left, top) != (right, bottom):
        input = pad(input, (0, right - left, 0, bottom - top))
    dtype = as_tensor(weight).dtype
    result = _on_images(
        "conv2d",
        input,
        weight,
        stride=stride,
        padding=(top, left),
        dilation=dilation,
        groups=groups,
        widens=bias is not None and dtype in _HALVES,
        direct=not winograd.is_allowed(),
    )
    return _affine("conv2d", result, None, bias, weight.shape[:1], 2).to(dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x = _widened(input)
    if x.ndim < 2:
        raise ValueError(f"batch_norm: expected at least 2 dimensions, got shape {x.shape}")
    channels, trailing = x.shape[1:2], x.ndim - 2
    if training:
        axes = (0, *range(2, x.ndim))
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            raise ValueError(
                f"batch_norm: training needs more than one value per channel, got shape {x.shape}"
            )
        # Around each channel's first value, so that equal values give exact zeros.
        first = x[(0, slice(None), *[0] * trailing)].detach()
        x = x - _lined_up("batch_norm", first, channels, trailing)
        mean = x.mean(axes)
        variance = ((x - _lined_up("batch_norm", mean, channels, trailing)) ** 2).mean(axes)
        seen = first + mean.detach(), variance.detach() * (count / (count - 1))
        for running, value in zip((running_mean, running_var), seen, strict=True):
            if running is not None:
                past = _lined_up("batch_norm", running, channels).detach()
                past.copy_((1 - momentum) * past + momentum * value)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm: running_mean and running_var are needed unless training is set")
    else:
        mean, variance = running_mean, running_var
    mean, variance = (_widened(_lined_up("batch_norm", s, channels, trailing)) for s in (mean, variance))
    # One scale and one shift per channel, so that a convolution's epilogue has little to do.
    scale = _affine("batch_norm", (variance + eps).rsqrt(), weight, None, channels, trailing)
    shift = _affine("batch_norm", -mean * scale, None, bias, channels, trailing)
    return (x * scale + shift).to(input.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm: shape {input.shape} does not end in normalized_shape {shape}")
    x = _normalised("layer_norm", input, axis=input.ndim - len(shape), eps=eps)
    return _affine("layer_norm", x, weight, bias, shape, 0).to(input.dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = _normalised("group_norm", input, groups=num_groups, eps=eps)
    return _affine("group_norm", x, weight, bias, x.shape[1:2], x.ndim - 2).to(input.dtype)


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    stride = kernel_size if stride in (None, (), []) else stride
    return _on_images(
        "max_pool2d",
        input,
        size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    stride = kernel_size if stride in (None, (), []) else stride
    return _on_images(
        "avg_pool2d",
        input,
        size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=1,
        ceil_mode=ceil_mode,
        count_padding=count_include_pad,
    )


def interpolate(
    input: Tensor,
    size: Pair | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resizes [N, C, H, W] images. `mode` is "nearest" or "bilinear"."""
    if mode not in ("nearest", "bilinear") or (mode == "nearest" and align_corners is not None):
        raise ValueError(
            f"interpolate: expected 'nearest', or 'bilinear' with any align_corners; got {mode!r}"
        )
    if (size is None) == (scale_factor is None) or input.ndim != 4:
        raise ValueError(
            f"interpolate: needs either size or scale_factor, and 4 dimensions; got shape {input.shape}"
        )
    step = (0.0, 0.0)
    if size is None:
        rows, columns = _pair(scale_factor)
        if not (0 < rows < math.inf and 0 < columns < math.inf):
            raise ValueError(f"interpolate: scale_factor must be positive, got {scale_factor!r}")
        size, step = (int(input.shape[2] * rows), int(input.shape[3] * columns)), (1 / rows, 1 / columns)
    return _C.apply(mode, (input,), size=size, step=step, align_corners=bool(align_corners))


def _beyond_edges(x: Tensor, axis: int, start: int, end: int, mode: str) -> Tensor:
    """Gives these positions along the axis, which may lie outside it."""
    size, at = x.shape[axis], _C.arange(start, end, device=x.device)
    if mode == "reflect":
        return select(x, axis, size - 1 - abs(size - 1 - abs(at)))
    return select(x, axis, at.clamp(0, size - 1) if mode == "replicate" else at % size)


def _pad_axis(x: Tensor, axis: int, before: int, after: int, mode: str, value: float) -> Tensor:
    size = x.shape[axis]
    most = {"reflect": size - 1, "circular": size, "replicate": math.inf if size else 0}.get(mode, math.inf)
    if max(before, after) > most or size + min(before, 0) + min(after, 0) < 0:
        raise ValueError(
            f"pad: {mode} padding of ({before}, {after}) does not fit a dimension of size {size}"
        )
    if mode == "circular" and min(before, after) < 0:
        raise ValueError(f"pad: circular padding cannot be negative, got ({before}, {after})")
    if mode != "constant" and min(before, after) < 0:
        return _beyond_edges(x, axis, -before, size + after, mode)
    if mode != "constant":
        return _C.cat(
            [_beyond_edges(x, axis, -before, 0, mode), x, _beyond_edges(x, axis, size, size + after, mode)],
            axis,
        )
    filling = _C.full((), value, dtype=x.dtype, device=x.device)
    edges = [filling.expand(*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]) for n in (before, after)]
    kept = x[(slice(None),) * axis + (slice(max(-before, 0), size + min(after, 0)),)]
    return _C.cat([edges[0], kept, edges[1]], axis)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds the amounts before and after the last dimension, then the one before it, and so on."""
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise ValueError(f"pad: unknown mode {mode!r}")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(f"pad: {tuple(pad)} is not a pair of amounts per dimension of shape {input.shape}")
    x = as_tensor(input)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if before or after:
            x = _pad_axis(x, x.ndim - 1 - back, before, after, mode, 0 if value is None else value)
    return x if any(pad) else x.clone()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A bool mask marks the keys that a query sees; any other is added to the scores. No dropout."""
    name = "scaled_dot_product_attention"
    if dropout_p:
        raise ValueError(f"{name}: dropout is not supported, got dropout_p={dropout_p}")
    operands = [as_tensor(query), as_tensor(key), as_tensor(value)]
    rank = max(x.ndim for x in operands)
    if min(x.ndim for x in operands) < 2:
        raise ValueError(f"{name}: expected at least 2 dimensions, got shapes {[x.shape for x in operands]}")
    operands = [x[(None,) * (max(rank, 4) - x.ndim)] for x in operands]
    batch = [max(sizes) if all(sizes) else 0 for sizes in zip(*(x.shape[:-2] for x in operands), strict=True)]
    heads = [batch[-1], *(x.shape[-3] if enable_gqa else batch[-1] for x in operands[1:])]
    operands = [x.expand(*batch[:-1], h, -1, -1) for x, h in zip(operands, heads, strict=True)]
    if attn_mask is not None:
        mask = as_tensor(attn_mask)
        mask = _C.where(mask, 0.0, -math.inf) if mask.dtype is _C.bool else mask
        operands.append(mask.to(operands[0].dtype).expand(*batch, query.shape[-2], key.shape[-2]))
    operands = [x.flatten(0, -4) for x in operands]
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    result = _C.apply("attention", operands, scale=scale, causal=is_causal)
    return result.reshape(*(*batch, *result.shape[2:])[-rank:])
