"""Every lowering rule agrees with torch, or leaves the case to it."""

import functools
import random

import pytest
import torch
from backward_cases import GRADIENTS
from differential import REPLAYED, assert_within, replay
from gradients import BOTH_REPLAYED, differentiate
from known_differences import KNOWN_DIFFERENCES
from rule_cases import CASES, SUMMING, Operand
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dsgraph._torch.lowering.rules import RULES, WITH_BACKWARD
from dsgraph._torch.recorder import TorchRecorder

GPU_ONLY = {"cudnn_batch_norm.default", "_thnn_fused_gru_cell.default", "_fused_rms_norm.default"}
"""Covered by test_foreign_graphs.py and test_launches.py, in tests/cuda."""
WHOLE_LAYERS = {
    "lstm.input", "gru.input", "_thnn_fused_lstm_cell.default", "_native_multi_head_attention.default",
    "_transformer_encoder_layer_fwd.default",
}  # fmt: skip
"""Covered by tests/graphed/test_layers.py."""
OPTIMIZERS = {
    f"_fused_{name}_.{form}" for name in ("sgd", "adam", "adamw") for form in ("default", "tensor_lr")
}
"""Covered by tests/training/test_whole_steps.py."""
ELEMENT_TOLERANCES = {
    torch.float64: (1e-12, 1e-12),
    torch.float32: (1.3e-6, 1e-5),
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
}
"""Relative and absolute. They are torch's defaults, tightened for float64."""
SUM_TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compare_elements(actual, expected):
    assert_within(actual, expected, *ELEMENT_TOLERANCES.get(expected.dtype, (0, 0)))


def compare_sums(actual, expected):
    """A sum's error follows its terms, for which the largest result stands in."""
    tolerance = SUM_TOLERANCES.get(expected.dtype, 0)
    scale = max(1, expected.double().nan_to_num(0, 0, 0).abs().max().item())
    assert_within(actual, expected, 0, tolerance * scale)


def forms_of(name):
    """The overloads that use this rule: the plain one, the in-place one, or both."""
    base, overload = name.split(".")
    packets = (getattr(torch.ops.aten, base + suffix, None) for suffix in ("", "_"))
    return [getattr(packet, overload) for packet in packets if packet and overload in packet.overloads()]


def filled(case, kinds):
    leaves, structure = tree_flatten(case)
    kinds = iter(kinds)
    return tree_unflatten([x.tensor(next(kinds)) if isinstance(x, Operand) else x for x in leaves], structure)


def value_sets(case, sums):
    """To record on, and then to replay on."""
    count = sum(isinstance(leaf, Operand) for leaf in tree_leaves(case))
    kinds = [["plain"] * count] * 2
    kinds += [["spoilt" if i == spoilt else "plain" for i in range(count)] for spoilt in range(count)]
    kinds += [] if sums else [["extreme"] * count] * 2
    return [filled(case, each) for each in kinds]


def caller(op):
    return lambda *args, **kwargs: op(*args, **kwargs)


def known_difference(name, op, lowered):
    """It applies only if the recording used the rule. A foreign step has to give eager's result as it is."""
    correct = KNOWN_DIFFERENCES.get(name.partition(".")[0])
    return correct and functools.wraps(correct)(
        lambda *args, **kwargs: correct(op, *args, **kwargs) if name in lowered else None
    )


def test_every_rule_has_cases():
    assert set(CASES) | set(GRADIENTS) == set(RULES) - GPU_ONLY - WHOLE_LAYERS - OPTIMIZERS
    assert set(WITH_BACKWARD) - GPU_ONLY <= set(GRADIENTS)


@pytest.fixture
def lowered(monkeypatch):
    """The names of the rules whose results have gone into a recording."""
    names, lower = [], TorchRecorder._lower

    def spy(self, op, *args):
        used = lower(self, op, *args)
        names.extend([op.name] * used)
        return used

    monkeypatch.setattr(TorchRecorder, "_lower", spy)
    return names


@pytest.mark.parametrize("name", sorted(CASES))
def test_rule(name, request, lowered):
    compare = compare_sums if name in SUMMING else compare_elements
    wanted, reached, failures = 100 if request.config.getoption("--long") else 8, 0, []
    for seed in range(wanted * 10):
        random.seed(f"{name} {seed}")
        torch.default_generator.manual_seed(seed)
        op, case = random.choice(forms_of(name)), CASES[name]()
        difference = known_difference(name, op, lowered)
        lowered.clear()
        try:
            with random.choice([torch.no_grad, torch.inference_mode])():
                values = value_sets(case, name in SUMMING)
                outcome = replay(caller(op), *values, compare_values=compare, known_difference=difference)
            # The decline is for a write to an expanded tensor.
            assert outcome in (None, *REPLAYED, "raised, as eager does", "declined: unsupported"), outcome
        except AssertionError as error:
            failures.append(f"seed {seed}: {op}{case}: {error}")
            continue
        reached += outcome in REPLAYED and name in lowered
        if reached == wanted:
            break
    assert not failures, "\n".join(failures)
    assert reached >= wanted // 2, "too few cases reached the rule"


def compare_gradients(dtype, actual, expected):
    """`dtype` is the input's, to which torch rounds even the gradient of a float32 weight."""
    assert actual.dtype is expected.dtype
    scale = max([1, *expected.double().nan_to_num(0, 0, 0).abs().flatten().tolist()])
    assert_within(actual, expected, 0, SUM_TOLERANCES[dtype] * scale)


@pytest.mark.parametrize("name", sorted(GRADIENTS))
def test_rule_with_gradients(name, request, lowered):
    wanted, reached = 200 if request.config.getoption("--long") else 12, 0
    for seed in range(wanted * 10):
        random.seed(f"{name} {seed}")
        torch.default_generator.manual_seed(seed)
        function, *operands = GRADIENTS[name]()
        lowered.clear()
        values = [filled((tuple(operands), {}), ["plain"] * len(operands)) for _ in range(2)]
        try:
            outcome = differentiate(
                function,
                *values,
                functools.partial(compare_gradients, operands[0].dtype),
                [random.random() < 0.8 for _ in operands],
            )
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {operands}: {error}") from None
        assert outcome in (None, BOTH_REPLAYED) or not all(
            x.numel() for x in tree_leaves(values) if x is not None
        )
        reached += outcome == BOTH_REPLAYED and name in lowered
        if reached == wanted:
            break
    assert reached >= wanted // 2, "too few cases reached the rule"
