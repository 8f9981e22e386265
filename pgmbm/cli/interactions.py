"""The command that says which columns depend on each other."""

from typing import Annotated

from typer import Option

from pgmbm.cli.command import Answer, command
from pgmbm.cli.options import Given, Limits, Loaded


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
