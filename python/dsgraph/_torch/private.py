"""Every private name of torch's that we use. Any release may take one away, so each is looked up here, once.

One that is absent becomes None and is listed in `missing`. Nothing is recorded for torch then: see
support.py.
"""

import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

missing: list[str] = []


def _find(path: str, *, needed: bool = True) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        if needed:
            missing.append(f"torch.{path}")
        return None


def _global_reader(module: str, name: str) -> Any:
    """Reads one of a module's variables, with no Python frame."""
    return (
        None
        if _find(f"{module}.{name}") is None
        else functools.partial(vars(_find(module)).__getitem__, name)
    )


def _attribute_reader(name: str, *owners: object) -> Any:
    """Reads an attribute of objects like these."""
    if not all(hasattr(owner, name) for owner in owners):
        missing.append(f"attribute {name}")
    return operator.attrgetter(name)


_HAS_CUDA = torch.backends.cuda.is_built()

NATIVE_MODULE = "torch._C"

# ---- Modes and the dispatcher ----

dispatch_depth = _find("_C._len_torch_dispatch_stack")
dispatch_mode_at = _find("_C._get_dispatch_stack_at")
push_dispatch_mode = _find("_C._push_on_torch_dispatch_stack")
pop_dispatch_mode = _find("_C._pop_torch_dispatch_stack")
function_depth = _find("_C._len_torch_function_stack")
function_mode_at = _find("_C._get_function_stack_at")
push_function_mode = _find("_C._push_on_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
no_dispatch_modes = _find("_C._DisableTorchDispatch")
are_subclasses_asked = _find("_C._is_torch_function_enabled")
no_function_modes = _find("_C.DisableTorchFunction")

DispatchKey = _find("_C.DispatchKey")
excluding = _find("_C._SetExcludeDispatchKeyGuard")
is_excluded = _find("_C._dispatch_tls_is_dispatch_key_excluded")
keys_as_on_entry = _find("_C._RestorePythonTLSSnapshot")
"""Switches the dispatcher's layers back to how they were when the outermost op entered it."""
below_autograd = _find("_C._AutoDispatchBelowADInplaceOrView")
no_autocast = _find("_C._DisableAutocast")
is_any_autocast_enabled = _find("_C._is_any_autocast_enabled")
is_registered = _find("_C._dispatch_has_kernel")
has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
is_fallthrough = _find("_C._dispatch_kernel_for_dispatch_key_is_fallthrough")


class DispatchMode(_find("utils._python_dispatch.TorchDispatchMode") or object):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports Dynamo, which takes seconds


HigherOrderOp = _find("_ops.HigherOrderOperator")

_TRACING_PACKAGES = ("torch._higher_order_ops.",)
_TRACING_FUNCTIONS = {
    ("torch._functorch.eager_transforms", "grad_increment_nesting"): "a torch.func transform",
    ("torch._functorch.eager_transforms", "jvp_increment_nesting"): "a torch.func transform",
    ("torch.autograd.forward_ad", "enter_dual_level"): "forward-mode differentiation",
    ("torch.nn.attention.flex_attention", "flex_attention"): "flex_attention",
    ("torch.export", "export"): "torch.export",
    ("torch.fx.experimental.proxy_tensor", "make_fx"): "make_fx",
    ("torch.fx.experimental.proxy_tensor", "trace"): "make_fx",
    ("torch.jit._trace", "trace"): "torch.jit.trace",
    ("torch.jit._trace", "trace_module"): "torch.jit.trace",
}
COMPILED_CALL = ("torch._dynamo.eval_frame", "compile_wrapper")


def own_tracing(module: str, frame: FrameType) -> str | None:
    """Names the feature that this frame starts, if it traces or wraps ops and fails under other modes."""
    function = module, frame.f_code.co_name
    if function == COMPILED_CALL:
        is_whole = getattr(frame.f_locals.get("self"), "fullgraph", True)
        return "a function that is compiled with fullgraph=True" if is_whole else None
    if f"{module}.".startswith(_TRACING_PACKAGES):
        return f"torch's {frame.f_code.co_name}"
    return _TRACING_FUNCTIONS.get(function)


# ---- Ops ----

schema_of = _attribute_reader("_schema", torch.ops.aten.add.Tensor)
kernel_caller = _attribute_reader("_op_dk", torch.ops.aten.add.Tensor)
"""Gives a function of a dispatch key and the op's arguments, which runs the op's kernel for that key."""
choose_attention = _find("ops.aten._fused_sdp_choice.default")
efficient_attention = _find("ops.aten._scaled_dot_product_efficient_attention.default")
efficient_attention_forward = _find("ops.aten._efficient_attention_forward.default")

# ---- Tensors and modules ----

TensorBase = _find("_C.TensorBase")
native_address = _attribute_reader("_cdata", torch.Tensor, torch.UntypedStorage, torch.Generator)
version_of = _attribute_reader("_version", torch.Tensor)
has_storage = _find("_C._has_storage")
is_zero_tensor = _find("Tensor._is_zerotensor")
is_view = _find("Tensor._is_view")
swap_contents = _find("_C._swap_tensor_impl")
increment_versions = _find("_C._increment_version")
set_grad_enabled = _find("_C._set_grad_enabled")
inference_mode = _find("_C._InferenceMode")
transform_of_reals = _find("ops.aten._fft_r2c", needed=False)
make_wrapper = _find("Tensor._make_wrapper_subclass")
"""Makes a tensor of a subclass, with any shape, strides and offset, and no data."""
no_torch_function = _find("_C._disabled_torch_function_impl")
_dispatches_to_meta = _find("_C._meta_in_tls_dispatch_include")
_dispatch_to_meta = _find("_C._set_meta_in_tls_dispatch_include")


def restride(tensor: torch.Tensor, shape: Any, strides: Any, offset: Any) -> None:
    """Gives a tensor from `make_wrapper` another layout. Only the meta device's kernel takes symbols."""
    before = _dispatches_to_meta()
    with no_dispatch_modes():
        try:
            _dispatch_to_meta(True)
            torch.ops.aten.as_strided_.default(tensor, shape, strides, offset)
        finally:
            _dispatch_to_meta(before)


_MODULE = torch.nn.Module()
own_parameters = _attribute_reader("_parameters", _MODULE)
forward_hooks = _attribute_reader("_forward_hooks", _MODULE)
forward_pre_hooks = _attribute_reader("_forward_pre_hooks", _MODULE)
hooks_with_keywords = _attribute_reader("_forward_hooks_with_kwargs", _MODULE)
EXPORT_HOOKS_MODULE = "torch.export._unlift"
GLOBAL_HOOKS = tuple(_find(f"nn.modules.module._global_forward_{kind}") for kind in ("hooks", "pre_hooks"))

ScriptModule = _find("_C.ScriptModule")
ScriptModuleType = _find("_C.ConcreteModuleType")


def script_attributes(value: Any) -> list[str]:
    """Lists the attributes of a TorchScript module, other than its children and its weights."""
    if not isinstance(value, ScriptModule):
        return []
    kinds = ScriptModuleType.from_jit_type(value._type()).get_attributes()
    return [name for name, (kind, _) in kinds.items() if "Tensor" not in str(kind)]


# ---- Autograd ----

AccumulateGrad = _find("_C._functions.AccumulateGrad")
age_of = operator.methodcaller("_sequence_nr")
"""Counts the nodes that a node's thread made before it."""
next_age = _find("_C._autograd._get_sequence_nr")
input_forms = _attribute_reader("_input_metadata", AccumulateGrad)
packed_tensors = _attribute_reader("_raw_saved_tensors", torch.autograd.function.BackwardCFunction)
base_of = _attribute_reader("_base", torch.Tensor)
tensor_hooks = _attribute_reader("_backward_hooks", torch.Tensor)
accumulation_hooks = _attribute_reader("_post_accumulate_grad_hooks", torch.Tensor)
saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
push_saving_hooks = _find("_C._autograd._push_saved_tensors_default_hooks")
pop_saving_hooks = _find("_C._autograd._pop_saved_tensors_default_hooks")
has_autograd_threads = _find("_C._is_multithreading_enabled")
set_autograd_threads = _find("_C._set_multithreading_enabled")
current_pass = _find("_C._current_graph_task_id")
after_pass = _find("autograd.Variable._execution_engine.queue_callback")
run_backward = _find("autograd.Variable._execution_engine.run_backward")
"""Takes roots, their gradients, keep_graph, create_graph, inputs, allow_unreachable and accumulate_grad."""
ASKS_FOR_ZEROS = ("torch.autograd.function", "set_materialize_grads")
use_count = _find("Tensor._use_count")
storage_use_count = _find("_C._storage_Use_Count")
_enter_vmap, _leave_vmap = (_find(f"_C._vmapmode_{way}_nesting") for way in ("increment", "decrement"))


def set_only_hook(leaf: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Unlike `register_hook`, it does not count as a hook that some recorded call may have made."""
    leaf._backward_hooks = {0: hook}


def vmap_depth() -> int:
    """That of the vmap behind `is_grads_batched`, under which a backward pass refuses to start."""
    _enter_vmap()
    return int(_leave_vmap())


def at_vmap_depth(depth: int, function: Callable[..., Any], *args: Any) -> Any:
    def go_to(wanted: int) -> None:
        while (now := vmap_depth()) != wanted:
            (_enter_vmap if now < wanted else _leave_vmap)()

    before = vmap_depth()
    try:
        go_to(depth)
        return function(*args)
    finally:
        go_to(before)


# ---- Switches ----

dual_level = _global_reader("autograd.forward_ad", "_current_level")
is_fast_path_enabled = _global_reader("backends.mha", "_is_fastpath_enabled")
is_tracing = _find("_C._is_tracing")
is_transforming = _find("_C._are_functorch_transforms_active")
is_deterministic = _find("_C._get_deterministic_algorithms")
is_onednn_enabled = _find("_C._get_mkldnn_enabled")
float32_precision = _find("_C._get_fp32_precision_getter")
is_flash_attention_enabled = _find("_C._get_flash_sdp_enabled")
is_math_attention_enabled = _find("_C._get_math_sdp_enabled")
is_efficient_attention_enabled = _find("_C._get_mem_efficient_sdp_enabled")
is_cudnn_attention_enabled = _find("_C._get_cudnn_sdp_enabled")
attention_priorities = _find("_C._get_sdp_priority_order")
allows_half_sums_in_attention = _find("_C._get_math_sdp_allow_fp16_bf16_reduction")
allows_float16_sums = _find("_C._get_cublas_allow_fp16_reduced_precision_reduction")
allows_bfloat16_sums = _find("_C._get_cublas_allow_bf16_reduced_precision_reduction")
allows_float16_accumulation = _find("_C._get_cublas_allow_fp16_accumulation")
is_cudnn_enabled = _find("_C._get_cudnn_enabled")
is_cudnn_benchmarking = _find("_C._get_cudnn_benchmark")
is_cudnn_deterministic = _find("_C._get_cudnn_deterministic")

# ---- CUDA ----

cuda_has_started = _global_reader("cuda", "_initialized")
is_in_bad_fork = _find("cuda._is_in_bad_fork")
when_cuda_starts = _find("cuda._lazy_call")
current_gpu = _find("_C._cuda_getDevice", needed=_HAS_CUDA)
is_capturing: Callable[[], bool] = _find("_C._cuda_isCurrentStreamCapturing", needed=_HAS_CUDA)
free_block = _find("_C._cuda_cudaCachingAllocator_raw_delete", needed=_HAS_CUDA)
observe_out_of_memory = _find("_C._cuda_attach_out_of_memory_observer", needed=_HAS_CUDA)

# ---- Transformer layers ----

is_left_aligned = _find("_nested_tensor_from_mask_left_aligned", needed=False)
nested_from_mask = _find("_nested_tensor_from_mask", needed=False)
activated_product = _find("_addmm_activation", needed=False)
encoder_layer = _find("_transformer_encoder_layer_fwd", needed=False)


# ---- Collectives ----

GROUPS_MODULE = "torch.distributed.distributed_c10d"
world = _find("distributed.distributed_c10d._world", needed=torch.distributed.is_available())


def script_type_name(value: Any) -> str:
    """Names a script object's type. There is none to try at import, so an error here declines the call."""
    return str(value._type().qualified_name())


# ---- Dynamo. Importing torch loads only its native half, and we never import the other. ----

set_eval_frame = _find("_C._dynamo.eval_frame.set_eval_frame")
set_compiled_frame_count = _find("_C._dynamo.eval_frame.set_fullgraph_compiled_frame_count", needed=False)
set_code_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
FrameStrategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
FrameAction = _find("_C._dynamo.eval_frame._FrameAction")
disable_dynamo: Callable[[Callable[..., Any]], Callable[..., Any]] = _find("_disable_dynamo")


def run_while_tracing(function: Callable[[], Any]) -> Callable[[], Any]:
    """Marks a function as torch.compiler.assume_constant_result does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def may_break_graph() -> bool:
    """Whether the Dynamo trace under way may be broken. If its tracer has changed, the answer is yes."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        is_whole = tracer.one_graph or tracer.export or tracer.error_on_graph_break
        return not is_whole and tracer.output.is_root_tracer()  # the others are for ops like torch.cond
    except (AttributeError, KeyError):
        return True
