"""NVIDIA's real compiler, which needs no GPU."""

import ctypes
import functools

from cuda.pathfinder import load_nvidia_dynamic_lib


@functools.cache
def _library():
    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _strings(texts):
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_program(source, headers, options):
    """The cubin, which is empty if the program does not compile, and the log."""
    library, program = _library(), ctypes.c_void_p()
    names, texts = _strings(headers), _strings(headers.values())
    assert (
        library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"all.cu", len(names), texts, names
        )
        == 0
    )

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        contents = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, contents)
        return contents.raw

    failed = library.nvrtcCompileProgram(program, len(options), _strings(options))
    result = b"" if failed else fetch("CUBIN"), fetch("ProgramLog").rstrip(b"\0").decode()
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return result
