"""Runs a new program once on the recorded call's inputs, and compares its outputs with that call's.

This catches a kernel that is broken on hardware we never saw. The tolerances are loose, and a few elements
may differ, because a rounding difference ahead of a comparison or an argmax changes a value outright.
"""

from typing import Any

import numpy as np

from dsgraph import _C
from dsgraph._base import signals
from dsgraph._base.errors import CaptureError, Decline, EagerWarning, lack_of_memory
from dsgraph._base.tensors import TensorLibrary
from dsgraph._record.recipe import Recipe

_TOLERANCES = {
    "float64": 1e-6, "float32": 1e-2, "float16": 0.1, "bfloat16": 0.25,
    "complex128": 1e-6, "complex64": 1e-2, "complex32": 0.1, "float8_e4m3fn": 0.25, "float8_e5m2": 0.5,
}  # fmt: skip
_SHARE_THAT_MAY_DIFFER = 0.02
"""Rounding can flip a few comparisons or maxima. A broken kernel spoils far more."""
_NOISE_FLOOR = 0.01
"""Results smaller than this may be what is left of a cancellation, and so all rounding error."""
_MOST_COMPARED = 1 << 16
"""Elements of each result. A sample finds a broken kernel, and keeps the first call quick."""


def _tolerance_of(dtype: object) -> float:
    """Takes a dtype of either library."""
    return _TOLERANCES.get(str(dtype).rpartition(".")[2], 0.0)


def _sample(library: TensorLibrary, tensor: Any, shown: tuple[Any, Any, int]) -> np.ndarray:
    """Evenly spaced elements. An odd step visits every column of a power-of-two width."""
    flat = library.view(library.writable(tensor), *shown).flatten()
    values = library.to_numpy(flat[:: flat.numel() // _MOST_COMPARED | 1])
    return values.astype(np.result_type(values, np.float64))


def _typical(values: np.ndarray) -> float:
    sizes = np.abs(values[np.isfinite(values)])
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(sizes.mean())) if sizes.size else 0.0


def _agree(got: np.ndarray, wanted: np.ndarray, tolerance: float, floor: float) -> bool:
    with np.errstate(all="ignore"):
        close = np.isclose(
            got, wanted, rtol=tolerance, atol=tolerance * max(_typical(wanted), floor), equal_nan=True
        )
    return bool(np.count_nonzero(~close) <= _SHARE_THAT_MAY_DIFFER * close.size)


def check_outputs(
    replay: _C.Replay,
    state: _C.Snapshot,
    call: _C.Snapshot,
    arenas: _C.Arenas,
    recipe: Recipe,
    recording: _C.Recording,
    *,
    are_gradients: bool,
) -> None:
    """Some gradients, such as a bias's before a norm, are only rounding errors of the others' size."""
    try:
        outputs = replay.trial(state, call, arenas)
    except (CaptureError, EagerWarning):  # about a failed capture
        raise
    except Exception as error:
        if signals.has_raised(error):
            raise
        if recording.device() != "cpu" and isinstance(error, IndexError | ZeroDivisionError):
            raise  # the recorded call's own, which a GPU reports late
        cause = f"its program failed on the recorded inputs: {error!r}"
        if type(error).__name__.endswith("MemoryError"):
            raise lack_of_memory(recording.device(), cause) from None
        raise Decline("self-check", cause) from None
    if outputs is None:
        raise Decline("host-read", "it reads a value on the host that rounds differently in its program")
    # Under autocast or TF32, a float32 output has the error of whatever came before it.
    floats = [dtype for dtype in _C.DTYPES if dtype.is_floating_point and recording.rounded_to(dtype)]
    floats += [_C.bfloat16] * recording.rounded_to(_C.int8)  # quantising keeps as many bits
    coarsest = max(map(_tolerance_of, floats), default=0.0)
    samples = (_sample(tracker.library, *rest) for tracker, *rest in recipe.outputs if are_gradients)
    floor = _NOISE_FLOOR * max([1.0, *map(_typical, samples)])
    for position, (output, (tracker, tensor, shown)) in enumerate(zip(outputs, recipe.outputs, strict=True)):
        if position in recipe.unchecked_outputs:
            continue
        got, wanted = (_sample(tracker.library, whole, shown) for whole in (output, tensor))
        own = _tolerance_of(tensor.dtype)
        if not _agree(got, wanted, max(own, coarsest) if own else 0.0, floor):
            raise Decline(
                "self-check", f"output {position} of its program differs from eager's on the recorded inputs"
            )
