"""The groups of options that mean the same in every command."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.infer.method import Effort, effort_of
from pgmbm.ir.errors import FileError, InvalidValueError, one_of, warn
from pgmbm.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from pgmbm.infer.cluster import Executor
    from pgmbm.ir.model import Model
    from pgmbm.ir.units import Label, Units
    from pgmbm.program import Program


_SPEC_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

Parameters = Annotated[
    list[str] | None, Option("--param", metavar="NAME=VALUE", help="Bind a symbol. Repeatable.")
]


Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the results of another spec or other data in --out.")
]

Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out.")]
Temperature = Annotated[float, Option(help="p(x) ~ exp(-E(x) / T).")]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Spread the work over this Dask scheduler's workers."),
]


@dataclass(frozen=True)
class Machine:
    seed: Annotated[int | None, Option(min=0, help="Makes random draws repeatable.")] = None
    backend: Annotated[str | None, Option(help="auto, scipy, numba or cuda.")] = None
    threads: Annotated[int | None, Option(min=1, help="By default, all cores.")] = None


@dataclass(frozen=True, kw_only=True)
class Loaded(Machine):
    model: Annotated[Path, Argument(metavar="MODEL", help="A model file, or a spec.")]
    format: Annotated[str | None, Option(help="MODEL's format, in place of the guess.")] = None
    param: Parameters = None

    @property
    def _is_spec(self) -> bool:
        return self.format == "spec" if self.format else self.model.suffix.lower() in _SPEC_SUFFIXES

    def check_out(self, out: Path | None, *inputs: Path | str | None) -> None:
        """Before the work: `out` can be written, and is none of the files that are read."""
        if out is None:
            return
        from pgmbm.io.files import check_file

        check_file(out, [self.model, *inputs])
        if self._is_spec:
            from pgmbm.spec.outputs import input_files
            from pgmbm.spec.parse import parse

            check_file(out, input_files(parse(self.model).spec))

    def load(self) -> "Model":
        from pgmbm.io.models.formats import FORMATS
        from pgmbm.tables.models import load

        values = symbol_values(self.param)
        if self.format:
            one_of("format", self.format, [*FORMATS, "spec"])
        if (inside := self.model / "model.npz").is_file():
            raise FileError(f"{self.model} is a run's folder; its model is {inside}")
        if self._is_spec:
            from pgmbm.spec.run import untrained_model

            seed = {} if self.seed is None else {"seed": self.seed}
            return untrained_model(
                self.model, seed | {f"parameters.{k}": v for k, v in values.items()}
            )
        model = load(self.model, self.format)
        return model.substitute(values) if values else model

    def program(
        self, limits: "Limits | None" = None, executor: "Executor | None" = None
    ) -> "Program":
        from pgmbm.lower.elimination.cost import Budget
        from pgmbm.program import compile

        budget = Budget()
        if limits is not None and limits.budget_seconds is not None:
            budget = replace(budget, seconds=limits.budget_seconds)
        if limits is not None and limits.budget_gb is not None:
            budget = replace(budget, memory=1e9 * limits.budget_gb)
        model = self.load()
        if self._is_spec and _trains(self.model):
            warn(
                f"{self.model} is a spec, so this is its model before training; "
                f"the trained one is the model.npz that pgmbm run or pgmbm fit wrote"
            )
        backend = self.backend or "auto"
        return compile(
            model, backend=backend, threads=self.threads, budget=budget, executor=executor
        )

    @contextmanager
    def program_on(
        self, scheduler: str | None, limits: "Limits | None" = None
    ) -> Iterator["Program"]:
        """A program whose queries run on the cluster at this address, if one is given."""
        from pgmbm.infer.cluster import connected

        with connected(scheduler) as client:
            yield self.program(limits, client)


def _trains(spec: Path) -> bool:
    from pgmbm.spec.parse import parse

    found = parse(spec, None).spec
    return found.train is not None or found.model.potts is not None


@dataclass(frozen=True)
class Limits:
    budget_seconds: Annotated[float | None, Option(help="Time allowed for exact inference.")] = None
    budget_gb: Annotated[float | None, Option(help="Memory allowed for exact inference.")] = None


@dataclass(frozen=True)
class Sampling(Effort, Limits):
    method: Annotated[
        str, Option(help="auto, exact, or a sampling method such as ais, gibbs or importance.")
    ] = "auto"

    def keywords(self, machine: Machine) -> dict[str, Any]:
        method: Any = self.method
        if method.lstrip().startswith("{"):  # {name: options}, as in a spec
            from pgmbm.spec.parse import parse_yaml

            method = parse_yaml(method)
        return {"method": method, "rng": machine.seed, **effort_of(self)}


@dataclass(frozen=True)
class Inference(Sampling):
    temperature: Temperature = 1.0

    def keywords(self, machine: Machine) -> dict[str, Any]:
        return super().keywords(machine) | {"temperature": self.temperature}


@dataclass(frozen=True)
class Given:
    evidence: Annotated[
        Path | None, Option(help="A UAI evidence file, or JSON of {label: value}.")
    ] = None
    given: Annotated[
        list[str] | None,
        Option(metavar="LABEL=VALUE", help='A value, or "mass>5000" or "town=a|b". Repeatable.'),
    ] = None

    def values(self, model: "Model") -> dict["Label", Any]:
        from pgmbm.tables.evidence import label_for, load_evidence

        found = {} if self.evidence is None else load_evidence(self.evidence, model)
        for text in self.given or ():
            name, written = _split_given(text, model.units)
            label = label_for(model.units, name)
            is_column = model.encoding is not None and label not in model.hidden_labels
            is_name = label in model.units and model.units[label].names
            value = written if is_column or is_name else number("--given", written)
            label = name if is_column else label
            if is_column and all(_is_bound(each) for each in (found.get(label), value)):
                found[label] = f"{found[label]} & {value}"
            elif found.setdefault(label, value) != value:
                raise InvalidValueError(f"{label!r} is given as {found[label]} and as {value}")
        return found


def _is_bound(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("<", ">", "!="))


def _split_given(text: str, units: "Units") -> tuple[str, str]:
    """At a sign that ends a label: both a name and a value, such as <=50K, may hold one.

    Any sign but = stays with the value.
    """
    places = [sign.start() for sign in re.finditer("!(?==)|[<>=]", text)]
    if not places:
        raise InvalidValueError(f"--given takes NAME=VALUE, or a bound as in NAME>5, not {text!r}")
    # Beside a column age there may be one called age>60, so = comes first, and then long names.
    ranked = sorted(places, key=lambda at: (text[at] != "=", at if text[at] == "=" else -at))
    at = next((at for at in ranked if text[:at].strip() in units), places[0])
    return text[:at].strip(), text[at:].removeprefix("=").strip()


def assignments(flag: str, texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise InvalidValueError(f"{flag} takes NAME=VALUE, not {text!r}")
    pairs = (text.split("=", 1) for text in texts or ())
    return {name.strip(): value.strip() for name, value in pairs}


def spec_overrides(
    settings: list[str] | None, machine: Machine, symbols: list[str] | None
) -> dict[str, Any]:
    """--set, the machine's options and --param, as dotted keys of a spec."""
    from pgmbm.spec.parse import parse_yaml

    overrides = {key: parse_yaml(text) for key, text in assignments("--set", settings).items()}
    overrides |= {key: value for key, value in vars(machine).items() if value is not None}
    return overrides | {f"parameters.{k}": value for k, value in symbol_values(symbols).items()}


def symbol_values(texts: list[str] | None) -> dict[str, float]:
    return {name: number("--param", text) for name, text in assignments("--param", texts).items()}


def number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidValueError(f"{flag} needs a number, not {text!r}") from None


def labels_for(units: "Units", text: str) -> list[Any]:
    """A JSON list, or names between commas."""
    from pgmbm.io.documents import from_json
    from pgmbm.tables.evidence import label_for

    if not text.lstrip().startswith("["):
        return [label_for(units, part.strip()) for part in text.split(",") if part.strip()]
    try:
        return list(from_json(text))
    except ValueError as error:
        fault = f"{text!r} is not a JSON list of labels ({error})"
        raise InvalidValueError(f"{fault}; quote the names, or leave out the brackets") from None


def source_of(name: str, reading: ReadOptions) -> dict[str, Any]:
    """DATA as a spec's source: the data set of that name, unless there is such a file."""
    from pgmbm.tables.datasets import DATASETS

    if name not in DATASETS or Path(name).is_file():
        return {"path": name, **reading.given()}
    if reading.given():
        raise InvalidValueError(f"{name} is a data set, so the options for files do not apply")
    return {"dataset": name}


def options_for(model: "Model", reading: ReadOptions) -> dict[str, Any]:
    """The model remembers how its table spelt a missing value, and how wide it was."""
    encoding = model.encoding
    width = len(encoding.names if encoding else model.units.observed)
    return {"na": encoding and encoding.na, "n_features": width - 1 or None} | reading.given()


def check_table_name(out: Path | None) -> None:
    """Before the work: the extension names a format that is written."""
    from pgmbm.tables.files.table_writer import check_suffix

    if out is not None:
        check_suffix(out)
