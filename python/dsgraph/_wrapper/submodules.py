"""A wrapper on every module of a model, installed in place.

Both libraries' modules send a call to `_compiled_call_impl` if they have one, and that leaves their class,
`forward` and children as they are. Nothing has to choose which wrappers are in use: a module that replays
never calls its children, and one that is being recorded takes them inline.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._C import torch_support
from dsgraph._record import gradients
from dsgraph._wrapper.eager import Invocation
from dsgraph._wrapper.options import Options
from dsgraph._wrapper.refusals import UNEXPECTED
from dsgraph._wrapper.resting import CHILDS_PATIENCE
from dsgraph._wrapper.wrapper import Wrapper, wrapper_of
from dsgraph.nn import Module

_CALLED = "_compiled_call_impl"
_STORED = "_dsgraph_call"
"""The same wrapper. Copies and pickles leave the first attribute out, and rebuilding this one restores it."""

_parent_has_declined = ContextVar("parent_has_declined", default=True)


class SubmoduleWrapper(Wrapper):
    counts_inline_calls = False

    def __init__(self, module: Any, options: Options, *, is_root: bool) -> None:
        super().__init__(module, options)
        self.is_root = is_root

    def _expects(self, reason: str) -> bool:
        """A child may well be changed on each call by its own parent."""
        return not self.is_root if reason == "changed" else reason not in UNEXPECTED

    # A parent that backs off is meeting ever-new shapes. So are many of its children, at every level, and
    # each would otherwise spend its own free recordings on them.

    def _run_eagerly(self, reason: str | None, invocation: Invocation, cause: str = "") -> Any:
        before = _parent_has_declined.get()
        try:
            _parent_has_declined.set(reason is not None)
            return super()._run_eagerly(reason, invocation, cause)
        finally:
            _parent_has_declined.set(before)

    def _admits(self, key: bytes, *, wary: bool = False) -> bool:
        return super()._admits(key, wary=wary or not (self.is_root or _parent_has_declined.get()))

    # The root decides whether a call is inference, and if so says that no gradients are wanted. A child that
    # is not told so may be part of a training step, even in evaluation mode, and must not drop its weights'
    # gradients.

    def _patience(self, state: _C.Snapshot, call: _C.Snapshot, reason: str | None) -> int:
        return super()._patience(state, call, reason) if self.is_root else CHILDS_PATIENCE

    def _follows_requires_grad(self) -> bool:
        return super()._follows_requires_grad() or not self.is_root

    def _check_weights(self, state: _C.Snapshot, needs_grad: Callable[[object], bool]) -> None:
        if not self.is_root and any(map(needs_grad, state.objects())):
            raise Decline("grad", "it has trainable weights, and is called in grad mode as part of a model")

    def _check_inference(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        super()._check_inference(state, call)
        if _C.grad_mode():
            self._check_weights(state, gradients.requires_grad)

    def _check_gradients(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        super()._check_gradients(state, call)
        if (torch := torch_support()) and not self.options.differentiable:
            self._check_weights(state, torch.gets_gradient)


def is_module(value: object) -> bool:
    torch = torch_support()
    is_either = isinstance(value, Module) or (torch is not None and torch.is_module(value))
    return is_either and type(value) is not _C.Graphed


def wrapper_on(module: object) -> SubmoduleWrapper | None:
    graphed = getattr(module, "__dict__", {}).get(_CALLED)
    wrapper = wrapper_of(graphed)[0] if type(graphed) is _C.Graphed else None
    return wrapper if isinstance(wrapper, SubmoduleWrapper) else None


def wrappers_in(model: Any) -> dict[str, SubmoduleWrapper]:
    """Gives the wrappers under their modules' names, parents first."""
    return {name: wrapper for name, module in model.named_modules() if (wrapper := wrapper_on(module))}


def attach(module: Any, options: Options, *, is_root: bool) -> _C.Graphed:
    graphed = _C.graphed_method(module, "_call_impl", SubmoduleWrapper(module, options, is_root=is_root))
    vars(module).update({_CALLED: graphed, _STORED: graphed})
    return graphed


def _route_dynamo(module: Any, *, through_wrapper: bool) -> None:
    if (torch := torch_support()) and torch.is_module(module):
        torch.route_calls(module, through_wrapper=through_wrapper)


def attach_all(model: Any, options: Options) -> None:
    for module in model.modules():
        # One that torch has compiled stays so.
        if vars(module).get(_CALLED) is None or wrapper_on(module):
            attach(module, options, is_root=module is model)
            _route_dynamo(module, through_wrapper=True)


def detach_all(model: Any) -> None:
    for module in model.modules():
        if wrapper_on(module):
            del vars(module)[_CALLED]
        vars(module).pop(_STORED, None)
        _route_dynamo(module, through_wrapper=False)
