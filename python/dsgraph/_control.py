"""Questions to a wrapper, and orders. They are functions because its attributes all belong to its target."""

from dataclasses import dataclass
from typing import Any

from dsgraph._C import Graphed, cuda_trim
from dsgraph._capture.wrapper import wrapper_of


@dataclass(frozen=True)
class Stats:
    """Every call counts as exactly one of the first three."""

    captures: int
    replays: int
    eager_calls: int
    programs: int
    """How many are kept now."""
    bytes: int
    """Their arenas and constants."""
    foreign_ops: int
    """The steps in them that torch runs."""


def stats(graphed: Graphed) -> Stats:
    """What the wrapper has done so far, and what it holds."""
    wrapper, _ = wrapper_of(graphed)
    programs = [replay.program for replay in wrapper.kept_replays()]
    return Stats(
        captures=wrapper.captures,
        replays=wrapper.replays,
        eager_calls=wrapper.eager_calls,
        programs=len(programs),
        bytes=sum(arena.numel() for arena in list(wrapper.arenas)) + sum(p.constant_bytes for p in programs),
        foreign_ops=sum(program.num_foreign for program in programs),
    )


def reset(graphed: Graphed) -> None:
    """Forget every program and decline, free their memory, and set the counts to zero."""
    wrapper = wrapper_of(graphed)[0]
    on_gpu = any(arena.device != "cpu" for arena in list(wrapper.arenas))
    wrapper.reset()
    if on_gpu:
        cuda_trim()


def unwrap(graphed: Graphed) -> Any:
    """The target."""
    wrapper, method = wrapper_of(graphed)
    return wrapper.function(method)
