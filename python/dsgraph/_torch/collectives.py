"""Torch's distributed collectives, as foreign steps. Each is waited for where it is called."""

from typing import TYPE_CHECKING, Any

import torch

from dsgraph._capture.tensors import is_dense
from dsgraph._errors import Decline

if TYPE_CHECKING:
    from dsgraph._torch.schema import Op


def is_blocking(op: "Op", args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """To wait early for any other kind, such as a send, could hang ranks that eager would not."""
    return op.name.startswith("c10d::") and op.argument("async_op", args, kwargs) is False


def check_supported(op: "Op", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if "c10d" not in op.name.partition("::")[0]:
        return
    if not is_blocking(op, args, kwargs):
        raise Decline("unsupported", f"{op.name} is no blocking collective, so it may finish after the call")
    # Gloo often ignores strides, and so touches memory beside such a tensor. A replay gives it a copy.
    for tensor in op.operands(args, kwargs):
        if tensor.layout is torch.strided and not is_dense(tensor.shape, tensor.stride()):
            raise Decline("unsupported", f"{op.name} is given a tensor with gaps or repeats")


def wait(result: Any) -> None:
    work = torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    if work is not None:
        work.wait()


def check_group(op: "Op", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The default group is a global of torch's, which no guard follows."""
    group = torch.distributed.ProcessGroup.unbox(op.argument("process_group", args, kwargs))
    if group not in torch.distributed.distributed_c10d._world.pg_map:
        raise RuntimeError(
            f"the process group of {op.name} has been destroyed; call dsgraph.reset on the wrapper"
        )
