"""Turning the sections' results into the blocks of the manual that hold measured figures.

A block stands between the lines `<!-- measured: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.machine import LIMITS
from benchmarks.section import Kernel, Target, figure, table

BLOCK = re.compile(r"^(<!-- measured: (.+) -->\n)(?:(?!<!--).*\n)*(<!-- end -->)$", re.MULTILINE)


def rewrite(pages: Iterable[Path], blocks: Mapping[str, str]) -> None:
    """Fill the named blocks, and leave all else alone. Each must have a place in some page."""
    texts = {page: page.read_text(encoding="utf-8") for page in pages}
    places = {match[2] for text in texts.values() for match in BLOCK.finditer(text)}
    if homeless := sorted(set(blocks) - places):
        raise LookupError(f"no page has <!-- measured: {homeless[0]} --> and then <!-- end -->")

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{blocks[match[2]]}\n{match[3]}" if match[2] in blocks else match[0]

    for page, text in texts.items():
        if (filled := BLOCK.sub(fill, text)) != text:
            page.write_text(filled, encoding="utf-8")


def _with_range(target: Target) -> str:
    if target.span is None:
        return target.shown
    return "{} ({} to {})".format(target.shown, *map(figure, target.span))


def target_table(targets: Iterable[Target]) -> str:
    def goal(target: Target) -> tuple[str, str]:
        if target.goal is None:
            return "", ""
        bound = f"{'at most' if target.at_most else 'at least'} {target.goal:g}{target.unit}"
        return bound, "**missed**" if target.is_missed else "met"

    rows = [(target.work, target.beside, _with_range(target), *goal(target)) for target in targets]
    return table(("work", "beside", "measured", "target", ""), rows)


def headline_table(targets: Iterable[Target]) -> str:
    rows = [
        (target.work, target.beside, _with_range(target))
        for target in targets
        if target.is_headline
    ]
    return table(("work", "beside", "speed"), rows)


def highest_limits(machines: Iterable[dict]) -> dict[str, float]:
    """The best that any section saw, so that no share is flattered by a slow spell."""
    seen = [machine["limits"] for machine in machines]
    return {name: max(limits[name] for limits in seen) for name in LIMITS}


def machine_text(machine: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['cores']} cores of an {machine['processor']}, with {versions}."


def limit_table(limits: Mapping[str, float]) -> str:
    rows = [(what, f"{figure(limits[name] / 1e9)} {unit}") for name, (what, unit) in LIMITS.items()]
    return table(("limit, on all cores", "measured"), rows)


def kernel_table(kernels: Iterable[Kernel], limits: Mapping[str, float]) -> str:
    def share(work: tuple[float, str] | None, seconds: float) -> str:
        if work is None:
            return ""
        rate, limit = work[0] / seconds, work[1]
        return f"{figure(rate / 1e9)} {LIMITS[limit][1]}, {rate / limits[limit]:.0%} of {limit}"

    rows = [
        (k.name, k.counted, share(k.operations, k.seconds), share(k.traffic, k.seconds))
        for k in kernels
    ]
    return table(("kernel", "work counted", "arithmetic", "traffic"), rows)
