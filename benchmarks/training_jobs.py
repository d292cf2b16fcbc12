"""Four training jobs, as users write them. Each has a model, a source of batches and a loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Job(NamedTuple):
    model: nn.Module
    batch: Callable[[], tuple[torch.Tensor, ...]]
    loss: Callable[..., torch.Tensor]
    """Takes the model, or a wrapper of it, and a batch."""
    learning_rate: float


def _classification(
    model: Callable[..., torch.Tensor], x: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    return F.cross_entropy(model(x), labels)


def policy() -> Job:
    layers = [(nn.Linear(width, 128), nn.LayerNorm(128), nn.Tanh()) for width in (32, 128, 128)]
    model = nn.Sequential(*(each for layer in layers for each in layer), nn.Linear(128, 8))
    return Job(model, lambda: (torch.randn(64, 32), torch.randint(8, (64,))), _classification, 3e-4)


def resnet18() -> Job:
    from torchvision import models

    model = models.resnet18(num_classes=10)
    return Job(model, lambda: (torch.randn(32, 3, 32, 32), torch.randint(10, (32,))), _classification, 1e-4)


def minilm() -> Job:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def batch() -> tuple[torch.Tensor, ...]:
        mask = (torch.arange(32) < torch.randint(8, 32, (8, 1))).long()
        return torch.randint(1000, 30000, (8, 32)) * mask, mask, torch.randint(2, (8,))

    def loss(model: Callable, ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    return Job(model.train(), batch, loss, 2e-5)


def lora() -> Job:
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(r=8, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), config)
    return Job(
        model.train(),
        lambda: (torch.randint(50000, (2, 32)),),
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        2e-4,
    )


JOBS = {job.__name__: job for job in (policy, resnet18, minilm, lora)}


def step_of(job: Job, model: Callable[..., object]) -> Callable[..., torch.Tensor]:
    """`model` is the job's, or a wrapper of it."""
    weights = [weight for weight in job.model.parameters() if weight.requires_grad]
    optimizer, loss_of = torch.optim.AdamW(weights, job.learning_rate, fused=True), job.loss

    def step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
