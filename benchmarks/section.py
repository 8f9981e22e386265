"""What the sections of `python -m benchmarks` share.

A section is a module with these functions, of which the last is optional:

    measure(quick) -> result      JSON-able, with its answers checked; `quick` is a reduced size
    tables(result) -> {block: Markdown}
    targets(result) -> [Target]
    kernels(result) -> [Kernel]
"""

import contextlib
import json
import math
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
#: How many times faster two threads should be than one.
TWO_THREADS = 1.7
# Idle pools of threads spin for about this long, on cores that the next contender needs.
_PAUSE = 0.2


class Target(NamedTuple):
    """A measured figure, and the goal that it is held to, if any."""

    work: str
    beside: str
    value: float
    goal: float | None
    unit: str = "x"
    at_most: bool = False
    #: Whether the README and the chart show it.
    is_headline: bool = False
    #: The lowest and the highest value, if this is the median of several runs.
    span: tuple[float, float] | None = None

    @property
    def is_missed(self) -> bool:
        if self.goal is None:
            return False
        return not (self.value <= self.goal if self.at_most else self.value >= self.goal)

    @property
    def shown(self) -> str:
        """With more digits where rounding would hide a miss."""
        digits = 3
        while self.is_missed and float(figure(self.value, digits).replace(",", "")) == self.goal:
            digits += 1
        return figure(self.value, digits) + self.unit


def over_runs(runs: Sequence[Sequence[Target]]) -> tuple[list[Target], int]:
    """Each target at its median, and the number of the run that is nearest to those."""
    medians = []
    for same in zip(*runs, strict=True):
        values = [target.value for target in same]
        span = (min(values), max(values)) if len(values) > 1 else None
        medians.append(same[0]._replace(value=statistics.median(values), span=span))
    distances = [
        sum(
            abs(math.log(own.value / median.value))
            for own, median in zip(run, medians, strict=True)
        )
        for run in runs
    ]
    return medians, distances.index(min(distances))


class Kernel(NamedTuple):
    """The work that an algorithm cannot avoid, and the seconds taken over it on all cores."""

    name: str
    counted: str
    seconds: float
    #: Floating-point operations, and the key of the limit that bounds them; or none.
    operations: tuple[float, str] | None
    #: The same for bytes moved.
    traffic: tuple[float, str] | None


def thread_target(work: str, one: float, two: float) -> Target:
    return Target(f"two threads: {work}", "one thread", one / two, TWO_THREADS)


def figure(value: float, digits: int = 3) -> str:
    """To this many significant digits, never in scientific notation."""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2] or 0)
    return f"{value:,.{max(0, digits - 1 - exponent)}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def in_turn(contenders: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The median seconds of each. They take turns, so that a slow spell falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            time.sleep(_PAUSE)
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


def instances() -> Path:
    if not os.environ.get("PGMBM_INSTANCES"):
        sys.exit("set PGMBM_INSTANCES to the folder that holds answers.csv, gset/, cnf/ and uai/")
    return Path(os.environ["PGMBM_INSTANCES"])


def in_process(
    function: Callable[..., dict[str, Any]], *arguments: Any, env: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Call a module's function in a new interpreter, with `env` added to the environment.

    Its result gains "peak", the most bytes that the process held. A failure raises
    `subprocess.CalledProcessError`.
    """
    module = sys.modules[function.__module__].__spec__.name
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        request = json.dumps([str(answer), module, function.__name__, *arguments])
        command = [sys.executable, "-m", __spec__.name, request]
        child = subprocess.Popen(command, cwd=ROOT, env={**os.environ, **(env or {})})
        try:
            code = child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.send_signal(signal.SIGINT)
        if code:
            raise subprocess.CalledProcessError(code, f"{module}.{function.__name__}")
        return json.loads(answer.read_text())


def peak_bytes() -> int:
    # Linux's getrusage would count what the parent held before this process began.
    with contextlib.suppress(FileNotFoundError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    path, module_name, name, *given = json.loads(sys.argv[1])
    found = getattr(import_module(module_name), name)(*given)
    Path(path).write_text(json.dumps(found | {"peak": peak_bytes()}))
