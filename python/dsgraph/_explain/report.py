"""The report, and its text. Each section is cut short, so that all of it fits one screen."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from dsgraph import _C
from dsgraph._base.errors import ADVICE
from dsgraph._control import backward_wrappers_of, stats, wrappers_of
from dsgraph._explain.drawing import drawing_of
from dsgraph._explain.programs import Kept, Step, kept_by
from dsgraph._wrapper.journal import listed, printable
from dsgraph._wrapper.templates import Description

PROFILED_CALLS = 3
"""Each step's least time is shown, and the first of these finds the caches cold."""
_MOST_PROGRAMS, _MOST_TEMPLATES, _MOST_DECLINES, _MOST_STEPS = 5, 3, 4, 8
_LONGEST_OP = 44


def megabytes(size: float) -> str:
    return f"{size / 1e6:.3g} MB" if size < 1e9 else f"{size / 1e6:.0f} MB"


def _section(title: str, items: list[list[str]], most: int) -> Iterator[str]:
    if items:
        yield from ("", title if len(items) <= most else f"{title} ({most} of {len(items)})")
        yield from (f"  {line}" for item in items[:most] for line in item)


def _program_lines(kept: Kept) -> list[str]:
    program, entry = kept.replay.program, kept.entry
    values = (node for node in kept.nodes if node.op not in ("input", "view", "store", "constant"))
    largest = max(values, key=lambda node: math.prod(node.shape) * node.dtype.itemsize, default=None)
    memory = f"{megabytes(program.arena_bytes)} of arena, {megabytes(program.constant_bytes)} of constants"
    return [
        f"#{kept.number} {kept.module}{entry.signature}",
        f"   captured in {entry.seconds * 1e3:.0f} ms, because {entry.cause}",
        f"   {memory}" + (f"; its largest value is {largest.form}" if largest else ""),
    ]


def _template_lines(module: str, template: Description) -> list[str]:
    """Pinned sizes come before the other limits."""
    built = (
        template.resizer.num_rebuilt + template.resizer.num_resized - 1
    )  # the first was for its self-check
    limits = sorted(template.limits, key=lambda limit: " == " not in limit[0])
    lines = [
        f"{module}{template.entry.signature}",
        f"   free: {listed(template.free, 4)}; {built} programs built",
    ]
    lines += [f"   needs {text}, at {place}" for text, place in limits[:_MOST_TEMPLATES]]
    return lines + [f"   and {len(limits) - _MOST_TEMPLATES} more limits"] * (len(limits) > _MOST_TEMPLATES)


def _totals(steps: list[Step]) -> tuple[float, float, float]:
    """Seconds, FLOPs and bytes."""
    return (
        sum(step.seconds or 0 for step in steps),
        sum(step.flops for step in steps),
        sum(step.bytes for step in steps),
    )


def _step_row(alike: list[Step], all_seconds: float) -> str:
    (seconds, flops, size), step = _totals(alike), alike[0]
    costs = f"{flops / 1e6:8.1f} {size / 1e6:8.2f}"
    if seconds:
        rates = f"{flops / seconds / 1e9:8.0f} {size / seconds / 1e9:5.0f}"
        costs = f"{seconds * 1e3:8.3f} {seconds / all_seconds:5.0%} {rates}"
    op = step.op if len(step.op) <= _LONGEST_OP else f"{step.op[: _LONGEST_OP - 3]}..."
    operands = " ".join(map(str, step.shapes[:-1]))
    return f"{costs} {len(alike):5}  #{step.program} {op} {operands} -> {step.shapes[-1]}"


def _step_table(steps: list[Step]) -> Iterator[str]:
    timed = [step for step in steps if step.seconds is not None]
    groups = defaultdict(list)
    for step in timed or steps:
        groups[step.program, step.op, step.shapes].append(step)
    seconds = _totals(timed)[0]
    items = [[_step_row(alike, seconds)] for alike in sorted(groups.values(), key=_totals, reverse=True)]
    if items:
        items[0].insert(0, "      ms share  GFLOP/s  GB/s steps" if timed else "   MFLOP       MB steps")
    title = f"Time, {seconds * 1e3:.3g} ms in all" if timed else "Work; pass profile= for times"
    return _section(title, items, _MOST_STEPS)


class Report:
    """What `explain` found. Print it, or draw one of its programs."""

    steps: list[Step]
    """Every step of every recorded program, in order, and then those that the profile ran of templates'."""

    def __init__(self, graphed: object) -> None:
        forward = wrappers_of(graphed)
        wrappers = forward | backward_wrappers_of(graphed)
        self._name = next(iter(wrappers.values())).name
        self._stats = stats(graphed)
        self._kept = kept_by(wrappers)
        self._declines: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for module, wrapper in wrappers.items():
            for (cause, place), reason in list(wrapper.declines.items()):
                self._declines[reason, cause, place].append(module or wrapper.name)
        self._templates = [
            (module, description)
            for module, wrapper in wrappers.items()
            for template in wrapper.kept_templates()
            if (description := wrapper.templates.descriptions.get(id(template)))
        ]
        self._obstacles = [
            [f"{module or wrapper.name}: {cause}"]
            for module, wrapper in wrappers.items()
            for cause in list(wrapper.templates.obstacles)
        ]
        self._eager_causes = sum(
            (Counter(dict(each.eager_causes)) for each in forward.values()), Counter[str]()
        )
        self._eager_causes["resting"] = self._stats.eager_calls - self._eager_causes.total()
        self._foreign_ops = Counter(
            name for kept in self._kept if not kept.is_instance for name in kept.entry.foreign_ops
        )
        self.steps = [
            step
            for kept in self._kept
            for step in kept.steps()
            if step.seconds is not None or not kept.is_instance
        ]

    def _lines(self) -> Iterator[str]:
        counts = self._stats
        yield (
            f"{self._name}: captures {counts.captures}, replays {counts.replays}, "
            f"eager calls {counts.eager_calls}; programs {counts.programs}, in {megabytes(counts.bytes)}"
        )
        if back := counts.backward:
            yield (
                f"Backward passes: captures {back.captures}, replays {back.replays}, "
                f"eager calls {back.eager_calls}; programs {back.programs}, in {megabytes(back.bytes)}"
            )
        if counts.eager_calls:
            causes = (+self._eager_causes).most_common()
            yield f"Eager calls: {', '.join(f'{count} {cause}' for cause, count in causes)}"
        programs = [_program_lines(kept) for kept in reversed(self._kept) if not kept.is_instance]
        yield from _section("Programs, newest first", programs, _MOST_PROGRAMS - 2 * bool(self._templates))
        yield from _section(
            "Templates", [_template_lines(*each) for each in self._templates], _MOST_TEMPLATES
        )
        yield from _section("A program for each shape", self._obstacles, _MOST_TEMPLATES)
        declines = [
            [f"{listed(modules)} ({reason}): {cause}", f"   at {place}", f"   {ADVICE[reason]}"]
            for (reason, cause, place), modules in self._declines.items()
        ]
        yield from _section("Declines", declines, _MOST_DECLINES)
        if self._foreign_ops:
            names = [f"{name} ({count})" for name, count in self._foreign_ops.most_common()]
            yield from ("", f"Foreign ops, which torch runs: {listed(names, 6)}")
        yield from _step_table(self.steps)

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def to_dot(self, program: int | None = None) -> str:
        """Graphviz source for the program with this number, or for the last one."""
        chosen = [
            kept
            for kept in self._kept
            if program == kept.number or (program is None and not kept.is_instance)
        ]
        if not chosen:
            which = "" if program is None else f" #{program}"
            raise ValueError(f"to_dot: there is no program{which}; the report has {len(self._kept)}")
        return drawing_of(chosen[-1])


def explain(graphed: object, *, profile: Callable[[], object] | None = None) -> Report:
    """Report on a wrapper, or on a model from `graph_submodules`.

    `profile` is a function that uses it, such as `lambda: g(x)`. It is called three times, and the steps of
    every replay in it are timed.
    """
    wrappers_of(graphed)  # refuses anything else before the profile runs
    for _ in range(PROFILED_CALLS if profile else 0):
        _C.Program.timing_steps(profile)  # type: ignore[arg-type]
    return Report(graphed)
