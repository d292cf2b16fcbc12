"""The few boxes that torchvision's AnchorGenerator spreads over its grids.

They are tensors on a module, but no weights. A program checks them, as it would a host read, and in return
everything that is computed from them and from shapes is a constant.
"""

import sys

import torch

from dsgraph import _C
from dsgraph._torch.shadows import modules_in


def cell_anchor_storages(state: _C.Snapshot, call: _C.Snapshot) -> set[torch.UntypedStorage]:
    """Only those on the CPU: to check a GPU's, the host would have to wait for it."""
    anchor_utils = sys.modules.get("torchvision.models.detection.anchor_utils")
    if anchor_utils is None:
        return set()
    lists = [
        vars(module).get("cell_anchors")
        for module in modules_in(state, call)
        if isinstance(module, anchor_utils.AnchorGenerator)
    ]
    return {
        cells.untyped_storage()
        for levels in lists
        if isinstance(levels, list)
        for cells in levels
        if type(cells) is torch.Tensor and cells.is_cpu and cells.layout is torch.strided
    }
