"""Commands on alignments: contacts and mutations, and what fit, sample and score do with one."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, described, table, tell, with_error
from pgmbm.cli.options import Given, Inference, Loaded, Machine
from pgmbm.ir.errors import InvalidValueError, warn

if TYPE_CHECKING:
    from pgmbm.ir.model import Model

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
    resume: bool,
    overwrite: bool,
    unused: Mapping[str, Any],
) -> Answer:
    from pgmbm.ir.arguments import share
    from pgmbm.spec.families import DRAWS, read_family, run_family
    from pgmbm.spec.outputs import RunFolder
    from pgmbm.spec.planning import family_spec

    _refuse({**unused, "backend": _other_backend(machine)}, "on an alignment")
    recipe = {"seconds": seconds and round((1 - _CHECKING_SHARE) * seconds, 6)}
    recipe["density"] = 1.0 if density is None else share("--density", density)
    parsed = family_spec(path, {"seed": machine.seed or 0, "threads": machine.threads}, recipe)
    place = RunFolder(folder, parsed, resume=resume, overwrite=overwrite)
    family = read_family(parsed)
    tell(f"{len(family):,} sequences; {family.states.shape[1]:,} sites of {family.letters}")
    metrics = run_family(parsed, family, place, resume=resume, progress=True)[1]
    tell(f"wrote {folder}: model.npz, report.html, metrics.json and spec.yaml")
    text = (
        f"{metrics['n_weights']:,} weights, from sequences that count as "
        f"{metrics['n_effective']:,.0f}; the pair correlations of {DRAWS:,} samples have "
        f"r = {metrics.get('pair_correlation', math.nan):.3f}"
    )
    return Answer(metrics | {"out": str(folder)}, text)


def sample_family(
    loaded: Loaded, model: "Model", given: Given, how: Inference, count: int, out: Path | None
) -> Answer:
    from pgmbm import sequences
    from pgmbm.sequences.family import require_family

    alphabet, values = require_family("sampling to FASTA", model), given.values(model)
    asked = {name: value for name, value in vars(how).items() if value != getattr(Inference, name)}
    is_hard = any(group.weights.min() == -math.inf for group in model.table_groups)
    has_more = values or asked.keys() - {"burn_in", "temperature"} or _other_backend(loaded)
    if not (is_hard or has_more):
        drawn = sequences.sample(model, count, **asked, rng=loaded.seed, threads=loaded.threads)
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

    from pgmbm.infer.likelihood import mean_of
    from pgmbm.sequences.chains import aligned_for

    _refuse(unused, "on an alignment")
    program = loaded.program(how)
    family = aligned_for(program.model, path, "scoring an alignment")
    letters = np.array(list(family.letters), object)[family.states]
    columns = dict(zip(program.model.observed_labels, letters.T, strict=True))
    each = program.log_prob(columns, **how.keywords(loaded))
    if out is not None:
        names = np.array(family.names, object)
        _write(out, {"name": names, "log_prob": each.value, "stderr": each.stderr})
    found = mean_of(each)
    content = {"log_likelihood": found.value, "n_rows": len(family), **described(found)}
    return Answer(content, f"log-likelihood {with_error(found)}, over {len(family):,} sequences")
