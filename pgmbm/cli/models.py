"""Commands that describe or rewrite a model: inspect, interactions, decimate and convert."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, metric_lines, table, tell
from pgmbm.cli.options import Given, Limits, Loaded, Temperature, labels_for
from pgmbm.cli.rows import Scored
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from pgmbm.ir.model import Model
    from pgmbm.ir.terms import Scope


@command("inspect")
def inspect(loaded: Loaded) -> Answer:
    """Show a model's IR, its topology, its plan and the cost of summing it exactly."""
    from pgmbm.ir.topology import topology_statistics

    model = loaded.load()
    figures = {**vars(topology_statistics(model))}
    degrees = figures.pop("degrees")
    figures |= {"max_degree": int(degrees.max(initial=0))}
    content = {
        "n_units": model.n_units,
        "n_weights": model.n_weights,
        "n_parameters": model.n_parameters,
        "symbols": model.symbols,
        **figures,
    }
    plans = {} if model.symbols else _plans(model, loaded)
    shown = metric_lines({name: value for name, value in figures.items() if value is not None})
    columns = [str(model.encoding)] if model.encoding else []
    return Answer(content | plans, "\n".join([str(model), *columns, shown, *plans.values()]))


def _plans(model: "Model", loaded: Loaded) -> dict[str, str]:
    from pgmbm.infer.runtime import Runtime
    from pgmbm.ir.model import tabulated
    from pgmbm.lower.plan import lower

    runtime, found = Runtime(loaded.backend or "auto", loaded.threads), {}
    inputs = model.units.inputs
    descriptions: dict[str, Callable[[], str]] = {
        "plan": lambda: str(lower(tabulated(model))),
        "exact_cost": lambda: f"exact log Z: {runtime.engine(tabulated(model), inputs, 1).cost}",
    }
    for name, describe in descriptions.items():
        try:
            found[name] = describe()
        except BudgetError as error:
            found[name] = str(error)
    return found


@command("interactions")
def interactions(
    loaded: Loaded,
    limits: Limits,
    count: Annotated[int, Option("-n", "--n", help="How many of each order.")] = 10,
    order: Annotated[int, Option(help="2 for pairs, 3 for triplets too, or 4.")] = 3,
    reference: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="In place of a column's usual value. Repeatable."),
    ] = None,
    every_state: Annotated[
        bool, Option("--every-state", help="List all categories, not a set of columns' strongest.")
    ] = False,
    temperature: Temperature = 1.0,
    data: Annotated[Path | None, Option(help="The training rows, for standard errors.")] = None,
    fitted_by: Annotated[
        str | None, Option(help="With --data: likelihood, pseudolikelihood or {options of fit}.")
    ] = None,
    resamples: Annotated[
        int | None, Option(help="Find the errors by this many fits to resampled rows.")
    ] = None,
) -> Answer:
    """The strongest interactions between columns, with those that hidden units induce."""
    program = loaded.program(limits)
    values = Given(given=reference).values(program.model)
    errors: dict[str, Any] = {"fitted_by": fitted_by, "resamples": resamples, "rng": loaded.seed}
    if fitted_by is not None and fitted_by.lstrip().startswith("{"):
        from pgmbm.spec.parse import parse_yaml

        errors["fitted_by"] = parse_yaml(fitted_by)
    if data is not None:
        errors["data"] = Scored(str(data)).cells(program.model, ReadOptions(), None)
    found = program.interactions(
        count,
        order=order,
        reference=values,
        every_state=every_state,
        temperature=temperature,
        **errors,
    )
    terms = [
        {
            "labels": term.labels,
            "from": [old for old, _ in term.changes.values()],
            "to": [new for _, new in term.changes.values()],
            "coefficient": term.coefficient,
        }
        | ({} if term.stderr is None else {"stderr": term.stderr})
        for term in found
    ]
    content = {
        "interactions": terms,
        **({"errors_from": found.errors_from} if found.errors_from else {}),
        "labels": list(found.reference),
        "reference": list(found.reference.values()),
        "complete": {str(size): is_complete for size, is_complete in found.complete.items()},
        "exact": True,
    }
    return Answer(content, str(found))


@command("decimate")
def decimate(
    loaded: Loaded,
    units: Annotated[str, Option(help="Labels or groups, as a,b or as a JSON list.")],
    temperature: Annotated[str, Option(help="A number, or a symbol.")] = "1",
    symbolic: Annotated[
        bool, Option("--symbolic", help="Give closed forms; numeric weights get names.")
    ] = False,
    latex: Annotated[bool, Option("--latex", help="Write the weights as LaTeX.")] = False,
    maximize: Annotated[bool, Option("--maximize", help="Maximise out: keep minima.")] = False,
    max_order: Annotated[int | None, Option(help="2 is standard decimation.")] = None,
    tables: Annotated[bool, Option("--tables", help="Give log-tables, not products.")] = False,
    max_entries: Annotated[int | None, Option(help="The budget, in table entries.")] = None,
    out: Annotated[Path | None, Option(help="Write the smaller model here.")] = None,
) -> Answer:
    """Sum out units, keeping log Z and the marginal of the others."""
    from pgmbm.ir.printer import format_scope, format_weight
    from pgmbm.passes import Decimate, format_terms

    loaded.check_out(out)
    model = loaded.load()
    if symbolic and not model.symbols:
        if model.table_groups:
            tell("warning: the entries of tables get no names, and stay numbers")
        model = _with_named_weights(model)
    if not (labels := labels_for(model.units, units)):
        raise InvalidValueError("--units names no unit")
    step = Decimate(
        labels,
        temperature=temperature,
        maximize=maximize,
        max_order=max_order,
        tables=tables,
        max_entries=Decimate.max_entries if max_entries is None else max_entries,
    )
    smaller = step.apply(model)
    if out is not None:
        smaller.save(out)
        tell(f"wrote {out}")
    weights = format_terms(smaller, latex=latex) if smaller.symbols or latex else smaller.terms()
    entries = {s: t.astype(str) if t.dtype == object else t for s, t in smaller.tables.items()}
    content = {
        "labels": smaller.labels,
        "terms": [{"units": _members(scope), "weight": w} for scope, w in weights.items()],
        "tables": [{"units": _members(scope), "values": t} for scope, t in entries.items()],
    }
    rows = [(format_scope(s, smaller) or "offset", w) for s, w in weights.items()]
    rows += [(format_scope(s), format_weight(t)) for s, t in entries.items()]
    return Answer(content, table(rows))


def _with_named_weights(model: "Model") -> "Model":
    """The weight of the product a b becomes the symbol J_a_b."""
    import re

    import sympy

    from pgmbm.ir.model import Model
    from pgmbm.ir.printer import format_scope

    terms, taken = model.terms(), set()
    for scope in filter(None, terms):
        name = "_".join(["J", *re.findall(r"\w+", format_scope(scope))])
        while name in taken:
            name += "_"
        taken.add(name)
        terms[scope] = sympy.Symbol(name)
    return Model.from_terms(
        terms, units=model.units, tables=model.tables, constraints=model.constraints
    )


def _members(scope: "Scope") -> list[Any]:
    """As a spec writes them."""
    return [vars(member) if hasattr(member, "state") else member for member in scope]


@command("convert")
def convert(
    loaded: Loaded,
    target: Annotated[Path, Argument(metavar="OUT", help="The file to write.")],
    to: Annotated[str | None, Option(help="OUT's format, if not its extension.")] = None,
    lower: Annotated[
        bool, Option("--lower", help="First lower it to a QUBO that has the same minima.")
    ] = False,
) -> Answer:
    """Write a model in another format."""
    from pgmbm.io.models.formats import write
    from pgmbm.passes import ToQubo

    loaded.check_out(target)
    model = ToQubo().apply(loaded.load()) if lower else loaded.load()
    write(model, target, to)
    content = {"out": str(target), "n_units": model.n_units, "n_weights": model.n_weights}
    return Answer(content, f"wrote {target}")
