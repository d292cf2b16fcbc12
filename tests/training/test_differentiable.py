"""Torch models under differentiable=True give eager's gradients, however the passes are arranged."""

import copy
import functools
import gc
import pickle
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from alike import Function, agree, assert_replays_both_ways, convnet, forward_and_backward, graphed, mlp
from helpers import assert_close, counts
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import dsgraph as dg

lenient = functools.partial(graphed, strict=False)


def two_heads():
    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return self.left(hidden), self.right(hidden)

    return Function(forward, trunk=nn.Linear(8, 8), left=nn.Linear(8, 2), right=nn.Linear(8, 3))


@pytest.mark.parametrize(("build", "shape"), [(mlp, (5, 8)), (convnet, (4, 3, 12, 12))])
def test_gradients_accumulate_with_eagers_draws_and_statistics(build, shape, place):
    wrapper = agree(build().to(place), forward_and_backward(*shape, device=place), atol=1e-4)
    assert_replays_both_ways(wrapper)
    assert counts(wrapper) == (1, 3, 0) and "Backward passes: captures 1, replays 3" in str(
        dg.explain(wrapper)
    )


def test_a_gradient_that_is_only_rounding_error_passes_the_self_check():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    wrapper = graphed(model)
    for _ in range(2):
        (wrapper(torch.randn(500, 8)).tanh().sum() * 65536).backward()
    assert_replays_both_ways(wrapper)


def test_no_later_run_overwrites_a_gradient(place):
    model, kept = mlp().to(place), []
    wrapper = graphed(model)
    for _ in range(4):
        model.zero_grad()
        wrapper(torch.randn(5, 8).to(place)).square().sum().backward()
        kept.append((model[0].weight.grad, model[0].weight.grad.clone()))
    assert all(torch.equal(*pair) for pair in kept)


def test_several_forwards_before_their_backwards(place):
    def script(call, model, at):
        results = [call(torch.randn(5, 8).to(place)) for _ in range(3)]
        (results[0] * results[2]).sum().backward()
        results[1].sum().backward()
        return results

    assert_replays_both_ways(agree(mlp().to(place), script))


def test_a_result_feeds_the_next_call():
    def script(call, model, at):
        x = start = torch.randn(5, 8, requires_grad=True)
        for _ in range(4):
            x = call(x)
        x.sum().backward()
        return start.grad

    assert_replays_both_ways(agree(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), script))


def test_an_unused_result_leaves_its_weights_without_gradients():
    def script(call, model, at):
        model.zero_grad()
        call(torch.randn(5, 8))[at % 2].sum().backward()

    assert_replays_both_ways(agree(two_heads(), script))


def test_nothing_is_reached_through_an_unused_result():
    def forward(self, x, y):
        shared = self.trunk(x)
        return self.left(shared).sum(), self.right(shared * y).sum()

    def script(call, model, at):
        seen, handle = [], model.right.weight.register_hook(lambda gradient: seen.append(gradient * 2))
        y = checkpoint(model.before, torch.randn(5, 8, requires_grad=True), use_reentrant=True)
        model.zero_grad()
        losses = call(torch.randn(5, 8), y)
        (sum(losses) if at % 3 == 2 else losses[0]).backward()
        handle.remove()
        return seen

    parts = {name: nn.Linear(8, 8) for name in ("trunk", "left", "right", "before")}
    assert_replays_both_ways(agree(Function(forward, **parts), script, 6))


def test_results_with_separate_histories_have_separate_backward_passes():
    def script(call, model, at):
        x = torch.randn(5, 8, requires_grad=True)
        for result in call(x):
            result.sum().backward()
        return x.grad

    model = Function(lambda self, x: (x.tanh(), x.sin(), self.inner(x)), inner=mlp())
    assert_replays_both_ways(agree(model, script))


def test_results_that_share_a_trunk_free_it_and_take_gradients_of_gradients():
    def script(call, model, at):
        left, right = call(x := torch.randn(5, 8, requires_grad=True))
        (slope,) = torch.autograd.grad(left.sum() * right.sum(), x, create_graph=True)
        (slope.square().sum() + left.sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            right.sum().backward()
        return x.grad

    agree(two_heads(), script, rtol=1e-3, atol=1e-3)


def test_a_weight_whose_data_is_replaced_between_the_passes():
    def script(call, model, at):
        y = call(x := torch.randn(5, 8, requires_grad=True))
        model.scale.data = torch.randn(8)
        y.sum().backward()
        return x.grad

    with warnings.catch_warnings(action="ignore", category=dg.EagerWarning):
        agree(Function(lambda self, x: x * self.scale, scale=nn.Parameter(torch.ones(8))), script, 3, lenient)


@pytest.mark.filterwarnings("ignore::dsgraph.EagerWarning")
def test_batched_gradients():
    def script(call, model, at):
        y = call(x := torch.randn(2, 8, requires_grad=True))
        rows = torch.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True))(
            torch.randn(3, 2, 4)
        )
        return rows, torch.autograd.functional.jacobian(call, x, vectorize=True)

    agree(mlp(0), script, wrap=lenient)


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_wrapper_for_inference_inside(has_grad):
    def forward(self, x):
        with torch.set_grad_enabled(has_grad):
            target = self.teacher(x)
        return self.student(x) - target

    model = Function(forward, student=mlp(), teacher=dg.Graphed(mlp().eval()))
    assert_replays_both_ways(
        agree(model, lambda call, model, at: call(torch.randn(5 + at // 2, 8)).square().sum().backward(), 10)
    )


def test_tied_weights_and_hooks_that_fire_once():
    model = nn.Sequential(nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11))
    model[1].weight = model[0].weight

    def script(call, model, at):
        seen, weight = [], model[0].weight
        handles = [
            weight.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient * 2),
            weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone())),
        ]
        ids = torch.randint(11, (9,))
        F.cross_entropy(call(ids), ids, ignore_index=3).backward()
        for handle in handles:
            handle.remove()
        return seen

    assert_replays_both_ways(agree(model, script))


def test_gradients_for_chosen_inputs_only():
    def script(call, model, at):
        x = torch.randn(5, 8, requires_grad=True)
        call(x).square().sum().backward(inputs=[model[0].bias])
        return torch.autograd.grad(call(x).square().sum(), [x, model[1].weight])

    assert_replays_both_ways(agree(mlp(), script))


def test_nothing_is_computed_or_saved_for_frozen_weights():
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 64), nn.Linear(64, 4)).requires_grad_(False)
    model[1].bias.requires_grad_()
    wrapper = agree(model, lambda call, model, at: call(torch.randn(5, 8)).sum().backward())
    products = [step.shapes[-1] for step in dg.explain(wrapper).steps if step.op.startswith("matmul")]
    assert sorted(products) == [(5, 4), (5, 32), (5, 64), (5, 64)]
    (saved,) = wrapper(torch.randn(5, 8)).grad_fn.saved_tensors
    assert saved.data_ptr() == model[2].weight.data_ptr()


def test_a_constant_is_not_made_again_for_the_backward_pass():
    wrapper = agree(Function(lambda self, x: x * torch.arange(8.0).exp()), forward_and_backward(5, 8))
    first, second = (wrapper(torch.randn(5, 8, requires_grad=True)) for _ in range(2))
    assert first.grad_fn.saved_tensors[0].data_ptr() == second.grad_fn.saved_tensors[0].data_ptr()


@pytest.mark.filterwarnings("ignore:.*programs keep being dropped")
def test_changes_of_mode_and_of_what_is_trained():
    def script(call, model, at):
        model.train(at % 2 == 0)
        model[0].requires_grad_(at % 3 > 0)
        y = call(torch.randn(4, 3, 12, 12))
        model.train(at % 2 == 1)  # this comes too late to matter
        y.square().sum().backward()
        with torch.no_grad():
            return y, call(torch.randn(4, 3, 12, 12))

    agree(convnet(), script, 7, lenient, atol=1e-4)


def test_autocast_with_a_scaler_clipping_and_a_scheduler(place):
    parts = weakref.WeakKeyDictionary()

    def script(call, model, at):
        if model not in parts:
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            scaler = torch.amp.GradScaler(place, 4.0, enabled=place == "cpu")
            parts[model] = optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), scaler
        optimizer, scheduler, scaler = parts[model]
        optimizer.zero_grad()
        with torch.autocast(place, torch.bfloat16):
            y = call(torch.randn(5, 8).to(place))
        scaler.scale(y.float().square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer), scaler.update(), scheduler.step()
        return y

    assert_replays_both_ways(agree(mlp().to(place), script, rtol=3e-2, atol=2e-2))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_around_the_wrapper(is_reentrant):
    def script(call, model, at):
        x = torch.randn(5 + at // 2, 8, requires_grad=True)
        checkpoint(call, x * 2, use_reentrant=is_reentrant).square().sum().backward()
        return x.grad

    assert_replays_both_ways(agree(mlp(), script, 10))


def test_checkpointing_around_a_call_that_declines():
    model = Function(lambda self, x: self.inner(x).tanh() * len(x[x > 0]), inner=mlp())

    def script(call, model, at):
        checkpoint(call, torch.randn(5, 8), use_reentrant=False).sum().backward()

    with pytest.warns(dg.EagerWarning):
        agree(model, script, wrap=lenient)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_inside_the_model_graphs_its_parts(is_reentrant):
    model = Function(lambda self, x: checkpoint(self.inner, x, use_reentrant=is_reentrant).exp(), inner=mlp())
    agree(model, forward_and_backward(5, 8), wrap=functools.partial(dg.graph_submodules, differentiable=True))
    assert_replays_both_ways(model.inner)


def test_lengths_share_a_template_in_both_directions(place):
    def forward(self, ids, labels):
        hidden = self.encoder(self.embedding(ids))
        return F.cross_entropy(self.head(hidden[:, 1:]).flatten(0, 1), labels[:, 1:].flatten()) / ids.shape[1]

    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True)
    model = Function(forward, embedding=nn.Embedding(11, 16), encoder=encoder, head=nn.Linear(16, 11))

    def script(call, model, at):
        loss = call(*torch.randint(11, (2, 3 + at % 2, 6 + at)).to(place))
        loss.backward()
        return loss

    stats = dg.stats(agree(model.to(place), script, 14))
    assert stats.captures <= 3 and stats.backward.captures <= 6 and stats.backward.templates
    assert stats.eager_calls == stats.backward.eager_calls == 0


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_a_gpus_attention_keeps_its_seeds_and_lengths(backend):
    def forward(self, x):
        x = self.norm(F.dropout(x, 0.1))
        return F.scaled_dot_product_attention(x, x * 2, x + 1, dropout_p=0.25)

    def script(call, model, at):
        x = torch.randn(2, 2, 9 + at, 16).to("cuda", torch.bfloat16).requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, backend)):
            call(x).float().square().mean().backward()
        return x.grad * x.numel()

    model = Function(forward, norm=nn.LayerNorm(16)).to("cuda", torch.bfloat16)
    stats = dg.stats(agree(model, script, 7, rtol=5e-2, atol=0.3))
    assert stats.replays == 5 and stats.backward.replays == 3


@pytest.mark.parametrize("sizes", [[5] * 4, range(5, 11)], ids=["one shape", "template"])
def test_gradients_of_gradients(sizes):
    def script(call, model, at):
        leaf = torch.randn(sizes[at], 8, dtype=torch.float64, requires_grad=True)
        value = call(leaf * 2)
        for _ in range(2):
            (value,) = torch.autograd.grad(value.sin().sum(), leaf, create_graph=True)
        value.square().sum().backward()
        return leaf.grad

    assert dg.stats(agree(mlp().double(), script, len(sizes))).replays


def test_a_target_that_differentiates_inside():
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.inner(x).tanh().sum(), x, create_graph=True)[0]

    model = Function(forward, inner=nn.Linear(8, 8))
    assert_replays_both_ways(agree(model, forward_and_backward(5, 8)))


def test_an_op_with_no_rule_keeps_torchs_backward():
    model = Function(lambda self, x: self.rnn(x.cumprod(1).sort(2).values)[0].lgamma(), rnn=nn.LSTM(8, 8))
    assert_replays_both_ways(agree(model, forward_and_backward(5, 2, 8), rtol=1e-3, atol=1e-2))


# ---- Custom functions ----

SETTINGS = {"factor": 2.0}
CALLS = []


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift, scale):
        ctx.save_for_backward(x)
        ctx.rows = [x.shape[0]]
        return x.round() + shift, x * scale

    @staticmethod
    def backward(ctx, first, second):
        return -first * ctx.saved_tensors[0] * SETTINGS["factor"] / ctx.rows.pop() + second, None, second


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        CALLS.append(gradient.sum().item())
        return gradient * 3


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x


@pytest.mark.parametrize("step", [0, 1])
def test_a_custom_function_keeps_its_backward(step, monkeypatch):
    model = Function(lambda self, x: Reversal.apply(x, 1, self.scale)[0], scale=nn.Parameter(torch.ones(8)))

    def script(call, model, at):
        x = torch.randn(5 + at * step, 8, requires_grad=True)
        y = call(x)
        monkeypatch.setitem(SETTINGS, "factor", 2.0 + (at > 6))  # after the forward pass
        y.sum().backward()
        return x.grad

    assert_replays_both_ways(agree(model, script, 9))


@pytest.mark.parametrize("wants_zeros", [False, True])
def test_a_custom_function_gets_zeros_only_if_it_wants_them(wants_zeros):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(wants_zeros)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first * (5 if second is None else 7)

    def script(call, model, at):
        call(x := torch.randn(5 + at, 8, requires_grad=True)).sum().backward()
        return x.grad

    assert_replays_both_ways(agree(Function(lambda self, x: Pair.apply(x)[0]), script, 6))


def test_a_custom_backward_with_effects_runs_every_time():
    CALLS.clear()
    with pytest.warns(dg.EagerWarning, match="backward pass"):
        agree(Function(lambda self, x: Counting.apply(x)), forward_and_backward(5, 8), 9, lenient)
    assert len(CALLS) == 18 and CALLS[::2] == CALLS[1::2]


def test_a_tensor_kept_on_the_context_declines():
    with pytest.warns(dg.EagerWarning, match="ctx.x"):
        agree(Function(lambda self, x: Keeping.apply(x)), forward_and_backward(5, 8), wrap=lenient)


# ---- Results and writes ----


def test_results_that_share_memory_share_their_histories():
    def forward(self, x):
        y = self.inner(x)
        return y[:, 0], y, y.view(-1), y.detach(), x

    def script(call, model, at):
        column, whole, flat, detached, same = call(x := torch.randn(5 + at, 8, requires_grad=True))
        assert same is x and not detached.requires_grad
        whole.mul_(3)
        column.square().sum().backward()
        return flat, detached, x.grad

    assert dg.stats(agree(Function(forward, inner=mlp()), script, 6)).replays


def test_a_result_that_is_a_view_may_be_written():
    def script(call, model, at):
        call(torch.randn(2, 5, 8)).relu_().sum().backward()

    assert_replays_both_ways(agree(Function(lambda self, x: self.inner(x)[:, 1:].mT, inner=mlp()), script))


def test_a_result_that_is_a_view_of_an_argument():
    def script(call, model, at):
        leaf = torch.randn(5 + at, 8, requires_grad=True)
        part, y = call(x := (leaf * 2)[1:])
        part.mul_(3)
        (x.square().sum() + y.sum()).backward()
        return leaf.grad

    assert dg.stats(agree(Function(lambda self, x: (x[1:].T, x.exp())), script, 6)).replays


def write_to_argument(self, x):
    return self.inner(x.relu_())


def hook_inside(self, x):
    (y := self.inner(x)).register_hook(lambda gradient: gradient * 2)
    return y.tanh()


def retain_inside(self, x):
    (y := self.inner(x)).retain_grad()
    return y


@pytest.mark.parametrize("forward", [write_to_argument, hook_inside, retain_inside])
def test_what_cannot_be_replayed_keeps_its_gradients(forward):
    def script(call, model, at):
        leaf = torch.randn(5, 8, requires_grad=True)
        x = leaf * 2
        (call(x).sum() + x.square().sum()).backward()
        return leaf.grad

    with pytest.warns(dg.EagerWarning):
        assert not dg.stats(agree(Function(forward, inner=mlp()), script, 8, lenient)).replays


def test_a_weight_that_a_hook_computes():
    model = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(8, 8)), nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))
    )
    assert dg.stats(agree(model, forward_and_backward(5, 8), 9, lenient)).replays


# ---- Errors ----


@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("changed", ["argument", "weight", "result", "inside"])
def test_a_saved_tensor_that_is_changed_raises(changed, calls_before):
    def forward(self, x):
        y = self.inner(x).tanh()
        return y.mul_(2) if changed == "inside" else y

    wrapper = graphed(model := Function(forward, inner=nn.Linear(8, 8)))
    for _ in range(calls_before + 1):
        y = wrapper(x := torch.randn(5, 8, requires_grad=True))
    with torch.no_grad():
        {"argument": x, "weight": model.inner.weight, "result": y}.get(changed, torch.ones(1)).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_change_that_the_backward_pass_does_not_meet_is_no_error():
    def script(call, model, at):
        left, right = call(torch.randn(5, 8))
        left.sum().backward(retain_graph=True)
        with torch.no_grad():
            model.left.weight.add_(1)
        right.sum().backward()

    agree(two_heads(), script)


@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_second_backward_pass_and_a_wrong_shape_raise(calls_before):
    wrapper = graphed(mlp())
    for _ in range(calls_before + 1):
        y = wrapper(torch.randn(5, 8))
    with pytest.raises(RuntimeError, match="Mismatch in shape"):
        y.backward(torch.ones(4, 5))
    y.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


def test_a_custom_gradient_of_the_wrong_shape_raises(monkeypatch):
    monkeypatch.setattr(Counting, "backward", staticmethod(lambda ctx, gradient: gradient[1:]))
    y = graphed(Counting.apply)(torch.randn(5, 8, requires_grad=True))
    with pytest.raises(RuntimeError, match="CountingBackward returned an invalid gradient at index 0"):
        y.sum().backward()


def test_watching_a_result_that_others_come_from_raises():
    wrapper = graphed(Function(lambda self, x: (y := self.inner(x), y.square().sum()), inner=mlp()))
    hidden, loss = wrapper(torch.randn(5, 8))
    hidden.retain_grad()
    with pytest.raises(RuntimeError, match="never reaches it"):
        loss.backward()


# ---- Lifetimes ----


def test_a_backward_pass_frees_what_was_saved_and_outlives_the_wrapper():
    model = mlp(0)
    wrapper, eager, x = graphed(model), copy.deepcopy(model), torch.randn(5, 8)
    results = [wrapper(x) for _ in range(2)]
    saved = [weakref.ref(each.untyped_storage()) for y in results for each in y.grad_fn.saved_tensors[-2:-1]]
    dg.reset(wrapper)
    del wrapper
    gc.collect()
    sum(results).sum().backward(), (eager(x) * 2).sum().backward()
    assert_close(model[0].weight.grad, eager[0].weight.grad)
    assert saved and not any(each() for each in saved)


def test_threads_share_a_wrapper_and_a_pickle_keeps_training():
    model = mlp(0)
    wrapper, inputs, results = pickle.loads(pickle.dumps(graphed(model))), torch.randn(24, 9, 8), {}

    def gradient(call, at):
        x = inputs[at, : 4 + at % 6].clone().requires_grad_()
        return torch.autograd.grad(call(x).square().sum(), x)

    def work(first):
        results.update({at: gradient(wrapper, at) for at in range(first, 24, 3)})

    threads = [threading.Thread(target=work, args=(first,)) for first in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close([results[at] for at in range(24)], [gradient(model, at) for at in range(24)])
