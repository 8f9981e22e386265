"""Settings that change as training goes on."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

from pgmbm.ir.errors import InvalidValueError

#: A number; one number an epoch, the last of them held; {first epoch: number}, from epoch 1;
#: or {"start": number, "end": number}, a straight line. In Python, also a function of the epoch.
Schedule: TypeAlias = float | list[float] | dict[int | str, float]

#: (epoch from 1, share of all steps done) -> value
Curve: TypeAlias = Callable[[int, float], float]


def curve(name: str, schedule: Any, check: Callable[[str, Any], float]) -> Curve:
    """`check` is given the name and each of the schedule's numbers."""
    if callable(schedule):
        return lambda epoch, _: check(name, schedule(epoch))
    if isinstance(schedule, Mapping) and set(schedule) == {"start", "end"}:
        start, end = (check(name, schedule[key]) for key in ("start", "end"))
        return lambda _, done: start + (end - start) * done
    steps = {epoch: check(name, value) for epoch, value in _steps(name, schedule).items()}
    firsts = sorted(steps)
    return lambda epoch, _: steps[firsts[bisect(firsts, epoch) - 1]]


def _steps(name: str, schedule: Any) -> dict[int, Any]:
    steps: dict[int, Any] = {}
    if isinstance(schedule, Real):
        steps = {1: schedule}
    elif isinstance(schedule, Mapping):
        if all(str(epoch).isdecimal() for epoch in schedule):  # JSON and TOML keys are text
            steps = {int(epoch): value for epoch, value in schedule.items()}
    elif hasattr(schedule, "tolist"):
        return _steps(name, schedule.tolist())
    elif isinstance(schedule, Sequence) and not isinstance(schedule, str):
        steps = dict(enumerate(schedule, start=1))
    if min(steps, default=0) != 1:
        raise InvalidValueError(
            f"{name} must be a number, a list with one for each epoch, {{start: a, end: b}}, or "
            f"{{1: a, 6: b, ...}} with the epochs where it changes, from 1; not {schedule!r}"
        )
    return steps
