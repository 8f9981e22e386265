"""Commands that put a question to a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pgmbm.cli.command import Answer, cell, command, described, table, with_error, write_text
from pgmbm.cli.options import Given, Inference, Limits, Loaded, Sampling, Scheduler, number
from pgmbm.ir.errors import InvalidValueError

if TYPE_CHECKING:
    from pgmbm.infer.minimisation import Solutions
    from pgmbm.ir.model import Model

UaiResult = Annotated[Path | None, Option("--out", help="Write the result in UAI's format.")]
Maximize = Annotated[bool, Option("--maximize", help="Maximise the objective.")]


@command("logz")
def log_z(
    loaded: Loaded, given: Given, how: Inference, scheduler: Scheduler = None, out: UaiResult = None
) -> Answer:
    """The natural log of the partition function."""
    from pgmbm.io.models.uai import format_log_partition

    loaded.check_out(out, given.evidence)
    with loaded.program_on(scheduler, how) as program:
        found = program.log_partition(given.values(program.model), **how.keywords(loaded))
    if out is not None:
        write_text(out, format_log_partition(found.value))
    return Answer({"log_z": found.value, **described(found)}, f"log Z = {with_error(found)}")


@command("marginals")
def marginals(
    loaded: Loaded, given: Given, how: Inference, scheduler: Scheduler = None, out: UaiResult = None
) -> Answer:
    """Every unit's state probabilities, or a Gaussian's mean and variance."""
    import numpy as np

    from pgmbm.io.models.uai import format_marginals

    loaded.check_out(out, given.evidence)
    with loaded.program_on(scheduler, how) as program:
        if out is not None and (program.model.units.n_states == 0).any():
            raise InvalidValueError("a UAI result cannot hold the marginal of a Gaussian unit")
        found = program.marginals(given.values(program.model), **how.keywords(loaded))
    values, errors = list(found.value.values()), list(found.stderr.values())
    if out is not None:
        write_text(out, format_marginals([np.asarray(value) for value in values]))
    states = [value.index.tolist() if hasattr(value, "index") else None for value in values]
    for unit, names in program.model.units.named.items():
        states[unit] = list(names)
    content = {
        "labels": list(found.value),
        **({"states": states} if any(states) else {}),
        "marginals": values,
        **described(found),
        "stderr": errors,
    }
    largest = max((error.max() for error in errors), default=0)
    size = "unknown" if np.isnan(largest) else f"up to {largest:.2g}"
    verdict = "exact" if found.exact else f"by {found.method}; standard errors {size}"
    rows = zip(found.value, map(_marginal_line, values, states), strict=True)
    return Answer(content, f"{table(rows)}\n({verdict})")


def _marginal_line(value: Any, states: list[Any] | None) -> str:
    if states is None:
        return _in_line(value)
    return "; ".join(f"{s}: {cell(p)}" for s, p in zip(states, value.tolist(), strict=True))


@command("map")
def most_probable(
    loaded: Loaded,
    given: Given,
    limits: Limits,
    maximize: Maximize = False,
    scheduler: Scheduler = None,
    out: UaiResult = None,
) -> Answer:
    """A most probable state, exactly."""
    from pgmbm.io.models.uai import format_state

    loaded.check_out(out, given.evidence)
    with loaded.program_on(scheduler, limits) as program:
        model = program.model
        state, energy = program.map(given.values(model), maximize=maximize)
    if out is not None:
        write_text(out, format_state(model, state))
    return _solution(
        model, state, energy, "exact", {"state": state, "energy": energy, "exact": True}
    )


def _solution(
    model: "Model", state: Any, energy: float, verdict: str, content: dict[str, Any]
) -> Answer:
    """A state by label and in a table's own terms. Its objective is last, to stay on the screen."""
    from pgmbm.infer.minimisation import objective_of
    from pgmbm.tables.queries import decoded

    values, objective = model.named(state), objective_of(model)
    content = {"labels": model.labels, **content}
    if model.encoding is not None:
        observed = model.units.observed
        cells = decoded(model, observed, state[None, observed])
        content["row"] = {label: column.item(0) for label, column in cells.items()}
        values |= content["row"]
    content |= {
        "values": list(values.values()),
        "objective": objective.at(energy),
        "objective_name": objective.name,
    }
    totals = {
        "energy": f"{energy:.10g}",
        objective.name: f"{objective.at(energy):.10g} ({verdict})",
    }
    return Answer(content, f"{table(values.items())}\n\n{table(totals.items())}")


@command("anneal")
def anneal(
    loaded: Loaded,
    given: Given,
    reads: Annotated[int | None, Option(help="Independent runs; by default 64.")] = None,
    sweeps: Annotated[int | None, Option(help="Of each run; by default 1000.")] = None,
    seconds: Annotated[float | None, Option(help="Search for this long.")] = None,
    temperatures: Annotated[
        str | None, Option(help="HOT,COLD, or a whole schedule; by default from the weights.")
    ] = None,
    maximize: Maximize = False,
    scheduler: Scheduler = None,
) -> Answer:
    """The lowest energy that annealing finds, and a bound on the least."""
    with loaded.program_on(scheduler) as program:
        model = program.model
        found = program.anneal(
            given.values(model),
            reads=reads,
            sweeps=sweeps,
            seconds=seconds,
            temperatures=None if temperatures is None else _temperatures(temperatures),
            maximize=maximize,
            rng=loaded.seed,
        )
    content = {
        "best_state": found.best_state,
        "best_energy": found.best_energy,
        "feasible": bool(found.feasible.any()),
        "bound": found.bound,
        "objective_bound": found.objective_bound,
        "gap": found.gap,
        "optimal": found.optimal,
        "reads": len(found.states),
        "sweeps": found.sweeps,
        "backend": found.backend,
    }
    return _solution(model, found.best_state, found.best_energy, _verdict(found), content)


def _verdict(found: "Solutions") -> str:
    if not found.feasible.any():
        return "a hard constraint is broken"
    if found.optimal:
        return "proven optimal"
    side = "above" if found.objective_bound > found.objective else "below"
    return f"none is {side} {found.objective_bound:.10g}"


@command("thermo")
def thermo(
    loaded: Loaded,
    given: Given,
    sampling: Sampling,
    temperatures: Annotated[
        str, Option("--temperatures", "--temperature", help="A list, 1,2,4; or FIRST:LAST:COUNT.")
    ] = "1",
    scheduler: Scheduler = None,
) -> Answer:
    """Free energy, energy, entropy, heat capacity and spins' order against temperature."""
    with loaded.program_on(scheduler, sampling) as program:
        found = program.thermodynamics(
            _temperatures(temperatures), given.values(program.model), **sampling.keywords(loaded)
        )
    names = ("free_energy", "energy", "entropy", "heat_capacity", "magnetisation", "overlap")
    curves = {name: curve for name in names if (curve := getattr(found, name))}
    content = {
        "temperatures": found.temperatures,
        **{name: curve.value for name, curve in curves.items()},
        **described(found.energy),
        "stderr": {name: curve.stderr for name, curve in curves.items()},
    }
    columns = [
        [
            cell(v) + ("" if c.exact else f" +/- {e:.2g}")
            for v, e in zip(c.value, c.stderr, strict=True)
        ]
        for c in curves.values()
    ]
    rows = [("temperature", *curves), *zip(found.temperatures, *columns, strict=True)]
    return Answer(content, f"{table(rows)}\n({found.energy.method})")


def _temperatures(text: str) -> list[float]:
    import numpy as np

    from pgmbm.ir.arguments import positive

    if text.count(":") != 2:
        return [number("--temperatures", part) for part in text.strip("[] ").split(",")]
    first, last, count = (number("--temperatures", part) for part in text.split(":"))
    if not (count.is_integer() and 1 <= count <= 10**6):
        raise InvalidValueError(f"--temperatures FIRST:LAST:COUNT needs a whole COUNT, not {count}")
    first, last = positive("a temperature", first), positive("a temperature", last)
    return np.linspace(first, last, int(count)).tolist()


def _in_line(state: Any) -> str:
    return " ".join(map(cell, state.tolist()))
