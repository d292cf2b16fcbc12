"""The layers. Their weights start as torch's do, drawn from NumPy's global generator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph.nn import functional as F
from dsgraph.nn._module import Module, Parameter
from dsgraph.nn.functional import Pair, _pair


def _parameter(values: Any, device: Any, dtype: Any) -> Parameter:
    return Parameter(_C.tensor(values, dtype=_C.float32 if dtype is None else dtype, device=device))


class _Weighted(Module):
    """A weight of shape [outputs, ...] and perhaps a bias, both uniform within 1 / sqrt(fan-in)."""

    def __init__(self, shape: tuple[int, ...], bias: bool, device: Any, dtype: Any) -> None:
        super().__init__()
        bound = 1 / math.sqrt(max(1, math.prod(shape[1:])))
        self.weight = _parameter(np.random.uniform(-bound, bound, shape), device, dtype)
        self.bias = _parameter(np.random.uniform(-bound, bound, shape[0]), device, dtype) if bias else None


class _Norm(Module):
    def __init__(
        self, shape: tuple[int, ...], eps: float, weight: bool, bias: bool, device: Any, dtype: Any
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = _parameter(np.ones(shape), device, dtype) if weight else None
        self.bias = _parameter(np.zeros(shape), device, dtype) if weight and bias else None


class Linear(_Weighted):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class Conv2d(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: {in_channels} and {out_channels} channels do not form {groups} equal groups"
            )
        if padding_mode not in ("zeros", "reflect", "replicate", "circular"):
            raise ValueError(f"Conv2d: unknown padding_mode {padding_mode!r}")
        super().__init__((out_channels, in_channels // groups, *_pair(kernel_size)), bias, device, dtype)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, _pair(kernel_size)
        self.stride, self.dilation, self.groups = _pair(stride), _pair(dilation), groups
        self.padding = padding if isinstance(padding, str) else _pair(padding)
        self.padding_mode = padding_mode

    def forward(self, input: Tensor) -> Tensor:
        padding: Pair | str = self.padding
        if self.padding_mode != "zeros":
            amounts = F._conv_padding(padding, self.kernel_size, self.stride, self.dilation)
            input, padding = F.pad(input, amounts, self.padding_mode), 0
        return F.conv2d(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        )


class BatchNorm2d(_Norm):
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((num_features,), eps, affine, affine, device, dtype)
        self.num_features, self.momentum = num_features, momentum
        starts = {
            "running_mean": _C.zeros(num_features, dtype=dtype, device=device),
            "running_var": _C.ones(num_features, dtype=dtype, device=device),
            "num_batches_tracked": _C.zeros((), dtype=_C.int64, device=device),
        }
        for name, start in starts.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4:
            raise ValueError(f"BatchNorm2d: expected 4 dimensions, got shape {input.shape}")
        momentum: Any = self.momentum
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if momentum is None:  # a plain average over all batches
                momentum = 1 / self.num_batches_tracked
        from_batch = self.training or self.running_mean is None
        return F.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, from_batch, momentum, self.eps
        )

    def extra_repr(self) -> str:
        return str(self.num_features)


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)
        self.normalized_shape = shape

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return str(self.normalized_shape)


class GroupNorm(_Norm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not form {num_groups} equal groups")
        super().__init__((num_channels,), eps, affine, affine, device, dtype)
        self.num_groups, self.num_channels = num_groups, num_channels

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}"


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = _parameter(np.random.standard_normal((num_embeddings, embedding_dim)), device, dtype)
        if padding_idx is not None:
            self.weight.data[padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class _Activation(Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_Activation):
    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class SiLU(_Activation):
    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)
