"""Questions to a wrapper, and orders. They are functions because its attributes all belong to its target."""

from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from dsgraph._C import Graphed, cuda_trim
from dsgraph._wrapper import submodules
from dsgraph._wrapper.options import Graphed as parse_options
from dsgraph._wrapper.wrapper import Wrapper, wrapper_of

_M = TypeVar("_M")


@dataclass(frozen=True)
class Stats:
    """Every call counts as exactly one of the first three."""

    captures: int
    replays: int
    eager_calls: int
    programs: int
    """How many are kept now."""
    bytes: int
    """The memory of the programs: their arenas and constants, and what torch keeps for their CUDA graphs."""
    foreign_ops: int
    """The steps in them that torch runs."""
    templates: int = 0
    """How many are kept now. Each serves many sizes, with programs that count only towards `bytes`."""
    backward: ClassVar["Stats | None"] = None
    """The same for the backward passes of a differentiable wrapper of torch's, once it has had one."""


def graph_submodules(model: _M, **options: Any) -> _M:
    """Graph a model in place, and return it. A call tries the model and, where that declines, its children.

    The options are those of `Graphed`, but for `methods`, and hold for each module.
    """
    if not submodules.is_module(model):
        raise TypeError(f"graph_submodules: expected a dsgraph or torch module, got {type(model).__name__}")
    if options.get("methods"):
        raise TypeError("graph_submodules: takes no methods, since it graphs the modules that they call")
    submodules.attach_all(model, parse_options(model, **options)[1])
    return model


def wrappers_of(graphed: object) -> dict[str, Wrapper]:
    """Gives the wrappers under their modules' names. That of a Graphed, or of a model's root, is empty."""
    if type(graphed) is Graphed:
        return {"": wrapper_of(graphed)[0]}
    if submodules.is_module(graphed) and (wrappers := submodules.wrappers_in(graphed)):
        return dict(wrappers)
    raise TypeError(
        f"expected a dsgraph.Graphed or a model from graph_submodules, got {type(graphed).__name__}"
    )


def backward_wrappers_of(graphed: object) -> dict[str, Wrapper]:
    wrappers = wrappers_of(graphed).items()
    return {f"{name or each.name} (backward)": each.backward for name, each in wrappers if each.backward}


def stats(graphed: object) -> Stats:
    """What a wrapper has done so far, and what it holds. For a model, the sums over its modules."""
    backward = [each for each in backward_wrappers_of(graphed).values() if each.clock]
    found = _stats_of(list(wrappers_of(graphed).values()))
    if backward:
        vars(found)["backward"] = _stats_of(backward)  # no field: callers rely on those all being numbers
    return found


def _stats_of(wrappers: list[Wrapper]) -> Stats:
    programs = [replay.program for wrapper in wrappers for replay in wrapper.kept_replays()]
    instances = [replay.program for wrapper in wrappers for replay in wrapper.kept_instances()]
    arena_bytes = sum(size for wrapper in wrappers for _, size in wrapper.arenas.idle())
    return Stats(
        captures=sum(wrapper.captures for wrapper in wrappers),
        replays=sum(wrapper.replays for wrapper in wrappers),
        eager_calls=sum(wrapper.eager_calls for wrapper in wrappers),
        programs=len(programs),
        bytes=arena_bytes + sum(program.own_bytes() for program in (*programs, *instances)),
        foreign_ops=sum(program.num_foreign for program in programs),
        templates=sum(len(wrapper.kept_templates()) for wrapper in wrappers),
    )


def reset(graphed: object) -> None:
    """Forget every program and decline, free their memory, and set the counts to zero."""
    wrappers = [*backward_wrappers_of(graphed).values(), *wrappers_of(graphed).values()]
    on_gpu = any(wrapper.has_gpu_arena() for wrapper in wrappers)
    for wrapper in wrappers:
        wrapper.reset()
    if on_gpu:
        cuda_trim()


def unwrap(graphed: object) -> Any:
    """A wrapper's target. A model from `graph_submodules` is put back as it was, and returned."""
    if type(graphed) is Graphed:
        wrapper, method = wrapper_of(graphed)
        return wrapper.function(method)
    reset(graphed)
    submodules.detach_all(graphed)
    return graphed
