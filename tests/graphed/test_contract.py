"""Runs each scenario of the catalogue unwrapped and wrapped, and compares all that it observed."""

import re
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from contract_scenarios import SCENARIOS
from helpers import as_torch, assert_close, counts

import dsgraph as dg

pytestmark = pytest.mark.usefixtures("inference")


def library(name, device):
    if name == "torch":
        home, convert, place = torch, torch.tensor, lambda module: module.eval()
    else:
        home, place = dg, lambda module: module.to(device).eval()

        def convert(data):
            return dg.tensor(data, device=device)

    def randn(*shape):
        return convert(np.random.standard_normal(shape).astype(np.float32))

    return types.SimpleNamespace(home=home, nn=home.nn, tensor=convert, randn=randn, place=place)


def frozen(value):
    """An observation as it is now, in a form that `assert_same` takes."""
    if isinstance(value, torch.Tensor | dg.Tensor):
        return as_torch(value).detach().clone()
    return [frozen(item) for item in value] if isinstance(value, tuple | list) else value


def assert_same(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert_close(actual, expected)
    else:
        assert actual == expected


def observe(scenario, lib, wrap):
    np.random.seed(1)
    torch.manual_seed(1)
    return [frozen(observation) for observation in scenario.run(lib, wrap)]


@pytest.mark.parametrize(
    ("scenario", "name"),
    [
        pytest.param(scenario, name, id=f"row{scenario.row}-{scenario.run.__name__}-{name}")
        for scenario in SCENARIOS
        for name in scenario.libraries
    ],
)
def test_scenario(scenario, name, device):
    lib, wrappers = library(name, device), []

    def wrap(target, **options):
        wrappers.append(dg.Graphed(target, strict=scenario.declines is None, **options))
        return wrappers[-1]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = observe(scenario, lib, wrap)
        expected = observe(scenario, lib, lambda target, **_: target)
    assert expected
    assert_same(actual, expected)
    reasons = [warning.message.reason for warning in caught if warning.category is dg.EagerWarning]
    assert reasons == ([scenario.declines] if scenario.declines else [])
    assert counts(wrappers[-1]) == scenario.counts


def test_every_row_of_the_documented_contract_has_a_scenario():
    page = (Path(__file__).parents[2] / "docs" / "contract.md").read_text()
    rows = {int(number) for number in re.findall(r"^\| (\d+) \|", page, re.M)}
    assert {scenario.row for scenario in SCENARIOS} == rows == set(range(1, 24))
