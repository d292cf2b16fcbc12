"""Modules and layers, with PyTorch's names, arguments and state-dict keys."""

from dsgraph.nn import functional
from dsgraph.nn._layers import GELU, BatchNorm2d, Conv2d, Embedding, GroupNorm, LayerNorm, Linear, ReLU, SiLU
from dsgraph.nn._module import Module, ModuleList, Parameter, Sequential

__all__ = [
    "GELU",
    "BatchNorm2d",
    "Conv2d",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "functional",
]
