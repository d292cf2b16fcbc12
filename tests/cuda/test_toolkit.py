"""Our declarations and our kernels, against NVIDIA's real headers, libraries and compiler."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import real_nvrtc
import simulator
from cuda.pathfinder import load_nvidia_dynamic_lib
from helpers import randn
from simulator.build import TOOLKIT, include_flags

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]

TABLE = Path(__file__).parents[2] / "csrc" / "cuda" / "api_table.h"


def check_declarations(table):
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", *include_flags(), f'-DTABLE="{table}"']
    return subprocess.run(
        [*command, Path(__file__).with_name("declarations.cpp")], capture_output=True, text=True
    )


def test_our_declarations_agree_with_the_headers():
    assert check_declarations(TABLE).stderr == ""


def test_wrong_declarations_would_not(tmp_path):
    mistakes = {
        "cuMemAlloc_v2": ("(char **address, size_t bytes)", "(char **address, unsigned bytes)"),
        "cuEventRecord": ("(void *event, void *stream)", "(void *event)"),
        "cuMemFree": ("cuMemFree_v2", "cuMemFree"),
        "CUBLAS_OP_T": ("X(CUBLAS_OP_T, 1)", "X(CUBLAS_OP_T, 2)"),
    }
    text = TABLE.read_text()
    for old, new in mistakes.values():
        text = text.replace(old, new)
    (tmp_path / "table.h").write_text(text)
    assert set(
        re.findall(r"static assertion failed: (\w+)", check_declarations(tmp_path / "table.h").stderr)
    ) == set(mistakes)


@pytest.mark.parametrize("library", ["driver", "nvrtc", "cublasLt", "cudnn"])
def test_the_libraries_export_every_name(library):
    rows = TABLE.read_text().partition(f"#define DG_{library.upper()}_FUNCTIONS")[2].partition("\n\n")[0]
    names = re.findall(r"X\([^,]+, (\w+),", rows)
    path = (
        TOOLKIT / "lib64/stubs/libcuda.so"
        if library == "driver"
        else load_nvidia_dynamic_lib(library).abs_path
    )
    loaded = ctypes.CDLL(str(path))
    assert len(names) > 5 and [name for name in names if not hasattr(loaded, name)] == []


def test_the_real_compiler_sees_what_the_simulator_lets_through():
    """Every generated kernel goes through it at the end of the run: see conftest.py."""
    randn(4, 4).softmax(0)
    source, headers, options = next(p for p in simulator.programs() if "rescale<Softmax" in p[0])
    too_much_shared_memory = {
        name: text.replace("values[BLOCK]", "values[BLOCK * 99]") for name, text in headers.items()
    }
    assert real_nvrtc.problems([(source, headers, options)]) == ""
    assert "too much shared data" in real_nvrtc.problems([(source, too_much_shared_memory, options)])
