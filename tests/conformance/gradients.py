"""Holds a differentiable wrapper's results and gradients against eager's, on other values too."""

import warnings

import torch
from differential import OUR_FAULTS, copied, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import dsgraph as dg

BOTH_REPLAYED = "replayed in both directions"


def _is_differentiable(x):
    return (x.is_floating_point() or x.is_complex()) and x.layout is torch.strided


def _outcome(function, arguments, wanted):
    """`wanted` has a flag for each floating-point argument, and may be short."""
    args, kwargs = copied(arguments)
    floats = list({id(x): x for x in tensors_in((args, kwargs)) if _is_differentiable(x)}.values())
    leaves = [
        x.requires_grad_() for x, flag in zip(floats, [*wanted, *[True] * len(floats)], strict=False) if flag
    ]
    torch.default_generator.manual_seed(0)
    results = tensors_in(function(*args, **kwargs))
    roots = [x for x in results if x.requires_grad]
    seeds = [torch.randn(x.shape).to(x.dtype) for x in roots]
    return (
        results,
        [x.requires_grad for x in results],
        torch.autograd.grad(roots, leaves, seeds, allow_unused=True),
    )


class _Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def _expected(function, arguments, wanted):
    """Under any mode torch avoids formulas that look at values, and with them NaNs such as prod's."""
    *others, gradients = _outcome(function, arguments, wanted)
    if any(x is not None and x.layout is torch.strided and x.isnan().any() for x in gradients):
        with _Passing():
            safe = _outcome(function, arguments, wanted)[2]
        gradients = [
            x if x is None else torch.where(x.isnan(), y, x) for x, y in zip(gradients, safe, strict=True)
        ]
    return *others, gradients


def _is_as_near_as_eager(function, arguments, wanted, position, actual, expected):
    """Where float32 is ill-conditioned, float64 is the judge. Ours may round as badly again."""
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.dtype is torch.float32 else x, arguments)
    results, _, gradients = _outcome(function, wide, wanted)
    exact = [*results, *gradients][position]
    return actual.dtype is torch.float32 and (actual - exact).norm() <= 2 * (expected - exact).norm()


def differentiate(function, recorded, other, compare_values, wanted=()):
    """Takes (args, kwargs) pairs. Returns what became of `other`, or None if eager cannot differentiate."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            expected = [_expected(function, arguments, wanted) for arguments in (recorded, other)]
        except Exception:
            return None
        graphed = dg.Graphed(function, differentiable=True)
        for arguments, (results, flags, gradients) in zip((recorded, other), expected, strict=True):
            got = _outcome(graphed, arguments, wanted)
            assert got[1] == flags, f"requires_grad is {got[1]} for {flags}"
            for at, (a, b) in enumerate(zip([*got[0], *got[2]], [*results, *gradients], strict=True)):
                assert (a is None) == (b is None), f"gave {a!r:.80} for {b!r:.80}"
                try:
                    b is None or compare_values(a.detach(), b.detach())
                except AssertionError:
                    if not _is_as_near_as_eager(function, arguments, wanted, at, a, b):
                        raise
    declines = [warning.message for warning in caught if warning.category is dg.EagerWarning]
    assert not [decline for decline in declines if decline.reason in OUR_FAULTS], str(declines[0])
    stats = dg.stats(graphed)
    if stats.replays and (not stats.backward or stats.backward.replays):  # a view needs no pass of ours
        return BOTH_REPLAYED
    return f"declined: {declines[0].reason}" if declines else "recorded again, or gave back an argument"
