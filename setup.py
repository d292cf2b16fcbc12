"""Builds the one extension. The CPU kernels are compiled once per instruction set."""

import platform
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path("csrc")
KERNELS = ROOT / "cpu" / "kernels"

# No fast-math: the two math flags only let loops with comparisons and square roots vectorise.
FLAGS = [
    "-std=c11", "-D_DEFAULT_SOURCE", "-Wall", "-Wextra", "-fopenmp", "-fvisibility=hidden", "-fwrapv",
    "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off",
    "-Wno-pass-failed",  # clang would warn of each loop that calls libm and so stays scalar
]  # fmt: skip

# Keep in step with csrc/cpu/isa.c.
VARIANTS = {"baseline": [], "float64": ["-DDG_DOUBLE"]}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]  # no CPU has the first two without the third
    VARIANTS["avx512"] = [*VARIANTS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Files that are built on one further instruction. They run only where csrc/cpu/isa.c has found it.
EXTENSIONS = {
    ("product_bytes.c", "avx2"): ["-mavxvnni"],
    ("product_bytes.c", "avx512"): ["-mavx512vnni"],
    ("product_bfloat16.c", "avx512"): ["-mavx512bf16"],
}


def compilations(source: str) -> list[tuple[str, list[str]]]:
    """The folder and the extra flags for each object file that comes from `source`."""
    if Path(source).parent != KERNELS:
        return [("common", [])]
    # The elementwise loops cover float64 in every build, and must round each op by itself.
    file = Path(source).name
    contraction = [] if file == "loops.c" else ["-ffp-contract=fast"]
    return [
        (name, [f"-DDG_VARIANT={name}", *flags, *EXTENSIONS.get((file, name), []), *contraction])
        for name, flags in VARIANTS.items()
        if not (name == "float64" and (file == "loops.c" or file.startswith("product_")))
    ]


class BuildVariants(build_ext):
    def build_extension(self, extension: Extension) -> None:
        def compile_one(job: tuple[str, str, list[str]]) -> str:
            source, folder, flags = job
            return self.compiler.compile(
                [source],
                output_dir=str(Path(self.build_temp, folder)),
                include_dirs=extension.include_dirs,
                extra_postargs=["-O0" if self.debug else "-O3", *FLAGS, *flags],
            )[0]

        jobs = [
            (source, *compilation) for source in extension.sources for compilation in compilations(source)
        ]
        with ThreadPoolExecutor(self.parallel or cpu_count()) as pool:
            objects = list(pool.map(compile_one, jobs))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(extension.name), libraries=["dl", "m"], extra_postargs=["-fopenmp"]
        )


setup(
    ext_modules=[
        Extension(
            "dsgraph._C",
            sources=sorted(map(str, ROOT.rglob("*.c"))),
            depends=sorted(map(str, [*ROOT.rglob("*.h"), *ROOT.rglob("*.cuh")])),
            include_dirs=[str(ROOT), numpy.get_include()],
        )
    ],
    cmdclass={"build_ext": BuildVariants},
)
