"""What the rest of dsgraph asks of torch, answered with torch's public API alone.

That is enough to run torch's targets eagerly, which is all that happens with a release of torch that we
cannot connect to. connected.py adds recording.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._base.objects import is_a
from dsgraph._base.regions import Regions
from dsgraph._torch import fine_tuning, private
from dsgraph._torch.grad_mode import GradModeCalls, in_grad_mode, is_autograds_refusal, is_dropping
from dsgraph._torch.library import TORCH

if TYPE_CHECKING:
    from dsgraph._torch.recorder import TorchRecorder
    from dsgraph._torch.templates.draft import Draft

_T = TypeVar("_T")


def modules_in(*snapshots: _C.Snapshot) -> list[torch.nn.Module]:
    return [value for snapshot in snapshots for value in snapshot.objects() if is_a(value, torch.nn.Module)]


def optimizers_in(*snapshots: _C.Snapshot) -> list[torch.optim.Optimizer]:
    return [x for snapshot in snapshots for x in snapshot.objects() if is_a(x, torch.optim.Optimizer)]


class _GivingUp(TorchFunctionMode):
    def __init__(self, cause: str) -> None:
        super().__init__()
        self._cause = cause

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _C.give_up("torch-version", self._cause)
        return func(*args, **kwargs or {})


class TorchSupport:
    library = TORCH
    tensor_type = torch.Tensor
    immutable_types: tuple[type, ...] = (torch.dtype, torch.device, torch.layout, torch.memory_format)
    argument_types: tuple[type, ...] = (*immutable_types, torch.Generator)
    """Native objects that may be arguments, since their changes are followed or make no difference."""

    grad_mode = staticmethod(torch.is_grad_enabled)
    is_autograds_refusal = staticmethod(is_autograds_refusal)
    watch_optimizers = staticmethod(fine_tuning.watch)
    set_grad_mode = staticmethod(private.set_grad_enabled or torch.set_grad_enabled)
    is_exporting = staticmethod(torch.compiler.is_exporting)
    is_dynamo_tracing = staticmethod(torch.compiler.is_dynamo_compiling)
    traced_call: Callable[..., Any] | None = None
    """What Dynamo is given in place of a wrapper's `__call__`."""

    def __init__(self, problem: str) -> None:
        self._cause = f"dsgraph cannot record torch {torch.__version__}, because {problem}"

    @staticmethod
    def is_module(value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    @staticmethod
    def note_use_on_default_stream(tensor: torch.Tensor) -> None:
        """Keeps torch from reusing its memory on another stream while our kernels are still queued."""
        tensor.record_stream(torch.cuda.default_stream(tensor.device))

    @staticmethod
    def generators_among(values: list[object]) -> list[torch.Generator]:
        """Lists the generators among the values, and the default ones."""
        found = [value for value in values if isinstance(value, torch.Generator)]
        return [torch.default_generator, *torch.cuda.default_generators, *found]

    @staticmethod
    def modes() -> dict[str, object]:
        """The switches that are most often why a call needs another program."""
        return {
            "torch's grad mode": torch.is_grad_enabled(),
            "inference mode": torch.is_inference_mode_enabled(),
            "the default dtype": torch.get_default_dtype(),
            "autocast": any(map(torch.is_autocast_enabled, ("cpu", "cuda"))),
        }

    # ---- Gradients ----

    @staticmethod
    def gets_gradient(value: Any) -> bool:
        """Whether an op on it would now be differentiated."""
        return TorchSupport.keeps_histories() and is_a(value, torch.Tensor) and value.requires_grad

    @staticmethod
    def keeps_histories() -> bool:
        """Whether grad mode is on, and no enclosing call is going to drop what that makes."""
        return torch.is_grad_enabled() and not is_dropping()

    def without_grad(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return in_grad_mode(False, function, *args, **kwargs)

    def grad_mode_calls(self, state: _C.Snapshot) -> GradModeCalls | None:
        """Without one, inference runs under no-grad."""
        return None

    def marks_of_effects(self, state: _C.Snapshot, call: _C.Snapshot) -> object:
        """Gives what differs after an op has written to one of these tensors, or has drawn."""
        return None

    optimizers_in = staticmethod(optimizers_in)

    def check_no_transform(self) -> None:
        """Declines a call whose derivatives are taken in another way than by a backward pass."""

    def in_own_pass(self, function: Callable[..., _T], *args: Any) -> _T:
        """Calls it where a recorded call's autograd nodes can run."""
        raise NotImplementedError

    def check_gradients(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        """Declines a call that would lose gradients by running under no-grad."""
        if any(map(self.gets_gradient, self._given(call))):
            raise Decline("grad", "an argument requires grad")
        may_train = torch.is_grad_enabled() and (state.training or call.training)
        for module in modules_in(state, call) if may_train else ():
            if module.training and any(map(self.gets_gradient, self._weights(module))):
                raise Decline("grad", f"a {type(module).__name__} is in training mode with trainable weights")

    def _given(self, call: _C.Snapshot) -> Iterable[object]:
        return call.objects()

    def _weights(self, module: torch.nn.Module) -> Iterable[object]:
        return module.parameters(recurse=False)

    # ---- Recording ----

    def refusal(self, state: _C.Snapshot, call: _C.Snapshot) -> Decline | None:
        """Gives one if the call has torch's objects, and this release of torch cannot be recorded."""
        objects = (*state.objects(), *call.objects())
        uses_torch = any(is_a(value, (torch.Tensor, torch.nn.Module)) for value in objects)
        return Decline("torch-version", self._cause) if uses_torch else None

    def refusing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, for a recording with no torch recorder. That declines if it calls torch after all."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with _GivingUp(self._cause):
                return function(*args, **kwargs)

        return lambda *args, **kwargs: self.without_grad(call, args, kwargs)

    def recorder(
        self, recording: _C.Recording, regions: Regions, state: _C.Snapshot, call: _C.Snapshot, lowers: bool
    ) -> "TorchRecorder | None":
        return None

    def draft(
        self, recorder: "TorchRecorder", regions: Regions, call: _C.Snapshot, groups: list[int] | None
    ) -> "Draft":
        """Begins a template for the call that this recorder has logged."""
        raise NotImplementedError

    def unobserved(self, function: Callable[[], _T]) -> _T:
        """Calls it out of the sight of a recorder's modes."""
        return function()

    def native_state(self, value: object) -> Iterable[tuple[str, Callable[[], object]]]:
        """Gives each attribute that one of torch's native objects hides from guards, and a way to read it."""
        return ()

    def is_unguarded_setting(self, module: str, getter: object) -> bool:
        """Whether this native function of that module reads a setting that no call's key holds."""
        return False

    def global_state(self) -> tuple[Any, ...]:
        """What is guarded along with every target."""
        return ()

    def settle_switches(self) -> None:
        """Comes before a call's key is taken for a recording."""

    def check_recordable(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        """Raises Decline for a call that cannot be recorded, whatever it does."""

    def dynamo_reporter(self, report: Callable[[Decline], None]) -> Callable[[], None] | None:
        """What `traced_call` calls when it has to pass a wrapper over."""
        return None

    def route_calls(self, module: torch.nn.Module, *, through_wrapper: bool) -> None:
        """Makes Dynamo go through a module's wrapper, or no longer."""
