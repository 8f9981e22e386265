"""The fit command."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, table, tell
from pgmbm.cli.options import Machine, Overwrite, Resume, assignments, source_of
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from pgmbm.spec.planning import FitPlan

_MOST_COLUMNS_SHOWN = 40


@dataclass(frozen=True, kw_only=True)
class Tables:
    """The `data` section of the spec."""

    data: Annotated[str, Argument(metavar="DATA", help="A data file, or the name of a data set.")]
    valid: Annotated[
        str | None, Option(metavar="DATA", help="Rows to hold out, in place of a tenth of DATA.")
    ] = None
    test: Annotated[str | None, Option(metavar="DATA", help="Rows to score at the end.")] = None
    type: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=TYPE", help="Such as zip=code or note=ignore. Repeatable."),
    ] = None
    blocks: Annotated[
        int | None, Option(min=2, help="Cut a time series into this many, and hold out whole ones.")
    ] = None
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Hold out whole groups, such as subjects.")
    ] = None
    weight: Annotated[str | None, Option(metavar="COLUMN", help="The rows' weights.")] = None

    def section(self, reading: ReadOptions) -> dict[str, Any]:
        from pgmbm.spec.planning import HELD_OUT
        from pgmbm.tables.encoding.guessing import CODECS

        names = {"train": self.data, "valid": self.valid, "test": self.test}
        found: dict[str, Any] = {
            split: source_of(name, reading) for split, name in names.items() if name is not None
        }
        ways = {"blocks": self.blocks, "group": self.group}
        ways = {name: value for name, value in ways.items() if value is not None}
        if len(ways) + (self.valid is not None) > 1:
            raise InvalidValueError("give only one of --valid, --blocks and --group")
        if self.valid is None:
            found["validation"] = HELD_OUT | ways
        types = assignments("--type", self.type)
        for type in types.values():
            one_of("column type", type, [*CODECS, "ignore"])
        return found | {"types": types, "weight": self.weight}


@command("fit")
def fit(
    tables: Tables,
    reading: ReadOptions,
    machine: Machine,
    out: Annotated[Path | None, Option(help="By default, runs/ and the data's name.")] = None,
    seconds: Annotated[float | None, Option(help="Aim to end within this time.")] = None,
    binarize: Annotated[
        str | None, Option(help="Make bits: sample, threshold, positive or never.")
    ] = None,
    density: Annotated[
        float | None, Option(help="For an alignment: the share of the couplings to keep.")
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> Answer:
    """Learn a model of a table or an alignment, with nothing to tune, and write a report."""
    began = time.perf_counter()
    from pgmbm.backends import choices
    from pgmbm.io.files import check_folder
    from pgmbm.ir.arguments import positive
    from pgmbm.sequences.alignment import is_alignment
    from pgmbm.spec.fitting import outcome, run_plan
    from pgmbm.spec.outputs import CHECKPOINT, RunFolder
    from pgmbm.spec.planning import plan

    if seconds is not None:
        positive("--seconds", seconds)
    one_of("way to binarize", binarize, (None, "sample", "threshold", "positive", "never"))
    one_of("backend", machine.backend, (None, *choices()))
    if tables.type and binarize not in (None, "never"):
        raise InvalidValueError("--binarize makes every column a bit, so --type cannot go with it")
    folder = out or Path("runs") / _name_of(tables.data)
    if is_alignment(tables.data):
        from pgmbm.cli.families import fit_family

        unused = vars(tables) | reading.given() | {"data": None, "binarize": binarize}
        return fit_family(tables.data, folder, machine, seconds, density, resume, overwrite, unused)
    if density is not None:
        raise InvalidValueError(f"--density goes with an alignment, and {tables.data} is a table")
    check_folder(folder, (), ())
    chosen = {name: value for name, value in vars(machine).items() if value is not None}
    goes_on = resume and (folder / CHECKPOINT).is_file()
    planned = plan(tables.section(reading), chosen, seconds, binarize, has_checkpoint=goes_on)
    # The run is known by the seconds that were asked for. Those that are left depend on the clock.
    asked = planned.parsed({"train.seconds": seconds})
    place = RunFolder(folder, asked, resume=resume, overwrite=overwrite)
    tell("\n".join(_columns(planned)) + "\n")
    result = run_plan(planned, place, seconds, began, resume=resume, progress=True)
    tell(f"wrote {folder}: model.npz, report.html, metrics.json and spec.yaml")
    return Answer(result.metrics | {"out": str(folder)}, outcome(planned, result))


def _name_of(data: str) -> str:
    """sales.2024 for sales.2024.csv.gz."""
    return Path(re.sub(r"(?i)\.(gz|bz2|xz|zip|zst)$", "", Path(data).name)).stem.strip(".") or "fit"


def _columns(planned: "FitPlan") -> Iterator[str]:
    train = planned.data["train"]
    width, encoding = train.table.values.shape[1], train.encoding
    if train.source.gray_levels:
        yield (
            f"{width:,} columns are taken for pixels, with grey levels up to "
            f"{train.source.gray_levels:g}, and made bits (--binarize {train.source.binarize}); "
            f"--binarize never keeps their values"
        )
    elif encoding is None:
        yield f"{width:,} binary columns"
    elif len(rows := list(encoding.described())) <= _MOST_COLUMNS_SHOWN:
        yield table(rows)
    else:
        counts = Counter(type for _, type, _ in rows)
        yield "columns: " + ", ".join(f"{n:,} {type}" for type, n in counts.most_common())
        notable = [row for row in rows if row[0] not in encoding or row[0] in encoding.remarks]
        notable.sort(key=lambda row: row[0] in encoding)
        yield from filter(None, [table(notable[:_MOST_COLUMNS_SHOWN])])
        if len(notable) > _MOST_COLUMNS_SHOWN:
            yield f"and {len(notable) - _MOST_COLUMNS_SHOWN:,} more like these"
    passes = (options for step in planned.spec["passes"] for options in step.values())
    if most := next(passes).get("max_features"):
        yield f"the {most:,} that vary most may get weights, and each of the others only its rate"
    yield "rows: " + ", ".join(f"{len(r.table):,} {split}" for split, r in planned.data.items())
