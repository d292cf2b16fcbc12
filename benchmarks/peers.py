"""Each way to run a torch module, set up as its own manual advises for latency, by default in float32.

A builder takes (module, example arguments, threads). It gives a function that turns arguments into a call, so
that converting them is not timed. Libraries are imported ahead of it by `load`.
"""

import importlib
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import dsgraph as dg

Args = tuple[torch.Tensor, ...]
Bind = Callable[[Args], Callable[[], Any]]


def _torch_call(function: Any) -> Bind:
    return lambda args: partial(function, *args)


def graphed(module: torch.nn.Module, args: Args, threads: int) -> Bind:
    dg.set_num_threads(threads)
    wrapper = dg.Graphed(module, strict=True)
    while dg.stats(wrapper).captures == 0:
        wrapper(*args)
    return _torch_call(wrapper)


def eager(module: torch.nn.Module, args: Args, threads: int) -> Bind:
    return _torch_call(module)


def script(module: torch.nn.Module, args: Args, threads: int) -> Bind:
    # The newest torch has these only under private names.
    frozen = torch.jit._freeze.freeze(torch.jit._trace.trace(module, args, check_trace=False))
    frozen(*args), frozen(*args)  # it optimises during its first calls
    return _torch_call(frozen)


def compiled(module: torch.nn.Module, args: Args, threads: int) -> Bind:
    with torch._inductor.config.patch(freezing=True):
        function = torch.compile(module)
        function(*args)
    return _torch_call(function)


def _exported(module: torch.nn.Module, args: Args) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    return torch.onnx.export(module, args, verbose=False).model_proto.SerializeToString()


def _quantised(exported: bytes) -> bytes:
    """As torchao does by default: only the products' weights, by output channel."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load_from_string(exported)
    del model.graph.value_info[:]  # the quantiser infers these again, and trips over the exporter's
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        quantize_dynamic(model, file.name, op_types_to_quantize=["MatMul"], per_channel=True)
        return Path(file.name).read_bytes()


def onnx_runtime(module: torch.nn.Module, args: Args, threads: int, *, quantises: bool = False) -> Bind:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    exported = _exported(module, args)
    session = onnxruntime.InferenceSession(
        _quantised(exported) if quantises else exported, options, ["CPUExecutionProvider"]
    )
    names = [given.name for given in session.get_inputs()]
    return lambda args: partial(session.run, None, {n: x.numpy() for n, x in zip(names, args, strict=True)})


def open_vino_has_bfloat16() -> bool:
    """Without the instructions, it takes a request for bfloat16 as one for float32."""
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def open_vino(module: torch.nn.Module, args: Args, threads: int, *, precision: str = "f32") -> Bind:
    import openvino

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
    }
    core = openvino.Core()
    request = core.compile_model(
        core.read_model(_exported(module, args)), "CPU", options
    ).create_infer_request()
    return lambda args: partial(request.infer, [x.numpy() for x in args], share_inputs=True)


BUILDERS = {
    "dsgraph": graphed,
    "eager": eager,
    "TorchScript": script,
    "torch.compile": compiled,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": open_vino,
}
_MODULES = {
    "TorchScript": ["torch.jit._freeze", "torch.jit._trace"],
    "torch.compile": ["torch._inductor.compile_fx"],
    "ONNX Runtime": ["onnxruntime", "onnxscript"],
    "OpenVINO": ["openvino", "onnxscript"],
}


def load(name: str) -> None:
    for module in _MODULES.get(name, ()):
        importlib.import_module(module)


def as_tensors(result: Any) -> Args:
    values = result.values() if hasattr(result, "to_tuple") else result
    return (result,) if isinstance(result, torch.Tensor) else tuple(map(torch.as_tensor, values))
