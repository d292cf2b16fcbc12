"""Calls the simulator through ctypes, for its own tests. The numbers are those of NVIDIA's headers."""

import contextlib
import ctypes
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np

from .build import library

OPTIONS = ["--gpu-architecture=sm_90", "--std=c++17", "--fmad=false", "--device-as-default-execution-space"]
NON_BLOCKING = 1
THREAD_LOCAL = 1


class CallError(Exception):
    def __init__(self, function, status):
        super().__init__(f"{function} returned {status}")
        self.status = status


class Api:
    """Checks each status. Integers go as 64 bits, which x86-64 allows for narrower parameters too."""

    def __getattr__(self, name):
        function = getattr(ctypes.CDLL(str(library())), name)

        def call(*arguments):
            if status := function(*(c_int64(a) if isinstance(a, int) else a for a in arguments)):
                raise CallError(name, status)

        setattr(self, name, call)
        return call


api = Api()


def create(function, *arguments):
    """The handle, address or size that `function` writes through its first parameter."""
    result = c_void_p()
    function(byref(result), *arguments)
    return result.value


def array(ctype, values):
    return (ctype * len(values))(*values)


def strings(texts):
    return array(c_char_p, [text.encode() for text in texts])


@contextlib.contextmanager
def on_device(ordinal):
    api.cuInit(0)
    api.cuCtxPushCurrent_v2(create(api.cuDevicePrimaryCtxRetain, ordinal))
    try:
        yield
    finally:
        create(api.cuCtxPopCurrent_v2)


def allocate(size):
    return create(api.cuMemAlloc_v2, size)


def upload(values):
    values = np.ascontiguousarray(values)
    address = allocate(values.nbytes)
    api.cuMemcpyHtoDAsync_v2(address, values.ctypes.data, values.nbytes, None)
    api.cuStreamSynchronize(None)
    return address


def download(address, shape, dtype=np.float32, stream=None):
    values = np.empty(shape, dtype)
    api.cuMemcpyDtoHAsync_v2(values.ctypes.data, address, values.nbytes, stream)
    return values


def end_capture(stream):
    graph = c_void_p()
    api.cuStreamEndCapture(stream, byref(graph))
    return graph.value


def compile_cubin(source, headers=None):
    headers = headers or {}
    names, texts = strings(headers), strings(headers.values())
    program = c_void_p(create(api.nvrtcCreateProgram, source.encode(), b"test.cu", len(names), texts, names))

    def fetch(get_size, get):
        size = c_size_t()
        get_size(program, byref(size))
        get(program, contents := ctypes.create_string_buffer(size.value))
        return contents.raw

    try:
        api.nvrtcCompileProgram(program, len(OPTIONS), strings(OPTIONS))
        return fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
    except CallError as error:
        error.add_note(fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).decode())
        raise
    finally:
        api.nvrtcDestroyProgram(byref(program))


def launch(function, words, grid=(1, 1), threads=1, stream=None):
    """`words` are the 64-bit fields of the kernel's one parameter."""
    parameter = array(c_int64, words)
    api.cuLaunchKernel(
        function, *grid, 1, threads, 1, 1, 0, stream, byref(c_void_p(ctypes.addressof(parameter))), None
    )


def matrix_layout(data_type, batch, rows, columns, leading):
    layout = create(api.cublasLtMatrixLayoutCreate, data_type, rows, columns, leading)
    api.cublasLtMatrixLayoutSetAttribute(layout, 5, byref(c_int(batch)), 4)
    api.cublasLtMatrixLayoutSetAttribute(layout, 6, byref(c_int64(columns * leading)), 8)
    return layout


def matmul(
    a,
    b,
    d,
    *,
    transposed=(0, 0),
    data_type=0,
    compute=68,
    batch=1,
    epilogue=1,
    bias=0,
    alignment=256,
    workspace=0,
):
    """Column-major D = op(A) op(B), where each matrix is `(address, rows, columns, leading dimension)`.

    Returns whether the heuristic found an algorithm.
    """
    scale_type, scalar = (1, c_double) if data_type == 1 else (0, c_float)
    handle = create(api.cublasLtCreate)
    operation = create(api.cublasLtMatmulDescCreate, compute, scale_type)
    attributes = {3: c_int(transposed[0]), 4: c_int(transposed[1]), 7: c_uint32(epilogue), 8: c_void_p(bias)}
    for attribute, value in attributes.items():
        api.cublasLtMatmulDescSetAttribute(operation, attribute, byref(value), ctypes.sizeof(value))
    of_a, of_b, of_d = (matrix_layout(data_type, batch, *matrix[1:]) for matrix in (a, b, d))
    preference = create(api.cublasLtMatmulPreferenceCreate)
    api.cublasLtMatmulPreferenceSetAttribute(preference, 1, byref(c_size_t(1024)), 8)
    for attribute in range(5, 9):
        api.cublasLtMatmulPreferenceSetAttribute(preference, attribute, byref(c_uint32(alignment)), 4)
    result, count = (c_int64 * 12)(), c_int()
    api.cublasLtMatmulAlgoGetHeuristic(
        handle, operation, of_a, of_b, of_d, of_d, preference, 1, result, byref(count)
    )
    if count.value:
        operands = (byref(scalar(1)), a[0], of_a, b[0], of_b, byref(scalar(0)), d[0], of_d, d[0], of_d)
        api.cublasLtMatmul(handle, operation, *operands, result, workspace or allocate(1024), 1024, None)
    return bool(count.value)


# For each cudnnBackendAttributeType_t that is used here, its number and its C type.
HANDLE, DATA_TYPE, INT64, FLOAT = (0, c_void_p), (1, c_int), (3, c_int64), (4, c_float)
POINTER, MODE, HEURISTIC, NOTE, DESCRIPTOR = (
    (6, c_void_p),
    (7, c_int),
    (8, c_int),
    (11, c_int),
    (15, c_void_p),
)


def new_descriptor(kind):
    descriptor = c_void_p()
    api.cudnnBackendCreateDescriptor(kind, byref(descriptor))
    return descriptor.value


def describe(kind, attributes):
    descriptor = new_descriptor(kind)
    for name, ((number, ctype), *values) in attributes.items():
        api.cudnnBackendSetAttribute(descriptor, name, number, len(values), array(ctype, values))
    api.cudnnBackendFinalize(descriptor)
    return descriptor


def read_attribute(descriptor, name, kind, room):
    values, count = array(kind[1], room), c_int64()
    api.cudnnBackendGetAttribute(descriptor, name, kind[0], len(values), byref(count), values)
    return values[: count.value]


def convolution_configs(
    handle, layouts, padding, stride, dilation, *, flipped=False, data_type=0, alignment=16, mode=3
):
    """Yields `(config, numerical notes)`. `layouts` holds the sizes and the strides of X, W and Y."""
    x, w, y = (
        describe(
            17,
            {
                900: (INT64, alignment),
                901: (DATA_TYPE, data_type),
                902: (INT64, *sizes),
                903: (INT64, *strides),
                906: (INT64, uid),
            },
        )
        for uid, (sizes, strides) in enumerate(layouts)
    )
    window = {102: (INT64, *dilation), 103: (INT64, *stride), 104: (INT64, *padding), 105: (INT64, *padding)}
    window = describe(
        1,
        {100: (DATA_TYPE, int(data_type == 1)), 101: (MODE, not flipped), 106: (INT64, len(stride))} | window,
    )
    parts = {702: (DESCRIPTOR, window), 703: (DESCRIPTOR, w), 704: (DESCRIPTOR, x), 705: (DESCRIPTOR, y)}
    operation = describe(10, {700: (FLOAT, 1), 701: (FLOAT, 0)} | parts)
    graph = describe(15, {800: (HANDLE, handle), 801: (DESCRIPTOR, operation)})
    heuristics = describe(4, {200: (HEURISTIC, mode), 201: (DESCRIPTOR, graph)})
    for config in read_attribute(heuristics, 202, DESCRIPTOR, [new_descriptor(3) for _ in range(64)]):
        [engine] = read_attribute(config, 300, DESCRIPTOR, [new_descriptor(2)])
        yield config, read_attribute(engine, 1303, NOTE, [0] * 10)


def convolve(handle, config, addresses):
    plan = describe(5, {400: (HANDLE, handle), 401: (DESCRIPTOR, config)})
    [workspace_bytes] = read_attribute(plan, 402, INT64, [0])
    pack = {
        1000: (INT64, 0, 1, 2),
        1001: (POINTER, *addresses),
        1003: (POINTER, allocate(workspace_bytes or 1)),
    }
    api.cudnnBackendExecute(handle, plan, describe(16, pack))
