"""Writes at indices that are data, as to a key-value cache. They go straight into the caller's memory."""

import pytest
import torch
from helpers import assert_close, assert_equal, counts, cpu_only, only_program

import dsgraph as dg
from dsgraph import _C

ROWS = 4096


def arguments(*positions):
    return torch.randn(2, ROWS, 4), torch.tensor(positions), torch.randn(2, len(positions), 4)


def write(cache, at, rows):
    return cache.index_copy_(1, at, rows)


def assign(cache, at, rows):
    cache[:, at - ROWS] = rows
    return cache.amax(1)


def write_a_part(cache, at, rows):
    before = cache[0].amax(0)
    cache[1].index_copy_(0, at, rows[1])
    return before, cache[0].amin(0), cache[1].amax(0)


def write_transposed(cache, at, rows):
    return cache.transpose(0, 1).index_copy_(0, at, rows.transpose(0, 1)).amax(0)


def read_first(cache, at, rows):
    old = cache[:, at]
    return old, write(cache, at, rows + old).amax(1)


def keep_the_old(cache, at, rows):
    old = cache.clone()
    return (write(cache, at, rows) - old).amax(1)


def move_rows(cache, at, rows):
    return write(cache, at, cache[:, 1:3].clone()).amax(1)


def return_a_copy(cache, at, rows):
    return write(cache, at, rows).clone()


def write_twice(cache, at, rows):
    between = write(cache, at, rows).amax(1)
    return between, write(cache, at + 1, -rows).amax(1)


def write_over_it(cache, at, rows):
    write(cache, at, rows)[:, 2] += 1
    return cache.amax(1)


def store_it_elsewhere(cache, at, rows):
    cache[1].index_copy_(0, at, rows[1])
    kept = cache[1].clone()
    cache[1].zero_()
    cache[0] = kept
    return cache.amax(1)


def leave_it_alone(cache, at, rows):
    return cache.index_copy(1, at, rows).amax(1)


def write_with_gaps(cache, at, rows):
    return cache[..., :2].index_copy_(1, at, rows[..., :2]).amax(1)


IN_PLACE = [write, assign, write_a_part, write_transposed, read_first]
OTHERS = [
    keep_the_old, move_rows, return_a_copy, write_twice, write_over_it, store_it_elsewhere, leave_it_alone,
    write_with_gaps,
]  # fmt: skip


def agree(graphed, function, args):
    copies = [x.clone() for x in args]
    assert_equal([graphed(*args), args], [function(*copies), copies])


@pytest.mark.parametrize("function", IN_PLACE + OTHERS)
def test_results_and_memory_are_eagers(function, device):
    graphed = dg.Graphed(function, strict=True)
    for positions in ((0, 1), (2, 1), (ROWS - 2, 3)):
        agree(graphed, function, arguments(*positions))
    assert counts(graphed) == (1, 2, 0) and dg.stats(graphed).foreign_ops == 0
    if function in IN_PLACE:
        # The simulated GPU has an anchor for the cache, which is on the CPU.
        cache_bytes = arguments(0)[0].nbytes
        assert only_program(graphed).arena_bytes < cache_bytes * (0.25 + (device == "cuda"))


def test_a_failed_check_undoes_the_writes_before_it(make):
    """With dsgraph tensors on a GPU, the caches are large enough to be bound by address."""

    def function(first, second, at, flag):
        for cache in (first, second):
            if isinstance(cache, dg.Tensor):
                cache.copy_(_C.apply("put", (cache, at[:, None].expand(2, 4), cache[at] + 1), axis=0))
            else:
                cache.index_copy_(0, at, cache[at] + 1)
            if flag.any():
                at = at + 1

    graphed, at = dg.Graphed(function, strict=True), make([5, 9])
    actual, expected = ([make([[0.0] * 4] * ROWS) for _ in range(2)] for _ in range(2))
    for flag in (True, True, False, False, True):
        graphed(*actual, at, make([flag]))
        function(*expected, at, make([flag]))
        assert_close(actual, expected)
    assert counts(graphed) == (2, 3, 0)


@cpu_only
def test_a_bad_index_leaves_what_eager_leaves():
    def function(first, second, at, other):
        first.index_copy_(0, at, first[at] + 1)
        at += 1
        second.index_copy_(0, other, second[:2] + 1)

    graphed = dg.Graphed(function, strict=True)
    graphed(torch.zeros(4), torch.zeros(4), torch.tensor([0, 1]), torch.tensor([2, 3]))
    results = []
    for call in (graphed, function):
        results.append((torch.zeros(4), torch.zeros(4), torch.tensor([2, 1]), torch.tensor([4, 3])))
        with pytest.raises(IndexError):
            call(*results[-1])
    assert_equal(*results)
    assert results[0][0].tolist() == [0, 1, 1, 0]
