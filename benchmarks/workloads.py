"""Eleven reference workloads: unmodified third-party models with seeded random weights, in eval mode.

Each takes and returns tensors, and needs no download. `inputs()` gives new values on every call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Inputs = Callable[[], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Workload:
    module: nn.Module
    inputs: Inputs


class Adapter(nn.Module):
    """Calls `use(model, *tensors)`, for models that take or return more than tensors."""

    def __init__(self, model: nn.Module, use: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.use = use

    def forward(self, *tensors: Tensor) -> Any:
        return self.use(self.model, *tensors)


def normal(*shapes: tuple[int, ...]) -> Inputs:
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def mlp() -> Workload:
    model = nn.Sequential()
    for _ in range(8):
        model.extend([nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()])
    return Workload(model, normal((1, 64)))


def gru_steps() -> Workload:
    def run(cell: nn.GRUCell, sequence: Tensor, hidden: Tensor) -> Tensor:
        for element in sequence.unbind():
            hidden = cell(element, hidden)
        return hidden

    return Workload(Adapter(nn.GRUCell(64, 64), run), normal((32, 1, 64), (1, 64)))


def image_workload(model: nn.Module, side: int) -> Workload:
    """A new batch norm does nothing, so each gets random weights and the statistics of one batch."""
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
        nn.init.uniform_(norm.weight, 0.5, 1.0)
        nn.init.normal_(norm.bias, std=0.1)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, side, side))
    return Workload(model, normal((1, 3, side, side)))


def mobilenet() -> Workload:
    from torchvision import models

    return image_workload(models.mobilenet_v3_small(), 224)


def resnet50() -> Workload:
    from torchvision import models

    return image_workload(models.resnet50(), 224)


class ProposalNetwork(nn.Module):
    """A detector's first stage: a ResNet-18 feature pyramid, the head on each level, and the anchors."""

    def __init__(self) -> None:
        from torchvision.models.detection import anchor_utils, backbone_utils, rpn

        super().__init__()
        self.pyramid = backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d
        )
        self.head = rpn.RPNHead(256, 3)
        self.anchors = anchor_utils.AnchorGenerator(
            [(32 << level,) for level in range(5)], [(0.5, 1.0, 2.0)] * 5
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        from torchvision.models.detection.image_list import ImageList

        levels = list(self.pyramid(images).values())
        objectness, offsets = self.head(levels)
        boxes = self.anchors(ImageList(images, [tuple(image.shape[1:]) for image in images]), levels)
        return (*objectness, *offsets, boxes[0])


def rpn() -> Workload:
    return image_workload(ProposalNetwork(), 256)


def minilm(tokens: int) -> Workload:
    from transformers import BertConfig, BertModel

    def inputs() -> tuple[Tensor, ...]:
        return torch.randint(30000, (1, tokens)), (torch.arange(tokens) < tokens - 2).long()[None]

    bert = BertModel(
        BertConfig(hidden_size=384, intermediate_size=1536, num_attention_heads=12, num_hidden_layers=6)
    )
    return Workload(
        Adapter(bert, lambda model, ids, mask: model(ids, attention_mask=mask).last_hidden_state), inputs
    )


def gpt2_8() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = Adapter(GPT2LMHeadModel(GPT2Config(n_layer=6)), lambda gpt, ids: gpt(ids, use_cache=False).logits)
    return Workload(model, lambda: (torch.randint(50000, (1, 8)),))


def unet() -> Workload:
    from diffusers import UNet2DConditionModel

    def inputs() -> tuple[Tensor, ...]:
        return torch.randn(1, 4, 32, 32), torch.randint(1000, (1,)).float(), torch.randn(1, 77, 256)

    model = UNet2DConditionModel(
        sample_size=32,
        cross_attention_dim=256,
        block_out_channels=(64, 128, 256),
        down_block_types=["CrossAttnDownBlock2D"] * 2 + ["DownBlock2D"],
        up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 2,
    )
    return Workload(Adapter(model, lambda denoiser, *tensors: denoiser(*tensors).sample), inputs)


def vae(use: Callable[..., Tensor], shape: tuple[int, ...]) -> Workload:
    """Stable Diffusion's autoencoder, at full width."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        latent_channels=4,
        layers_per_block=2,
        block_out_channels=(128, 256, 512, 512),
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
    )
    return Workload(Adapter(model, use), normal(shape))


BUILDERS: dict[str, Callable[[], Workload]] = {
    "mlp": mlp,
    "gru_steps": gru_steps,
    "mobilenet": mobilenet,
    "minilm_16": partial(minilm, 16),
    "minilm_128": partial(minilm, 128),
    "gpt2_8": gpt2_8,
    "resnet50": resnet50,
    "rpn": rpn,
    "unet": unet,
    "vae_encode": partial(vae, lambda model, image: model.encode(image).latent_dist.mean, (1, 3, 128, 128)),
    "vae_decode": partial(vae, lambda model, latent: model.decode(latent).sample, (1, 4, 16, 16)),
}


def build(name: str, builders: dict[str, Callable[[], Workload]] = BUILDERS) -> Workload:
    torch.manual_seed(0)
    workload = builders[name]()
    workload.module.eval()
    return workload


def relative_error(actual: Any, expected: Any) -> float:
    """The largest relative L2 error over a tensor, or over a tuple of them."""
    if isinstance(expected, tuple):
        return float(
            torch.tensor([relative_error(*pair) for pair in zip(actual, expected, strict=True)]).max()
        )
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
