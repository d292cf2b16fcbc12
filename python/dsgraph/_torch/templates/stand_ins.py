"""Stand-ins for functions whose C++ takes no symbolic sizes. The log shows whether they ran the same ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from dsgraph._torch import private
from dsgraph._torch.templates.scalars import for_python, inner


def _for_each(sides: list[Any], value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * len(sides)


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    sides = [for_python(inner(side)) for side in input.shape[2:]]
    factors = [] if scale_factor is None else list(map(float, _for_each(sides, scale_factor)))
    scaled = [
        side * int(by) if by.is_integer() else math.trunc(side * by)
        for side, by in zip(sides, factors, strict=False)
    ]
    size = scaled or _for_each(sides, size)
    if mode == "area":
        return F.interpolate(input, size, mode=mode)
    name = f"upsample_{mode.replace('-', '_')}{len(sides)}d{'_aa' * antialias}"
    op = getattr(torch.ops.aten, f"_{name}" if antialias or "-" in mode else name).default
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    return op(input, size, *corners, *([] if recompute_scale_factor else factors))


def _stft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    **others: Any,
) -> Any:
    if (
        window is None
        or window.is_complex()
        or input.is_complex()
        or not return_complex
        or any(others.values())
    ):
        options = hop_length, win_length, window, center, pad_mode, normalized, onesided, return_complex
        return torch.stft(input, n_fft, *options, **others)
    signals, hop = input if input.ndim == 2 else input[None], hop_length or n_fft // 4
    if center:
        signals = F.pad(signals[None], [n_fft // 2] * 2, pad_mode)[0]
    if len(window) < n_fft:
        given, like = window, {"dtype": window.dtype, "layout": window.layout, "device": window.device}
        window = torch.ops.aten.zeros.default([n_fft], **like)  # torch.zeros would add `pin_memory`
        window.narrow(0, (n_fft - len(given)) // 2, len(given)).copy_(given)
    frames = signals.unfold(1, n_fft, hop) * window
    spectra = private.transform_of_reals(frames, [2], int(normalized), onesided is not False).mT
    return spectra if input.ndim == 2 else spectra[0]


STAND_INS: dict[Any, Callable[..., Any]] = {F.interpolate: _interpolate, torch.stft: _stft}
