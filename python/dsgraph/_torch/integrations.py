"""Every special case for a library that is built on torch. This module imports none of them, nor torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from dsgraph._base.patches import Patch, declare_stand_in

# ---- Where guards stop ----

BOUNDARY_CLASSES = (b"PreTrainedTokenizerBase", b"_TorchDynamoContext")
"""Classes whose instances count by identity. They are large, and their state has no bearing on a result."""
BOUNDARY_PACKAGES = (b"torch._dynamo.",)
"""Packages whose functions do too.

One from torch.compile would lead to the whole compiler and its counters.
"""

# ---- Torchvision's anchors ----


def checked_constants(modules: list[Any]) -> list[object]:
    """Tensors on these modules that are no weights, and from which much is computed.

    A program checks their values, as it would a host read, and in return all that is computed from them and
    from shapes is a constant. They are the few boxes that an AnchorGenerator spreads over its grids.
    """
    anchor_utils = sys.modules.get("torchvision.models.detection.anchor_utils")
    generators = [x for x in modules if anchor_utils and isinstance(x, anchor_utils.AnchorGenerator)]
    lists = [vars(generator).get("cell_anchors") for generator in generators]
    return [cells for levels in lists if isinstance(levels, list) for cells in levels]


# ---- Torchao's quantised weights ----


def has_open_subclass(types: tuple[type, ...]) -> bool:
    """Whether one of these tensor classes only holds plain tensors, and computes by torch's ops on those."""
    base = getattr(sys.modules.get("torchao.utils"), "TorchAOBaseTensor", None)
    return base is not None and any(
        issubclass(cls, base) and cls.__module__.startswith("torchao.") for cls in types
    )


# On a CPU with VNNI, it makes a product's activations unsigned, and sums the weights to make up for that. Our
# kernel does the same in passing, so a recording takes its other way, which gives the same integers.

_PRODUCTS_MODULE = "torchao.kernel.intmm"


def _original_has_vnni() -> Any:
    return getattr(sys.modules.get("torchao.utils"), "_cpu_is_vnni_supported", None)


def _has_vnni() -> bool:
    return not SIGNED_PRODUCTS.value() and bool(_original_has_vnni()())


def _patch_products(wanted: bool) -> None:
    original, module = _original_has_vnni(), sys.modules.get(_PRODUCTS_MODULE)
    old, new = (original, _has_vnni) if wanted else (_has_vnni, original)
    if original and module and vars(module).get("_cpu_is_vnni_supported") is old:
        vars(module)["_cpu_is_vnni_supported"] = new


SIGNED_PRODUCTS: Patch[bool] = Patch(_patch_products)
declare_stand_in(_has_vnni, _original_has_vnni)

# ---- Transformers' collectors of hidden states ----

_COLLECTOR_MODULE = "transformers.utils.output_capturing"


def _is_collecting() -> bool:
    """Whether a model outside the target is gathering its layers' outputs."""
    collector = getattr(sys.modules.get(_COLLECTOR_MODULE), "_active_collector", None)
    return collector is not None and bool(collector.get())


SWITCHES = (functools.partial(sys.modules.__contains__, _COLLECTOR_MODULE), _is_collecting)
"""A gate and what it guards, as in switches.py."""


def is_pure_hook(hook: object) -> bool:
    """Whether it is a collector's. Those stay for good once installed, and fill the model's own result."""
    return getattr(hook, "__module__", None) == _COLLECTOR_MODULE and not _is_collecting()


# ---- Transformers' attention masks ----
#
# It reads a padding mask on the host to see whether it can do without one, and a GPU's replay would have to
# wait for that value. Its mask builders first ask `is_tracing(mask)`, and if so build a mask that is right
# for any padding. Only they are told yes: elsewhere the same question switches off warnings and changes
# exceptions.

WaitTest = Callable[[Any, Callable[[Any], bool]], bool]
"""Whether a value is a tensor that passes the given test, and whose reading a replay would wait for."""

_MASK_BUILDERS = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
_IS_TRACING_HOME = "transformers.utils.import_utils"
_LONGEST_MASK = 2048
"""Past this many tokens a wait is small beside attention, and a needless mask costs much time and memory."""


def _is_short_mask(tensor: Any) -> bool:
    """Asked about the embeddings, older builders would give padded rows other values than eager's."""
    return not tensor.is_floating_point() and (tensor.ndim == 0 or tensor.shape[-1] <= _LONGEST_MASK)


def _is_tracing(tensor: Any = None) -> bool:
    # The original comes first, so that Dynamo never gets past it on another thread.
    if sys.modules[_IS_TRACING_HOME].is_tracing(tensor):
        return True
    would_wait = _MASKS.value()
    return would_wait is not None and would_wait(tensor, _is_short_mask)


def _original_is_tracing() -> object:
    return getattr(sys.modules.get(_IS_TRACING_HOME), "is_tracing", None)


def _patch_mask_builders(wanted: bool) -> None:
    original = _original_is_tracing()
    old, new = (original, _is_tracing) if wanted else (_is_tracing, original)
    for module in filter(None, map(sys.modules.get, _MASK_BUILDERS)):
        if original and vars(module).get("is_tracing") is old:
            vars(module)["is_tracing"] = new


_MASKS: Patch[WaitTest] = Patch(_patch_mask_builders)
declare_stand_in(_is_tracing, _original_is_tracing)


def avoid_waits(would_wait: WaitTest | None) -> None:
    """Begins or, given None, ends a recording on this thread that may use a GPU."""
    _MASKS.set(would_wait)
