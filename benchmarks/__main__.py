"""Run the speed benchmarks, and rewrite the figures in the manual and the README.

Each run of a section has a process of its own, and is kept in runs/benchmarks as it ends. The races
against peers, but for annealing, run three times. They share a page, which is rewritten whenever
all their runs are there. The other sections run once, and rewrite only their own figures. The
section `gpu` needs a card, so it runs only when it is named.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from benchmarks import chart, machine, page
from benchmarks.section import ROOT, in_process, over_runs

RACES = ("training", "stand_in", "ais", "annealing", "exact", "gibbs", "startup")
OTHERS = ("scale", "cluster", "parts")
#: The annealing race takes ten minutes, and most of its ratios are already means over instances.
RUNS = dict.fromkeys(RACES, 3) | {"annealing": 1}
RESULTS = ROOT / "runs" / "benchmarks"


def section(name):
    return import_module(f"benchmarks.{name}")


def run(name: str, quick: bool, path: Path, computer: dict) -> None:
    began = time.perf_counter()
    print(f"\n## {path.stem}\n", flush=True)
    result = in_process(section(name).measure, quick)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": computer, "result": result}))
    shown = [*section(name).tables(result).values()]
    shown += page.target_table(section(name).targets(result)), ""
    print("\n\n".join(shown) + f"({time.perf_counter() - began:.0f} s)", flush=True)


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *(root / "docs").glob("*.md")]


def publish(records: dict[str, list[dict]], root: Path) -> list:
    """Rewrite the races' blocks and chart under `root`, and give every target."""
    machines = [record["machine"] for runs in records.values() for record in runs]
    if len(texts := {page.machine_text(each) for each in machines}) > 1:
        sys.exit("the sections were measured with different machines or versions; run them all")
    blocks, targets, kernels = {}, [], []
    for name, runs in records.items():
        module = section(name)
        medians, typical = over_runs([module.targets(record["result"]) for record in runs])
        result = runs[typical]["result"]
        blocks |= module.tables(result)
        targets += medians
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
    page.rewrite(pages(root), blocks)
    headlines = [target for target in targets if target.is_headline]
    chart.draw(headlines, machines[0]["cores"], root / "docs" / "figures" / "speed.svg")
    return targets


def exit_if_failed(names: list[str]) -> None:
    if names:
        sys.exit(f"\nFailed: {', '.join(names)}. Mend that, and go on with --resume.")


def run_on_card(quick: bool, resume: bool, path: Path) -> None:
    gpu = section("gpu")
    result = json.loads(path.read_text()) if resume and path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, case in gpu.cases(quick).items():
        if name not in result:
            with suppress(subprocess.CalledProcessError):  # it has shown its own traceback
                result[name] = in_process(*case)
                path.write_text(json.dumps(result))
                print(name, result[name], flush=True)
    exit_if_failed([name for name in gpu.cases(quick) if name not in result])
    blocks = gpu.tables(result) | {"gpu-targets": page.target_table(gpu.targets(result))}
    print("\n\n".join(blocks.values()))
    if not quick:
        page.rewrite([ROOT / "docs" / "gpu.md"], blocks)


def main() -> None:
    parser, known = (
        argparse.ArgumentParser("python -m benchmarks", description=__doc__),
        RACES + OTHERS,
    )
    parser.add_argument(
        "sections", nargs="*", help=f"of {', '.join(known)}; by default all. Or gpu"
    )
    parser.add_argument("--resume", action="store_true", help="skip the runs already kept")
    parser.add_argument("--quick", action="store_true", help="one small run; no page is rewritten")
    options = parser.parse_args()
    folder = RESULTS / "quick" if options.quick else RESULTS
    if options.sections == ["gpu"]:
        run_on_card(options.quick, options.resume, folder / "gpu.json")
        return
    if unknown := set(options.sections) - set(known):
        parser.error(f"no section is called {unknown.pop()}; there are {', '.join(known)}")
    counts = dict.fromkeys(known, 1) | ({} if options.quick else RUNS)
    paths = {name: [folder / f"{name}-{n + 1}.json" for n in range(counts[name])] for name in known}
    chosen, failed = options.sections or known, []
    # Results of an earlier run must not pass for this one's, if it is cut short and resumed.
    for path in () if options.resume else (path for name in chosen for path in paths[name]):
        path.unlink(missing_ok=True)
    for number in range(
        max(counts.values())
    ):  # so a section's runs lie far apart, and share no slow spell
        due = {name: path for name in chosen for path in paths[name][number:][:1]}
        due = {name: path for name, path in due.items() if not path.exists()}
        computer = in_process(machine.describe) if due else {}
        for name, path in due.items():
            try:
                run(name, options.quick, path, computer)
            except subprocess.CalledProcessError:
                failed.append(name)
    exit_if_failed(failed)
    if not options.quick:
        rewrite_pages(chosen, paths)


def rewrite_pages(chosen: Sequence[str], paths: dict[str, list[Path]]) -> None:
    for name in set(chosen) & set(OTHERS):
        result = json.loads(paths[name][0].read_text())["result"]
        blocks, targets = section(name).tables(result), section(name).targets(result)
        own = {f"{name}-targets": page.target_table(targets)} if targets else {}
        page.rewrite(pages(ROOT), blocks | own)
    if not set(chosen) & set(RACES):
        return
    if missing := [name for name in RACES if not all(path.exists() for path in paths[name])]:
        print(f"\nThe races are not published until these have run too: {', '.join(missing)}.")
        return
    records = {name: [json.loads(path.read_text()) for path in paths[name]] for name in RACES}
    missed = [target for target in publish(records, ROOT) if target.is_missed]
    print(f"\nRewrote the pages. Targets missed: {len(missed)}.")
    if missed:
        print(f"\n{page.target_table(missed)}")


if __name__ == "__main__":
    main()
