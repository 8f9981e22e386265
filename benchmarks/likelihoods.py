"""The record likelihoods: run their specs, and write their tables and samples into the manual.

    PGMBM_DATA=... python -m benchmarks.likelihoods [SPEC ...] [--out runs]

Each spec runs as a sweep, so one that is done is only read, and one that was cut short goes on.
The rows of a spec that is not named stay as they are.
"""

import argparse
from pathlib import Path

import pgmbm
from benchmarks import page
from benchmarks.section import ROOT, table
from benchmarks.tractable import PUBLISHED
from pgmbm.report import plot_samples

#: The published figure to compare each with.
IMAGES = {
    "best_mnist_small": "-132.5, the XBM of that size",
    "best_mnist": "-86.3, a dense RBM of 392,000",
    "best_caltech28": "-107.8, a dense RBM of 3,136,000",
}
#: Of 200 hidden units, from Melchior et al. 2016.
CENTRED_RBM = {
    **{"adult": -14.90, "connect4": -13.13, "dna": -90.15, "mushrooms": -13.17},
    **{"nips": -270.70, "ocr_letters": -27.70, "web": -28.11},
}
SPECS = [*IMAGES, "best_uci"]
HEADERS = {
    "likelihoods": ("spec", "weights", "pgmbm", "published"),
    "image records": ("spec", "hidden units", "weights", "test", "gap", "error from rows"),
    "uci records": (
        *("set", "hidden units", "weights", "test", "gap", "error from rows"),
        *("centred RBM", "NADE", "lead on NADE"),
    ),
}
PAGES = [ROOT / "README.md", ROOT / "docs/results.md"]
N_SAMPLES, SWEEPS = 40, 20_000
SCORE = "test_log_likelihood"


def measured(cell: dict) -> tuple[str, ...]:
    def shown(name: str) -> str:
        mark = " †" * bool(cell.get(name.removesuffix("_gap") + "_warnings"))
        return f"{cell[name]:.2f} ± {cell[f'{name}_stderr']:.2f}{mark}"

    scores = f"{cell[SCORE]:.2f}", "exact"
    if not cell[f"{SCORE}_exact"]:
        scores = shown(SCORE), shown(f"{SCORE}_raise_gap")
    sizes = f"{cell['n_hidden']:,}", f"{cell['n_weights']:,}"
    return *sizes, *scores, f"{cell[f'{SCORE}_row_stderr']:.2f}"


def rows_of(name: str, cells: list[dict]) -> dict[str, list[tuple[str, ...]]]:
    """{block: rows}"""
    if name in IMAGES:
        (cell,), spec = cells, f"`{name}`"
        headline = spec, f"{cell['n_weights']:,}", f"{cell[SCORE]:.1f}", IMAGES[name]
        return {"likelihoods": [headline], "image records": [(spec, *measured(cell))]}
    rows = []
    for cell in cells:
        rbm, nade = CENTRED_RBM[cell["set"]], PUBLISHED[cell["set"]][1]
        rivals = f"{rbm:.2f}", f"{nade:.2f}", f"{cell[SCORE] - nade:+.2f}"
        rows.append((cell["set"], *measured(cell), *rivals))
    return {"uci records": rows}


def merged(text: str, block: str, rows: list[tuple[str, ...]]) -> str:
    """The block's table in `text`, with these rows in place of those of the same first entry."""
    (old,) = (match[0] for match in page.BLOCK.finditer(text) if match[2] == block)
    kept = [line.strip("| ").split(" | ") for line in old.splitlines()[3:-1]]
    return table(HEADERS[block], {row[0]: row for row in [*kept, *rows]}.values())


def draw_samples(model: pgmbm.Model, path: Path) -> None:
    """The last states of independent chains from random starts, none of them picked."""
    how = {"method": "gibbs", "chains": N_SAMPLES, "burn_in": SWEEPS, "rng": 0}
    figure = plot_samples(pgmbm.compile(model).sample(N_SAMPLES, **how)).figure
    figure.savefig(path, dpi=80, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("specs", nargs="*", metavar="SPEC", help=f"of {', '.join(SPECS)}")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    options = parser.parse_args()
    if unknown := set(options.specs) - set(SPECS):
        parser.error(f"{min(unknown)} is not one of {', '.join(SPECS)}")
    for name in options.specs or SPECS:
        spec, out = ROOT / f"specs/{name}.yaml", options.out / name
        result = pgmbm.sweep(spec, overrides={"sweep.seeds": [0]}, out=out, progress=True)
        if result.n_failed:
            raise SystemExit(result.markdown)
        for block, rows in rows_of(name, result.cells).items():
            text = "\n".join(path.read_text(encoding="utf-8") for path in PAGES)
            page.rewrite(PAGES, {block: merged(text, block, rows)})
        if name in IMAGES:
            model = pgmbm.load(out / result.cells[0]["folder"] / "model.npz")
            draw_samples(model, ROOT / f"docs/figures/{name}.png")


if __name__ == "__main__":
    main()
