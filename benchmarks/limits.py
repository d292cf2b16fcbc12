"""Loops that run at the machine's FMA limit and at its memory limit, to be timed beside the contenders."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

MEMORY_BYTES = 512 << 20


def probes(threads: int) -> list[tuple[Callable[[], object], float]]:
    """Each with what one call does: FLOPs for the first, and bytes for the second."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(
            ["cc", *flags, Path(__file__).with_suffix(".c"), "-o", f"{folder}/limits.so"], check=True
        )
        library = ctypes.CDLL(f"{folder}/limits.so")
    library.multiply_add.restype = ctypes.c_double
    memory = np.ones(MEMORY_BYTES, np.uint8)

    def compute() -> float:
        return library.multiply_add(threads, ctypes.c_int64(2_000_000), ctypes.c_float(0.5))

    def read() -> None:
        library.read_memory(threads, memory.ctypes, ctypes.c_int64(MEMORY_BYTES))

    return [(compute, compute()), (read, MEMORY_BYTES)]
