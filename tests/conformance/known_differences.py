"""Every op for which a replay's NaNs and infinities are not those of torch's usual kernel, and what they are.

Each entry works from the arguments alone, and never sees a replay's result. It corrects eager's result in
place (the first, unless it has a `position`), and may return a mask of elements that are unspecified. Most
take their answer from another of torch's kernels.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only


def _kinds(tensor):
    """0 where it is finite, and a number each for NaN and the two infinities."""
    return tensor.isnan() + 2 * tensor.isposinf() + 3 * tensor.isneginf()


def _follows(reference):
    """Takes the reference's values wherever it and eager disagree about what is NaN or infinite."""

    def correct(op, result, *args, **kwargs):
        if not result.is_floating_point():
            return
        other = tree_leaves(reference(op, *args, **kwargs))[0].to(result.dtype)
        disputed = _kinds(other) != _kinds(result)
        result[disputed] = other[disputed]

    return correct


def contiguous(op, *args, **kwargs):
    """Batch norm folds its statistics into a scale and a shift only if all is contiguous."""
    return op(*tree_map_only(torch.Tensor, torch.Tensor.contiguous, args), **kwargs)


def numpys_remainder(op, x, divisor):
    """Torch's vector loops give a NaN if the quotient overflows, and which loop runs depends on the CPU."""
    dtype = torch.result_type(x, divisor)
    operands = [torch.as_tensor(y, dtype=torch.float64).to(dtype).double().numpy() for y in (x, divisor)]
    return torch.as_tensor(np.remainder(*operands))


def without_onednn(op, *args, **kwargs):
    """Some of oneDNN's kernels skip the padding, where torch's own multiply it by the weights."""
    with torch.backends.mkldnn.flags(enabled=False):
        return op(*args, **kwargs)


def in_float64(op, *args):
    """In a half type, torch normalises a constant row to a rounding error and not to zero."""
    return op(*tree_map_only(torch.Tensor, torch.Tensor.double, args))


def unfused_attention(op, query, key, value, dropout, causal, **options):
    """The fused kernel takes some rows of NaN scores for masked rows, and gives zeros."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True, **options)


def visible_keys_only(op, query, key, value, dropout, causal, **options):
    """Not torch's own answer: see test_known_differences.py."""
    if not causal:
        return unfused_attention(op, query, key, value, dropout, causal, **options)
    rows = [
        unfused_attention(
            op, query[:, :, end - 1 : end], key[:, :, :end], value[:, :, :end], 0, False, **options
        )
        for end in range(1, query.shape[2] + 1)
    ]
    return torch.cat(rows, 2)


def affine_apart(op, x, weight, bias, *args):
    """Not torch's own answer: see test_known_differences.py."""
    shape = -1, *[1] * (x.ndim - 2)
    result = op(x.double(), None, None, *args)[0] * (1 if weight is None else weight.view(shape))
    return result + (0 if bias is None else bias.view(shape))


def batch_norm(op, x, weight, bias, mean, variance, training, *args):
    """An instance norm, which has no statistics, is our group norm."""
    reference = affine_apart if mean is None and len(x) == 1 else contiguous
    return reference(op, x, weight, bias, mean, variance, training, *args)


def plain_mean(op, result, x, dim, *, keepdim=False, **_):
    """A running mean of an infinity is NaN unless that comes last, which depends on the kernel."""
    _follows(lambda op: x.mean(dim, keepdim))(op, result)


plain_mean.position = 1


def attention(op, result, query, key, value, dropout, causal, **options):
    """Whether a hidden NaN or infinite value reaches a query depends on the size of the kernel's blocks."""
    _follows(visible_keys_only)(op, result, query, key, value, dropout, causal, **options)
    if not causal:
        return None
    hidden = torch.ones(query.shape[2], key.shape[2]).triu(1)
    spoilt = (~value.isfinite()).float().repeat_interleave(query.shape[1] // value.shape[1], 1)
    return hidden @ spoilt > 0


def slope_at_nan(op, result, gradient, x, *_):
    """Torch's vector loop and its scalar one take different branches there."""
    return x.isnan()


KNOWN_DIFFERENCES = {
    "hardtanh_backward": slope_at_nan,
    "hardswish_backward": slope_at_nan,
    "native_batch_norm": _follows(batch_norm),
    "var_mean": plain_mean,
    "std_mean": plain_mean,
    "_batch_norm_no_update": _follows(contiguous),
    "_native_batch_norm_legit_no_training": _follows(contiguous),
    "remainder": _follows(numpys_remainder),
    "convolution": _follows(without_onednn),
    "native_layer_norm": _follows(in_float64),
    "native_group_norm": _follows(affine_apart),
    "_scaled_dot_product_flash_attention_for_cpu": attention,
}
