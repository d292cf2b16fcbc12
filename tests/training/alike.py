"""Runs the same training code on a graphed model and on an eager copy, and compares all that it can see."""

import copy

import torch
from helpers import assert_close
from torch import nn

import dsgraph as dg

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def mlp(dropout=0.2):
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 4)
    return nn.Sequential(*layers)


def convnet():
    layers = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Conv2d(8, 4, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Function(nn.Module):
    """A module whose forward pass is `function(module, *args)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def visible(model):
    weights = list(model.parameters())
    return [weights, [weight.grad for weight in weights], list(model.buffers())]


def graphed(model, **options):
    return dg.Graphed(model, **{"differentiable": True, "strict": True} | options)


def agree(model, script, rounds=4, wrap=graphed, **tolerances):
    """`script` gets something to call, its model and the round. Gives the wrapper."""
    eager = copy.deepcopy(model)
    wrapper = wrap(model)
    for at in range(rounds):
        seen = []
        for call, own in ((wrapper, model), (eager, eager)):
            torch.manual_seed(at)
            seen.append([script(call, own, at), visible(own), torch.rand(())])
        assert_close(*seen, **CLOSE | tolerances)
    return wrapper


def forward_and_backward(*shape, device="cpu"):
    def script(call, model, at):
        x = torch.randn(shape).to(device).requires_grad_()
        y = call(x)
        y.square().sum().backward()
        return y, x.grad

    return script


def assert_replays_both_ways(wrapper):
    stats = dg.stats(wrapper)
    assert stats.replays and stats.backward.replays, dg.explain(wrapper)
    assert not stats.eager_calls and not stats.backward.eager_calls, dg.explain(wrapper)
