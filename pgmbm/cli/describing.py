"""Commands that describe a model: inspect and interactions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pgmbm.cli.command import Answer, command
from pgmbm.cli.options import Given, Limits, Loaded
from pgmbm.cli.printing import metric_lines
from pgmbm.ir.errors import BudgetError

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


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
    return Answer(content | plans, "\n".join([str(model), shown, *plans.values()]))


def _plans(model: "Model", loaded: Loaded) -> dict[str, str]:
    from pgmbm.infer.runtime import Runtime
    from pgmbm.lower.plan import lower

    runtime, found = Runtime(loaded.backend or "auto", loaded.threads), {}
    descriptions: dict[str, Callable[[], str]] = {
        "plan": lambda: str(lower(model)),
        "exact_cost": lambda: f"exact log Z: {runtime.engine(model, model.units.inputs, 1).cost}",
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
    temperature: Annotated[float, Option(help="p(x) ~ exp(-E(x) / T).")] = 1.0,
) -> Answer:
    """The strongest interactions between columns, with those that hidden units induce."""
    program = loaded.program(limits)
    values = Given(given=reference).values(program.model)
    found = program.interactions(
        count, order=order, reference=values, every_state=every_state, temperature=temperature
    )
    terms = [
        {
            "labels": term.labels,
            "from": [old for old, _ in term.changes.values()],
            "to": [new for _, new in term.changes.values()],
            "coefficient": term.coefficient,
        }
        for term in found
    ]
    content = {
        "interactions": terms,
        "labels": list(found.reference),
        "reference": list(found.reference.values()),
        "complete": {str(size): is_complete for size, is_complete in found.complete.items()},
        "exact": True,
    }
    return Answer(content, str(found))
