"""A function that zeroes gradients, runs both passes and steps an optimizer replays as one program."""

import copy
import functools
import signal

import pytest
import simulator
import torch
import torch.nn.functional as F
from alike import CLOSE, convnet, mlp, visible
from helpers import assert_close, assert_equal, only_program
from torch import nn, optim

import dsgraph as dg

ADAMW = functools.partial(optim.AdamW, lr=1e-2, fused=True)
OPTIMIZERS = {
    "adamw": ADAMW,
    "adam": functools.partial(optim.Adam, lr=1e-2, weight_decay=0.1, amsgrad=True, maximize=True, fused=True),
    "sgd": functools.partial(optim.SGD, lr=0.1, fused=True),
    "nesterov": functools.partial(
        optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, fused=True
    ),
    "dampened": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, maximize=True, fused=True),
    "unfused sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
    "foreach sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9, foreach=True),
}


def usual(model, optimizer, x, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss


def zeroing_last(model, optimizer, x, labels):
    (loss := F.cross_entropy(model(x), labels)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def keeping_gradients(model, optimizer, x, labels):
    optimizer.zero_grad(set_to_none=False)
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()


def clipping_two_halves(model, optimizer, x, labels):
    model.zero_grad()
    for half, own in zip(x.chunk(2), labels.chunk(2), strict=True):
        F.cross_entropy(model(half), own).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return norm


def looking_at_weights(model, optimizer, x, labels):
    before = model[0].weight.detach().clone()
    usual(model, optimizer, x, labels)
    with torch.no_grad():
        model[-1].weight.clamp_(-0.1, 0.1)
    return before, model[0].weight.detach().T @ before


class Run:
    def __init__(self, model, make_optimizer=ADAMW, body=usual, **options):
        """Two copies of everything. The first step is graphed."""
        self.models = model, copy.deepcopy(model)
        self.optimizers = [make_optimizer(each.parameters()) for each in self.models]
        self.steps = [
            functools.partial(body, *pair) for pair in zip(self.models, self.optimizers, strict=True)
        ]
        self.graphed = self.steps[0] = dg.Graphed(self.steps[0], **{"strict": True} | options)
        self.device, self.count = next(model.parameters()).device, 0

    def state(self, which):
        states = self.optimizers[which].state.values()
        return [visible(self.models[which]), [list(each.values()) for each in states]]

    def batch(self, shape):
        return torch.randn(shape).to(self.device), torch.randint(4, shape[:1]).to(self.device)

    def step(self, shape=(6, 8), times=1, **tolerances):
        for _ in range(times):
            seen, self.count = [], self.count + 1
            for which, step in enumerate(self.steps):
                torch.manual_seed(self.count)
                seen.append([step(*self.batch(shape)), self.state(which), torch.rand(())])
            assert_close(*seen, **CLOSE | tolerances)
        return self


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer(name, place):
    run = Run(mlp().to(place), OPTIMIZERS[name]).step(times=6)
    assert dg.stats(run.graphed).replays >= 4


@pytest.mark.parametrize("body", [zeroing_last, keeping_gradients, clipping_two_halves, looking_at_weights])
@pytest.mark.parametrize("differentiable", [False, True])
def test_a_way_to_write_it(body, differentiable, place):
    run = Run(mlp().to(place), body=body, differentiable=differentiable).step(times=7)
    assert dg.stats(run.graphed).replays >= 4
    for rows in range(8, 20, 2):
        run.step((rows, 8))
    assert dg.stats(run.graphed).captures <= 3


@pytest.mark.parametrize("trains", [True, False])
def test_batch_norm_and_channels_last_weights(trains, place):
    model = convnet().to(place, memory_format=torch.channels_last).train(trains)
    run = Run(model, OPTIMIZERS["unfused sgd"]).step((4, 3, 12, 12), 5)
    assert dg.stats(run.graphed).replays >= 3


def test_bfloat16_weights_round_once():
    def body(model, optimizer, x, labels):
        return usual(model, optimizer, x.bfloat16(), labels)

    Run(nn.Linear(8, 4).bfloat16(), body=body).step(times=5, rtol=3e-2, atol=1e-2)


def test_the_model_and_the_optimizer_as_arguments():
    run = Run(mlp())
    step = dg.Graphed(usual, strict=True)
    run.steps[0] = functools.partial(step, run.models[0], run.optimizers[0])
    run.step(times=6)
    assert dg.stats(step).replays >= 3


@pytest.mark.parametrize("body", [usual, zeroing_last])
@pytest.mark.parametrize("name", ["adamw", "sgd", "nesterov", "unfused sgd"])
def test_weights_are_updated_in_place(name, body, place):
    run = Run(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(place), OPTIMIZERS[name], body)
    run.step(times=4)
    copies = [step for step in dg.explain(run.graphed).steps if step.op in ("store", "foreign")]
    if (name, str(place)) == ("adamw", "cuda"):  # its counts of steps share a kernel, and are then stored
        copies = [step for step in copies if (step.op, step.shapes[0]) != ("store", (1,))]
    assert not copies


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.parametrize(("build", "shape"), [(mlp, (6, 8)), (convnet, (4, 3, 12, 12))])
def test_a_step_is_one_cuda_graph(build, shape):
    run = Run(build().cuda(), OPTIMIZERS["nesterov"] if build is convnet else ADAMW).step(shape, 4)
    batch = run.batch(shape)
    before = simulator.counts()["graph_launches"]
    run.graphed(*batch)
    assert simulator.counts()["graph_launches"] == before + 1


def test_a_gradient_is_overwritten_only_if_nobody_holds_it():
    run = Run(mlp()).step(times=3)
    weight, kept = run.models[0][0].weight, []
    for hold in (
        lambda x: x,
        torch.detach,
        torch.Tensor.numpy,
        lambda x: x[1:],
        torch.Tensor.untyped_storage,
    ):
        kept.append((hold(weight.grad), weight.grad.data_ptr()))
        run.step()
        assert weight.grad.data_ptr() not in [address for _, address in kept]
    address = weight.grad.data_ptr()
    run.steps[0](*run.batch((6, 8)))
    assert weight.grad.data_ptr() == address


def test_a_scheduler_changes_a_tensor_as_the_learning_rate():
    run = Run(mlp(), lambda weights: optim.AdamW(weights, torch.tensor(1e-2), fused=True))
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in run.optimizers]
    for _ in range(6):
        run.step()
        [each.step() for each in schedulers]
    assert dg.stats(run.graphed).replays >= 4


def test_a_float_that_changes_as_the_learning_rate_is_named():
    run = Run(mlp(), strict=False)
    with pytest.warns(dg.EagerWarning, match="lr"):
        for at in range(30):
            for optimizer in run.optimizers:
                optimizer.param_groups[0]["lr"] = 1e-2 / (at + 1)
            run.step()


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.AdamW, optim.RAdam])
def test_an_optimizer_that_reads_its_state_declines(optimizer):
    with pytest.warns(dg.EagerWarning, match="fused=True"):
        Run(mlp(), optimizer, strict=False).step(times=4)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_two_weights_in_one_memory_get_both_updates(name):
    run = Run(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), OPTIMIZERS[name], strict=False)
    for model in run.models:
        model[1].weight.data = model[0].weight.data
    with pytest.warns(dg.EagerWarning, match="given twice"):
        run.step(times=5)


def test_anomaly_detection_that_is_switched_on_later():
    run = Run(mlp(), strict=False).step(times=3)
    x, labels = run.batch((6, 8))
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match="Error detected"),
        pytest.raises(RuntimeError, match="returned nan"),
    ):
        run.graphed(x * torch.nan, labels)


def test_changes_between_steps_are_seen():
    run = Run(mlp(), strict=False).step(times=3)
    changes = [
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: model[0].requires_grad_(False),
        lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda model, optimizer: model.eval(),
    ]
    for change in changes:
        list(map(change, run.models, run.optimizers))
        run.step(times=3)
    for model in run.models:
        model[1].weight.register_hook(lambda gradient: -gradient)
    with pytest.warns(dg.EagerWarning, match="hooks"):
        run.step(times=2)


def test_a_backward_pass_that_leaves_the_call_declines():
    run, leaves = Run(mlp(), strict=False), [torch.ones(8, requires_grad=True) for _ in range(2)]
    steps = run.steps
    run.steps = [lambda x, y, at=at: (steps[at](x + leaves[at], y), leaves[at].grad) for at in range(2)]
    with pytest.warns(dg.EagerWarning, match="history"):
        run.step(times=4)


def test_the_loss_has_a_history_that_is_used_up():
    run = Run(mlp()).step(times=3)
    with pytest.raises(RuntimeError, match="a second time"):
        run.steps[0](*run.batch((6, 8))).backward()


def test_gradients_add_up_over_calls():
    def body(model, optimizer, x, labels):
        F.cross_entropy(model(x), labels).backward()

    run = Run(mlp(), body=body)
    for _ in range(4):
        run.step(times=3)
        for optimizer in run.optimizers:
            optimizer.step(), optimizer.zero_grad(set_to_none=False)
    assert dg.stats(run.graphed).replays >= 7


def test_a_failure_updates_no_weight():
    run = Run(mlp(0)).step(times=3)
    before, (x, labels) = copy.deepcopy(run.state(0)), run.batch((6, 8))
    with pytest.raises(IndexError):
        run.steps[0](x, labels + 4)
    assert_equal([run.state(0)[0][0], run.state(0)[1]], [before[0][0], before[1]])
    run.step()


def test_an_interrupt_updates_all_weights_or_none():
    def interrupt(*_):
        raise KeyboardInterrupt

    run = Run(
        nn.Sequential(nn.Linear(8, 2000), *(nn.Linear(2000, 2000) for _ in range(4)), nn.Linear(2000, 4))
    )
    step, batch = run.steps[0], run.batch((600, 8))
    step(*batch), step(*batch)
    assert only_program(run.graphed).num_foreign == 0
    weights, previous = list(run.models[0].parameters()), signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in (0.01, 0.1, 0.2, 0.4):
            before = [weight.detach().clone() for weight in weights]
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                step(*batch)
                signal.pause()
            assert len({torch.equal(*pair) for pair in zip(weights, before, strict=True)}) == 1
    finally:
        signal.signal(signal.SIGALRM, previous)
