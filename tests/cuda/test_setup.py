"""Machines on which something is missing or damaged. Each case is a process of its own."""

import os
import subprocess
import sys

import pytest
import simulator

import dsgraph as dg

pytestmark = pytest.mark.cuda

PRELUDE = """
import os, sys
import dsgraph as dg
def attempt(code):
    try:
        print(eval(code))
    except RuntimeError as error:
        print(error)
ADD = "(dg.ones(2, device='cuda') + 1).tolist()"
"""


def run(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_nothing_is_loaded_until_a_device_is_asked_for():
    code = "dg.Graphed(dg.exp)(dg.ones(1)); dg.cuda.synchronize(); print(open('/proc/self/maps').read())"
    driver = os.environ.get("DSGRAPH_LIBCUDA", "libcuda.so")
    assert not [line for line in run(code) if driver in line or "nvrtc" in line]


def test_no_driver():
    available, message = run("print(dg.cuda.is_available()); attempt(ADD)", DSGRAPH_LIBCUDA="libabsent.so.1")
    assert available == "False"
    assert "cannot use NVIDIA's driver: libabsent.so.1" in message and "nvidia.com/drivers" in message


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("version", "cause"),
    [(11080, "for CUDA 11.8, and dsgraph needs 12.0"), (12040, "newer than the driver's 12.4")],
)
def test_an_old_driver(version, cause):
    available, message = run("print(dg.cuda.is_available()); attempt(ADD)", **simulator.environment(version))
    assert available == "False" and cause in message


@pytest.mark.parametrize("path", ["/absent/\udcff.so", "libm.so.6"], ids=["absent", "lacks its functions"])
@pytest.mark.parametrize(("library", "works"), [("NVRTC", []), ("cuBLASLt", [0, 2]), ("cuDNN", [0, 1])])
def test_a_missing_library_fails_only_what_needs_it(library, works, path):
    code = """
attempt(ADD)
attempt("(dg.ones(2, device='cuda') @ dg.ones(2, 2, device='cuda')).tolist()")
attempt("dg.nn.functional.conv2d(*[dg.ones(2, 2, 1, 1, device='cuda')] * 2)[0].flatten().tolist()")
"""
    lines = run(code, **{f"DSGRAPH_LIB{library.upper()}": path, "PYTHONIOENCODING": "utf-8"})
    assert [position for position, line in enumerate(lines) if line == "[2.0, 2.0]"] == works
    assert all(
        f"cannot use {library}" in line and "dsgraph[cuda]" in line for line in lines if line[0] != "["
    )


@pytest.mark.simulated
def test_the_search_finds_nvidias_real_libraries():
    """With them and no real driver, a kernel compiles, and only loading it fails."""
    (message,) = run("attempt(ADD)", DSGRAPH_LIBNVRTC="", DSGRAPH_LIBCUBLASLT="", DSGRAPH_LIBCUDNN="")
    assert "cuModuleLoadData failed" in message


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_the_kernel_cache_serves_a_second_process_and_survives_damage(tmp_path):
    def add():
        assert run("attempt(ADD)", DSGRAPH_CACHE_DIR=tmp_path) == ["[2.0, 2.0]"]
        return files_in(tmp_path)

    written = add()
    assert written and add() == written
    contents = {path: path.read_bytes() for path in written}
    for damage in (
        lambda b: b"",
        lambda b: b[:-100],
        lambda b: b[:-9] + b"x" + b[-8:],
        lambda b: b"\xff" * len(b),
    ):
        for path, intact in contents.items():
            path.write_bytes(damage(intact))
        assert {path: len(path.read_bytes()) for path in add()} == {
            path: len(b) for path, b in contents.items()
        }
        assert all(path.read_bytes() != damage(intact) for path, intact in contents.items())


@pytest.mark.parametrize("folder", ["/proc", "/proc/absent/cache", "/dev/null", "x" * 5000])
def test_a_cache_that_cannot_be_written(folder):
    assert run("attempt(ADD)", DSGRAPH_CACHE_DIR=folder) == ["[2.0, 2.0]"]


def test_a_forked_child_is_refused_and_harms_nothing():
    lines = run("""
x = dg.ones(2, device="cuda")
graphed = dg.Graphed(lambda x: x + 1, strict=True)
graphed(x)
if os.fork() == 0:
    for code in (ADD, "graphed(x)", "x.tolist()", "dg.cuda.is_available()", "(dg.ones(1) + 1).item()"):
        attempt(code)
    del x, graphed
    sys.exit()
print(os.wait()[1], graphed(x).tolist())
""")
    assert all("'spawn'" in line for line in lines[:3])
    assert lines[3:] == ["False", "2.0", "0 [2.0, 2.0]"]


@pytest.mark.simulated
def test_no_name_or_number_of_a_users_reaches_generated_source():
    def telltale(x, telltale_keyword):
        return (x * 1234.5).sum(1) + x[:, 0].clamp(max=987654)

    graphed = dg.Graphed(telltale, strict=True)
    for _ in range(2):
        graphed(dg.ones(54321, 3, device="cuda"), telltale_keyword='"); telltale')
    sources = "".join(source for source, _, _ in simulator.programs())
    assert "dg_map" in sources
    words = set(sources.replace("(", " ").replace(",", " ").replace(";", " ").split())
    assert "telltale" not in sources and not words & {"1234.5", "987654", "54321"}
