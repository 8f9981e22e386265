"""Lists the public surface. `python -m tests.surface` writes it to docs/api.txt."""

import dataclasses
import inspect
import json
import re
import tempfile
from contextlib import chdir
from enum import Enum
from pathlib import Path

import numpy as np
from typer.main import get_command
from typer.testing import CliRunner

import pgmbm
from pgmbm import passes, report, sequences
from pgmbm.cli import app
from pgmbm.infer import minimisation, states
from pgmbm.infer.interactions import Interaction, Interactions
from pgmbm.infer.thermodynamics import Thermodynamics
from pgmbm.interop import dimod, sklearn
from pgmbm.io.models.formats import FORMATS
from pgmbm.ir.topology import TopologyStatistics
from pgmbm.lower.elimination.cost import Cost
from pgmbm.passes.decimation.reduction import Rewrite
from pgmbm.passes.hardware import Lowering
from pgmbm.spec.fitting import Fitted
from pgmbm.spec.run import Result
from pgmbm.spec.schema import WeightsOf, _spec_type
from pgmbm.spec.sweeps.run import SweepResult
from pgmbm.tables.datasets import DATASETS, noisy_letters
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.read_options import DATA_FORMATS
from pgmbm.train.history import Epoch, History, MomentCheck
from pgmbm.train.preparation import with_base_rates

LISTING = Path(__file__).parents[1] / "docs/api.txt"

MODULES = pgmbm, passes, report, sequences, sklearn, dimod
#: Users are given these, and never import or construct them.
RESULTS = (
    *(History, Epoch, MomentCheck, minimisation.Solutions, states.Trace, states.Minimum, Cost),
    *(Thermodynamics, Interactions, Interaction, TopologyStatistics, Encoding, Rewrite),
    *(Lowering, Result, SweepResult, Fitted),
)
NOT_CONSTRUCTED = (pgmbm.Model, pgmbm.Program, pgmbm.Estimate, passes.Pass, Enum, Exception)
#: Members that have no underscore only because other modules of the package use them.
PRIVATE = {
    pgmbm.Model: "factor_groups linear notes products table_groups",
    pgmbm.Estimate: "announced shifted within",
    passes.Pass: "draw initialise join join_layers layers sides",
    Cost: "fits is_partial",
    Interactions: "heading reference_line",
    Interaction: "describe",
    Encoding: "codecs codecs_of described from_data has_header n_rows na names remarks to_data "
    "levels related relations state_names units verify",
    pgmbm.Unit: "n_states",
}

_SPEC = {
    "data": {"train": {"path": "rows.csv"}, "test": {"path": "rows.csv"}},
    "model": {"units": {"v": {"type": "columns"}}},
    "passes": [{"all_factors": {"order": 2}}],
    "train": {"method": "exact", "epochs": 1},
    "evaluate": ["log_likelihood", "independent_log_likelihood", "log_z", "reconstruction"],
}
#: A call of each command whose --json has keys of its own, in an order that they can run in.
_CALLS = {
    "run": "spec.json --out .",
    "sweep": "spec.json --set sweep.seeds=[0]",
    "init": "new.yaml",
    **dict.fromkeys(["score", "impute"], "model.npz rows.csv"),
    **dict.fromkeys(["sample", "logz", "marginals", "map", "anneal", "thermo"], "model.npz"),
    **dict.fromkeys(["inspect", "interactions"], "model.npz"),
    "predict": "model.npz rows.csv --column a",
    "decimate": "model.npz --units a",
    "convert": "model.npz model.uai",
    "contacts": "family.npz",
    "mutations": "family.npz --wild-type wild.fasta",
}


def listing():
    sections = {
        "Python": _exports(),
        "What calls return": (line for kind in RESULTS for line in _members(kind.__name__, kind)),
        "Further keywords, and names that arguments take": _keywords(),
        "Spec keys": _spec_keys(),
        "Command line": _commands(),
    }
    return "\n".join(f"# {title}\n" + "\n".join(lines) + "\n" for title, lines in sections.items())


def _exports():
    yield "pgmbm.__version__"
    for module in MODULES:
        for name in sorted(module.__all__):
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield name + _signature(value)
                continue
            is_made = dataclasses.is_dataclass(value) and issubclass(value, passes.Pass)
            is_made = is_made or not issubclass(value, NOT_CONSTRUCTED)
            arguments = inspect.signature(value).parameters if is_made else ()
            yield name + (_signature(value) if is_made else "")
            is_pass = is_made and issubclass(value, passes.Pass)
            yield from _members(name, value, [*arguments, *(vars(passes.Pass) if is_pass else ())])


def _signature(function):
    if not callable(function):
        return ""
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("pgmbm.")]
    found = {member for base in own for member in [*vars(base), *inspect.get_annotations(base)]}
    private = " ".join(names for base, names in PRIVATE.items() if issubclass(kind, base)).split()
    is_hidden = re.compile(r"_.*|set_\w+_request").fullmatch  # scikit-learn adds the latter
    return [member for member in sorted(found.difference(private)) if not is_hidden(member)]


def _members(name, kind, listed=()):
    for member in members(kind):
        if member not in listed:
            yield f"{name}.{member}{_signature(getattr(kind, member, None))}"


def _keywords():
    for name, defaults in {
        "AnnealingSampler.sample": dimod.AnnealingSampler._sample.__kwdefaults__,
        "the data set letters": noisy_letters.__kwdefaults__,
    }.items():
        yield from (f"{name}: {key}={value!r}" for key, value in defaults.items())
    machines = (
        kind(2, n_iter=0) for kind in (sklearn.BoltzmannMachine, sklearn.BoltzmannClassifier)
    )
    for estimator in (*machines, sklearn.BoltzmannImputer()):
        fitted, name = vars(estimator.fit([[0], [1]], [0, 1])), type(estimator).__name__
        yield from (f"a fitted {name}: {k}" for k in sorted(fitted) if k[-1] == "_")
    source = vars(dimod.SamplerSource(dimod.AnnealingSampler()))
    yield from (f"a SamplerSource: {name}" for name in source if name[0] != "_")
    yield from (f"a number in a sweep's variant: {key}" for key in WeightsOf.model_fields)
    yield from (f"data set: {name} ({', '.join(d.splits)})" for name, d in DATASETS.items())
    yield from (f"model format: {name}" for name in FORMATS)
    yield from (f"data format: {name}" for name in DATA_FORMATS)


def _spec_keys():
    built_in = [p for p in passes.registry.PASSES.items() if p[1].__module__.startswith("pgmbm.")]
    schema = _spec_type(tuple(built_in)).model_json_schema()

    def walk(path, node):
        node = schema["$defs"][node["$ref"].split("/")[-1]] if "$ref" in node else node
        for key, inner in node.get("properties", {}).items():
            default = None if "$ref" in inner else inner.get("default")
            yield f"{path}.{key}" + (
                "" if default in (None, [], {}) else f" = {json.dumps(default)}"
            )
            if f"{path}.{key}" not in (".data.valid", ".data.test"):  # as data.train
                yield from walk(f"{path}.{key}", inner)
        if "enum" in node:
            yield f"{path}: {' | '.join(map(str, node['enum']))}"
        named = [node.get("additionalProperties"), *node.get("patternProperties", {}).values()]
        for suffix, inners in (
            ("", node.get("anyOf", [])),
            ("[]", [node.get("items")]),
            (".*", named),
        ):
            for inner in filter(lambda inner: isinstance(inner, dict), inners):
                yield from walk(path + suffix, inner)

    return dict.fromkeys(line[1:] for line in walk("", schema))


def _commands():
    keys = _json_keys()
    for name, command in sorted(get_command(app).commands.items()):
        yield f"pgmbm {name}"
        for option in command.params:
            is_plain = option.default is None or option.default is False or option.required
            spelt = " ".join(option.opts + option.secondary_opts)
            yield f"pgmbm {name} {spelt if spelt[0] == '-' else spelt.upper()}" + (
                "" if is_plain else f" = {option.default}"
            )
        yield from (f"pgmbm {name} --json has {key}" for key in keys.get(name, ()))


def _json_keys():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("rows.csv").write_text("a,b\nyes,no\nno,no\nyes,yes\nno,yes\nno,no\n")
        Path("wild.fasta").write_text(">wild\nACGU\n")
        family = sequences.read_alignment("wild.fasta")
        with_base_rates(sequences.potts(family), family.states, np.ones(1)).save("family.npz")
        Path("spec.json").write_text(json.dumps(_SPEC))
        results = {k: CliRunner().invoke(app, f"{k} {line} --json") for k, line in _CALLS.items()}
    assert not [result.stderr for result in results.values() if result.exit_code]
    return {name: sorted(json.loads(result.stdout)) for name, result in results.items()}


if __name__ == "__main__":
    LISTING.write_text(listing(), encoding="utf-8")
