"""Run the speed benchmarks, and rewrite the figures in the manual and the README.

Each section runs in a process of its own, and is kept in runs/benchmarks as it ends. The pages are
rewritten from those files whenever all are there. The section `gpu` needs a card, so it runs only
when it is named alone, and rewrites only its own figures.
"""

import argparse
import json
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks import chart, machine, page
from benchmarks.section import ROOT, in_process

SECTIONS = (
    "training",
    "ais",
    "annealing",
    "exact",
    "gibbs",
    "startup",
    "scale",
    "cluster",
    "parts",
)
RESULTS = ROOT / "runs" / "benchmarks"


def section(name):
    return import_module(f"benchmarks.{name}")


def run(name: str, quick: bool, path: Path) -> None:
    began = time.perf_counter()
    print(f"\n## {name}\n", flush=True)
    record = {"machine": in_process(machine.describe)}
    record["result"] = result = in_process(section(name).measure, quick)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record))
    shown = [*section(name).tables(result).values()]
    shown += page.target_table(section(name).targets(result)), ""
    print("\n\n".join(shown) + f"({time.perf_counter() - began:.0f} s)", flush=True)


def publish(records: dict[str, dict], root: Path) -> list:
    """Rewrite the pages and the chart under `root`, and give every target."""
    machines = [record["machine"] for record in records.values()]
    if len(texts := {page.machine_text(each) for each in machines}) > 1:
        sys.exit("the sections were measured with different machines or versions; run them all")
    blocks, targets, kernels = {}, [], []
    for name, record in records.items():
        module, result = section(name), record["result"]
        blocks |= module.tables(result)
        targets += module.targets(result)
        kernels += module.kernels(result) if hasattr(module, "kernels") else []
    targets.sort(key=lambda target: (target.unit != "x", target.beside == "one thread"))
    limits = page.highest_limits(machines)
    blocks |= {
        "headlines": page.headline_table(targets),
        "targets": page.target_table(targets),
        "machine": texts.pop(),
        "limits": page.limit_table(limits),
        "kernels": page.kernel_table(kernels, limits),
    }
    page.rewrite([root / "README.md", *(root / "docs").glob("*.md")], blocks)
    headlines = [target for target in targets if target.is_headline]
    chart.draw(headlines, machines[0]["cores"], root / "docs" / "figures" / "speed.svg")
    return targets


def run_on_card(quick: bool, resume: bool, path: Path) -> None:
    gpu = section("gpu")
    if not (resume and path.exists()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(gpu.measure(quick)))
    result = json.loads(path.read_text())
    blocks = gpu.tables(result) | {"gpu-targets": page.target_table(gpu.targets(result))}
    print("\n\n".join(blocks.values()))
    if not quick:
        page.rewrite([ROOT / "docs" / "gpu.md"], blocks)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all. Or gpu"
    )
    parser.add_argument("--resume", action="store_true", help="skip the sections already kept")
    parser.add_argument("--quick", action="store_true", help="reduced sizes; no page is rewritten")
    options = parser.parse_args()
    folder = RESULTS / "quick" if options.quick else RESULTS
    if options.sections == ["gpu"]:
        run_on_card(options.quick, options.resume, folder / "gpu.json")
        return
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {unknown.pop()}; there are {', '.join(SECTIONS)}")
    paths = {name: folder / f"{name}.json" for name in SECTIONS}
    chosen, failed = options.sections or SECTIONS, []
    # Results of an earlier run must not pass for this one's, if it is cut short and resumed.
    for name in () if options.resume else chosen:
        paths[name].unlink(missing_ok=True)
    for name in chosen:
        try:
            if not paths[name].exists():
                run(name, options.quick, paths[name])
        except subprocess.CalledProcessError:
            failed.append(name)
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}. Mend that, and go on with --resume.")
    if options.quick:
        return
    if missing := [name for name, path in paths.items() if not path.exists()]:
        print(f"\nNo page is rewritten until these have run too: {', '.join(missing)}.")
        return
    targets = publish({name: json.loads(path.read_text()) for name, path in paths.items()}, ROOT)
    missed = [target for target in targets if target.is_missed]
    print(f"\nRewrote the pages. Targets missed: {len(missed)}.")
    if missed:
        print(f"\n{page.target_table(missed)}")


if __name__ == "__main__":
    main()
