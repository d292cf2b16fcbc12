"""Memory shared with NumPy and, through DLPack, with torch."""

import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import DTYPES, assert_equal

import dsgraph as dg


@pytest.mark.parametrize("name", [name for name in DTYPES if name != "bfloat16"])
def test_numpy_shares_memory_both_ways(name):
    array = np.zeros((4, 6), name)[1:, ::2].T
    tensor = dg.from_numpy(array)
    tensor[2, 1] = 1
    assert array[2, 1] == 1 and tensor.dtype is getattr(dg, name)
    for back in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor), dg.from_dlpack(array).numpy()):
        assert (back.ctypes.data, back.strides, back.dtype) == (array.ctypes.data, array.strides, array.dtype)
    assert not np.shares_memory(dg.tensor(array).numpy(), array)
    assert not np.shares_memory(np.array(tensor), array)


@pytest.mark.parametrize("name", DTYPES)
def test_dlpack_shares_memory_with_torch(name):
    original = torch.zeros(4, 6, dtype=getattr(torch, name))[1:, ::2].T
    for tensor in (dg.from_dlpack(original), dg.from_dlpack(torch.to_dlpack(original))):
        for back in (torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__())):
            assert (back.data_ptr(), back.stride(), back.dtype) == (
                original.data_ptr(),
                original.stride(),
                original.dtype,
            )


@pytest.mark.parametrize("share", [dg.from_numpy, dg.from_dlpack])
def test_memory_lives_for_as_long_as_any_view_of_it(share):
    array = np.arange(5.0)
    owner = weakref.ref(array)
    tensor = share(array)
    view, unused_capsule = tensor[1:].numpy(), tensor.__dlpack__()
    tensor.data = dg.zeros(1)
    del array, unused_capsule
    gc.collect()
    assert owner() is not None and view.tolist() == [1, 2, 3, 4]
    del view
    assert owner() is None


def test_read_only_stays_read_only():
    tensor = dg.from_numpy(np.broadcast_to(np.arange(3.0), (2, 3)))
    assert (tensor + 1).tolist() == [[1, 2, 3]] * 2
    assert not tensor.numpy().flags.writeable and not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        dg.from_dlpack(tensor)[0].zero_()


@pytest.mark.parametrize(
    "array",
    [np.arange(6.0)[::-2], np.arange(3.0).astype(">f8"), np.ones(3, [("a", "f8"), ("b", "u1")])["a"]],
    ids=["reversed", "big-endian", "field"],
)
def test_ops_take_arrays_that_cannot_be_shared(array):
    expected = torch.tensor(array.tolist(), dtype=torch.float64)
    assert_equal([dg.tensor(array), dg.zeros(3) + array, array + dg.zeros(3), dg.abs(array)], [expected] * 4)
    with pytest.raises(ValueError, match="from_numpy: cannot use"):
        dg.from_numpy(array)


def test_numpy_scalars_are_numbers():
    assert_equal([np.float64(2) * dg.ones(1), dg.ones(1) * np.int8(2)], [dg.full((1,), 2.0)] * 2)


def test_what_cannot_be_exchanged_says_why():
    with pytest.raises(TypeError, match="bfloat16"):
        dg.zeros(1, dtype=dg.bfloat16).numpy()
    with pytest.raises(BufferError, match="dtype"):
        dg.from_dlpack(torch.zeros(1, dtype=torch.int16))
    with pytest.raises(BufferError, match="negative bit"):
        dg.from_dlpack(torch.ones(1, dtype=torch.cfloat).conj().imag)
    capsule = dg.ones(1).__dlpack__()
    dg.from_dlpack(capsule)
    with pytest.raises(ValueError, match="name"):
        dg.from_dlpack(capsule)


def test_a_long_chain_of_round_trips_is_freed():
    array = np.ones(2)
    first = weakref.ref(array)
    for _ in range(200_000):
        array = dg.from_numpy(array).numpy()
    del array
    assert first() is None
