"""Our side of torch for a release that has all we need. Making one connects the C core to torch's tensors."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._base.objects import is_a
from dsgraph._base.regions import Regions
from dsgraph._torch import dispatch, dynamo, gpu, gpu_memory, hooks, layout_probe, private, switches
from dsgraph._torch.grad_mode import GradModeCalls
from dsgraph._torch.recorder import TorchRecorder
from dsgraph._torch.support import TorchSupport, modules_in
from dsgraph._torch.templates.draft import Draft
from dsgraph._torch.training.nodes import in_own_pass

_T = TypeVar("_T")


class ConnectedSupport(TorchSupport):
    traced_call = staticmethod(dynamo.call)

    def __init__(self) -> None:
        self._connect = functools.partial(
            _C.connect_torch,
            tensor_type=torch.Tensor,
            parameter_type=torch.nn.Parameter,
            device_type=torch.device,
            generator_type=torch.Generator,
            handle_type=torch.utils.hooks.RemovableHandle,
            exchange=torch.Tensor.__dlpack_c_exchange_api__,
            mark_written=private.increment_versions,
            words=layout_probe.probe(),
        )
        switches.try_reading()
        self.connect_switches()
        os.register_at_fork(after_in_child=self.connect_switches)
        _C.connect_dynamo(private.set_eval_frame, private.set_compiled_frame_count, dynamo.call)
        gpu_memory.share_once_started()

    def connect_switches(self) -> None:
        self._connect(switches=switches.readers())

    in_own_pass = staticmethod(in_own_pass)

    def check_no_transform(self) -> None:
        # Neither shows in grad mode, nor in the flags of the arguments.
        if private.is_transforming() or private.dual_level() >= 0:
            raise Decline("grad", "it is called under a torch.func transform or forward-mode differentiation")

    def grad_mode_calls(self, state: _C.Snapshot) -> GradModeCalls:
        return GradModeCalls(state)

    def marks_of_effects(self, state: _C.Snapshot, call: _C.Snapshot) -> object:
        tensors = [x for each in (state, call) for x, *_ in each.tensors() if is_a(x, torch.Tensor)]
        generators = [torch.default_generator, *torch.cuda.default_generators]
        draws = [generator.get_state().numpy().tobytes() for generator in generators]
        return draws, [private.version_of(tensor) for tensor in tensors if not tensor.is_inference()]

    def _given(self, call: _C.Snapshot) -> Iterable[object]:
        return (tensor for tensor, *_ in call.tensors()[: call.num_given])

    def _weights(self, module: torch.nn.Module) -> Iterable[object]:
        """Gives the module's own weights.

        Unlike `parameters`, this runs no method that the user may have overridden.
        """
        weights: Iterable[object] = private.own_parameters(module).values()
        return weights

    def refusal(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        return None

    def recorder(
        self, recording: _C.Recording, regions: Regions, state: _C.Snapshot, call: _C.Snapshot, lowers: bool
    ) -> TorchRecorder:
        return TorchRecorder(recording, regions, state, call, lowers)

    def draft(
        self, recorder: TorchRecorder, regions: Regions, call: _C.Snapshot, groups: list[int] | None
    ) -> Draft:
        return Draft(recorder, regions, call, groups)

    def unobserved(self, function: Callable[[], _T]) -> _T:
        result: _T = dispatch.unseen(function)
        return result

    def native_state(self, value: Any) -> Iterable[tuple[str, Callable[[], object]]]:
        names = private.script_attributes(value) if is_a(value, torch.ScriptObject) else ()
        return [(name, functools.partial(value.getattr, name)) for name in names]

    def is_unguarded_setting(self, module: str, getter: object) -> bool:
        return module == private.NATIVE_MODULE and not switches.has(getter)

    def global_state(self) -> tuple[Any, ...]:
        return private.GLOBAL_HOOKS, torch.default_generator

    def settle_switches(self) -> None:
        switches.settle()

    def check_recordable(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        if private.dispatch_depth() or private.function_depth() or private.is_tracing():
            raise Decline(
                "mode", "a torch dispatch mode, function mode or trace is active, and has to see every op"
            )
        if gpu.is_capturing():
            raise Decline("mode", "it is called inside the capture of another CUDA graph")
        hooks.check(modules_in(state, call))

    def dynamo_reporter(self, report: Callable[[Decline], None]) -> Callable[[], None]:
        return dynamo.reporter(report)

    def route_calls(self, module: torch.nn.Module, *, through_wrapper: bool) -> None:
        dynamo.route_calls(module, through_wrapper=through_wrapper)
