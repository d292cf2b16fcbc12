"""Small targets for either library, whose results NumPy can check without touching dsgraph or torch."""

import gc
import sys
import threading

import numpy as np
import torch

import dsgraph as dg
from dsgraph._torch.grad_mode import is_dropping

WIDTH = 6


def tensor(library, array, device="cpu"):
    return library.tensor(np.asarray(array, np.float32), device=device)


def rows(count):
    return np.linspace(-1, 2, count * WIDTH).reshape(count, WIDTH)


class Pure:
    """Has a constant, a fused matmul, a host read and a nested result; under torch, a foreign step too."""

    def __init__(self, library, device="cpu"):
        self.library, self.device = library, device
        self.weight = tensor(library, rows(WIDTH), device)
        self.writes = tensor(library, 0, device)

    def __call__(self, x):
        hidden = self.library.nn.functional.relu(x @ self.weight + 1)
        if (hidden >= 0).all():
            hidden[0] = 2
        return {"hidden": hidden.flip(0) if self.library is torch else hidden, "sums": [hidden.sum(1)]}

    def input(self, count=3):
        return tensor(self.library, rows(count), self.device)

    def check(self, result, count=3):
        hidden = np.maximum(rows(count) @ rows(WIDTH) + 1, 0)
        hidden[0] = 2
        shown = hidden[::-1] if self.library is torch else hidden
        assert np.allclose(result["hidden"].tolist(), shown, atol=1e-4)
        assert np.allclose(result["sums"][0].tolist(), hidden.sum(1), atol=1e-4)

    writes_per_call = 0


class Writing(Pure):
    """Counts its calls in a weight, so its program gets no self-check and must not run twice."""

    def __call__(self, x):
        self.writes.add_(1)
        return super().__call__(x)

    writes_per_call = 1


class Sized(Writing):
    """Gives a template. It makes a constant and a scalar from a size, and has a foreign step."""

    def __init__(self):
        super().__init__(torch)

    def __call__(self, x):
        self.writes.add_(1)
        hidden = (x @ self.weight).relu() / x.shape[0] + torch.arange(x.shape[0])[:, None]
        return {"hidden": hidden.flip(0)[1:], "count": x.shape[0]}

    def check(self, result, count=3):
        hidden = np.maximum(rows(count) @ rows(WIDTH), 0) / count + np.arange(count)[:, None]
        assert np.allclose(result["hidden"].tolist(), hidden[::-1][1:], atol=1e-4)
        assert type(result["count"]) is int and result["count"] == count


def check_call(graphed, count=3):
    subject = dg.unwrap(graphed)
    before = subject.writes.item()
    subject.check(graphed(subject.input(count)), count)
    assert subject.writes.item() == before + subject.writes_per_call


def check_replays(graphed):
    check_call(graphed)
    before = dg.stats(graphed).replays
    check_call(graphed)
    assert dg.stats(graphed).replays == before + 1


def surroundings():
    """All that a recording changes outside the wrapper while it lasts."""
    return {
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "function modes": torch._C._len_torch_function_stack(),
        "function modes enabled": torch._C._is_torch_function_enabled(),
        "has_torch_function": torch.overrides.has_torch_function,
        "grad mode": torch.is_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "autocast cache": torch.is_autocast_cache_enabled(),
        "profile hook": sys.getprofile(),
        "dropping gradients": is_dropping(),
        "collector": gc.isenabled(),
    }


class Pause:
    """Holds a thread where it calls this, until the `with` block that started the thread ends."""

    def __init__(self):
        self._reached, self._released = threading.Semaphore(0), threading.Semaphore(0)
        self.results = []

    def __call__(self):
        self._reached.release()
        assert self._released.acquire(timeout=120)

    def during(self, function, *args):
        self._thread = threading.Thread(target=lambda: self.results.append(function(*args)))
        return self

    def __enter__(self):
        self._thread.start()
        assert self._reached.acquire(timeout=120)

    def __exit__(self, *_):
        self._released.release()
        self._thread.join()


def gradient_of_layers(x, weight, wrap=lambda function: function):
    """Through views, a write, a hook and saved values. `wrap` gets the part that can be graphed."""
    hidden = wrap(layers)(x, weight)
    hidden.register_hook(lambda gradient: gradient * 2)
    return dg.autograd.grad(hidden.sum() + x.sum(), x)[0].tolist()


def layers(x, weight):
    hidden = (x @ weight).tanh().clone()
    hidden[0].mul_(x[1])
    return dg.cat(hidden.split(2, 1)).softmax(0)[1:]
