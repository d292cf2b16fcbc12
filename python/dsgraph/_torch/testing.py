"""What `dsgraph.testing` needs of torch."""

import numpy as np
import torch


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor | None:
    """All of its storage, if it has any. A write to this is no concern of autograd's."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def host_copy(tensor: torch.Tensor) -> np.ndarray:
    dtype = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def generators_among(values: list[object]) -> list[torch.Generator]:
    """And the default ones."""
    found = [value for value in values if isinstance(value, torch.Generator)]
    return [torch.default_generator, *torch.cuda.default_generators, *found]
