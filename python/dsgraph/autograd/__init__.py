"""Reverse-mode gradients of dsgraph tensors."""

from dsgraph._C import current_execution_order
from dsgraph.autograd._function import Function
from dsgraph.autograd._passes import backward, execution_order, grad
from dsgraph.autograd._vjp import vjp

__all__ = ["Function", "backward", "current_execution_order", "execution_order", "grad", "vjp"]
