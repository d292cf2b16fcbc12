"""Which of a wrapper's calls of torch's are part of training."""

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._C import torch_support


def has_torchs_tensors(*snapshots: _C.Snapshot) -> bool:
    torch = torch_support()
    return torch is not None and any(torch.library.owns(x) for each in snapshots for x, *_ in each.tensors())


class Training:
    def __init__(self, *, differentiable: bool) -> None:
        self._differentiable = differentiable
        self.has_optimizer = False

    def finds_optimizer(self, state: _C.Snapshot) -> bool:
        """Whether this is the first state to have one."""
        torch = torch_support()
        is_first = torch is not None and not self.has_optimizer and bool(torch.optimizers_in(state))
        self.has_optimizer |= is_first
        return is_first

    def will_make_state(self, state: _C.Snapshot, call: _C.Snapshot) -> bool:
        """Whether it holds an optimizer whose first step will change it, and so is not worth recording."""
        optimizers = torch.optimizers_in(state) if self.has_optimizer and (torch := torch_support()) else ()
        groups = (group for each in optimizers if not each.state for group in each.param_groups)
        has_state = any("betas" in group or group.get("momentum") for group in groups)
        return has_state and self.keeps_histories(state, call)

    def allows(self, call: _C.Snapshot) -> bool:
        """Whether the call may use gradients: because the wrapper was told so, or as a whole step."""
        torch = torch_support()
        return torch is not None and (
            self._differentiable or self.has_optimizer or bool(torch.optimizers_in(call))
        )

    def keeps_histories(self, state: _C.Snapshot, call: _C.Snapshot) -> bool:
        """A step's results keep theirs unless it looks like inference in every other way."""
        if self._differentiable or not (self.allows(call) and (torch := torch_support())):
            return self._differentiable
        try:
            torch.check_gradients(state, call)
        except Decline:
            return True
        return False
