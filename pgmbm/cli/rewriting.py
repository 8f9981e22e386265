"""Commands that rewrite a model: decimate and convert."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, tell
from pgmbm.cli.options import Loaded, labels_for
from pgmbm.cli.printing import table
from pgmbm.ir.errors import InvalidValueError

if TYPE_CHECKING:
    from pgmbm.ir.model import Model
    from pgmbm.ir.terms import Scope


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
    return Model.from_terms(terms, units=model.units, tables=model.tables)


def _members(scope: "Scope") -> list[Any]:
    """As a spec writes them."""
    return [vars(member) if hasattr(member, "state") else member for member in scope]


@command("convert")
def convert(
    loaded: Loaded,
    target: Annotated[Path, Argument(metavar="OUT", help="The file to write.")],
    to: Annotated[str | None, Option(help="OUT's format, if not its extension.")] = None,
) -> Answer:
    """Write a model in another format."""
    from pgmbm.io.models.formats import write

    loaded.check_out(target)
    model = loaded.load()
    write(model, target, to)
    content = {"out": str(target), "n_units": model.n_units, "n_weights": model.n_weights}
    return Answer(content, f"wrote {target}")
