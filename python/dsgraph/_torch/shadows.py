"""Torch's tensors as the recorder knows them.

Each torch storage has a shadow: a symbolic tensor of ours that covers it. A torch tensor is the view of
that shadow with its own shape, strides and offset, so torch's view ops need no recording at all.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._base.regions import Regions
from dsgraph._base.tensors import is_dense, span
from dsgraph._torch import private
from dsgraph._torch.library import DTYPES, TORCH, has_memory, to_dlpack
from dsgraph._torch.unseen import Blanks

PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
Reinterpret = Callable[[_C.Tensor, torch.Tensor], _C.Tensor]
"""Takes the shadow of a tensor's storage, and gives one with the same bytes in that tensor's dtype."""


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span(tensor.shape, tensor.stride()) * tensor.itemsize


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a_start < b_end and b_start < a_end


def any_overlap(tensors: list[torch.Tensor]) -> bool:
    extents = sorted(_extent(tensor) for tensor in tensors if tensor.numel())
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(extents))


def _check_supported(tensor: torch.Tensor) -> None:
    if type(tensor) not in PLAIN_TYPES:
        raise Decline("unsupported", f"it uses a {type(tensor).__name__}, a subclass of torch.Tensor")
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.cuda)):
        raise Decline("unsupported", f"it uses a tensor on {tensor.device}, which is no CPU or NVIDIA GPU")
    if tensor.dtype not in DTYPES:
        raise Decline("unsupported", f"it uses a {tensor.dtype} tensor")
    if not has_memory(tensor) or private.is_zero_tensor(tensor):
        raise Decline("unsupported", "it uses a tensor that is sparse, nested, or wrapped by a transform")
    if tensor.is_neg() or tensor.is_conj() or tensor.ndim > _C.MAX_RANK:
        raise Decline(
            "unsupported",
            f"it uses a tensor that is lazily negated or conjugated, or of over {_C.MAX_RANK} dimensions",
        )


class Shadows:
    """The shadows of one recording. It is also that recording's Tracker for torch."""

    library = TORCH

    def __init__(self, recording: _C.Recording, regions: Regions, reinterpret: Reinterpret) -> None:
        self._recording, self._regions, self._reinterpret = recording, regions, reinterpret
        self.gpus: set[int] = set()
        self.blanks = Blanks()
        self.may_return_histories = False
        # Weak, so that a recorded call frees its temporaries as eager does. A function stands for a shadow
        # that it will define when called.
        self._made: weakref.WeakKeyDictionary[Any, _C.Tensor | Callable[[], None]] = (
            weakref.WeakKeyDictionary()
        )
        self._borrowed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._excused: weakref.WeakSet[Any] = weakref.WeakSet()
        self._returned: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()
        self._stand_ins: dict[tuple[int, torch.dtype], _C.Tensor] = {}
        self._versions = {
            id(member.tensor): private.version_of(member.tensor)
            for region in regions.all
            for member in region.members
            if isinstance(member.tensor, torch.Tensor) and not member.tensor.is_inference()
        }

    @property
    def on_gpu(self) -> bool:
        return bool(self.gpus)

    def admit(self, tensor: torch.Tensor) -> None:
        """Declines what we cannot follow. Shadows have no device, so this tells the recording of a GPU."""
        _check_supported(tensor)
        if tensor.is_cuda and tensor.get_device() not in self.gpus:
            self.gpus.add(tensor.get_device())
            try:
                self._recording.use_device(str(tensor.device))
            except (RuntimeError, ValueError) as error:
                raise Decline("device", str(error)) from None

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        """Whether its memory was allocated during this call."""
        return has_memory(tensor) and tensor.untyped_storage() in self._made

    def _region_of(self, tensor: torch.Tensor) -> int | None:
        return self._regions.holding(*_extent(tensor))

    def check_not_filled(self, tensors: list[torch.Tensor], *, are_constant: bool = False) -> None:
        """Comes before their first use. What was written unseen can be recorded only if it is constant."""
        for tensor in self.blanks.take_filled(tensors):
            if not are_constant:
                raise Decline("escape", "native code writes to a tensor's memory behind torch's dispatcher")
            self.of(tensor).copy_(self.literal(tensor))

    def callers_tensors(self) -> list[torch.Tensor]:
        members = (member for region in self._regions.all for member in region.members)
        return [member.tensor for member in members if isinstance(member.tensor, torch.Tensor)]

    def stays_in_place(self, tensor: torch.Tensor) -> bool:
        """Whether a program would read it in the caller's own memory, at this point."""
        index = None if self.is_fresh(tensor) or not tensor.numel() else self._region_of(tensor)
        if index is None or self._recording.written()[index]:
            return False
        return tensor.is_cpu or any(member.in_state for member in self._regions.all[index].members)

    def check_writable(self, tensor: torch.Tensor) -> None:
        if tensor.untyped_storage() in self._borrowed:
            raise Decline("escape", "it writes to memory that belongs to NumPy")
        if _C.may_repeat(tensor.shape, tensor.stride()):
            raise Decline("unsupported", "it writes to a tensor whose elements share memory")

    def excuse(self, tensors: list[torch.Tensor]) -> None:
        """Lets these outlive the call, since a replay hands copies to the same custom op."""
        self._excused.update(tensor.untyped_storage() for tensor in tensors)

    def of(self, tensor: torch.Tensor) -> _C.Tensor:
        self.admit(tensor)
        dtype = DTYPES[tensor.dtype]
        if tensor.numel() == 0:
            return self._recording.symbolic(tensor.shape, tensor.stride(), dtype)
        storage = tensor.untyped_storage()
        whole = self._made.get(storage)
        if whole is None:
            return self._of_callers(tensor)
        if callable(whole):
            whole()
            return self.of(tensor)
        if whole.numel() == 0:  # resized since, as an out= argument is
            self._add_blank(tensor)
            return self.of(tensor)
        if whole.numel() * whole.dtype.itemsize != storage.nbytes():
            raise Decline("unsupported", "it resizes a tensor")
        if whole.dtype is not dtype:
            if storage in self._borrowed or storage.nbytes() % dtype.itemsize:
                raise Decline("unsupported", "it reads a tensor's memory as another dtype")
            whole = self._made[storage] = self._reinterpret(whole, tensor)
        return _C.as_strided(whole, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _callers_region(self, tensor: torch.Tensor) -> int:
        index = self._region_of(tensor)
        if index is None:
            raise Decline(
                "unknown-tensor", "it uses a tensor that is neither an argument nor reachable from the target"
            )
        return index

    def callers_tensor_at(self, tensor: torch.Tensor) -> Any:
        """An argument or a weight in the same memory."""
        return self._regions.all[self._callers_region(tensor)].members[0].tensor

    def _of_callers(self, tensor: torch.Tensor) -> _C.Tensor:
        index = self._callers_region(tensor)
        region = self._regions.all[index]
        offset, misalignment = divmod(tensor.data_ptr() - region.start, tensor.itemsize)
        if misalignment:
            raise Decline("unsupported", "it reads the same memory as two dtypes")
        if (index, tensor.dtype) not in self._stand_ins:
            length = (region.end - region.start) // tensor.itemsize
            self._stand_ins[index, tensor.dtype] = self._recording.symbolic(
                length, 1, DTYPES[tensor.dtype], index
            )
        return _C.as_strided(self._stand_ins[index, tensor.dtype], tensor.shape, tensor.stride(), offset)

    def _add_blank(self, tensor: torch.Tensor) -> None:
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        whole = self._made[tensor.untyped_storage()] = self._recording.symbolic(
            length, 1, DTYPES[tensor.dtype]
        )
        self._recording.define(whole, _C.zeros((), dtype=whole.dtype).expand(length))

    def add(self, tensor: torch.Tensor, value: _C.Tensor) -> None:
        """Notes that an op made `tensor`, in new memory, and that it holds `value`."""
        storage = tensor.untyped_storage()
        if tensor.numel() * tensor.itemsize == storage.nbytes() and is_dense(tensor.shape, tensor.stride()):
            whole = self._made[storage] = self._recording.symbolic(tensor.shape, tensor.stride(), value.dtype)
            self._recording.define(whole, value)
        elif tensor.numel() and _C.may_repeat(tensor.shape, tensor.stride()):
            raise Decline("unsupported", "it makes a new tensor whose elements share memory")
        else:
            if not isinstance(self._made.get(storage), _C.Tensor):
                self._add_blank(tensor)
            self.of(tensor).copy_(value)

    def add_lazily(self, tensor: torch.Tensor, define: Callable[[], None]) -> None:
        """Puts off the shadow of a result that is rarely used. `define` has to call `add` for it."""
        self._made[tensor.untyped_storage()] = define

    def literal(self, tensor: torch.Tensor) -> _C.Tensor:
        """Records its present values, as constants."""
        self.admit(tensor)
        return self._recording.literal(TORCH.on_host(tensor))

    def add_host_data(self, tensor: torch.Tensor, *, trusted: bool) -> None:
        """Adds a tensor from `torch.tensor`, or over an array. Unless `trusted`, it must be an argument's."""
        self.admit(tensor)
        if tensor.numel() and self._region_of(tensor) is not None:
            return
        if tensor.numel() and not trusted:
            raise Decline("escape", "it makes a tensor from host data that may come from a NumPy argument")
        storage = tensor.untyped_storage()
        if storage.resizable() or tensor.is_cuda or not tensor.numel():
            self.add(tensor, self.literal(tensor))
        else:  # NumPy still owns it, so each use reads it afresh and a write declines
            flat = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            self._made[storage] = _C.from_any_capsule(to_dlpack(flat))
            self._borrowed.add(storage)
            self._excused.add(storage)  # its shadow keeps it alive

    def have_been_written(self) -> bool:
        """Whether anyone has written to one of the caller's tensors since the recording began."""
        versions = self._versions
        return any(
            id(x) in versions and versions[id(x)] != private.version_of(x) for x in self.callers_tensors()
        )

    # ---- Tracker ----

    def recorded(self, tensor: torch.Tensor) -> _C.Tensor:
        if type(tensor) is not torch.Tensor or not (tensor.is_leaf or self.may_return_histories):
            raise Decline("result", "it returns a new tensor that is of a subclass or has a grad_fn")
        if tensor.is_leaf and tensor.requires_grad and (self.may_return_histories or self.is_fresh(tensor)):
            raise Decline("result", "it returns a new tensor that requires grad")
        if (
            self.is_fresh(tensor)
            and self._returned.setdefault(tensor.untyped_storage(), tensor.dtype) is not tensor.dtype
        ):
            raise Decline("result", "it returns the same memory as two dtypes")
        self.check_not_filled([tensor])
        return self.of(tensor)

    def count_strays(self, outputs: list[Any]) -> int:
        accounted = {id(tensor.untyped_storage()) for tensor in outputs}
        return sum(
            storage.nbytes() > 0 and id(storage) not in accounted and storage not in self._excused
            for storage in self._made
        )

    def marker(self, written: torch.Tensor) -> Callable[[Any], object] | None:
        """A write through `.data` does not move the version in eager, so it must not in a replay."""
        return (
            None
            if id(written) in self._versions and self._versions[id(written)] == private.version_of(written)
            else TORCH.mark_written
        )
