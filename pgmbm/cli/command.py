"""What all commands share: groups of options, results as text or JSON, and how errors end."""

import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import pgmbm
from pgmbm.ir.errors import PgmbmError, PgmbmWarning
from pgmbm.ir.views import cell as cell
from pgmbm.ir.views import table as table

if TYPE_CHECKING:
    from pgmbm.infer.estimate import Estimate


app = typer.Typer(
    help="A compiler for Boltzmann machines: train, sample, anneal, decimate and sum them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

#: --format is that of MODEL.
_RENAMED = {"format": "data_format"}
_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print one JSON object.")],
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"pgmbm {pgmbm.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


class Answer(NamedTuple):
    """What a command has to say: to a program, and to a person."""

    content: dict[str, Any]
    #: A function, if the text is costly or may warn.
    text: str | Callable[[], str]
    #: The exit status, for an answer that tells of a failure.
    status: int = 0


def command(name: str) -> Callable[[Callable[..., Answer]], None]:
    """Register a command. A parameter whose type is a dataclass stands for that class's fields."""

    def register(function: Callable[..., Answer]) -> None:
        own = inspect.signature(function).parameters.values()
        groups: dict[str, Any] = {
            p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)
        }
        members = {key: _members(group) for key, group in groups.items()}

        def invoke(as_json: bool, **values: Any) -> None:
            with _guarded():
                filled = {
                    key: group(**{name: values.pop(p.name) for name, p in members[key].items()})
                    for key, group in groups.items()
                }
                answer = function(**values, **filled)
                text = _text(answer, as_json)
            if text:
                print(text.rstrip("\n"))
            raise typer.Exit(answer.status)

        flat = [
            member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for p in own
            for member in (members[p.name].values() if p.name in groups else [p])
        ]
        invoke.__signature__ = inspect.Signature([*flat, _JSON])  # type: ignore[attr-defined]
        invoke.__annotations__ = {p.name: p.annotation for p in (*flat, _JSON)}
        app.command(name, help=function.__doc__, short_help=function.__doc__)(invoke)

    return register


def _members(group: Any) -> dict[str, inspect.Parameter]:
    """A group's fields as typer takes them. Those shared with Python and specs hold their help."""
    found = dict(inspect.signature(group).parameters)
    for field in dataclasses.fields(group):
        if "help" in field.metadata:
            is_list = field.type == Sequence[str] | None
            option = typer.Option(help=field.metadata["help"] + " Repeatable." * is_list)
            found[field.name] = found[field.name].replace(
                name=_RENAMED.get(field.name, field.name),
                annotation=Annotated[list[str] | None if is_list else field.type, option],
            )
    return found


@contextmanager
def _guarded() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("always", PgmbmWarning)
        tell_once = cache(tell)  # a sweep reads its spec again for each cell
        warnings.showwarning = lambda message, *_, **__: tell_once(f"warning: {message}")
        try:
            yield
        except (PgmbmError, OSError, MemoryError, KeyboardInterrupt) as error:
            is_interrupt = isinstance(error, KeyboardInterrupt)
            cause = f"out of memory: {error}" if isinstance(error, MemoryError) else error
            lines = ["interrupted" if is_interrupt else f"error: {cause}"]
            tell("\n".join(lines + getattr(error, "__notes__", [])))
            raise typer.Exit(130 if is_interrupt else 2) from None


def tell(message: str) -> None:
    print(message, file=sys.stderr)


def _text(answer: Answer, as_json: bool) -> str:
    from pgmbm.io.documents import to_json

    if as_json:
        return to_json(answer.content)
    return answer.text() if callable(answer.text) else answer.text


def described(found: "Estimate[Any]") -> dict[str, Any]:
    """All but the value."""
    head = {"stderr": found.stderr, "exact": found.exact, "method": found.method}
    if found.lower is not None:
        head |= {"lower": found.lower, "upper": found.upper}
    return {**head, **found.diagnostics, "warnings": found.warnings}


def with_error(found: "Estimate[float]") -> str:
    if found.exact:
        return f"{found.value:.10g} (exact)"
    how, figures = found.method.upper(), found.diagnostics
    if "ess" in figures:
        how += f", effective sample size {figures['ess']:.0f} of {figures['chains']:.0f}"
    bounds = _bounds(found.lower, found.upper)
    return f"{found.value:.4f} +/- {error_text(found.stderr)} ({how}){bounds}"


def error_text(error: float) -> str:
    """NaN is the error of an approximation that cannot tell its own."""
    return f"{error:.2g}" if error == error else "unknown"


def _bounds(lower: float | None, upper: float | None) -> str:
    from pgmbm.infer.estimate import outward

    return "" if lower is None or upper is None else f", certainly {outward(lower, upper)}"


def metric_lines(metrics: Mapping[str, Any]) -> str:
    """A metric's error stands beside it."""
    rows = []
    for name, value in metrics.items():
        if name.endswith(("_stderr", "_exact", "_warnings", "_lower", "_upper")):
            continue
        text, error = cell(value), metrics.get(f"{name}_stderr")
        if error is not None:
            text += f" +/- {error_text(error)}" if error else " (exact)"
        elif metrics.get(f"{name}_exact") is False:
            text += " (sampled)"
        if error:
            text += _bounds(metrics.get(f"{name}_lower"), metrics.get(f"{name}_upper"))
        rows.append([name, text])
    return table(rows)


def write_text(path: Path, text: str) -> None:
    from pgmbm.io.files import replacing

    with replacing(path) as file:
        file.write(text.encode())
