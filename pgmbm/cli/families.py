"""Commands on alignments: contacts and mutations, and what fit, sample and score do with one."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, described, table, tell, with_error
from pgmbm.cli.options import Given, Inference, Loaded, Machine
from pgmbm.ir.errors import FileError, InvalidValueError, warn

if TYPE_CHECKING:
    from pgmbm.ir.model import Model

_FILES = ("model.npz", "report.html", "metrics.json")
_DRAWS = 5000
#: Of `--seconds`, the share that is left for sampling and the report.
_CHECKING_SHARE = 0.3

CsvFile = Annotated[
    Path | None, Option("--out", help="Write them to a table, such as a .csv file.")
]


def _refuse(options: Mapping[str, Any], where: str) -> None:
    for name, value in options.items():
        if value is not None and value is not False and value != []:
            raise InvalidValueError(f"--{name.replace('_', '-')} has no effect {where}")


def _other_backend(machine: Machine) -> str | None:
    return None if machine.backend in ("auto", "numba") else machine.backend


def _write(out: Path, columns: Mapping[str, Any]) -> None:
    from pgmbm.tables.cells import Cells
    from pgmbm.tables.files.table_writer import write_cells

    write_cells(out, Cells.of(columns))
    tell(f"wrote {out}")


@command("contacts")
def contacts(
    file: Annotated[Path, Argument(metavar="FILE", help="An alignment, or the model of one.")],
    out: CsvFile = None,
    threads: Annotated[int | None, Option(min=1, help="By default, all cores.")] = None,
) -> Answer:
    """Rank the pairs of an alignment's sites by how likely they are to touch."""
    import numpy as np

    from pgmbm import sequences
    from pgmbm.cli.options import check_table_name
    from pgmbm.io.files import check_file
    from pgmbm.sequences.alignment import is_alignment

    check_table_name(out)
    check_file(out, [file])
    source = file if is_alignment(file) else Loaded(model=file).load()
    found = sequences.contacts(source, threads=threads)
    if out is not None:
        _write(
            out,
            dict(zip(("i", "j", "score"), map(np.array, zip(*found, strict=True)), strict=True)),
        )
    n_sites = max(j for _, j, _ in found)
    best = [(i, j, f"{score:.3f}") for i, j, score in found if j - i >= 5][:n_sites]
    heading = f"the best {len(best)} of the pairs 5 or more sites apart; --out and --json have all"
    return Answer({"contacts": found}, f"{heading}\n{table([('i', 'j', 'score'), *best])}")


@command("mutations")
def mutations(
    model: Annotated[Path, Argument(metavar="MODEL", help="The model of an alignment.")],
    wild_type: Annotated[Path, Option(metavar="FASTA", help="One sequence, aligned or not.")],
    mutants: Annotated[
        Path | None,
        Option(help="Such as P311A, one a line or in a column 'mutant'. By default, all singles."),
    ] = None,
    first: Annotated[
        int | None, Option(help="The first residue's number. By default from NAME/311-393, or 1.")
    ] = None,
    out: CsvFile = None,
) -> Answer:
    """Score substitutions by log p(mutant) - log p(wild type)."""
    import numpy as np

    from pgmbm import sequences
    from pgmbm.cli.options import check_table_name
    from pgmbm.sequences.substitutions import read_mutants

    check_table_name(out)
    loaded = Loaded(model=model)
    loaded.check_out(out, wild_type, mutants)
    listed = None if mutants is None else read_mutants(mutants)
    found = sequences.mutations(loaded.load(), wild_type, listed, first=first)
    if n_unplaced := sum(map(math.isnan, found.values())):
        warn(f"{n_unplaced:,} mutants have no score, as they change a residue that has no site")
    rows = [(name, None if math.isnan(score) else score) for name, score in found.items()]
    if out is None:
        return Answer({"mutations": rows}, table([("mutant", "score"), *found.items()]))
    _write(out, {"mutant": np.array(list(found), object), "score": np.array(list(found.values()))})
    return Answer({"mutations": rows}, "")


def fit_family(
    path: str,
    folder: Path,
    machine: Machine,
    seconds: float | None,
    density: float | None,
    overwrite: bool,
    unused: Mapping[str, Any],
) -> Answer:
    from pgmbm import sequences
    from pgmbm.io.files import check_folder, write_lines
    from pgmbm.ir.arguments import generator
    from pgmbm.report.page import write_family_report

    _refuse({**unused, "backend": _other_backend(machine)}, "on an alignment")
    check_folder(folder, _FILES, [path])
    if (folder / "spec.yaml").exists():
        raise FileError(
            f"{folder} holds a spec, which would not describe this model; name another --out"
        )
    if not overwrite and any((folder / name).exists() for name in _FILES):
        raise FileError(f"{folder} holds earlier results; name another --out, or add --overwrite")
    family = sequences.read_alignment(path)
    weights = family.weights(threads=machine.threads)
    n_sites = family.states.shape[1]
    tell(
        f"{len(family):,} sequences, which count as {weights.sum():,.0f}; "
        f"{n_sites:,} sites of {family.letters}"
    )
    how: dict[str, Any] = {"rng": generator(machine.seed), "threads": machine.threads}
    limit = seconds and (1 - _CHECKING_SHARE) * seconds
    density = 1.0 if density is None else density
    model = sequences.fit(family, weights=weights, density=density, seconds=limit, **how)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "model.npz")
    drawn = sequences.sample(model, _DRAWS, **how)
    r = sequences.pair_correlation(family, drawn, weights=weights)
    metrics = {
        "n_sequences": len(family),
        "n_effective": float(weights.sum()),
        "n_sites": n_sites,
        "n_weights": model.n_weights,
        "pair_correlation": None if math.isnan(r) else r,
    }
    write_lines(folder / "metrics.json", [json.dumps(metrics, indent=2)])
    write_family_report(folder / "report.html", model, family, drawn, weights, metrics, folder.name)
    tell(f"wrote {folder}: model.npz, report.html and metrics.json")
    text = (
        f"{model.n_weights:,} weights; the pair correlations of {_DRAWS:,} samples have r = {r:.3f}"
    )
    return Answer(metrics | {"out": str(folder)}, text)


def _is_plain(loaded: Loaded, model: "Model", how: Inference, *own: str) -> bool:
    """Whether the chains that gather by state can do all that was asked."""
    from pgmbm.backends.by_state.panels import obstacle

    asked = {name for name, value in vars(how).items() if value != getattr(Inference, name)}
    return asked <= set(own) and not _other_backend(loaded) and not obstacle(model)


def _own_keywords(loaded: Loaded, how: Inference, *own: str) -> dict[str, Any]:
    given = {name: getattr(how, name) for name in own if getattr(how, name) is not None}
    return given | {"rng": loaded.seed, "threads": loaded.threads}


def sample_family(
    loaded: Loaded, model: "Model", given: Given, how: Inference, count: int, out: Path | None
) -> Answer:
    from pgmbm import sequences
    from pgmbm.sequences.family import require_family

    alphabet, own = require_family("sampling to FASTA", model), ("burn_in", "temperature")
    if not (values := given.values(model)) and _is_plain(loaded, model, how, *own):
        drawn = sequences.sample(model, count, **_own_keywords(loaded, how, *own))
    else:
        rows = loaded.program(how).sample(count, values, **how.keywords(loaded)).to_numpy()
        texts = {f"sample{number}": "".join(row) for number, row in enumerate(rows, 1)}
        drawn = sequences.read_alignment(texts, alphabet)
    if out is None:
        return Answer({"sequences": drawn.sequences}, drawn.fasta)
    drawn.save(out)
    tell(f"wrote {len(drawn):,} sequences to {out}")
    return Answer({"n_rows": len(drawn), "out": str(out)}, "")


def score_family(
    loaded: Loaded, path: str, how: Inference, out: Path | None, unused: Mapping[str, Any]
) -> Answer:
    import numpy as np

    from pgmbm import sequences
    from pgmbm.infer.likelihood import mean_of
    from pgmbm.sequences.chains import aligned_for

    _refuse(unused, "on an alignment")
    model, own = loaded.load(), ("chains", "sweeps")
    family = aligned_for(model, path, "scoring an alignment")
    if _is_plain(loaded, model, how, *own):
        each = sequences.score(model, family, **_own_keywords(loaded, how, *own))
    else:
        letters = np.array(list(family.letters), object)[family.states]
        columns = dict(zip(model.observed_labels, letters.T, strict=True))
        each = loaded.program(how).log_prob(columns, **how.keywords(loaded))
    if out is not None:
        names = np.array(family.names, object)
        _write(out, {"name": names, "log_prob": each.value, "stderr": each.stderr})
    found = mean_of(each)
    content = {"log_likelihood": found.value, "n_rows": len(family), **described(found)}
    return Answer(content, f"log-likelihood {with_error(found)}, over {len(family):,} sequences")
